"""OpenVINO GenAI behind llama-bench's flags and JSON. The peer's Python runs this, without rowloom."""

import argparse
import json
import random
import sys
import time
from typing import Any

# Or importing OpenVINO would report to its maker.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai  # noqa: E402

TOKEN_IDS = range(10, 100)  # in any vocabulary


def counts(text: str) -> list[int]:
    return [count for count in map(int, text.split(",")) if count]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-t", "--threads", type=int, required=True)
    parser.add_argument("-r", "--repetitions", type=int, default=2)
    parser.add_argument("-p", "--n-prompt", type=counts, default=[])
    parser.add_argument("-n", "--n-gen", type=counts, default=[])
    parser.add_argument(
        "-gp", type=counts, action="append", default=[], help="a depth, and tokens to generate"
    )
    parser.add_argument("--sdpa", type=int, default=0, metavar="<0|1>", help="unpaged attention (default: 0)")
    parser.add_argument("-ngl", help="ignored")
    parser.add_argument("-o", help="ignored")
    return parser.parse_args()


def generate(pipeline: Any, prompt: int, tokens: int) -> Any:
    """Each prompt is new, since the pipeline would reuse the keys and values of one that it has seen."""
    ids = openvino.Tensor(np.array([random.choices(TOKEN_IDS, k=prompt)], np.int64))
    return pipeline.generate(ids, max_new_tokens=tokens, ignore_eos=True, do_sample=False)


def tokens_per_second(pipeline: Any, prompt: int, generated: int) -> float:
    if generated:  # the first token comes from the prompt's step, and does not count
        result = generate(pipeline, max(prompt, 1), generated + 1)
        return 1000 / float(result.perf_metrics.get_tpot().mean)
    start = time.perf_counter()
    generate(pipeline, prompt, 1)
    return prompt / (time.perf_counter() - start)


def main() -> None:
    arguments = parse_arguments()
    backend = {"ATTENTION_BACKEND": "SDPA"} if arguments.sdpa else {}
    pipeline = openvino_genai.LLMPipeline(
        arguments.model, "CPU", INFERENCE_NUM_THREADS=arguments.threads, **backend
    )
    tests = [*((n, 0) for n in arguments.n_prompt), *((0, n) for n in arguments.n_gen), *arguments.gp]
    rows = [
        {
            "build_commit": f"OpenVINO GenAI {openvino_genai.__version__.partition('-')[0]}",
            "n_prompt": prompt,
            "n_gen": generated,
            "samples_ts": [
                tokens_per_second(pipeline, prompt, generated) for _ in range(arguments.repetitions)
            ],
        }
        for prompt, generated in tests
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()

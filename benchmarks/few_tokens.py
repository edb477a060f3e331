"""What a step of a few tokens costs over a step of one, and one token's share of the memory's read rate.

python benchmarks/few_tokens.py model.gguf -t 2
"""

import argparse
import statistics
import time
from collections import defaultdict

from rowloom.codegen.benchmarks.ceilings import Ceilings
from rowloom.codegen.loading import load_model
from rowloom.codegen.workload import multiplied_tensors
from rowloom.runtime import Model
from rowloom.runtime.gguf.file import GgufFile
from rowloom.schedules.targets import TARGETS

DEPTH = 64  # tokens in the context before each step
STEPS = 3  # of each size in a turn; the fastest counts, as the first also wakes the threads


def step_seconds(model: Model, tokens: int) -> float:
    times = []
    for _ in range(STEPS):
        model.rewind(DEPTH)
        start = time.perf_counter()
        model.evaluate(range(100, 100 + tokens), outputs=tokens)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-p", "--tokens", default="2,3,4,5,6,8,12,16,17", help="separated by commas")
    parser.add_argument("-r", "--turns", type=int, default=5)
    parser.add_argument("--target", default="native")
    parser.add_argument("--no-repack", action="store_true")
    options = parser.parse_args()
    with GgufFile.open(options.model) as file:
        weight_bytes = sum(tensor.data.size * share for tensor, share in multiplied_tensors(file))
    model = load_model(options.model, options.threads, options.target, not options.no_repack)
    model.evaluate(range(DEPTH), outputs=0)
    ceilings = Ceilings(TARGETS[model.kernels.target], model.threads)
    turns: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.turns):
        rate, one = ceilings.read_bytes(), step_seconds(model, 1)
        turns["read GB/s"].append(rate / 1e9)
        turns["1 token, ms"].append(1e3 * one)
        turns["of the read rate"].append(weight_bytes / one / rate)
        for tokens in map(int, options.tokens.split(",")):
            turns[f"{tokens} tokens"].append(step_seconds(model, tokens) / one)
    print(" | ".join(f"{name}: {statistics.median(values):.2f}" for name, values in turns.items()))


if __name__ == "__main__":
    main()

"""A host's llama-bench with and without an adapter, in turns: median tokens/s, and peak memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from rowloom.codegen import build
from rowloom.codegen.library.adapters import ADAPTERS
from rowloom.codegen.loading import formats_in
from rowloom.runtime.gguf.file import GgufFile


def measure(command: list[str], preload: str) -> dict[str, float]:
    with tempfile.TemporaryFile("w+") as results, tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            command, env=os.environ | {"LD_PRELOAD": preload}, stdout=results, stderr=log
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        results.seek(0)
        log.seek(0)
        messages = log.read()
        if child.returncode or (preload and "kernels took" not in messages):
            sys.exit(f"{command[0]} failed, or did not use the adapter:\n{messages[-2000:]}")
        text = results.read()
    tests = json.loads(text[text.index("[") :])
    figures = {f"pp{t['n_prompt']}" if t["n_prompt"] else f"tg{t['n_gen']}": t["avg_ts"] for t in tests}
    return figures | {"peak MiB": usage.ru_maxrss / 1024}


def main() -> None:
    adapters = {adapter.host: adapter for adapter in ADAPTERS}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to llama-bench.")
    parser.add_argument("host", choices=adapters)
    parser.add_argument("llama_bench", help="the host's program")
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options, others = parser.parse_known_args()

    folder = build("native", formats_in(GgufFile.open(options.model)), adapters=options.host)
    command = [options.llama_bench, "-m", str(options.model), "-o", "json", *others]
    sides = ("", str(folder / f"lib{adapters[options.host].library}.so"))
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: {side: [] for side in sides})
    for turn in range(options.rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            for name, value in measure(command, side).items():
                samples[name][side].append(value)

    for name, values in samples.items():
        stock, adapted = (
            f"{statistics.median(v):7.1f} ({min(v):.0f} to {max(v):.0f})" for v in values.values()
        )
        ratio = statistics.median(values[sides[1]]) / statistics.median(values[sides[0]])
        label = f"{options.host} {options.model.stem:<12} {name:<8}"
        print(f"{label} stock {stock:<23} adapted {adapted:<23} {ratio:.2f}x")


if __name__ == "__main__":
    main()

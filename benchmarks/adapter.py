"""llama-bench with and without an adapter, in turns with any peers: median tokens/s, and peak memory."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from rowloom.codegen import build
from rowloom.codegen.library.adapters import ADAPTERS, formats_for_hosts
from rowloom.runtime.gguf.file import GgufFile

MEMORY = "peak MiB"


def test_name(test: dict[str, int]) -> str:
    """llama.cpp's `-d DEPTH -n N` and ik_llama.cpp's `-gp DEPTH,N` are the same test."""
    if not test["n_gen"]:
        return f"pp{test['n_prompt']}"
    depth = test.get("n_depth") or test["n_prompt"]
    return f"tg{test['n_gen']}" + (f"@{depth}" if depth else "")


def measure(command: list[str], preload: str) -> dict[str, float]:
    environment = os.environ | {"LD_PRELOAD": preload}
    with tempfile.TemporaryFile("w+") as results, tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(command, env=environment, stdout=results, stderr=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        results.seek(0)
        log.seek(0)
        messages = log.read()
        if child.returncode or (preload and "kernels took" not in messages):
            sys.exit(f"{command[0]} failed, or did not use the adapter:\n{messages[-2000:]}")
        text = results.read()
    figures: dict[str, float] = {MEMORY: usage.ru_maxrss / 1024}
    for test in json.loads(text[text.index("[") :]):  # of several settings, the fastest counts
        figures[test_name(test)] = max(test["avg_ts"], figures.get(test_name(test), 0))
    return figures


def main() -> None:
    adapters = {adapter.host: adapter for adapter in ADAPTERS}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to every llama-bench.", allow_abbrev=False
    )
    parser.add_argument("host", choices=adapters)
    parser.add_argument("llama_bench", help="the host's program, with any options that are only for it")
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", action="append", default=[], help="another llama-bench, with its options")
    parser.add_argument("--no-stock", action="store_true", help="leave out the host without the adapter")
    parser.add_argument("--rounds", type=int, default=3)
    options, others = parser.parse_known_args()

    adapter = adapters[options.host]
    folder = build(
        "native", formats_for_hosts(GgufFile.open(options.model), [adapter]), adapters=options.host
    )
    sides = {"adapted": (options.llama_bench, str(folder / adapter.file_name))}
    if not options.no_stock:
        sides["stock"] = (options.llama_bench, "")
    sides |= {f"peer {number}": (peer, "") for number, peer in enumerate(options.peer, 1)}

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(options.rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            program, preload = sides[side]
            command = [*shlex.split(program), "-m", str(options.model), "-o", "json", *others]
            for test, value in measure(command, preload).items():
                samples[test][side].append(value)

    for test, by_side in samples.items():
        medians = {side: statistics.median(values) for side, values in by_side.items()}
        cells = [f"{side} {medians[side]:.1f} ({min(v):.0f} to {max(v):.0f})" for side, v in by_side.items()]
        rivals = [value for side, value in medians.items() if side != "adapted"]
        if rivals:
            best = min(rivals) if test == MEMORY else max(rivals)
            cells.append(f"{medians['adapted'] / best:.2f}x the best other")
        print(f"{options.model.stem} {test:<10}", *cells, sep="   ")


if __name__ == "__main__":
    main()

"""What a call from Python costs, and rowloom's BF16 and Q8_0 layers beside PyTorch's own BF16 linear."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from rowloom.codegen import build
from rowloom.runtime import Kernels, Tensor
from rowloom.runtime.pytorch import Linear

FORMATS = ("BF16", "Q8_0")
ROUNDS = 5


def median_seconds(jobs: Mapping[str, Callable[[], object]], calls: int) -> dict[str, float]:
    """Of one call of each job. The jobs take turns."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            time.sleep(0.03)  # the last job's threads stop spinning
            job()
            start = time.perf_counter()
            for _ in range(calls):
                job()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def print_call_costs(kernels: Kernels, threads: int) -> None:
    """Whole calls with the least arithmetic."""
    w, x = Tensor(np.zeros(16 * 34, np.uint8), "Q8_0", 16, 32), torch.ones(1, 32)
    jobs = {
        "Kernels.matmul, NumPy": partial(kernels.matmul, w, x.numpy(), threads),
        "Kernels.matmul, DLPack": partial(kernels.matmul, w, x, threads),
        "rowloom's Linear": partial(Linear(kernels, w), x),
        "torch.nn.Linear": partial(torch.nn.Linear(32, 16, bias=False), x),
    }
    for name, seconds in median_seconds(jobs, 2000).items():
        print(f"{name + ', 16 x 32':<34}{1e6 * seconds:.1f} us")


def print_layers(kernels: Kernels, size: int, count: int) -> None:
    stock = [torch.nn.Linear(size, size, bias=False, dtype=torch.bfloat16) for _ in range(count)]
    stacks = {"PyTorch BF16": torch.nn.Sequential(*stock)}
    for format in FORMATS:
        stacks[format] = torch.nn.Sequential(*(Linear.from_torch(kernels, layer, format) for layer in stock))
    for tokens in (1, 16, 512):
        x = torch.randn(tokens, size, dtype=torch.bfloat16)
        jobs = {name: partial(stack, x) for name, stack in stacks.items()}
        times = median_seconds(jobs, 1 if tokens > 100 else 4)
        cells = (
            f"{name} {1e3 * t / count:.3f} ms ({times['PyTorch BF16'] / t:.2f}x)" for name, t in times.items()
        )
        print(f"{size} x {size} layer, {tokens:>3} tokens: {', '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-t", "--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--size", type=int, default=2048, help="rows and columns of a layer")
    parser.add_argument("--layers", type=int, default=16, help="in a chain: enough not to fit in the cache")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    kernels = Kernels.load(build("native", FORMATS))
    with torch.inference_mode():
        print_call_costs(kernels, options.threads)
        print_layers(kernels, options.size, options.layers)


if __name__ == "__main__":
    main()

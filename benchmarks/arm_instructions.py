"""Instructions that a product executes on Arm, counted under qemu, for each 64 multiply-adds.

python benchmarks/arm_instructions.py neon --peer PROGRAM --llvm-mca llvm-mca

A peer is a static arm64 program that takes the arguments of repeat_product.c and does the same with its own
kernels. llvm-mca turns the executed instructions into cycles. That is a model of a core, and not a timing.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from rowloom.codegen import build
from rowloom.codegen.library.linking import zig
from rowloom.runtime.gguf.tensor_types import tensor_type

MULTIPLY_ADDS = 64 * 1024  # for each token
CORES = {"neon": "neoverse-n1", "neon-i8mm": "neoverse-v2"}
MODELLED = 40_000  # instructions from the middle of a longer trace


def output_of(*command: object, given: str | None = None) -> str:
    return subprocess.run(
        [*map(str, command)], input=given, capture_output=True, text=True, check=True
    ).stdout


def link_program(target: str, formats: str, folder: Path) -> Path:
    kernels, source = (
        build(target, formats, static=True, tuning=False),
        Path(__file__).with_name("repeat_product.c"),
    )
    options = ["-target", "aarch64-linux-gnu", "-O2", "-no-pie", f"-I{kernels}"]
    zig(["cc", *options, source.absolute(), kernels / "librowloom.a", "-o", "ours"], folder)
    return folder / "ours"


def one_product(program: Path, format: str, tokens: int, folder: Path) -> list[int]:
    """The addresses of the instructions that a second repeat adds to a run."""

    def trace(repeats: int) -> list[str]:
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-singlestep", "-d", "exec,nochain"]
        output_of(*emulator, "-D", folder / "trace", program, tensor_type(format).id, tokens, repeats)
        return re.findall(r"\[\w+/(\w+)/", (folder / "trace").read_text())

    once, twice = trace(1), trace(2)
    start = next(
        index for index, (first, second) in enumerate(zip(once, twice, strict=False)) if first != second
    )
    return [int(address, 16) for address in twice[start : start + len(twice) - len(once)]]


def disassembled(program: Path, addresses: list[int]) -> list[str]:
    listing = output_of("llvm-objdump", "-d", "--no-show-raw-insn", "--mattr=+dotprod,+i8mm,+bf16", program)
    text = {
        int(address, 16): line for address, line in re.findall(r"^ *(\w+): +\t(.*)", listing, re.MULTILINE)
    }
    return [text[address] for address in addresses if address in text]


def modelled_cycles(mca: str, core: str, instructions: list[str]) -> float:
    """For each instruction. The model follows no branch, and takes 100 cycles for a call, so none is kept."""
    first = max(0, len(instructions) - MODELLED) // 2
    lines = [re.sub(r"0x\w+ <.*", ".", line) for line in instructions[first : first + MODELLED]]
    source = "\n".join("nop" if line.startswith(("bl", "adr")) else line for line in lines)
    report = output_of(
        mca,
        "-mtriple=aarch64",
        f"-mcpu={core}",
        "-iterations=1",
        "-all-views=0",
        "-summary-view",
        given=source,
    )
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=CORES)
    parser.add_argument("--formats", default="Q4_0,Q8_0,Q4_K,Q6_K")
    parser.add_argument("--tokens", default="1,4,128")
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--llvm-mca", metavar="PATH")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        programs = [link_program(options.target, options.formats, folder), *filter(None, [options.peer])]
        for format in options.formats.split(","):
            for tokens in map(int, options.tokens.split(",")):
                traces = [one_product(program, format, tokens, folder) for program in programs]
                counts = [64 * len(trace) / (MULTIPLY_ADDS * tokens) for trace in traces]
                line = f"{format} at {tokens}: instructions {' / '.join(f'{n:.1f}' for n in counts)}"
                if options.llvm_mca:
                    cycles = [
                        count * modelled_cycles(options.llvm_mca, CORES[options.target], disassembled(*ran))
                        for count, *ran in zip(counts, programs, traces, strict=True)
                    ]
                    line += f", cycles {' / '.join(f'{n:.1f}' for n in cycles)}"
                print(line, flush=True)


if __name__ == "__main__":
    main()

"""Instruction counts of the default kernels' inner loops, read from their assembly. Nothing is run.

python benchmarks/inner_loops.py neon-i8mm Q4_0,Q4_K,BF16
"""

import argparse
import re
from dataclasses import dataclass

from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.layouts import layout_for
from rowloom.codegen.library.machine import find_platform
from rowloom.codegen.library.units import Unit, compile_units
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS, Target
from rowloom.schedules.tiles.settings import TileSettings

MULTIPLY = re.compile(r"sdot|smmla|bfdot|vpdpbusd|vpmaddubsw|vdpbf16ps")
MULTIPLY_FLOATS = re.compile(r"fmla|vfmadd")
VECTOR_ON_STACK = re.compile(r"\t[qdsv]\d.*\[(sp|x29)|[xyz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*[xyz]mm")


@dataclass(frozen=True)
class Loop:
    format: str
    kernel: str
    tokens: int
    rows: int
    multiply_adds: int  # of a weight and an activation, in one turn
    instructions: int
    multiplies: int  # the instructions that do those
    spills: int  # loads and stores of vector registers on the stack


def inner_loop(listing: str, multiply: re.Pattern[str]) -> list[str]:
    """The instructions of the shortest loop that multiplies."""
    lines = re.findall(r"^(?:\t[a-z{]|\.LBB).*", listing, re.MULTILINE)
    labels = {line.split(":")[0]: at for at, line in enumerate(lines) if line[0] == "."}
    loops = [
        [line for line in lines[labels.get(jump.split()[-1], at + 1) : at + 1] if line[0] == "\t"]
        for at, jump in enumerate(lines)
    ]
    return min((loop for loop in loops if any(map(multiply.search, loop))), key=len)


def measure(target: Target, formats: str | None) -> list[Loop]:
    """The panel kernel and each streaming kernel, for the layouts that these formats have once loaded."""
    wanted: list[tuple[str, str, Unit]] = []
    for stored in formats.upper().split(",") if formats else FORMATS:
        name = layout_for(target, stored, 64, 256)
        units = Contents(target, find_platform(None, [target]), [name], TileSettings()).units
        panels = [unit for unit in units if unit.function.endswith(":multiply_kernel")]
        streams = [unit for unit in dict.fromkeys(units) if unit.function.endswith(":stream_kernel")]
        wanted += [(name, "panel", panels[-1]), *((name, "stream", unit) for unit in streams)]
    compile_units((unit for _, _, unit in wanted), listings=True)
    loops = []
    for name, kernel, unit in wanted:
        if kernel == "panel":
            operands, tokens, vectors, steps = unit.arguments
            rows, columns = vectors * target.lanes, steps * operands.depth
        else:
            (_, tokens, rows), columns = unit.arguments, FORMATS[name].columns
        listing = unit.stem.with_suffix(".s").read_text()
        multiply = MULTIPLY if MULTIPLY.search(listing) else MULTIPLY_FLOATS
        body = inner_loop(listing, multiply)
        multiplies, spills = (sum(bool(p.search(line)) for line in body) for p in (multiply, VECTOR_ON_STACK))
        loops.append(Loop(name, kernel, tokens, rows, tokens * rows * columns, len(body), multiplies, spills))
    return loops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[name for name, target in TARGETS.items() if target.architecture])
    parser.add_argument("formats", nargs="?", help="separated by commas; all by default")
    parser.add_argument("--all-streams", action="store_true", help="also the kernels for several tokens")
    arguments = parser.parse_args()
    print("| Format | Kernel | Tokens x rows | Instructions | Per multiply | Per 64 multiply-adds | Spills |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for loop in measure(TARGETS[arguments.target], arguments.formats):
        if loop.kernel == "panel" or loop.tokens == 1 or arguments.all_streams:
            print(
                f"| {loop.format} | {loop.kernel} | {loop.tokens} x {loop.rows} | {loop.instructions} "
                f"| {loop.instructions / loop.multiplies:.2f} "
                f"| {64 * loop.instructions / loop.multiply_adds:.1f} | {loop.spills} |"
            )


if __name__ == "__main__":
    main()

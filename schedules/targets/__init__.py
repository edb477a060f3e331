"""Targets as data. Their primitives need TVM and are imported only when code is generated."""

import pkgutil
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rowloom.schedules.targets.portable import Portable


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str | None  # as in a triple; None runs anywhere
    lanes: int  # 32-bit lanes of a vector
    registers: int
    features: tuple[str, ...]  # LLVM's names
    lowering: str  # the class of its primitives, within this package
    cpu: str = "generic"  # whose instruction timings LLVM assumes
    tuning: tuple[str, ...] = ()  # corrections to those
    largest_unsigned_code: int = 255  # of weight bytes that the byte product takes as they are
    narrow_codes_are_faster: bool = False  # the byte product costs less for weights of few bits
    zips: bool = False  # the byte product takes two tokens and two steps at once: see `OperandLayout.zipped`

    @property
    def has_bf16_dot(self) -> bool:
        return any(feature.endswith("bf16") for feature in self.features)

    @property
    def memory_rows(self) -> int:
        """The rows that a layout in memory stores together. Two vectors of four share their activations."""
        return max(self.lanes, 8)

    def row_tile(self, *interleaves: int) -> int:
        """The fewest rows that are whole vectors and whole groups."""
        return max(self.lanes, *interleaves)

    @cached_property
    def primitives(self) -> "Portable":
        primitives: Portable = pkgutil.resolve_name(f"{__name__}.{self.lowering}")(self.lanes)
        return primitives

    def llvm_options(self, triple: str) -> dict[str, Any]:
        attributes = [*(f"+{feature}" for feature in self.features), *self.tuning]
        return {"kind": "llvm", "mtriple": triple, "mcpu": self.cpu, "mattr": attributes}


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd", "avx512vnni", *_AVX2)
_I8MM = ("i8mm", "bf16", "dotprod")
_WIDE = ("x86-64-v4", ("-prefer-256-bit", "+fast-dpwssd"))

# Within an architecture, the best comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512bf16", "x86_64", 16, 32, ("avx512bf16", "avx512vbmi", *_AVX512), "avx512:Bf16", *_WIDE),
        Target("avx512vnni", "x86_64", 16, 32, _AVX512, "avx512:Vnni", *_WIDE),
        Target("avxvnni", "x86_64", 8, 16, ("avxvnni", *_AVX2), "avx2:Vnni", "x86-64-v3", ("+fast-dpwssd",)),
        # vpmaddubsw saturates past two products of 128 and 127.
        Target("avx2", "x86_64", 8, 16, _AVX2, "avx2:Avx2", "x86-64-v3", (), 128, True),
        Target("neon-i8mm", "aarch64", 4, 32, _I8MM, "neon:I8mm", largest_unsigned_code=127, zips=True),
        Target("neon", "aarch64", 4, 32, ("dotprod",), "neon:Neon", largest_unsigned_code=127),
        Target("generic", None, 4, 16, (), "portable:Portable", largest_unsigned_code=127),
    )
}

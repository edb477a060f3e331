"""Building blocks for straight-line vector code in TIR."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from tvm import ir, te, tirx

Expr = Any  # TVM's expressions carry no static types
Let = Callable[[Expr], Expr]

SHIMS: dict[str, str] = {}


class Statements:
    """A list of statements under construction. `let` names a value, so that it is computed once."""

    def __init__(self) -> None:
        self.pending: list[Any] = []

    def let(self, value: Expr) -> Expr:
        if isinstance(value, ir.TensorLoad) and value.source.name == "v":
            return value
        # Not a Bind: TVM's analyser would expand every name into a tree, in time that grows exponentially.
        cell = tirx.decl_buffer((1,), value.ty.dtype, "v", scope="local", layout=None)
        self.pending += [tirx.AllocBuffer(cell), tirx.BufferStore(cell, value, [constant(0)])]
        return tirx.BufferLoad(cell, [constant(0)])

    def take(self, *last: Any) -> Any:
        """Everything so far, then `last`, as one statement."""
        body, self.pending = [*self.pending, *last], []
        return tirx.SeqStmt(body) if len(body) > 1 else body[0]


def _expression(value: Expr) -> Expr:
    return value.asobject() if isinstance(value, te.TensorSlice) else value


def lanes_of(value: Expr) -> int:
    return int(_expression(value).ty.dtype.lanes)


def typed(element: str, lanes: int) -> str:
    return f"{element}x{lanes}" if lanes > 1 else element


def view_as(element: str, value: Expr) -> Expr:
    """The same bits as a vector of another element type."""
    value = _expression(value)
    dtype = value.ty.dtype
    return tirx.reinterpret(
        typed(element, dtype.bits * dtype.lanes // (8 * np.dtype(element).itemsize)), value
    )


def convert(element: str, value: Expr) -> Expr:
    return value.astype(typed(element, lanes_of(value)))


@cache
def constant(value: int, element: str = "int32", lanes: int = 1) -> Expr:
    """An integer in every lane, wrapped into the element's range."""
    scalar = tirx.IntImm(element, int(np.array(value, np.int64).astype(element)))
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def shuffle(vectors: Sequence[Expr], indices: Sequence[int]) -> Expr:
    """Pick lanes from the concatenation of `vectors`."""
    return tirx.Shuffle(list(vectors), [constant(index) for index in indices])


def concatenate(vectors: Sequence[Expr]) -> Expr:
    return shuffle(vectors, range(sum(map(lanes_of, vectors)))) if len(vectors) > 1 else vectors[0]


def zipped(first: Expr, second: Expr) -> list[Expr]:
    """Two vectors that take a lane from each side in turn."""
    lanes = lanes_of(first)
    picks = [side + lane for lane in range(lanes) for side in (0, lanes)]
    return [shuffle([first, second], half) for half in (picks[:lanes], picks[lanes:])]


def unzipped(first: Expr, second: Expr) -> list[Expr]:
    return [shuffle([first, second], range(side, 2 * lanes_of(first), 2)) for side in (0, 1)]


@cache
def byte_pattern(pattern: bytes, size: int) -> Expr:
    """A vector of `size` bytes that repeats `pattern`."""
    words = np.frombuffer((pattern * size)[:size], "<i4")
    return view_as("uint8", concatenate([constant(int(word)) for word in words]))


def shift_right(words: Expr, count: int) -> Expr:
    """A logical shift of 32-bit lanes; to the left if `count` is negative."""
    if count <= 0:
        return words << -count if count else words
    return view_as("int32", view_as("uint32", words) >> count)


def nearest_integer(value: Expr) -> Expr:
    """For magnitudes under 2 ** 22, with ties to even: the sum has no bits left for a fraction."""
    return view_as("int32", view_as("uint32", value + 1.5 * 2**23) - constant(0x4B400000, "uint32"))


def llvm(dtype: str, intrinsic: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{intrinsic}", *operands)


def shim(dtype: str, name: str, source: str, *operands: Expr, pure: bool = True) -> Expr:
    """Call a function in LLVM IR, for what TIR cannot say. It is always inlined."""
    SHIMS[name] = source
    return (tirx.call_pure_extern if pure else tirx.call_extern)(dtype, name, *operands)

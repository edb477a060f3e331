"""A stored number of each row, as a vector of floats."""

import numpy as np
from tvm import tirx

from rowloom.schedules.decode.moves import Mover
from rowloom.schedules.formats.notation import ZERO, Bits
from rowloom.schedules.tir.vectors import Expr, constant, convert, view_as

E4M3_NAN = 0x7F


def as_float(mover: Mover, place: Bits) -> Expr:
    return mover.let(_float(mover, place) if place.is_float else convert("float32", _integer(mover, place)))


def _at_top(mover: Mover, place: Bits, clean: bool = True) -> Expr:
    return mover.lane((ZERO,) * (32 - len(place.bits)) + place.bits, clean)


def _integer(mover: Mover, place: Bits) -> Expr:
    if place.table:
        table = np.array(place.table, np.int8).tobytes()
        index = mover.lane((ZERO,) * 24 + place.bits)
        entries = mover.primitives.look_up(mover.let, table, view_as("uint8", index))
        return view_as("int32", entries) >> 24
    if place.is_signed:
        return _at_top(mover, place, clean=False) >> 32 - len(place.bits)
    return mover.lane(place.bits)


def _float(mover: Mover, place: Bits) -> Expr:
    if place.kind == "f16":
        return mover.primitives.half_to_float(mover.let(mover.halves(place.bits)))
    if place.kind == "e8":
        power = mover.lane(place.bits)
        return view_as("float32", tirx.Select(power < 2, (power + 1) << 21, (power - 1) << 23))
    if place.kind in ("e4m3", "ue4m3"):
        return view_as("float32", _e4m3(mover, place))
    return view_as("float32", _at_top(mover, place))


def _e4m3(mover: Mover, place: Bits) -> Expr:
    """As the bits of a float32. No step has a subnormal operand, which some CPUs are very slow with."""
    lanes = mover.primitives.lanes
    fields = mover.lane((ZERO,) * 20 + place.bits[:7])  # exponent and mantissa, where a float32 has them
    normal = mover.let(view_as("float32", fields + (120 << 23)))
    # With an exponent of zero there is no leading one. Only then is the second of these the smaller.
    subnormal = normal * 2.0 - 2.0**-6
    magnitude = tirx.min(view_as("int32", normal), view_as("int32", subnormal))
    if place.kind == "ue4m3":
        is_nan = tirx.EQ(mover.lane((ZERO,) * 20 + place.bits), constant(E4M3_NAN << 20, "int32", lanes))
        return tirx.Select(is_nan, constant(0, "int32", lanes), magnitude)
    is_nan = tirx.EQ(fields, constant(E4M3_NAN << 20, "int32", lanes))
    sign = mover.lane((ZERO,) * 31 + place.bits[7:])
    return tirx.Select(is_nan, constant(0x7FC00000, "int32", lanes), magnitude | sign)

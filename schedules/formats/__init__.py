"""Weight formats as data, and the notation that describes them. Only `definition` needs TVM."""

from rowloom.schedules.formats.description import UNIT, Format, Scheme, Trellis
from rowloom.schedules.formats.notation import (
    FormatError,
    bits,
    chain_sign,
    gray,
    join,
    look_up,
    nib32,
    nib64,
    nib_r4,
    nib_r8,
    parity_sign,
    plane,
    seq,
    signed,
    times,
    two128,
    two_r4,
)
from rowloom.schedules.formats.registry import FORMATS

__all__ = [
    "FORMATS",
    "UNIT",
    "Format",
    "FormatError",
    "Scheme",
    "Trellis",
    "bits",
    "chain_sign",
    "gray",
    "join",
    "look_up",
    "nib32",
    "nib64",
    "nib_r4",
    "nib_r8",
    "parity_sign",
    "plane",
    "seq",
    "signed",
    "times",
    "two128",
    "two_r4",
]

"""Quantisers for formats that the package has never seen."""

import numpy as np
import pytest

from quantizing import WEIGHTS, decode, encode, error
from random_formats import RandomFormat
from rowloom.codegen.files.quantizers import Quantizers
from rowloom.codegen.files.writable import writable_type
from rowloom.codegen.library.user_formats import define, forget_format
from rowloom.runtime.errors import RowloomError
from rowloom.schedules.formats import Format, Scheme, bits, gray, look_up, seq

T3 = np.array([0, 1, 2, 3, 5, 7, 9, 12])


def four_bits(name, scheme, fields, columns=32, **places):
    places.setdefault("q", lambda Q, k: seq(Q, k, 4))
    fields += f"{'' if fields.endswith(';') else ','} Q u8[{columns // 2}]"
    return Format(name, scheme, fields, 1, columns, type_id=next(TYPE_IDS), **places)


d, centred, unsigned = (lambda D: D[0]), (lambda q: q - 8), (lambda q: q)
TYPE_IDS = iter(range(600, 700))
# Each with the error that it may have, as a multiple of Q4_0's.
KINDS = [
    (four_bits("MID_RISE", Scheme(unsigned, bias=lambda d: -7.5 * d), "D bf16[1]", d=d), 1.08),
    (
        four_bits("ZERO_POINT", Scheme(unsigned, bias=lambda d, z: -d * z), "D f16[1], Z u8[1]", d=d,
                  z=lambda Z: bits(Z[0], 2, 4)),
        0.97,
    ),
    (
        four_bits("ONE_FLOAT", Scheme(unsigned, lambda d, s: d * s, lambda d, m: -4 * d * m),
                  "D f16[1], S u8[4], M u8[4]", 128, d=d, s=lambda S, b: S[b], m=lambda M, b: M[b]),
        0.9,
    ),
    (
        four_bits("ROW_BIAS", Scheme(centred, bias=lambda m: m), "M f32[1]; D f16[1]", d=d, m=lambda M: M[0]),
        1.03,
    ),
    (
        four_bits("SMALL_FLOATS", Scheme(centred, lambda d, s: d * s), "D f32[1]; S e4m3[2]", d=d,
                  s=lambda S, h: S[h]),
        0.95,
    ),
    (
        four_bits("EXPONENT", Scheme(centred, lambda d, s: d * s), "D e8[1], S u8[1]", 64, d=d,
                  s=lambda S, b: look_up(range(1, 48, 3), seq(S, b, 4))),
        1.25,
    ),
    (
        four_bits("TWO_FLOATS", Scheme(centred, lambda d, e: d * e / 3), "D f32[1]; E f16[1]", d=d,
                  e=lambda E: E[0]),
        1.01,
    ),
    (four_bits("GRAY", Scheme(centred), "D f16[1]", d=d, q=lambda Q, k: gray(seq(Q, k, 4))), 1.01),
    (
        four_bits("SIGN_BIT", Scheme(lambda q, n: T3[q] * (1 - 2 * n)), "D f16[1]", d=d,
                  q=lambda Q, k: bits(seq(Q, k, 4), 0, 3), n=lambda Q, k: bits(seq(Q, k, 4), 3, 1)),
        1.03,
    ),
    (
        four_bits("FINE_FLAG", Scheme(lambda q, x: 2 * q - 16 + x), "D f16[1], X u8[1]", d=d,
                  x=lambda X, k: seq(X, k // 4, 1)),
        0.9,
    ),
]  # fmt: skip
DRAWN = [RandomFormat(seed) for seed in range(8)]


@pytest.fixture(scope="module")
def quantizers():
    names = define([*(format for format, _ in KINDS), *(drawn.format for drawn in DRAWN)])
    yield Quantizers(("F32", name, False) for name in ("Q4_0", *names))
    for name in names:
        forget_format(name)


@pytest.mark.parametrize("format, allowed", KINDS, ids=str)
def test_each_kind_of_scale_and_bias_is_put_to_use(quantizers, format, allowed):
    assert writable_type(format.name).definition
    ours, usual = (error(decode(encode(quantizers, WEIGHTS, name))) for name in (format.name, "Q4_0"))
    assert ours < allowed * usual


@pytest.mark.parametrize("drawn", DRAWN, ids=lambda drawn: drawn.format.name)
def test_a_random_format_is_packed_as_its_own_reader_expects(quantizers, drawn):
    """Against rounding each block, or each row with a header, at the best of many positive scales."""
    format = drawn.format
    values = WEIGHTS.reshape(32, 768)
    decoded = drawn.dequantize(encode(quantizers, values, format.name).data, *values.shape)

    runs = values.reshape(-1, 768 if drawn.in_header else format.columns, 1)
    levels = drawn.levels - (drawn.biased and "S" not in drawn.packings) / 4
    unit = np.abs(runs).max(1, keepdims=True) / np.abs(levels).max()
    errors = [np.square(runs - unit * times * levels).min(2).mean(1) for times in (0.5, 0.75, 1, 1.5)]
    assert error(decoded, values) < 1.1 * np.sqrt(np.min(errors, 0).mean())


@pytest.mark.parametrize(
    "scheme, places, cause",
    [
        (Scheme(centred, lambda d, s: d + s), {"s": lambda S: S[0]}, "its scale is no product"),
        (Scheme(centred, lambda d: d * d), {}, "its scale is no product"),
        (Scheme(unsigned, bias=lambda d: d * d), {}, "its bias does not grow with d"),
        (
            Scheme(centred, lambda d, s, u: d * s * u),
            {"s": lambda S: S[0], "u": lambda S, h: seq(S, 2 + h, 4)},
            "its scale has 3 levels",
        ),
    ],
)
def test_names_what_it_cannot_search(scheme, places, cause):
    [name] = define([four_bits("ODD", scheme, "D f16[1], S u8[2]", d=d, **places)])
    try:
        with pytest.raises(RowloomError, match=f"cannot quantize to ODD, since {cause}"):
            writable_type("odd")
    finally:
        forget_format(name)

"""Blocks of 256 whose runs of 16 or 32 have a small integer scale `s`, and perhaps a minimum `m`."""

from dataclasses import replace

from rowloom.schedules.formats.description import Format, Scheme
from rowloom.schedules.formats.notation import bits, nib64, nib_r4, plane, two128, two_r4
from rowloom.schedules.formats.plain import ROW_SCALE

TWO = Scheme(lambda q: q, lambda d, s: d*s, bias=lambda dm, m: dm * -1 * m, coarsest_run=256)
Q2_K = Format(
    "Q2_K", TWO, "S u8[16], Q u8[64], D f16[1], DM f16[1]", 1, 256, **ROW_SCALE,
    dm=lambda DM, r: DM[r],
    s=lambda S, h: bits(S[h], 0, 4),
    m=lambda S, h: bits(S[h], 4, 4),
    q=lambda Q: two128(Q),
)
ROW_SCALES = Q2_K.like("d", "dm")
Q2_K_R4 = Format(
    "Q2_K_R4", TWO, "D f16[4], DM f16[4], S u8[64], Q u8[256]", 4, 256, **ROW_SCALES,
    s=lambda S, h, r: bits(S[4*h + r], 0, 4),
    m=lambda S, h, r: bits(S[4*h + r], 4, 4),
    q=lambda Q: two_r4(Q),
)

THREE = Scheme(lambda q: q - 4, lambda d, s: d * (s - 32), coarsest_run=256)
Q3_K = Format(
    "Q3_K", THREE, "QH u8[32], Q u8[64], S u8[8], SH u8[4], D f16[1]", 1, 256, **ROW_SCALE,
    s=lambda S, SH, h: plane(S, h, 4) + 16*plane(SH, h, 2),
    q=lambda Q, QH, k: two128(Q) + 4*plane(QH, k, 1),
)
Q3_K_R4 = Format(
    "Q3_K_R4", THREE, "D f16[4], SH u8[16], S u8[32], QH u8[128], Q u8[256]", 4, 256, **ROW_SCALE,
    s=lambda S, SH, h, r: plane(S, 4*h + r, 4) + 16*plane(SH, 4*h + r, 2),
    q=lambda Q, QH, b, t, p: two_r4(Q) + 4*bits(QH[16*b + p], t, 1),
)

FOUR = replace(TWO, coarsest_run=128)
Q4_K = Format(
    "Q4_K", FOUR, "D f16[1], DM f16[1], S u8[12], Q u8[128]", 1, 256, **ROW_SCALES,
    s=lambda S, b: bits(S[b], 0, 6) if b < 4 else bits(S[b+4], 0, 4) + 16*bits(S[b-4], 6, 2),
    m=lambda S, b: bits(S[b+4], 0, 6) if b < 4 else bits(S[b+4], 4, 4) + 16*bits(S[b], 6, 2),
    q=lambda Q: nib64(Q),
)
Q4_K_R4 = Format(
    "Q4_K_R4", FOUR, "D f16[4], DM f16[4], SH u8[16], S u8[32], Q u8[512]", 4, 256, **ROW_SCALES,
    s=lambda S, SH, b, r: bits(S[4*b + r], 0, 4) + 16*bits(SH[4*(b%4) + r], 4*(b//4), 2),
    m=lambda S, SH, b, r: bits(S[4*b + r], 4, 4) + 16*bits(SH[4*(b%4) + r], 4*(b//4) + 2, 2),
    q=lambda Q: nib_r4(Q),
)

FIVE = replace(TWO, coarsest_run=64)
Q5_K = Format(
    "Q5_K", FIVE, "D f16[1], DM f16[1], S u8[12], QH u8[32], Q u8[128]", 1, 256,
    **Q4_K.like("d", "dm", "s", "m"),
    q=lambda Q, QH, k: nib64(Q) + 16*plane(QH, k, 1),
)
Q5_K_R4 = Format(
    "Q5_K_R4", FIVE, "D f16[4], DM f16[4], SH u8[16], S u8[32], QH u8[128], Q u8[512]", 4, 256,
    **Q4_K_R4.like("d", "dm", "s", "m"),
    q=lambda Q, QH, b, t, p: nib_r4(Q) + 16*bits(QH[16*b + p], 4*(t//4) + 2*(t%2) + t//2%2, 1),
)

SIX = Scheme(lambda q: q - 32, lambda d, s: d*s, coarsest_run=32)
Q6_K = Format(
    "Q6_K", SIX, "Q u8[128], QH u8[64], S i8[16], D f16[1]", 1, 256, **ROW_SCALE,
    s=lambda S, h: S[h],
    q=lambda Q, QH, k: bits(Q[64*(k//128) + k%64], 4*(k//64%2), 4) + 16*two128(QH),
)
Q6_K_R4 = Format(
    "Q6_K_R4", SIX, "D f16[4], S i8[64], QH u8[256], Q u8[512]", 4, 256, **ROW_SCALE,
    s=lambda S, h, r: S[4*h + r],
    q=lambda Q, QH, b, t, p: nib_r4(Q) + 16*bits(QH[32*b + 16*(t//4) + p], 4*(t%2) + 2*(t//2%2), 2),
)

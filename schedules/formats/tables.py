"""Formats whose codes index a small table. The flag `x` shifts the whole table by a constant."""

import numpy as np

from rowloom.schedules.formats.description import Format, Scheme
from rowloom.schedules.formats.k_quants import Q3_K, Q3_K_R4, Q5_K, Q6_K
from rowloom.schedules.formats.notation import (
    bits,
    gray,
    join,
    nib32,
    nib64,
    nib_r4,
    plane,
    seq,
    two128,
    two_r4,
)
from rowloom.schedules.formats.plain import Q4_0, Q4_0_R8, ROW_SCALE

T2 = np.array([-31, -13, 1, 17])
T3 = np.array([-63, -40, -23, -10, 1, 13, 28, 47])
T4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
T5 = np.array([
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
    -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
])
T6 = np.array([
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
    -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
    -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
    47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
])
TFP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])

FP4 = Scheme(lambda q: TFP4[q], coarsest_run=128)
MXFP4 = Format("MXFP4", FP4, "D e8[1], Q u8[16]", **Q4_0.places)
MXFP4_R8 = Format("MXFP4_R8", FP4, "D e8[8], Q u8[128]", 8, **Q4_0_R8.places)
NVFP4 = Format(
    "NVFP4", Scheme(lambda q: TFP4[q], lambda d: d/2, coarsest_run=128), "D ue4m3[4], Q u8[32]", 1, 64,
    d=lambda D, h: D[h],
    q=lambda Q, k, h, o: bits(Q[8*h + k%8], 4*(o%2), 4),
)

FOUR_NL = Scheme(lambda q: T4[q], coarsest_run=128)
IQ4_NL = Format("IQ4_NL", FOUR_NL, "D f16[1], Q u8[16]", **Q4_0.places)
IQ4_NL_R4 = Format("IQ4_NL_R4", FOUR_NL, "D f16[4], Q u8[64]", 4, **ROW_SCALE, q=lambda Q: nib_r4(Q))

FOUR_XS = Scheme(lambda q: T4[q], lambda d, s: d * (s - 32), coarsest_run=128)
IQ4_XS = Format(
    "IQ4_XS", FOUR_XS, "D f16[1], SH u8[2], S u8[4], Q u8[128]", 1, 256, **Q4_0.places,
    s=lambda S, SH, b: seq(S, b, 4) + 16*seq(SH, b, 2),
)
IQ4_XS_R8 = Format(
    "IQ4_XS_R8", FOUR_XS, "D f16[8], SH u8[16], S u8[32], Q u8[1024]", 8, 256, **ROW_SCALE,
    s=lambda S, SH, b, r: plane(S, 8*b + r, 4) + 16*plane(SH, 8*b + r, 2),
    q=lambda Q, b, t, p: bits(Q[128*b + 32*(t//2) + p], 4*(t%2), 4),
)

TWO = Scheme(lambda q, x: T2[q] + 5*x, lambda d, s: d * (s - 8), coarsest_run=256)
IQ2_K = Format(
    "IQ2_K", TWO, "D f16[1], X u8[2], S u8[8], Q u8[64]", 1, 256, **ROW_SCALE,
    x=lambda X, h: seq(X, h, 1),
    s=lambda S, h: seq(S, h, 4),
    q=lambda Q: two128(Q),
)
IQ2_K_R4 = Format(
    "IQ2_K_R4", TWO, "D f16[4], X u8[8], S u8[32], Q u8[256]", 4, 256, **ROW_SCALE,
    x=lambda X, h, r: plane(X, 4*h + r, 1),
    s=lambda S, h, r: plane(S, 4*h + r, 4),
    q=lambda Q: two_r4(Q),
)

THREE = Scheme(lambda q, x: T3[q] + 4*x, lambda d, s, n: d * (2*s + 1) * (1 - 2*n), coarsest_run=256)
IQ3_K = Format(
    "IQ3_K", THREE, "D f16[1], X u8[2], N u8[2], S u8[8], Q u8[64], QH u8[32]", 1, 256,
    **IQ2_K.like("d", "x", "s"), **Q3_K.like("q"),
    n=lambda N, h: seq(N, h, 1),
)
IQ3_K_R4 = Format(
    "IQ3_K_R4", THREE, "D f16[4], X u8[8], N u8[8], S u8[32], Q u8[256], QH u8[128]", 4, 256,
    **IQ2_K_R4.like("d", "x", "s"), **Q3_K_R4.like("q"),
    n=lambda N, h, r: plane(N, 4*h + r, 1),
)

FOUR = Scheme(lambda q, x: T4[q] + 4*x, lambda d, s: d * (s - 32), coarsest_run=128)
IQ4_K = Format(
    "IQ4_K", FOUR, "D f16[1], X u8[2], SH u8[4], S u8[8], Q u8[128]", 1, 256,
    **Q4_0.places, **IQ2_K.like("x"),
    s=lambda S, SH, h: seq(S, h, 4) + 16*seq(SH, h, 2),
)
IQ4_K_R4 = Format(
    "IQ4_K_R4", FOUR, "D f16[4], X u8[8], SH u8[16], S u8[32], Q u8[512]", 4, 256,
    **IQ4_NL_R4.places, **IQ2_K_R4.like("x"), **Q3_K_R4.like("s"),
)

FIVE = Scheme(lambda q, x: T5[q] + 2*x, lambda d, s: d * (s - 32), coarsest_run=64)
IQ5_K = Format(
    "IQ5_K", FIVE, "D f16[1], X u8[2], SH u8[4], S u8[8], Q u8[128], QH u8[32]", 1, 256,
    **IQ4_K.like("d", "x", "s"), **Q5_K.like("q"),
)
IQ5_K_R4 = Format(
    "IQ5_K_R4", FIVE, "D f16[4], X u8[8], SH u8[16], S u8[32], Q u8[512], QH u8[128]", 4, 256,
    **IQ4_K_R4.like("d", "x", "s"),
    q=lambda Q, QH, b, t, p: nib_r4(Q) + 16*bits(QH[16*b + p], t//2 + 4*(t%2), 1),
)

IQ6_K = Format(
    "IQ6_K", Scheme(lambda q, x: T6[q] + x, lambda d, s: d*s, coarsest_run=32),
    "D f16[1], X u8[2], S i8[16], Q u8[128], QH u8[64]", 1, 256, **IQ2_K.like("d", "x"), **Q6_K.like("s"),
    q=lambda Q, QH: nib64(Q) + 16*two128(QH),
)

FOUR_KS = Scheme(lambda q, x: T4[q] + 4*x, lambda d, s: d * (2*s - 127), coarsest_run=128)
IQ4_KS = Format(
    "IQ4_KS", FOUR_KS, "D f32[1]; S u8[8], Q u8[128]", 1, 256, **ROW_SCALE,
    x=lambda S, b: bits(S[b], 0, 1),
    s=lambda S, b: bits(S[b], 1, 7),
    q=lambda Q: nib32(Q),
)
IQ4_KS_R4 = Format(
    "IQ4_KS_R4", FOUR_KS, "D f32[4]; S u8[32], Q u8[512]", 4, 256, **ROW_SCALE,
    x=lambda S, b, r: bits(S[4*b + r], 0, 1),
    s=lambda S, b, r: bits(S[4*b + r], 1, 7),
    q=lambda Q: nib_r4(Q),
)
# The lowest bits of eight words are a byte like IQ4_KS's S. Their other bits hold the codes, as a Gray code.
IQ4_KSS = Format(
    "IQ4_KSS", FOUR_KS, "D f32[1]; A u16[64]", 1, 256, **ROW_SCALE,
    x=lambda A, b: bits(A[8*b], 0, 1),
    s=lambda A, b: join(*(bits(A[8*b + j], 0, 1) for j in range(1, 8))),
    q=lambda A, k, b, h: bits(gray(2*bits(A[8*b + k%16//2], 1, 15)), 8*(k%2) + 4*(h%2), 4),
)

IQ2_KS = Format(
    "IQ2_KS", Scheme(lambda q, x: T2[q] + 5*x, lambda d, s: d * (s - 16), coarsest_run=256),
    "D f16[1]; X u8[1], SH u8[1], S u8[4], Q u8[64]", 1, 256, **IQ2_K.like("d", "q"),
    x=lambda X, b: seq(X, b, 1),
    s=lambda S, SH, b: seq(S, b, 4) + 16*seq(SH, b, 1),
)
IQ3_KS = Format(
    "IQ3_KS", Scheme(lambda q, x: T3[q] + 4*x, lambda d, s: d * (s - 16), coarsest_run=256),
    "D f16[1]; SH u8[1], X u8[1], S u8[4], Q u8[64], QH u8[32]", 1, 256,
    **IQ2_KS.like("d", "x"), **IQ3_K.like("q"),
    s=lambda S, SH, b: plane(S, b, 4) + 16*seq(SH, b, 1),
)

FIVE_KS = Scheme(lambda q, x: T5[q] + 2*x, lambda d, s: d * (2*s - 127), coarsest_run=64)
IQ5_KS = Format(
    "IQ5_KS", FIVE_KS, "D f32[1]; S u8[8], Q u8[128], QH u8[32]", 1, 256,
    **IQ4_KS.like("d", "x", "s"), **IQ5_K.like("q"),
)
IQ5_KS_R4 = Format(
    "IQ5_KS_R4", FIVE_KS, "D f32[4]; S u8[32], Q u8[512], QH u8[128]", 4, 256,
    **IQ4_KS_R4.like("d", "x", "s"), **IQ5_K_R4.like("q"),
)

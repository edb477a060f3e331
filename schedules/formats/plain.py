"""Floats, and integers with one scale for a block or a row."""

from rowloom.schedules.formats.description import Format, Scheme
from rowloom.schedules.formats.notation import bits, nib32, nib_r4, nib_r8, plane, seq, times, two128, two_r4

FLOAT = Scheme()
F32 = Format("F32", FLOAT, "V f32[32]", v=lambda V, k: V[k])
F16 = Format("F16", FLOAT, "V f16[32]", **F32.places)
BF16 = Format("BF16", FLOAT, "V bf16[32]", **F32.places)
F8_E4M3 = Format("F8_E4M3", FLOAT, "V e4m3[32]", **F32.places)
BF16_R16 = Format("BF16_R16", FLOAT, "V bf16[512]", 16, v=lambda V, r, k: V[32*(k//2) + 2*r + k%2])

BYTE = Scheme(lambda q: q, coarsest_run=32)
Q8_0 = Format("Q8_0", BYTE, "D f16[1], Q i8[32]", d=lambda D, r: D[r], q=lambda Q, k: Q[k])
ROW_SCALE = Q8_0.like("d")
Q8_0_R8 = Format("Q8_0_R8", BYTE, "D f16[8], Q i8[256]", 8, **ROW_SCALE, q=lambda Q, k, p: Q[32*(k//4) + p])

COARSE_BYTE = Scheme(lambda q: q, coarsest_run=256)
Q8_K = Format("Q8_K", COARSE_BYTE, "D f32[1], TOTAL f32[1], Q i8[256], SUMS i16[16]", 1, 256, **Q8_0.places)
Q8_K_R8 = Format("Q8_K_R8", COARSE_BYTE, "D f16[8], Q i8[2048]", 8, 256, **Q8_0_R8.places)
Q8_K_R16 = Format(
    "Q8_K_R16", Scheme(lambda q: q - 128, coarsest_run=256), "D f16[16], Q u8[4096]", 16, 256,
    **ROW_SCALE, q=lambda Q, k, p: Q[64*(k//4) + p],
)
Q8_KV = Format("Q8_KV", COARSE_BYTE, "D f32[1], SUM i32[1]; Q i8[32]", **Q8_0.places)
Q8_KV_R8 = Format("Q8_KV_R8", COARSE_BYTE, "D f32[8]; Q i8[256]", 8, **Q8_0_R8.places)

SIX = Scheme(lambda q: q - 32, coarsest_run=32)
Q6_0 = Format(
    "Q6_0", SIX, "D f16[1], QH u8[8], Q u8[16]", **ROW_SCALE,
    q=lambda Q, QH, k, o, h: nib32(Q) + 16*bits(QH[k%8], 4*(o%2) + 2*h, 2),
)
Q6_0_R4 = Format(
    "Q6_0_R4", SIX, "D f16[4], QH u8[32], Q u8[64]", 4, **ROW_SCALE,
    q=lambda Q, QH: nib_r4(Q) + 16*two_r4(QH),
)

FIVE = Scheme(lambda q: q - 16, coarsest_run=64)
Q5_0 = Format(
    "Q5_0", FIVE, "D f16[1], QH u8[4], Q u8[16]", **ROW_SCALE,
    q=lambda Q, QH, k: nib32(Q) + 16*seq(QH, k, 1),
)
Q5_0_R4 = Format(
    "Q5_0_R4", FIVE, "D f16[4], QH u8[16], Q u8[64]", 4, **ROW_SCALE,
    q=lambda Q, QH, t, p: nib_r4(Q) + 16*bits(QH[p], t//4 + 2*(t%4), 1),
)
Q5_1 = Format(
    "Q5_1", Scheme(lambda q: q, bias=lambda m: m, coarsest_run=64), "D f16[1], M f16[1], QH u8[4], Q u8[16]",
    **Q5_0.places, m=lambda M: M[0],
)

FOUR = Scheme(lambda q: q - 8, coarsest_run=128)
Q4_0 = Format("Q4_0", FOUR, "D f16[1], Q u8[16]", **ROW_SCALE, q=lambda Q: nib32(Q))
Q4_0_R8 = Format("Q4_0_R8", FOUR, "D f16[8], Q u8[128]", 8, **ROW_SCALE, q=lambda Q: nib_r8(Q))
Q4_1 = Format(
    "Q4_1", Scheme(lambda q: q, bias=lambda m: m, coarsest_run=128), "D f16[1], M f16[1], Q u8[16]",
    **Q4_0.places, m=lambda M: M[0],
)

TERNARY = Scheme(lambda q: q - 1, coarsest_run=256)
Q2_0 = Format("Q2_0", TERNARY, "D f16[1], Q u8[16]", 1, 64, **ROW_SCALE, q=lambda Q, k: seq(Q, k, 2))
IQ2_BN = Format("IQ2_BN", TERNARY, "D f32[1]; Q u8[16]", 1, 64, **ROW_SCALE, q=lambda Q, k: plane(Q, k, 2))
IQ2_BN_R4 = Format("IQ2_BN_R4", TERNARY, "D f32[4]; Q u8[64]", 4, 64, **ROW_SCALE, q=lambda Q: two_r4(Q))
TQ2_0 = Format("TQ2_0", TERNARY, "Q u8[64], D f16[1]", 1, 256, **ROW_SCALE, q=lambda Q: two128(Q))

# A byte is a base-3 fraction: multiplying by 3 ** n brings digit n to the top.
BASE_3 = Scheme(lambda q: 3*q // 256 - 1, coarsest_run=256)
IQ1_BN = Format(
    "IQ1_BN", BASE_3, "D f16[1]; Q u8[12], QX u8[1]", 1, 64, **ROW_SCALE,
    q=lambda Q, QX, k, h: times(Q[3*h + k%16//5], 3**(4 - k%16%5)) if k%16 < 15 else times(QX[0], 3**(4 - h)),
)
TQ1_0 = Format(
    "TQ1_0", BASE_3, "QA u8[32], QB u8[16], QC u8[4], D f16[1]", 1, 256, **ROW_SCALE,
    q=lambda QA, QB, QC, k, b, h: (
        times(QA[k%32], 3**b) if k < 160 else
        times(QB[k%16], 3**(h - 10)) if k < 240 else
        times(QC[k%4], 3**(k//4 - 60))
    ),
)

BINARY = Scheme(lambda q: 2*q - 1, coarsest_run=256)
Q1_0 = Format("Q1_0", BINARY, "D f16[1], Q u8[16]", 1, 128, **ROW_SCALE, q=lambda Q, k: seq(Q, k, 1))

"""Formats in which `g` picks a grid row for 8, 4 or 2 columns, and `n` is a sign."""

from dataclasses import replace

from rowloom.schedules.formats.description import Format, Scheme
from rowloom.schedules.formats.notation import bits, chain_sign, join, parity_sign, plane, seq
from rowloom.schedules.formats.plain import ROW_SCALE
from rowloom.schedules.formats.tables import T3

TWO = Scheme(lambda g, n: g * (1 - 2*n), lambda d, s: d/8 * (2*s + 1), grid="IQ2_XXS", coarsest_run=256)
IQ2_XXS = Format(
    "IQ2_XXS", TWO, "D f16[1], A u32[16]", 1, 256, **ROW_SCALE,
    g=lambda A, b, o: bits(A[2*b], 8*(o%4), 8),
    s=lambda A, b: bits(A[2*b + 1], 28, 4),
    n=lambda A, b, o, k: parity_sign(bits(A[2*b + 1], 7*(o%4), 7), k),
)
IQ2_XXS_R4 = Format(
    "IQ2_XXS_R4", TWO, "D f16[4], A u8[128], G u8[128]", 4, 256, **ROW_SCALE,
    g=lambda G, b, r, o: G[16*b + 4*r + o%4],
    s=lambda A, b, r: join(*(bits(A[16*b + 4*r + j], 0, 1) for j in range(4))),
    n=lambda A, b, r, o, k: chain_sign(bits(A[16*b + 4*r + o%4], 1, 7), k),
)

TWO_XS = replace(TWO, grid="IQ2_XS")
IQ2_XS = Format(
    "IQ2_XS", TWO_XS, "D f16[1], A u16[32], S u8[8]", 1, 256, **ROW_SCALE,
    g=lambda A, o: bits(A[o], 0, 9),
    s=lambda S, h: seq(S, h, 4),
    n=lambda A, o, k: parity_sign(bits(A[o], 9, 7), k),
)
IQ2_XS_R4 = Format(
    "IQ2_XS_R4", TWO_XS, "D f16[4], A u16[128], S u8[32]", 4, 256, **ROW_SCALE,
    g=lambda A, b, r, o: bits(A[16*b + 4*r + o%4], 0, 9),
    s=lambda S, b, r, h: bits(S[4*b + r], 4*(h%2), 4),
    n=lambda A, b, r, o, k: chain_sign(bits(A[16*b + 4*r + o%4], 9, 7), k),
)

TWO_S = replace(TWO, grid="IQ2_S")
IQ2_S = Format(
    "IQ2_S", TWO_S, "D f16[1], G u8[32], N u8[32], GH u8[8], S u8[8]", 1, 256, **IQ2_XS.like("d", "s"),
    g=lambda G, GH, o: G[o] + 256*seq(GH, o, 2),
    n=lambda N, k: seq(N, k, 1),
)
IQ2_S_R4 = Format(
    "IQ2_S_R4", TWO_S, "D f16[4], G u8[128], GH u8[32], N u8[128], S u8[32]", 4, 256,
    **IQ2_XS_R4.like("d", "s"),
    g=lambda G, GH, b, r, o: G[16*b + 4*r + o%4] + 256*bits(GH[4*b + r], 2*(o%4), 2),
    n=lambda N, b, r, o, k: bits(N[16*b + 4*r + o%4], k%8, 1),
)

THREE = replace(TWO, scale=lambda d, s: d/4 * (2*s + 1), grid="IQ3_XXS")
IQ3_XXS = Format(
    "IQ3_XXS", THREE, "D f16[1], G u8[64], A u32[8]", 1, 256, **ROW_SCALE,
    g=lambda G, k: G[k//4],
    s=lambda A, b: bits(A[b], 28, 4),
    n=lambda A, b, o, k: parity_sign(bits(A[b], 7*(o%4), 7), k),
)
IQ3_XXS_R4 = Format(
    "IQ3_XXS_R4", THREE, "D f16[4], A u8[128], G u8[256]", 4, 256, **IQ2_XXS_R4.like("d", "s", "n"),
    g=lambda G, b, r, t: G[32*b + 8*r + t],
)

THREE_S = replace(TWO, scale=lambda d, s: d * (2*s + 1), grid="IQ3_S")
IQ3_S = Format(
    "IQ3_S", THREE_S, "D f16[1], G u8[64], GH u8[8], N u8[32], S u8[4]", 1, 256, **IQ2_S.like("d", "n"),
    g=lambda G, GH, k, b, t: G[k//4] + 256*bits(GH[b], t, 1),
    s=lambda S, b: seq(S, b, 4),
)
IQ3_S_R4 = Format(
    "IQ3_S_R4", THREE_S, "D f16[4], G u8[256], GH u8[32], N u8[128], S u8[16]", 4, 256, **ROW_SCALE,
    g=lambda G, GH, b, t, r: G[32*b + 8*(t%4) + 4*(t//4) + r] + 256*bits(GH[4*b + r], t, 1),
    s=lambda S, b, r: plane(S, 4*b + r, 4),
    n=lambda N, b, t, p: bits(N[16*b + p], t, 1),
)

# Half of all pairs of T3's levels: for each first level, the second ones that go with it.
PARTNERS = (
    (2, 5), (0, 3, 5, 7), (1, 2, 4, 5, 6), (0, 4, 5, 7),
    (2, 3, 4, 5, 6), (1, 2, 3, 4, 5), (0, 2, 4, 6, 7), (2, 5),
)
PAIRS = tuple((T3[first], T3[second]) for first, seconds in enumerate(PARTNERS) for second in seconds)
IQ2_KL = Format(
    "IQ2_KL", Scheme(lambda g: g, lambda d, s: d * (s - 32), grid=PAIRS, coarsest_run=256),
    "D f16[1]; SH u8[2], S u8[4], G u8[64], GH u8[16]", 1, 256, **ROW_SCALE,
    g=lambda G, GH, k, b: bits(G[16*(b//2) + k%32//2], 4*(b%2), 4) + 16*bits(GH[k%32//2], b, 1),
    s=lambda S, SH, b: plane(S, b, 4) + 16*seq(SH, b, 2),
)

# In the 1-bit formats, n is the sign of an offset of 1/8.
ONE = replace(TWO, code=lambda g, n: 8*g + 1 - 2*n, grid="IQ1_S")
IQ1_S = Format(
    "IQ1_S", ONE, "D f16[1], G u8[32], A u16[8]", 1, 256, **ROW_SCALE,
    g=lambda G, A, b, o: G[o] + 256*bits(A[b], 3*(o%4), 3),
    s=lambda A, b: bits(A[b], 12, 3),
    n=lambda A, b: bits(A[b], 15, 1),
)
IQ1_S_R4 = Format(
    "IQ1_S_R4", ONE, "D f16[4]; G u8[16], A u16[4]", 4, **ROW_SCALE,
    g=lambda G, A, o, r: G[4*o + r] + 256*bits(A[r], 3*o, 3),
    s=lambda A, r: bits(A[r], 12, 3),
    n=lambda A, r: bits(A[r], 15, 1),
)
IQ1_M = Format(
    "IQ1_M", ONE, "G u8[32], A u8[16], S u16[4]", 1, 256,
    d=lambda S: join(*(bits(S[j], 12, 4) for j in range(4)), kind="f16"),
    g=lambda G, A, o: G[o] + 256*bits(seq(A, o, 4), 0, 3),
    s=lambda S, h: bits(S[h//4], 3*(h%4), 3),
    n=lambda A, o: bits(seq(A, o, 4), 3, 1),
)
IQ1_M_R4 = Format(
    "IQ1_M_R4", replace(ONE, scale=lambda d, s: d/8 * s), "D f16[4]; G u8[16], A u8[8], S u8[4]", 4,
    **ROW_SCALE,
    g=lambda G, A, o, h, r: G[4*o + r] + 256*bits(A[4*h + r], 4*(o%2), 3),
    s=lambda S, h, r: bits(S[r], 4*h, 4),
    n=lambda A, o, h, r: bits(A[4*h + r], 4*(o%2) + 3, 1),
)

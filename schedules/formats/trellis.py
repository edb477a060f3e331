"""Formats in which `g` seeds a generator of levels for 8 or 4 columns."""

from rowloom.schedules.formats.description import Format, Scheme, Trellis
from rowloom.schedules.formats.notation import bits, join, look_up, plane
from rowloom.schedules.formats.plain import ROW_SCALE
from rowloom.schedules.formats.tables import T4

EIGHTS = Scheme(lambda g: g, lambda d, s: d*s, grid=Trellis(8), coarsest_run=256)
IQ1_KT = Format(
    "IQ1_KT", EIGHTS, "D f32[1]; S u8[8], G u8[32], GH u8[16]", 1, 256, **ROW_SCALE,
    g=lambda G, GH, S, b, o: join(G[o], plane(GH, o, 4), bits(S[b], 4 + o%4, 1)),
    s=lambda S, b: look_up(T4, bits(S[b], 0, 4)),
)
IQ2_KT = Format(
    "IQ2_KT", EIGHTS, "D f32[1]; S u8[4], G u16[32]", 1, 256, **ROW_SCALE,
    g=lambda G, o: G[o],
    s=lambda S, b: look_up(T4, plane(S, b, 4)),
)
IQ3_KT = Format(
    "IQ3_KT", Scheme(lambda g, n: abs(g) * (1 - 2*n), lambda d, s: d*s, grid=Trellis(8), coarsest_run=256),
    "D f32[1]; S u8[4], G u16[32], N u8[32]", 1, 256, **IQ2_KT.like("d", "g"),
    s=lambda S, b: plane(S, b, 4),
    n=lambda N, k: plane(N, k, 1),
)
IQ4_KT = Format(
    "IQ4_KT", Scheme(lambda g: g, lambda d, s: d * (s - 64), grid=Trellis(4), coarsest_run=128),
    "D f32[1]; A u32[8], G u8[64], GH u8[32]", 1, 256, **ROW_SCALE,
    g=lambda A, G, GH, k, b, t: join(G[k//4], plane(GH, k//4, 4), bits(A[b], 8 + 3*t, 3), bits(A[b], 0, 1)),
    s=lambda A, b: bits(A[b], 1, 7),
)

"""Corners of the notation that no format of the package reaches."""

import numpy as np

from rowloom.schedules.formats import Format, Scheme, Trellis, bits, join, look_up, plane, seq, signed

NOISE = np.random.default_rng(0).integers(-128, 128, 256)
ONE_SCALE = {"d": lambda D: D[0]}

UNUSUAL = [
    # Signed fields of odd widths, a header of one byte, and a scale that is half of an f16.
    Format(
        "SIGNED", Scheme(lambda q: q, lambda d, s: d * s, lambda: 0.25), "D u8[1]; S u8[1], Q u8[12]",
        type_id=600,
        d=lambda D: join(256 * D[0], kind="f16"),
        s=lambda S, h: signed(bits(S[0], 3 * h, 3)),
        q=lambda Q, k: signed(seq(Q, k, 3)),
    ),
    # A flag that picks another table, a wide scale, and no float at all.
    Format(
        "FLAGGED", Scheme(lambda q, x: NOISE[q + 16 * x], lambda s, t: s / 4096 + t),
        "S i16[1], X u8[1], Q u8[16]", type_id=601,
        s=lambda S: S[0],
        t=lambda X: look_up([3, -7], bits(X[0], 7, 1)),
        x=lambda X, o: bits(X[0], o, 1),
        q=lambda Q, k: plane(Q, k, 4),
    ),
    Format(
        "SMALL_GRID", Scheme(lambda g, n: g // 2 * (1 - 2 * n), grid=NOISE.reshape(32, 8)),
        "D bf16[1], G u8[4], N u8[4]", type_id=602, **ONE_SCALE,
        g=lambda G, o: bits(G[o], 2, 5),
        n=lambda N, k: seq(N, k, 1),
    ),
    Format(
        "LONG_TRELLIS", Scheme(lambda g: g // 3, grid=Trellis(16, 0x9E3779B1, 1)), "D e8[1], G u32[2]",
        type_id=603, **ONE_SCALE, g=lambda G, h: bits(G[h], 4, 20),
    ),
    Format(
        "HALF_FLOATS", Scheme(), "V u8[32]", type_id=604, v=lambda V, k: join(256 * V[k], kind="f16"),
    ),
]  # fmt: skip

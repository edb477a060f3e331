"""Formats drawn from a seed, each with a dequantiser of its own that does not use the description."""

import math

import numpy as np

from rowloom.schedules.formats import Format, Scheme, bits, join


class Packing:
    """A field of `count` items of `width` bits for each row, in a random order and interleave."""

    def __init__(self, generator, rows, count, width):
        self.rows, self.size = rows, -(-count * width // 8)
        order = np.arange(8 * self.size)
        if generator.random() < 0.5:  # the low bits of all bytes first
            order = order.reshape(-1, 8).T.ravel()
        order = order[: count * width]
        by_item = generator.random() < 0.5
        self.order = order.reshape(count, width) if by_item else order.reshape(width, count).T
        self.piece = math.gcd(self.size, int(generator.choice([1, 4, self.size])))

    def byte(self, index, row):
        return (index // self.piece * self.rows + row) * self.piece + index % self.piece

    def place(self, field, item, row):
        return join(*(bits(field[self.byte(bit // 8, row)], bit % 8, 1) for bit in self.order[item].tolist()))

    def values(self, data, row):
        """[..., item] from a field's bytes [..., byte]."""
        found = data[..., self.byte(self.order // 8, row)] >> self.order % 8 & 1
        return found @ (1 << np.arange(self.order.shape[1]))


class RandomFormat:
    def __init__(self, seed, coarsest_run=0):
        self.coarsest_run = coarsest_run
        generator = np.random.default_rng(seed)

        def choose(*options):
            return options[generator.integers(len(options))]

        self.width, rows, columns = 1 + seed % 8, choose(1, 1, 1, 4, 8, 16), choose(32, 32, 32, 64, 96, 256)
        self.low_width = int(generator.integers(1, self.width + 1))
        self.run, self.in_header, self.biased = (
            choose(16, 32),
            choose(False, False, True),
            choose(False, True),
        )
        linear = np.arange(1 << self.width) - choose(1 << self.width - 1, max(0, 2**self.width - 128))
        self.levels = choose(linear, linear, generator.permutation(256)[: 1 << self.width] - 128)
        self.packings = {
            "D": Packing(generator, rows, 1, 16),
            "QL": Packing(generator, rows, columns, self.low_width),
            "QH": Packing(generator, rows, columns, self.width - self.low_width),
            "S": Packing(generator, rows, columns // self.run, choose(0, 3, 4, 6)),
            "UNUSED": Packing(generator, rows, 1, choose(0, 0, 8)),
        }
        self.packings = {name: packing for name, packing in self.packings.items() if packing.size}
        self.format = self._describe(seed, rows, columns, generator)

    def _describe(self, seed, rows, columns, generator):
        packings, levels, run = self.packings, self.levels, self.run
        low, high, scales = (packings.get(name) for name in ("QL", "QH", "S"))
        places = {"d": lambda D, r: D[r], "q": lambda QL, k, r: low.place(QL, k, r)}
        if high:
            places["q"] = lambda QL, QH, k, r: join(low.place(QL, k, r), high.place(QH, k, r))
        if scales:
            places["s"] = lambda S, k, r: scales.place(S, k // run, r)
        scheme = Scheme(
            lambda q: levels[q],
            (lambda d, s: d * (s - 2.5)) if scales else (lambda d: d),
            (lambda d: -d / 4) if self.biased else None,
            coarsest_run=self.coarsest_run,
        )
        fields = {name: f"{name} u8[{rows * packing.size}]" for name, packing in packings.items()}
        fields["D"] = f"D f16[{rows}]"
        header = fields.pop("D") + ";" if self.in_header else ""
        block = ", ".join(generator.permutation(list(fields.values())))
        return Format(f"RANDOM_{seed}", scheme, header + block, rows, columns, type_id=500 + seed, **places)

    def dequantize(self, data, rows, cols):
        format = self.format
        groups = data.reshape(rows // format.rows, -1)
        blocks = groups[:, format.header_bytes :].reshape(len(groups), -1, format.block_bytes)

        def field(name):
            return blocks[..., format.fields[name].offsets]

        halves = groups[:, None, : format.header_bytes] if self.in_header else field("D")
        result = []
        for row in range(format.rows):
            found = {n: p.values(field(n), row) for n, p in self.packings.items() if n in ("QL", "QH", "S")}
            d = np.ascontiguousarray(halves).view(np.float16)[..., row, None].astype(np.float64)
            scale = d * (found["S"].repeat(self.run, axis=-1) - 2.5) if "S" in found else d
            codes = self.levels[found["QL"] + (found.get("QH", 0) << self.low_width)]
            result.append(scale * codes - self.biased * d / 4)
        return np.stack(result, axis=1).reshape(rows, cols)

"""From heads of floats to int16 codes: `x[row, channel] = codes * scales[row] * channel_scales[channel]`.

One scale for a row would spend most bits on a channel that dwarfs the others, and leave none for a channel
that they dwarf. So each page has a power of two for each channel, found from a few of its rows. It is 1 for
a channel of ordinary size. Queries take the inverse of the keys' channel scales, which thus cancel.
"""

from collections.abc import Callable
from operator import add

from tvm import te, tirx

from rowloom.schedules.attention.rows import Element, map_rows, reduce_rows
from rowloom.schedules.attention.softmax import LEAST_LENGTH, LOG2_E, ZERO, length_of, nearest_code
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import CODE_NORM, LARGEST_VALUE_CODE, LEAD_POSITIONS
from rowloom.schedules.tir.functions import named
from rowloom.schedules.tir.lowering import Kernel, Stage
from rowloom.schedules.tir.vector_loops import Combine, Reductions, elementwise, scalar, vector
from rowloom.schedules.tir.vectors import Expr, constant, view_as

# A level is the binary logarithm of an element's size, less the mean of those in its row. The size is that
# of the float's bits, so levels count in units of its exponent.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_LEVEL_BITS = 8  # of a level's fraction
# A channel gets a scale if two of its levels are above the first bound, so that one odd token does not
# decide, or if all are below the second. Normally distributed heads pass neither.
_HIGH_LEVEL, _LOW_LEVEL = 5, -4
_SCALED_LEVEL = 2  # the scale leaves it this far from the mean, in case the sample misleads
_LARGEST_SHIFT = 30
_NO_LEVEL = -(1 << 20)  # of a zero, which says nothing about its channel


def encoding_kernels(target: Target) -> list[Kernel]:
    makers = (_channel_scales, _encode_queries, _encode_keys, _encode_values, _largest_magnitude)
    return [make(target) for make in makers]


def _magnitude(x: Expr) -> Expr:
    """The bits of |x|. Compared as integers, NaN is the largest."""
    return view_as("int32", x) & 0x7FFFFFFF


def _largest_magnitude(target: Target) -> Kernel:
    n, reductions, widths = te.var("n", "int32"), Reductions(), (4 * target.lanes, target.lanes)
    x = vector("x", n)
    largest = reductions.reduce(lambda i: _magnitude(x(i)), n, widths, te.max, constant(0))
    stage = reductions.stage(scalar("result", largest))
    return Kernel("largest_magnitude", "const float *x, int32_t n, float *result", [stage])


def _channel_scales(target: Target) -> Kernel:
    """The scales that suit LEAD_POSITIONS rows. `sums` and `counts` are scratch, with a word for each row."""
    n, rows, lanes = te.var("n", "int32"), LEAD_POSITIONS, target.lanes
    x = te.placeholder((rows, n), "float32", "x")
    sums, counts = vector("sums", rows, "int32"), vector("counts", rows, "int32")

    def logarithm(row: Expr, i: Expr) -> Expr:
        return _magnitude(x(row, i)) >> _MANTISSA_BITS - _LEVEL_BITS

    def level(row: int, i: Expr) -> Expr:
        mean = tirx.truncdiv(sums(row), te.max(counts(row), 1))
        return tirx.Select(logarithm(row, i) == 0, constant(_NO_LEVEL), logarithm(row, i) - mean)

    def scale(i: Expr) -> Expr:
        highest, second = level(0, i), constant(_NO_LEVEL)
        for row in range(1, rows):
            second = te.max(second, te.min(highest, level(row, i)))
            highest = te.max(highest, level(row, i))
        down = named(second >> _LEVEL_BITS, lambda s: tirx.Select(s >= _HIGH_LEVEL, s - _SCALED_LEVEL, 0))
        up = named(highest >> _LEVEL_BITS, _shift_of_small_channel)
        shift = te.max(te.min(down + up, _LARGEST_SHIFT), -_LARGEST_SHIFT)
        return view_as("float32", shift + _EXPONENT_BIAS << _MANTISSA_BITS)

    stages = [
        reduce_rows(logarithm, rows, n, lanes, add, constant(0), "sums"),
        reduce_rows(lambda row, i: te.min(logarithm(row, i), 1), rows, n, lanes, add, constant(0), "counts"),
        *elementwise(scale, n, [lanes], to="channel_scales"),
    ]
    parameters = "const float *x, int32_t n, float *channel_scales, int32_t *sums, int32_t *counts"
    return Kernel("find_channel_scales", parameters, stages)


def _shift_of_small_channel(level: Expr) -> Expr:
    is_small = tirx.all(level < _LOW_LEVEL, level > _NO_LEVEL >> _LEVEL_BITS)
    return tirx.Select(is_small, level + _SCALED_LEVEL, 0)


_PARAMETERS = (
    "const float *x, int32_t rows, int32_t n, const float *channel_scales, int16_t *codes, float *scales"
)


class _Encoder:
    """The stages of a kernel that encodes some heads. `scales` holds each row's result so far."""

    def __init__(self, target: Target) -> None:
        self.lanes, self.rows, self.n = target.lanes, te.var("rows", "int32"), te.var("n", "int32")
        self.x = te.placeholder((self.rows, self.n), "float32", "x")
        self.channel_scales, self.scales = vector("channel_scales", self.n), vector("scales", self.rows)

    def multiplied(self, row: Expr, i: Expr) -> Expr:
        return self.x(row, i) * self.channel_scales(i)

    def divided(self, row: Expr, i: Expr) -> Expr:
        """By a power of two, whose inverse has the opposite exponent."""
        inverse = (2 * _EXPONENT_BIAS << _MANTISSA_BITS) - view_as("int32", self.channel_scales(i))
        return self.x(row, i) * view_as("float32", inverse)

    def by_norm(self, element: Element) -> list[Stage]:
        """Codes whose L2 norm is CODE_NORM."""
        return [
            self._reduce(lambda row, i: element(row, i) * element(row, i), add, ZERO),
            *self.update_scales(lambda square: length_of(square) * (1 / CODE_NORM)),
            *self._codes(element),
        ]

    def by_largest(self, element: Element) -> list[Stage]:
        """Codes whose largest is LARGEST_VALUE_CODE."""
        return [
            self._reduce(lambda row, i: _magnitude(element(row, i)), te.max, constant(0)),
            *self.update_scales(lambda largest: (largest + LEAST_LENGTH) * (1 / LARGEST_VALUE_CODE)),
            *self._codes(element),
        ]

    def update_scales(self, update: Callable[[Expr], Expr]) -> list[Stage]:
        return elementwise(lambda row: update(self.scales(row)), self.rows, (self.lanes, 1), to="scales")

    def _reduce(self, term: Element, combine: Combine, first: Expr) -> Stage:
        return reduce_rows(term, self.rows, self.n, self.lanes, combine, first, "scales")

    def _codes(self, element: Element) -> list[Stage]:
        def code(row: Expr, i: Expr) -> Expr:
            return nearest_code(element(row, i) * (1.0 / self.scales(row)))

        return map_rows(code, self.rows, self.n, self.lanes, "codes")


def _encode_queries(target: Target) -> Kernel:
    """Their scales also take products with keys to scores: times `factor`, and in powers of two."""
    encoder, factor = _Encoder(target), te.var("factor", "float32")
    stages = encoder.by_norm(encoder.multiplied) + encoder.update_scales(lambda x: x * (factor * LOG2_E))
    return Kernel("encode_queries", f"{_PARAMETERS}, float factor", stages)


def _encode_keys(target: Target) -> Kernel:
    encoder = _Encoder(target)
    return Kernel("encode_keys", _PARAMETERS, encoder.by_norm(encoder.divided))


def _encode_values(target: Target) -> Kernel:
    encoder = _Encoder(target)
    return Kernel("encode_values", _PARAMETERS, encoder.by_largest(encoder.divided))

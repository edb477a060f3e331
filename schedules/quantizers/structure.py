"""What a format's description leaves for a quantiser to choose.

A weight is `scale * level + bias`. The scale and the bias are each taken apart into one or two factors,
by evaluating the description's formulas.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from rowloom.schedules.formats import Format
from rowloom.schedules.formats.description import Formula, arguments
from rowloom.schedules.quantizers import Unquantizable
from rowloom.schedules.quantizers.ladders import Ladder, settings

WHOLE_ROW = 0  # as a span. Like the row, it is a multiple of every other span.
ONE_AS_BITS = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}
MOST_UNEVEN_VALUES = 512  # each costs a comparison

BiasUnit = Literal["one", "outer scale", "scale"]
Numbers = Mapping[str, Any]  # what each quantity stands for: a number, or an array of them


@dataclass(frozen=True)
class Factor:
    """A number that `span` columns share: one of a ladder, or else `coefficient` times a stored float."""

    names: tuple[str, ...]
    span: int
    ladder: Ladder | None = None
    kind: str = ""
    coefficient: float = 1.0


@dataclass(frozen=True)
class Term:
    """A scale or a bias: `inner`, times `outer` if there are two levels."""

    inner: Factor
    outer: Factor | None = None
    held: dict[str, int] = field(default_factory=dict)  # the bits of an outer factor that stays at one

    @property
    def largest(self) -> float:
        """The largest magnitude that it can have, which is infinite with a wide float."""
        factors = filter(None, (self.inner, self.outer))
        return math.prod(factor.ladder.largest if factor.ladder else math.inf for factor in factors)


@dataclass(frozen=True)
class Structure:
    levels: tuple[Ladder, ...]  # two if a flag picks one for several columns
    flag: Factor | None
    scale: Term
    bias: Term | None
    bias_unit: BiasUnit  # what the bias's term is multiplied by

    @property
    def scale_is_signed(self) -> bool:
        """Whether each run may pick the sign of its scale."""
        inner, outer = self.scale.inner, self.scale.outer
        has_own_float = outer is not None and not outer.ladder and outer.span == inner.span and not self.bias
        return not inner.ladder or inner.ladder.low < 0 < inner.ladder.high or has_own_float

    @property
    def bias_is_negative(self) -> bool:
        """Unsigned codes reach negative weights only through the bias, and its ladder may have one sign."""
        ladder = self.bias.inner.ladder if self.bias else None
        return ladder is not None and ladder.low * ladder.high >= 0 and self.levels[0].low >= 0


@cache
def structure_of(format: Format) -> Structure:
    scheme = format.scheme
    if scheme.grid:
        raise Unquantizable("its codes pick rows of a grid or a trellis")
    if any(format.locate(scheme.code_quantities[0], k).factor != 1 for k in range(format.columns)):
        raise Unquantizable("several of its codes are digits of one byte")
    scale, reference = _term(format, "scale", scheme.scale, {})
    if scale.largest < math.inf and scale.inner.ladder and scale.inner.ladder.high <= 0:
        raise Unquantizable("its scale is never positive; change the sign of its codes instead")
    if not scheme.bias:
        return Structure(*_levels(format), scale, None, "one")
    bias, unit = _bias(format, scheme.bias, scale, reference)
    if unit == "scale" and bias.inner.ladder and not bias.inner.names:  # it only moves every level
        return Structure(*_levels(format, bias.inner.ladder.low), scale, None, "one")
    return Structure(*_levels(format), scale, bias, unit)


def _levels(format: Format, offset: float = 0.0) -> tuple[tuple[Ladder, ...], Factor | None]:
    code, *flags = format.scheme.code_quantities
    # -128 stays unused if there is a choice, as the byte products of other runtimes negate weights.
    tables = format.code_tables + offset
    if all(len(set(table)) > 16 for table in tables):
        tables[format.code_tables == -128] = np.nan
    states, codes = map(np.array, np.indices(tables.shape))
    if format.locate(code, 0).is_signed:
        codes[:, tables.shape[1] // 2 :] -= tables.shape[1]
    if flags and (span := span_of(format, flags[0])) > 1:
        ladders = tuple(Ladder.of(table, {code: codes[0]}) for table in tables)
        if min(map(len, ladders)) < 2:
            raise Unquantizable(f"its flag {flags[0]} can make all codes equal")
        return ladders, Factor((flags[0],), span)
    stored = {code: codes.ravel()} | {flag: states.ravel() for flag in flags}
    return (Ladder.of(tables.ravel(), stored),), None


def _bias(format: Format, formula: Formula, scale: Term, reference: Numbers) -> tuple[Term, BiasUnit]:
    """`reference` holds the scale's quantities, at which the scale's outer factor is one."""
    shared = {name: reference[name] for name in arguments(formula) if name in reference}
    unit: BiasUnit = "scale" if shared.keys() & set(scale.inner.names) else "outer scale"
    if shared.keys() <= scale.held.keys():
        unit = "one"
    divisor = _apply(format.scheme.scale, reference) if unit == "scale" else 1.0
    bias, own = _term(format, "bias", formula, shared, divisor)
    moved = _arbitrary(shared)
    if unit != "one" and not np.isclose(
        _ratio(formula, own, moved), _ratio(format.scheme.scale, reference, moved)
    ):
        raise Unquantizable(f"its bias does not grow with {', '.join(shared)} as its scale does")
    if unit == "scale" and not shared.keys() >= reference.keys() - scale.held.keys():
        raise Unquantizable("its bias takes the inner factor of its scale without the outer one")
    return bias, unit


def _term(
    format: Format, role: str, formula: Formula, given: Numbers, divisor: float = 1.0
) -> tuple[Term, Numbers]:
    """The factors of `formula / divisor` apart from the `given` quantities, and where the outer one is 1."""
    groups = _groups(format, [name for name in arguments(formula) if name not in given])
    if len(groups) > 2:
        raise Unquantizable(f"its {role} has {len(groups)} levels, and at most two can be searched")
    reference, reference_bits = dict(given), dict[str, int]()
    for group in groups:
        numbers, bits = _reference(format, formula, group)
        reference |= numbers
        reference_bits |= bits
    _require_product(role, formula, reference, groups, list(given))

    inner = _factor(format, formula, groups[-1], reference, divisor)
    if len(groups) == 1:
        return Term(inner), reference
    if format.locate(inner.names[0], 0).kind in ("e8", *ONE_AS_BITS):  # it has all the range that is needed
        return Term(inner, held={name: reference_bits[name] for name in groups[0].names}), reference
    return Term(inner, _factor(format, formula, groups[0], reference, _apply(formula, reference))), reference


def _groups(format: Format, names: Sequence[str]) -> list[Factor]:
    """Each float alone, and the integers that serve the same columns together. The outer group is first."""
    groups, integers = [], defaultdict(list)
    for name in names:
        place, span = format.locate(name, 0), span_of(format, name)
        if place.is_float:
            groups.append(Factor((name,), span, kind=place.kind))
        else:
            integers[span].append(name)
    groups.sort(key=lambda group: group.kind not in ONE_AS_BITS)
    groups += [Factor(tuple(members), span) for span, members in integers.items()]
    return sorted(groups, key=lambda group: -(group.span or math.inf)) or [Factor((), format.columns)]


def _reference(format: Format, formula: Formula, group: Factor) -> tuple[Numbers, dict[str, int]]:
    """A float at one, or integers where they give the most: as numbers, and as stored."""
    if group.kind in ONE_AS_BITS:
        return {group.names[0]: 1.0}, {group.names[0]: ONE_AS_BITS[group.kind]}
    numbers, stored = settings(format, group.names)
    if group.kind:
        best = np.argmax(numbers[group.names[0]] == 1)
    else:
        values = np.atleast_1d(_apply(formula, _arbitrary(arguments(formula)) | numbers))
        best = np.argmax(np.where(np.isfinite(values), np.abs(values), 0))
    return {name: numbers[name][best] for name in numbers}, {name: int(stored[name][best]) for name in stored}


def _factor(format: Format, formula: Formula, group: Factor, reference: Numbers, divisor: float) -> Factor:
    if group.kind in ONE_AS_BITS:
        return replace(group, coefficient=float(_apply(formula, reference) / divisor))
    numbers, stored = settings(format, group.names)
    ladder = Ladder.of(np.atleast_1d(_apply(formula, {**reference, **numbers}) / divisor), stored)
    if len(ladder) < 1 + bool(group.names):
        raise Unquantizable(
            f"{', '.join(group.names) or 'a constant'} gives no two finite values to choose from"
        )
    if ladder.step is None and len(ladder) > MOST_UNEVEN_VALUES:
        raise Unquantizable(f"{', '.join(group.names)} has over {MOST_UNEVEN_VALUES} unevenly spaced values")
    return replace(group, ladder=ladder)


def _require_product(
    role: str, formula: Formula, reference: Numbers, groups: Sequence[Factor], given: Sequence[str]
) -> None:
    """A formula is a rational function, so what holds at arbitrary numbers holds everywhere."""
    moved = _arbitrary(reference)
    ratios = [
        moved[group.names[0]]
        if group.kind in ONE_AS_BITS
        else _ratio(formula, reference, {name: moved[name] for name in group.names})
        for group in (*groups, Factor(tuple(given), WHOLE_ROW))
    ]
    if not np.isclose(_ratio(formula, reference, moved), math.prod(ratios)):
        raise Unquantizable(
            f"its {role} is no product of a float and a formula of integers, as d * (s - 8) is"
        )


def _arbitrary(names: Iterable[str]) -> dict[str, Any]:
    return {name: np.log(3 + 7 * index) for index, name in enumerate(names)}


def _apply(formula: Formula, numbers: Numbers) -> Any:
    with np.errstate(all="ignore"):
        return np.float64(1) * formula(*(np.float64(1) * numbers[name] for name in arguments(formula)))


def _ratio(formula: Formula, reference: Numbers, moved: Numbers) -> float:
    """How a formula grows when some quantities move."""
    with np.errstate(all="ignore"):
        return float(_apply(formula, {**reference, **moved}) / _apply(formula, reference))


def span_of(format: Format, name: str) -> int:
    """The fewest consecutive columns that share a quantity with no others."""
    places = [format.locate(name, column) for column in range(format.columns)]
    if min(min(bit) for bit in places[0].bits if bit) < 0:
        return WHOLE_ROW
    last = {place: column for column, place in enumerate(places)}
    return next(
        span
        for span in range(1, format.columns + 1)
        if format.columns % span == 0
        and all(last[place] // span == column // span for column, place in enumerate(places))
    )

"""The choice of everything that a format stores: one search, for any `Structure`.

1. Each run gets its ideal scale and bias.
2. An outer factor is fitted to the ideals of its runs, just as a scale is to weights.
3. Each run tries the inner factors around its ideal, and keeps those with which its weights round best.
4. With the scales and biases settled, flags and codes are the nearest ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import or_
from typing import TypeVar

from tvm import tirx

from rowloom.schedules.quantizers.factors import Factors, one
from rowloom.schedules.quantizers.fitting import Fit, Fitter, signed_peak
from rowloom.schedules.quantizers.ladders import Ladder
from rowloom.schedules.quantizers.rounding import Rounding, is_not_finite, reciprocal
from rowloom.schedules.quantizers.structure import WHOLE_ROW, Structure, Term
from rowloom.schedules.quantizers.tile import Formula, Tile, Values, floats, integers
from rowloom.schedules.tir.functions import named
from rowloom.schedules.tir.vectors import Expr, convert


@dataclass(frozen=True)
class _Choice:
    """Each run's inner factors, and the scale and bias that they give."""

    error: Values
    scale_choice: Values
    scale: Values
    bias_choice: Values | None = None
    bias: Values | None = None


_Result = TypeVar("_Result", Fit, _Choice)


class Search:
    """`stored` holds the bits of each quantity. `failed` is 1 for a row that cannot be represented."""

    def __init__(
        self, tile: Tile, structure: Structure, x: Values, importance: Formula, guided: bool
    ) -> None:
        self.tile, self.structure = tile, structure
        self.x, self.importance, self.guided = x, importance, guided
        self.rounding = Rounding(tile.target.primitives)
        self.factors = Factors(tile, structure)
        self.stored = self.factors.stored
        self._failures: list[Formula] = []

        scale, bias = structure.scale, structure.bias
        self.run = scale.inner.span
        if bias and bias.inner.names:
            shared_span = math.lcm(self.run, bias.inner.span)
            if shared_span != self.run and structure.bias_unit == "one":
                self._subtract_bias(bias, shared_span)
            else:
                self.run = shared_span
        self.fitter = self._fitter(self.run)
        self.per_peak = tile.compute("per_peak", self.run, lambda k: reciprocal(self.fitter.peak(k)))
        self._choose_codes(self._choose_factors())

        def fails(k: Expr) -> Expr:
            return reduce(or_, (failure(k) for failure in self._failures))

        self.failed = tile.reduce("failed", WHOLE_ROW, self.run, tirx.max, integers(0), fails)

    def _fitter(self, run: int) -> Fitter:
        peak = signed_peak(self.tile, self.x, run)
        per_peak = self.tile.compute("per_peak", run, lambda k: reciprocal(peak(k)))
        self._failures.append(lambda k: is_not_finite(peak(k)))

        def weight(k: Expr) -> Expr:
            """A run's largest weight counts twice as much as its smallest, since models lean on outliers."""
            size = self.x(k) * per_peak(k)
            return (size * size + 1.0) * self.importance(k)

        return Fitter(self.tile, self.x, self.tile.compute("weight", 1, weight), peak, self.guided)

    def _subtract_bias(self, term: Term, span: int) -> None:
        """A bias that several scales share is settled first."""
        fitter, x = self._fitter(span), self.x
        levels = self.structure.levels[0]
        if levels.low < 0 < levels.high:  # every run's levels lie around it
            ideal: Values | None = fitter.mean(x)
        else:
            ideal = fitter.scale_and_bias(levels, self.structure.bias_is_negative).bias
        assert ideal
        outer = self.factors.outer_bias(term, ideal, fitter.weight)
        choice = self.factors.nearest(term.inner, span, lambda k: ideal(k) * reciprocal(outer(k)))
        self.factors.keep(term.inner, choice)
        self.x = self.tile.compute(
            "rest", 1, lambda k: x(k) - self.rounding.value(term.inner, choice(k)) * outer(k)
        )
        self.structure = replace(self.structure, bias=None)

    def _choose_factors(self) -> _Choice:
        structure = self.structure
        bias, flag = structure.bias, structure.flag
        # A flag that serves other columns than a scale does is left to the last step.
        tables = structure.levels if flag and flag.span == self.run else structure.levels[:1]
        fits = [
            self.fitter.scale_and_bias(levels, structure.bias_is_negative)
            if bias and bias.inner.names
            else self.fitter.scale(levels, structure.scale_is_signed)
            for levels in tables
        ]
        ideal = self._better(fits)
        outer_scale, outer_bias = self.factors.outer_scale(ideal), one
        if bias and (ideal_bias := ideal.bias):
            units: dict[str, Formula] = {"one": one, "outer scale": outer_scale, "scale": ideal.scale}
            unit = units[structure.bias_unit]
            relative = self.tile.compute("relative", self.run, lambda k: ideal_bias(k) * reciprocal(unit(k)))
            outer_bias = self.factors.outer_bias(bias, relative, self.fitter.weight)

        pairs = zip(tables, fits, strict=True)
        choice = self._better([self._try(levels, fit, outer_scale, outer_bias) for levels, fit in pairs])
        self.factors.keep(structure.scale.inner, choice.scale_choice)
        self._failures.append(lambda k: is_not_finite(choice.scale(k)))
        if bias and choice.bias_choice and (chosen_bias := choice.bias):
            self.factors.keep(bias.inner, choice.bias_choice)
            self._failures.append(lambda k: is_not_finite(chosen_bias(k)))
        if (most := 2 * structure.scale.largest) < 2.0**127:  # a ladder clips, where a float would overflow
            self._failures.append(lambda k: convert("int32", tirx.abs(ideal.scale(k)) > most))
        return choice

    def _try(self, levels: Ladder, ideal: Fit, outer_scale: Formula, outer_bias: Formula) -> _Choice:
        """Candidates are numbered by their scale, and then by their bias."""
        tile, run, rounding, bias = self.tile, self.run, self.rounding, self.structure.bias
        inner = self.structure.scale.inner
        scales, biases = self._candidate_counts()
        count = scales * biases
        nearest = self.factors.nearest(inner, run, lambda k: ideal.scale(k) * reciprocal(outer_scale(k)))

        def scale_choice(k: Expr, c: Expr) -> Expr:
            return (
                rounding.neighbour(inner, nearest(k), c // biases - scales // 2) if scales > 1 else nearest(k)
            )

        def bias_unit(k: Expr, c: Expr) -> Expr:
            units = {"one": floats(1), "outer scale": outer_scale(k), "scale": scale(k, c)}
            return units[self.structure.bias_unit] * outer_bias(k)

        def bias_choice(k: Expr, c: Expr) -> Expr:
            if not (bias and ideal.bias and ideal.mean_level):
                return integers(0)
            wanted = ideal.bias(k) + (ideal.scale(k) - scale(k, c)) * ideal.mean_level(k)
            choice = rounding.choose(bias.inner, wanted * reciprocal(bias_unit(k, c)))
            return rounding.neighbour(bias.inner, choice, c % biases - biases // 2) if biases > 1 else choice

        scale = tile.compute(
            "scales", run, lambda k, c: rounding.value(inner, scale_choice(k, c)) * outer_scale(k), count
        )
        tried: dict[str, Formula] = {"scale_choice": scale_choice, "scale": scale}
        if bias:
            choices = tried["bias_choice"] = tile.compute("bias_choices", run, bias_choice, count)
            tried["bias"] = tile.compute(
                "biases", run, lambda k, c: rounding.value(bias.inner, choices(k, c)) * bias_unit(k, c), count
            )
        inverse = tile.compute("inverses", run, lambda k, c: reciprocal(scale(k, c)), count)

        def squared_error(k: Expr, c: Expr) -> Expr:
            rest = self.x(k) - tried["bias"](k, c) if bias else self.x(k)
            return self._squared_error(levels, k, rest, scale(k, c), inverse(k, c))

        has_rivals = count > 1 or self.structure.flag
        error = tile.total("errors", run, 1, squared_error, count) if has_rivals else lambda k, c: floats(0)
        pick = tile.best(run, count, error)
        return _Choice(pick("error", error), **{name: pick(name, value) for name, value in tried.items()})

    def _candidate_counts(self) -> tuple[int, int]:
        """For the inner factors of the scale and of the bias. A float needs none but the nearest."""
        ladder, bias = self.structure.scale.inner.ladder, self.structure.bias
        if bias and bias.inner.ladder and bias.inner.names:
            return 5, 5
        if not ladder:
            return 1, 1
        return (3 if not ladder.step or len(ladder) <= 16 else 5 if len(ladder) <= 64 else 15), 1

    def _squared_error(self, levels: Ladder, k: Expr, rest: Expr, scale: Expr, inverse: Expr) -> Expr:
        """Weighted, and in units of the run's peak. `rest` is a weight less its bias."""
        per_peak = self.per_peak(k)
        error = self.rounding.nearest(levels, rest * inverse) * (scale * -per_peak) + rest * per_peak
        return named(error, lambda error: error * self.fitter.weight(k) * error)

    def _choose_codes(self, choice: _Choice) -> None:
        tile, tables, flag = self.tile, self.structure.levels, self.structure.flag
        inverse = tile.compute("inverse", self.run, lambda k: reciprocal(choice.scale(k)))

        def rest(k: Expr) -> Expr:
            return self.x(k) - choice.bias(k) if choice.bias else self.x(k)

        def error(levels: Ladder) -> Formula:
            return lambda k: self._squared_error(levels, k, rest(k), choice.scale(k), inverse(k))

        def code(name: str) -> Formula:
            def in_table(levels: Ladder, k: Expr) -> Expr:
                return self.rounding.entry(
                    levels.stored[name], self.rounding.rank(levels, rest(k) * inverse(k))
                )

            if not flag:
                return lambda k: in_table(tables[0], k)
            state = self.stored[flag.names[0]]
            return lambda k: tirx.Select(state(k) > 0, in_table(tables[1], k), in_table(tables[0], k))

        if flag:
            off, on = (tile.total("flag_error", flag.span, 1, error(levels)) for levels in tables)
            self.stored[flag.names[0]] = tile.compute(
                "flag", flag.span, lambda k: convert("int32", on(k) < off(k))
            )
        for name in tables[0].stored:
            self.stored[name] = tile.compute("code", 1, code(name))

    def _better(self, results: Sequence[_Result]) -> _Result:
        """Of one result or two, that with the less error in each run."""
        first, last = results[0], results[-1]

        def merged(name: str) -> Values:
            own, other = getattr(first, name), getattr(last, name)
            return self.tile.compute(
                name, self.run, lambda k: tirx.Select(last.error(k) < first.error(k), other(k), own(k))
            )

        if first is last:
            return first
        return replace(
            first, **{each.name: merged(each.name) for each in fields(first) if getattr(first, each.name)}
        )

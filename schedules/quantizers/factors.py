"""The choice of a scale's or a bias's outer factor, and the bits that any chosen factor is stored as."""

import math

from tvm import tirx

from rowloom.schedules.quantizers.fitting import Fit, Fitter, signed_peak
from rowloom.schedules.quantizers.ladders import Ladder
from rowloom.schedules.quantizers.rounding import Rounding, reciprocal
from rowloom.schedules.quantizers.structure import WHOLE_ROW, Factor, Structure, Term
from rowloom.schedules.quantizers.tile import Formula, Tile, Values, floats, integers
from rowloom.schedules.tir.vectors import Expr, convert


def one(_: Expr) -> Expr:
    return floats(1)


class Factors:
    """`stored` collects the bits of each quantity."""

    def __init__(self, tile: Tile, structure: Structure) -> None:
        self.tile, self.structure, self.rounding = tile, structure, Rounding(tile.target.primitives)
        held = structure.scale.held | (structure.bias.held if structure.bias else {})
        self.stored = {name: self._constant(bits) for name, bits in held.items()}

    def _constant(self, bits: int) -> Values:
        return self.tile.compute("held", WHOLE_ROW, lambda _: integers(bits))

    def nearest(self, factor: Factor, span: int, value: Formula) -> Values:
        return self.tile.compute("nearest", span, lambda k: self.rounding.choose(factor, value(k)))

    def keep(self, factor: Factor, choice: Values) -> None:
        def bits(ladder: Ladder, name: str) -> Values:
            table = ladder.stored[name]
            return self.tile.compute("bits", choice.span, lambda k: self.rounding.entry(table, choice(k)))

        for name in factor.names:
            self.stored[name] = bits(factor.ladder, name) if factor.ladder else choice

    def outer_scale(self, ideal: Fit) -> Formula:
        scale, bias = self.structure.scale, self.structure.bias
        if not scale.outer:
            return one
        serves_bias = self.structure.bias_unit == "outer scale"
        fitted = self._fit(scale, ideal.scale, ideal.stiffness, signed=not serves_bias)
        if serves_bias and bias and ideal.bias and bias.largest < math.inf:
            peak, for_scales, most = signed_peak(self.tile, ideal.bias, fitted.span), fitted, bias.largest
            fitted = self.tile.compute(
                "for_both", fitted.span, lambda k: tirx.max(for_scales(k), tirx.abs(peak(k)) * (1 / most))
            )
        return self._settle(scale.outer, fitted)

    def outer_bias(self, term: Term, ideal: Values, weight: Values) -> Formula:
        if not term.outer:
            return one
        wanted = ideal
        if self.structure.bias_is_negative and self.structure.bias_unit == "one":
            wanted = self.tile.compute("negative", ideal.span, lambda k: tirx.min(ideal(k), 0.0))
        stiffness = self.tile.total("stiffness", ideal.span, 1, weight)
        return self._settle(term.outer, self._fit(term, wanted, stiffness, signed=True))

    def _fit(self, term: Term, ideal: Values, stiffness: Values, signed: bool) -> Values:
        assert term.outer and term.inner.ladder
        tile, ladder, span = self.tile, term.inner.ladder, math.lcm(term.outer.span, ideal.span)
        fitter = Fitter(tile, ideal, stiffness, signed_peak(tile, ideal, span), guided=False)
        fitted = fitter.scale(ladder, signed and not term.outer.ladder).scale

        # Least squares see no difference between too much and too little. But an inner factor that falls
        # short clips weights, and the finer the codes are, the more that costs.
        inverse = tile.compute("inverse", span, lambda k: reciprocal(fitted(k)))
        overshoot = fitter.reach(lambda k: ideal(k) * inverse(k), ladder)
        tolerated = 1 + 1 / len(self.structure.levels[0])
        return tile.compute(
            "reaching", span, lambda k: fitted(k) * tirx.max(overshoot(k) * (1 / tolerated), 1.0)
        )

    def _settle(self, factor: Factor, ideal: Values) -> Values:
        """Store an outer factor, and give what it then stands for."""
        choice = nearest = self.nearest(factor, ideal.span, ideal)
        if ladder := factor.ladder:  # its steps are coarse, and too little would clip

            def rounded_up(k: Expr) -> Expr:
                falls_short = self.rounding.value(factor, nearest(k)) < ideal(k)
                return tirx.min(nearest(k) + convert("int32", falls_short), len(ladder) - 1)

            choice = self.tile.compute("rounded_up", ideal.span, rounded_up)
        self.keep(factor, choice)
        return self.tile.compute("outer", ideal.span, lambda k: self.rounding.value(factor, choice(k)))

"""How a format's products are computed on a target. Formats with the same operand layout share kernels."""

from dataclasses import dataclass, replace
from typing import Literal

from rowloom.schedules.formats import UNIT, Format
from rowloom.schedules.targets import Target

NARROW_BOUNDS = (15, 31, 63)
MOST_CHUNKS = 256 // UNIT  # runs that may share a scale
HALF_STEPS = 4  # words in half a unit of bytes


@dataclass(frozen=True)
class OperandLayout:
    """Decoded weights: for each run of columns, words of codes, then a scale and perhaps a bias.

    Activations have the same words, then for integers a scale, the first value of the run's integer sum
    (which cancels the weights' zero code) and the run's total.
    """

    element: Literal["int8", "bf16", "f32"]
    run: int = UNIT
    largest: int | None = None  # a bound on unsigned codes; None if they are signed
    biased: bool = False
    needs_zero_code: bool = False  # although it is biased: the format's codes are also negative
    long: bool = False  # a scale serves several runs, as many as the caller says
    winograd_steps: int = 0  # steps of each half of a run that are multiplied by Winograd's identity
    # Vectors are stored two at a time, interleaved: two steps' codes and two tokens' integer sums word by
    # word, and two tokens' activations by pairs of words. A last token without a partner is left as it is.
    zipped: bool = False
    partial_sums: bool = False  # of floats: each run is summed from zero, and then added to the total

    @property
    def integer(self) -> bool:
        return self.element == "int8"

    @property
    def centred(self) -> bool:
        """Whether the zero code is known to be 0, so that a run's integer sum starts there."""
        never_shifted = self.largest is None or (self.biased and not self.needs_zero_code)
        return never_shifted and not self.winograd_steps

    @property
    def summed_by_run(self) -> bool:
        return self.integer or self.partial_sums

    @property
    def depth(self) -> int:
        """Columns in a word."""
        return {"int8": 4, "bf16": 2, "f32": 1}[self.element]

    @property
    def steps(self) -> int:
        """Words in a run."""
        return self.run // self.depth

    @property
    def rolls(self) -> bool:
        """Whether the inner loop goes on past a run, and so may turn after any number of steps."""
        return self.long or not self.integer

    def turn(self, unroll: int) -> int:
        """Steps in a turn of a panel's inner loop. Zipped activations come in whole vectors."""
        return max(unroll, 4 * self.zipped) if self.rolls else self.steps

    @property
    def extra_names(self) -> list[str]:
        present = {"scales": self.integer, "biases": self.biased, "corrections": self.winograd_steps}
        return [name for name, there in present.items() if there]

    def weight_words(self, chunks: int) -> int:
        """Of one row, in a block of `chunks` runs that share a scale."""
        return chunks * self.steps + len(self.extra_names)

    def activation_words(self, chunks: int) -> int:
        """The same of one token."""
        return chunks * self.steps + self.activation_extras

    @property
    def activation_limit(self) -> int:
        """With Winograd steps, an activation and a weight must fit in one byte together."""
        return (255 - self.largest) // 2 if self.winograd_steps and self.largest else 127

    def outlier_ratio(self, longest_run: int) -> int:
        """How many times its token's typical magnitude an activation may be, and still be quantised.

        Each outlier costs about as much as 25 columns, so the limit is as high as the accuracy rule allows.
        Weights that allow the longest runs hide more behind their own error. Activations that are as fine as
        ggml's would keep the rule with no limit, but only as narrowly as chance decides.
        """
        if not self.long and not self.winograd_steps:
            return 64
        return {256: 32, 128: 24}.get(longest_run, 20)

    @property
    def activation_extras(self) -> int:
        return 3 * self.integer

    @property
    def activations(self) -> "OperandLayout":
        """The part of the operand layout that activations depend on."""
        return replace(
            self, biased=False, needs_zero_code=False, largest=self.largest if self.winograd_steps else None
        )

    @property
    def name(self) -> str:
        codes = f"u{self.largest}" if self.largest else self.element
        return (
            f"{codes}_{'long' if self.long else self.run}{'_biased' * self.biased}"
            + f"_{self.winograd_steps}winograd" * bool(self.winograd_steps)
            + "_shifted" * self.needs_zero_code
            + "_zipped" * self.zipped
        )


def panel_fetch_lines(rows: int, steps: int) -> int:
    """Cache lines of the next rows that a panel product fetches in a turn: a quarter of what it reads."""
    return max(1, rows * steps // 64)


def memory_streams(format: Format, rows: int) -> int:
    """The places that a kernel for few tokens prefetches at: one for each group, unless groups are small."""
    return rows // format.rows if format.block_bytes >= 64 and format.rows > 1 else 1


def zero_code(target: Target, format: Format) -> int:
    """The code that decoding gives a weight of zero, so that codes are unsigned where the target allows."""
    if not format.scheme.code:
        return 0
    low, high = format.code_range
    return -low if high - low <= target.largest_unsigned_code else 0


def exact_operands(target: Target, format: Format) -> OperandLayout:
    """The operand layout that keeps every weight's value."""
    if not format.scheme.code:
        return OperandLayout(
            "bf16" if target.has_bf16_dot and format.locate("v", 0).kind == "bf16" else "f32"
        )
    low, high = format.code_range
    bounds = NARROW_BOUNDS * target.narrow_codes_are_faster + (target.largest_unsigned_code,)
    largest = next((bound for bound in bounds if high - low <= bound), None)
    biased = format.scheme.bias is not None
    return OperandLayout("int8", format.scale_run, largest, biased, needs_zero_code=biased and low < 0)


def streamed_operands(target: Target, format: Format) -> OperandLayout:
    """Exact weights for few tokens, in runs whose codes fit the registers while the tokens pass."""
    exact = exact_operands(target, format)
    if exact.integer:
        return exact
    return replace(exact, run=exact.depth * (8 if target.lanes == 16 else 4), partial_sums=True)


def requantized_operands(target: Target, format: Format) -> OperandLayout | None:
    """Weights requantised to bytes with fewer scales, if the accuracy rule allows any fewer."""
    exact = exact_operands(target, format)
    coarsest = format.scheme.coarsest_run
    if not exact.integer or not coarsest or (coarsest == exact.run and not exact.biased):
        return None
    return OperandLayout(
        "int8",
        UNIT,
        255 if target.largest_unsigned_code == 255 else None,
        long=coarsest > UNIT,
    )


def winograd_operands(target: Target, format: Format, winograd_steps: int) -> OperandLayout | None:
    """Exact weights with Winograd's identity, for codes that leave most of a byte to the activations."""
    exact = exact_operands(target, format)
    if (
        not winograd_steps
        or exact.largest != 255
        or exact.run != UNIT
        or not 0 < format.scheme.coarsest_run <= 128
    ):
        return None
    low, high = format.code_range
    largest = next((bound for bound in NARROW_BOUNDS if high - low <= bound), None)
    return replace(exact, largest=largest, winograd_steps=winograd_steps) if largest else None

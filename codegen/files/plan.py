"""What a command decides for each tensor, and which tensors it may touch at all."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TensorType

# Runtimes fetch single rows of these, which an interleaved type cannot give.
READ_BY_ROW = re.compile(r"(^|_)token_embd\.weight$")
# Two-dimensional weights that are no operand of a matrix product, or that steer too much to be rounded.
DELICATE = re.compile(
    r"_norm\.|ffn_gate_inp|position_embd|pos_embd|token_types|conv|patch_embd|rel_pos|attn_rel_b|ssm_(x|dt)\."
    r"|time_mix_(first|[wvag]\d|decay_w|lerp)|altup|laurel|per_layer_model_proj"
)
# On AVX-512, ik_llama.cpp multiplies two groups of rows at a time.
PAIRED_IN_IK = frozenset(
    ["Q4_0_R8", "Q8_0_R8", "MXFP4_R8", "Q5_0_R4", "Q6_0_R4", "IQ4_NL_R4", "Q4_K_R4", "Q5_K_R4", "IQ2_BN_R4"]
)


@dataclass(frozen=True)
class Step:
    """The type that a tensor gets, and why, if it is not the one that was asked for."""

    tensor: TensorStream
    type: TensorType
    remark: str = ""

    @property
    def changes(self) -> bool:
        return self.type != self.tensor.type

    @property
    def size(self) -> int:
        return self.type.row_bytes(self.tensor.cols) * self.tensor.matrix_rows * self.tensor.matrices


def why_untouched(tensor: TensorStream) -> str:
    """Empty for a weight matrix."""
    if tensor.matrix_rows * tensor.matrices == 1 or not tensor.name.endswith("weight"):
        return "not a weight matrix"
    return "a router, norm, convolution or position table" if DELICATE.search(tensor.name) else ""


def why_not_interleaved(tensor: TensorStream, kind: TensorType) -> str:
    """Empty if the tensor can take the interleaved type `kind`."""
    if READ_BY_ROW.search(tensor.name):
        return "read one row at a time"
    if tensor.matrix_rows % kind.interleave:
        return f"rows are no multiple of {kind.interleave}"
    if kind.name in PAIRED_IN_IK and tensor.matrix_rows > 32 and tensor.matrix_rows % (2 * kind.interleave):
        return f"ik_llama.cpp aborts unless rows are a multiple of {2 * kind.interleave}"
    columns = max(kind.block_columns, 32)  # kernels take no fewer at a time
    return f"columns are no multiple of {columns}" if tensor.cols % columns else ""


def name_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise RowloomError(f"{text!r} is no regular expression ({error}); escape it or fix it") from None


def split_list(options: Sequence[str]) -> list[str]:
    """The items of comma-separated lists. The comma of a repetition such as {1,2} separates nothing."""
    return [item for option in options for item in re.split(r",(?!\d*\})", option) if item]


def report(steps: Sequence[Step], in_full: bool = False) -> str:
    return f"{_table(steps)}\n{_summary(steps)}" if in_full else _summary(steps)


def _summary(steps: Sequence[Step]) -> str:
    changed = Counter(step.type.name for step in steps if step.changes)
    counts = [f"{count} to {name}" for name, count in changed.most_common()]
    before, after = sum(step.tensor.size for step in steps), sum(step.size for step in steps)
    return (
        f"{len(steps)} tensors: {', '.join([*counts, f'{len(steps) - changed.total()} unchanged'])}; "
        f"{before / 1e6:,.1f} MB to {after / 1e6:,.1f} MB"
    )


def _table(steps: Sequence[Step]) -> str:
    """One line for each tensor. Columns are padded and never wrapped, so that grep finds whole lines."""
    lines = [("tensor", "shape", "from", "to", "why")]
    for step in steps:
        tensor = step.tensor
        name = tensor.name if tensor.name.isprintable() else ascii(tensor.name)
        shape = " x ".join(map(str, tensor.shape))
        lines.append((name, shape, tensor.type.name, step.type.name if step.changes else "-", step.remark))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

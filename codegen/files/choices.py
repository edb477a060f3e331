"""The type that a command chooses for each tensor, and the report of those choices."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.gguf.tensor_types import TensorType


@dataclass(frozen=True)
class TypeChoice:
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


def report(choices: Sequence[TypeChoice], in_full: bool = False) -> str:
    return f"{_table(choices)}\n{_summary(choices)}" if in_full else _summary(choices)


def _summary(choices: Sequence[TypeChoice]) -> str:
    changed = Counter(choice.type.name for choice in choices if choice.changes)
    counts = [f"{count} to {name}" for name, count in changed.most_common()]
    before, after = sum(choice.tensor.size for choice in choices), sum(choice.size for choice in choices)
    return (
        f"{len(choices)} tensors: {', '.join([*counts, f'{len(choices) - changed.total()} unchanged'])}; "
        f"{before / 1e6:,.1f} MB to {after / 1e6:,.1f} MB"
    )


def _table(choices: Sequence[TypeChoice]) -> str:
    """One line for each tensor. Columns are padded and never wrapped, so that grep finds whole lines."""
    lines = [("tensor", "shape", "from", "to", "why")]
    for choice in choices:
        tensor = choice.tensor
        name = tensor.name if tensor.name.isprintable() else ascii(tensor.name)
        shape = " x ".join(map(str, tensor.shape))
        lines.append(
            (name, shape, tensor.type.name, choice.type.name if choice.changes else "-", choice.remark)
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

"""Declarations of operators, as plain data.

The templates turn them into C structures and a dispatch table. The runtime reads the same data from the
build's manifest, so the two cannot disagree. Nothing here needs TVM.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Role = Literal["input", "history", "table", "output", "memory", "setting"]
Division = Literal["columns", "tokens", "driver"]


@dataclass(frozen=True)
class Field:
    c_type: str
    role: Role = "setting"
    count: int = 0  # of an array's elements; 0 for a single value

    def array(self, count: int) -> "Field":
        return replace(self, count=count)


INPUT = Field("token_rows", "input")  # a row for each token that the operation computes
HISTORY = Field("token_rows", "history")  # a row for every token of the step, even if few need a result
TABLE = Field("token_rows", "table")  # like INPUT, but of any width, read in any order, and never overwritten
OUTPUT = Field("token_rows", "output")
MEMORY = Field("int32_t", "memory")  # which of a sequence's memories: an index into `step_segment.memories`
WEIGHTS = Field("rowloom_weights")
FLOATS = Field("const float *")
FLOAT = Field("float")
INT32 = Field("int32_t")
INT64 = Field("int64_t")
SIZE = Field("size_t")


@dataclass(frozen=True)
class Operator:
    """An operator's arguments, and how threads share its work.

    - "columns": any part of a row can be computed by itself.
    - "tokens": one thread computes a token's whole row.
    - "driver": the C function `run_NAME` divides the work, and `NAME_workspace` says what memory it needs.
    """

    name: str
    fields: Mapping[str, Field]
    division: Division = "driver"
    every_token: bool = False  # it cannot skip the tokens whose result nobody needs

    @property
    def is_gate(self) -> bool:
        """Whether it is elementwise on two rows, so that a projection can apply it to two products."""
        return self.division == "columns" and list(self.fields.values()) == [INPUT, INPUT, OUTPUT]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"is_gate": self.is_gate}

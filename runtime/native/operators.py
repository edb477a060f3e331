"""The runtime's view of a library's operators, built from the declarations in its manifest."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.abi import Weights

_C_TYPES: dict[str, Any] = {
    "float": ctypes.c_float,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "rowloom_weights": Weights,
}


@dataclass(frozen=True)
class Declaration:
    """schedules/operators/declaration.py explains the fields."""

    kind: int
    name: str
    fields: Mapping[str, Mapping[str, Any]]
    division: str
    every_token: bool
    is_gate: bool

    def role(self, field: str) -> str:
        return str(self.fields[field]["role"])


class Operators:
    def __init__(self, manifest: Mapping[str, Any]) -> None:
        declared = manifest["executor"]
        self.most_segments: int = declared["most_segments"]
        self.columns_per_item: int = declared["columns_per_item"]
        self._declarations = {
            operator["name"]: Declaration(kind, **operator)
            for kind, operator in enumerate(declared["operators"])
        }
        self.structures: dict[str, Any] = {}
        arguments = {f"{name}_arguments": each.fields for name, each in self._declarations.items()}
        for name, fields in (declared["structures"] | arguments).items():
            members = [(member, self._c_type(field)) for member, field in fields.items()]
            self.structures[name] = type(name, (ctypes.Structure,), {"_fields_": members})

    def __getitem__(self, name: str) -> Declaration:
        if name not in self._declarations:
            raise RowloomError(f"the kernels have no operator {name!r}, only {', '.join(self._declarations)}")
        return self._declarations[name]

    def rows(self, data: int, stride: int, width: int, groups: int = 1, group_stride: int = 0) -> Any:
        rows = self.structures["token_rows"]
        return rows(data=data, stride=stride, width=width, groups=groups, group_stride=group_stride)

    def arguments(self, name: str, /, **values: Any) -> Any:
        """An operator's structure. What is left out is zero, and arrays are given as lists."""
        structure = self.structures[f"{name}_arguments"]()
        for member, value in values.items():
            setattr(structure, member, tuple(value) if isinstance(value, list) else value)
        return structure

    def _c_type(self, field: Mapping[str, Any]) -> Any:
        name = field["c_type"]
        single = ctypes.c_void_p if name.endswith("*") else self.structures.get(name) or _C_TYPES[name]
        return single * field["count"] if field["count"] else single

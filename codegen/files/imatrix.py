"""Importance matrices: for each weight tensor, the mean square of the activations that meet each column."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.files.roles import READ_BY_ROW
from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.header import MAX_NAME_BYTES, MAX_TENSORS

Floats = NDArray[np.float32]
# Of the largest, so that columns which the calibration text never lit are still rounded with care.
LEAST_IMPORTANCE = 1e-9
# Tensors that meet the same activations, and that llama-imatrix may record under either name.
SAME_INPUT = (
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_exps", "ffn_gate_up_exps"),
    ("ffn_up_exps", "ffn_gate_up_exps"),
    ("ffn_gate_up_exps", "ffn_up_exps"),
)


@dataclass(frozen=True)
class ImportanceMatrix:
    """Only ratios within one expert matter, so `entries` keeps the file's sums, undivided."""

    path: Path
    entries: dict[str, Floats]
    chunks: int = 0
    dataset: str = ""

    @classmethod
    def read(cls, path: Path) -> "ImportanceMatrix":
        """Read mainline llama.cpp's GGUF form or the older .dat form, whatever the file's name."""
        with path.open("rb") as file:
            start = file.read(4)
        try:
            return cls._read_gguf(path) if start == b"GGUF" else cls._read_dat(path)
        except RowloomError:
            raise
        except ValueError:
            raise RowloomError(
                f"{path} is cut off or no importance matrix; make one with llama-imatrix"
            ) from None

    def importance(self, tensor: TensorStream) -> Floats | None:
        """[experts, columns], each expert's in (0, 1]. None if nothing was recorded for the tensor."""
        names = (tensor.name, *(tensor.name.replace(own, other) for own, other in SAME_INPUT))
        sums = next((self.entries[name] for name in names if name in self.entries), None)
        if sums is None:
            return None
        if sums.size != tensor.matrices * tensor.cols:
            if READ_BY_ROW.search(tensor.name):
                return None  # llama-quantize accepts such files too
            raise RowloomError(
                f"{self.path} has {sums.size} values for {tensor.name}, which needs "
                f"{tensor.matrices * tensor.cols}; use an importance matrix of this model"
            )
        if not np.all(np.isfinite(sums) & (sums >= 0)):
            raise RowloomError(
                f"{self.path} has a NaN, infinite or negative value for {tensor.name}; make it again"
            )
        sums = sums.reshape(tensor.matrices, tensor.cols)
        largest = sums.max(axis=1, keepdims=True)
        relative: Floats = np.divide(sums, largest, out=np.ones_like(sums), where=largest > 0)
        return relative.clip(LEAST_IMPORTANCE)

    def metadata(self) -> Metadata:
        keys: Metadata = {"file": self.path.name, "entries_count": np.uint32(len(self.entries))}
        if self.dataset:
            keys["dataset"] = PureWindowsPath(self.dataset).name  # no folders, whichever slash they have
        if self.chunks:
            keys["chunks_count"] = np.uint32(self.chunks)
        return {f"quantize.imatrix.{key}": value for key, value in keys.items()}

    @classmethod
    def _read_gguf(cls, path: Path) -> "ImportanceMatrix":
        with GgufFile.open(path) as file:
            entries = {
                name.removesuffix(".in_sum2"): tensor.data.view(np.float32)
                for name, tensor in file.tensors.items()
                if name.endswith(".in_sum2") and tensor.type.name == "F32"
            }
            if not entries:
                raise ValueError
            datasets = file.array("imatrix.datasets", str, [])
            return cls(path, entries, file.integer("imatrix.chunk_count", 0), "".join(datasets[:1]))

    @classmethod
    def _read_dat(cls, path: Path) -> "ImportanceMatrix":
        data, position = np.memmap(path, np.uint8, "r").data, 0

        def take(size: int) -> memoryview:
            nonlocal position
            position += size
            if position > len(data):
                raise ValueError
            return data[position - size : position]

        def number(limit: int = 2**31) -> int:
            if (value := int.from_bytes(take(4), "little")) > limit:
                raise ValueError
            return value

        def text(limit: int) -> str:
            return bytes(take(number(limit))).decode(errors="surrogateescape")

        entries = {}
        for _ in range(number(MAX_TENSORS)):
            name, _calls = text(MAX_NAME_BYTES), number()
            entries[name] = np.frombuffer(take(4 * number()), np.float32)
        return cls(path, entries) if position == len(data) else cls(path, entries, number(), text(1 << 16))

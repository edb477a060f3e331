"""A memory-mapped GGUF model, in one file or in shards."""

import itertools
import math
import mmap
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.header import DAMAGED, MAX_TENSORS, TensorEntry, parse_header
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import DEFINITION_KEYS, TYPES_BY_ID, TensorType, unknown_type
from rowloom.runtime.memory import HUGE_PAGE

DEFAULT_ALIGNMENT = 32
MAX_SHARDS = 1 << 10
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor whose bytes lie within its file and match its type and shape.

    One of an unknown type has all the bytes up to the next tensor.
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]  # in GGUF's order: columns first
    data: NDArray[np.uint8] = field(repr=False)  # read-only
    mapping: mmap.mmap = field(repr=False)
    offset: int = field(repr=False)  # of the data in its file

    def matrix(self) -> Tensor:
        """The same bytes, with all dimensions but the columns as rows."""
        return Tensor(self.data, self.type, math.prod(self.shape[1:]), self.shape[0])

    def release(self, start: int = 0, stop: int | None = None) -> None:
        """Drop the pages of `data[start:stop]` from memory. Reading them again loads them again."""
        start, stop, _ = slice(start, stop).indices(self.data.size)
        if start < stop:
            # Reading one byte can map the whole huge page around it.
            first_page = (self.offset + start) // HUGE_PAGE * HUGE_PAGE
            size = self.offset + stop - first_page
            self.mapping.madvise(mmap.MADV_DONTNEED, first_page, size + -size % HUGE_PAGE)


@dataclass(eq=False, repr=False)
class GgufFile:
    """Metadata and tensors in file order.

    Arrays are lists. Bytes of a string that are not UTF-8 are kept by the `surrogateescape` handler.
    `metadata_types` holds GGUF's type ids: `(type,)`, or `(ARRAY, item type)`. A split model has the
    metadata of its first shard, with the `split.*` keys.
    """

    paths: list[Path]  # of all shards
    metadata: dict[str, Any]
    metadata_types: dict[str, tuple[int, ...]]
    tensors: dict[str, StoredTensor] = field(default_factory=dict)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Map a file. Any one shard of a split model brings in the others."""
        given = cls._open_shard(Path(path))
        count = given.integer("split.count", 0)
        if count <= 1:
            return given
        paths = _shard_paths(given.path, count)
        return cls._join([given if path == given.path else cls._open_shard(path) for path in paths])

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def alignment(self) -> int:
        return self.integer("general.alignment", DEFAULT_ALIGNMENT, minimum=1, maximum=1 << 30)

    def error(self, message: str) -> RowloomError:
        return RowloomError(f"{self.path}: {message}")

    def integer(
        self, key: str, default: int | None = None, *, minimum: int = 0, maximum: int = (1 << 31) - 1
    ) -> int:
        """A checked value. Here and in the other getters, a key without a default must be present."""
        if key not in self.metadata and default is not None:
            return default
        value = self._get(key, int, None)
        if not minimum <= value <= maximum:
            raise self.error(f"{key} is {value}, outside {minimum} to {maximum}; {DAMAGED}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, int, None) if type(self.metadata.get(key)) is int else None
        number = self._get(key, float, default) if value is None else float(value)
        if not math.isfinite(number):
            raise self.error(f"{key} is {number}; {DAMAGED}")
        return number

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, str, default)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, bool, default)

    def array(self, key: str, item: type[T], default: list[T] | None = None) -> list[T]:
        values = self._get(key, list, default)
        if values and type(values[0]) is not item:
            raise self.error(f"{key} holds {type(values[0]).__name__}, not {item.__name__}; {DAMAGED}")
        return values

    def close(self) -> None:
        """Let go of the tensors. A file is unmapped with the last view of it, so no view dangles."""
        self.tensors = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, key: str, kind: type[T], default: T | None) -> T:
        if key not in self.metadata:
            if default is None:
                raise self.error(f"the metadata lacks {key}; convert or download the model again")
            return default
        value = self.metadata[key]
        if type(value) is not kind:
            raise self.error(f"{key} is of type {type(value).__name__}, not {kind.__name__}; {DAMAGED}")
        return value

    @classmethod
    def _open_shard(cls, path: Path) -> Self:
        if not path.is_file():
            cause = "this is not a regular file" if path.exists() else "no such file"
            raise RowloomError(f"{path}: {cause}; give the path of a GGUF file")
        if path.stat().st_size == 0:
            raise RowloomError(f"{path}: the file is empty; download it again")
        with path.open("rb") as stream:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            header = parse_header(mapping)
        except RowloomError as error:
            raise RowloomError(f"{path}: {error}") from None

        shard = cls([path], header.metadata, header.metadata_types)
        data_start = header.size + -header.size % shard.alignment
        offsets = sorted({len(mapping) - data_start, *(entry.offset for entry in header.tensors)})
        gaps = {offset: following - offset for offset, following in itertools.pairwise(offsets)}
        for entry in header.tensors:
            shard._add(shard._locate(entry, mapping, data_start, gaps.get(entry.offset, 1)))
        by_offset = sorted(shard.tensors.values(), key=lambda tensor: tensor.offset)
        for first, second in itertools.pairwise(by_offset):
            if first.offset + first.data.size > second.offset:
                raise shard.error(f"tensors {first.name!r} and {second.name!r} overlap; {DAMAGED}")
        return shard

    def _type_of(self, type_id: int) -> TensorType:
        """A file in a user's format opens only under the definition that wrote it."""
        kind, prefix = TYPES_BY_ID.get(type_id) or unknown_type(type_id), f"{DEFINITION_KEYS}{type_id}"
        if needed := self.text(f"{prefix}.definition", ""):
            name = self.text(f"{prefix}.name")[:32]
            subject = f"the format {name!r} (type id {type_id}, definition {needed[:16]})"
            if not kind.known:
                raise self.error(
                    f"it needs {subject}; name the file that defines it with --define, "
                    "or first load kernels that were built with it"
                )
            if kind.definition != needed:
                raise self.error(
                    f"it needs {subject}, but {kind.name} has another definition here ({kind.definition}); "
                    "use the one that wrote the file, or quantise the model again"
                )
        return kind

    def _locate(self, entry: TensorEntry, mapping: mmap.mmap, data_start: int, gap: int) -> StoredTensor:
        """`gap` is the bytes from the tensor's start to the next one's."""
        subject, shape, kind = f"tensor {entry.name!r}", entry.shape, self._type_of(entry.type_id)
        if not shape or 0 in shape:
            raise self.error(f"{subject} has a zero dimension in its shape {list(shape)}; {DAMAGED}")
        if not kind.holds(math.prod(shape[1:2]), shape[0]):
            raise self.error(f"{subject} has the shape {list(shape)}, unfit for {kind.name}; {DAMAGED}")
        if entry.offset % self.alignment:
            raise self.error(f"{subject} is not aligned to {self.alignment} bytes; {DAMAGED}")
        start = data_start + entry.offset
        size = math.prod(shape[1:]) * kind.row_bytes(shape[0]) if kind.known else gap
        if start + size > len(mapping):
            raise self.error(f"{subject} ends at byte {start + size}, past the end of the file; {DAMAGED}")
        data = np.frombuffer(mapping, np.uint8, size, start)
        return StoredTensor(entry.name, kind, shape, data, mapping, start)

    def _add(self, tensor: StoredTensor) -> None:
        if tensor.name in self.tensors:
            raise self.error(f"tensor {tensor.name!r} appears twice; {DAMAGED}")
        self.tensors[tensor.name] = tensor

    @classmethod
    def _join(cls, shards: list[Self]) -> Self:
        model = cls([shard.path for shard in shards], shards[0].metadata, shards[0].metadata_types)
        for number, shard in enumerate(shards):
            if (shard.integer("split.no"), shard.integer("split.count")) != (number, len(shards)):
                raise shard.error(f"this is not shard {number + 1} of {len(shards)}; download it again")
            for tensor in shard.tensors.values():
                model._add(tensor)
        expected = model.integer("split.tensors.count", len(model.tensors), maximum=MAX_TENSORS)
        if expected != len(model.tensors):
            raise model.error(
                f"the shards hold {len(model.tensors)} tensors, not {expected}; "
                "they may be of different models, so download them again"
            )
        return model


def shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _shard_paths(path: Path, count: int) -> list[Path]:
    if count > MAX_SHARDS:
        raise RowloomError(f"{path}: split.count is {count}, over the limit of {MAX_SHARDS}; {DAMAGED}")
    name = SHARD_NAME.fullmatch(path.name)
    if not name or int(name["count"]) != count:
        raise RowloomError(
            f"{path}: this is one of {count} shards; name them like MODEL-00001-of-{count:05}.gguf"
        )
    paths = [path.with_name(shard) for shard in shard_names(name["stem"], count)]
    for shard in paths:
        if not shard.exists():
            raise RowloomError(f"{shard}: this shard is missing; put all {count} in one folder")
    return paths

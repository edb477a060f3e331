"""Parse the header of one GGUF file, trusting none of its counts and sizes."""

import mmap
import struct
from dataclasses import dataclass
from typing import Any

from rowloom.runtime.errors import RowloomError

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_ARRAY_ITEMS = 3_000_000  # over all arrays; a vocabulary of 262,144 tokens with merges needs 1,300,000
MAX_HEADER_BYTES = 1 << 27
MAX_NAME_BYTES = 1 << 10
MAX_DIMENSIONS = 4

STRING, ARRAY = 8, 9
SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
DAMAGED = "the file is damaged or incomplete, so download it again"


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the tensor data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    metadata_types: dict[str, tuple[int, ...]]
    tensors: list[TensorEntry]
    size: int


def parse_header(data: mmap.mmap) -> Header:
    _check_magic(data[:64])
    reader = _Reader(data, position=4)
    version = reader.scalar("I")
    if version in (2 << 24, 3 << 24):
        raise RowloomError("the file is big-endian; get the little-endian one")
    if version not in (2, 3):
        raise RowloomError(f"GGUF version {version} is not supported; use a file of version 2 or 3")
    tensor_count = reader.count("Q", "tensors", MAX_TENSORS)
    key_count = reader.count("Q", "metadata keys", MAX_KEYS)

    metadata: dict[str, Any] = {}
    types: dict[str, tuple[int, ...]] = {}
    for _ in range(key_count):
        key = reader.name()
        if key in metadata:
            raise RowloomError(f"the key {key!r} appears twice; {DAMAGED}")
        metadata[key], types[key] = reader.value(key)
    tensors = [reader.tensor_entry() for _ in range(tensor_count)]
    return Header(metadata, types, tensors, reader.position)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise RowloomError("this is a Git LFS pointer, not the model itself; run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise RowloomError("this is not a GGUF file; `codegen convert` makes one from safetensors")


class _Reader:
    def __init__(self, data: mmap.mmap, position: int) -> None:
        self.data = data
        self.position = position
        self.end = min(len(data), MAX_HEADER_BYTES)
        self.items_left = MAX_ARRAY_ITEMS

    def past_end(self) -> RowloomError:
        if self.end < len(self.data):
            return RowloomError(f"the header passes the limit of {MAX_HEADER_BYTES >> 20} MiB; {DAMAGED}")
        return RowloomError(f"the header runs past the end of the file; {DAMAGED}")

    def take(self, size: int) -> bytes:
        start = self.position
        if size > self.end - start:
            raise self.past_end()
        self.position += size
        return self.data[start : self.position]

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def scalar(self, code: str) -> Any:
        return self.scalars(code, 1)[0]

    def count(self, code: str, what: str, limit: int) -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise RowloomError(f"the header declares {count} {what}, over the limit of {limit}; {DAMAGED}")
        return count

    def name(self) -> str:
        return self.take(self.count("Q", "bytes in a name", MAX_NAME_BYTES)).decode(errors="surrogateescape")

    def strings(self, count: int) -> list[str]:
        # A vocabulary has half a million strings, so this loop makes no calls of its own.
        data, position, end = self.data, self.position, self.end
        read_length = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end or (position := start + read_length(data, position)[0]) > end:
                raise self.past_end()
            strings.append(data[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def values(self, key: str, type_id: int, count: int) -> list[Any]:
        if type_id == STRING:
            return self.strings(count)
        if type_id not in SCALAR_CODES:
            raise RowloomError(f"the key {key!r} has the invalid value type {type_id}; {DAMAGED}")
        return list(self.scalars(SCALAR_CODES[type_id], count))

    def value(self, key: str) -> tuple[Any, tuple[int, ...]]:
        type_id = self.scalar("I")
        if type_id != ARRAY:
            return self.values(key, type_id, 1)[0], (type_id,)
        item_type, count = self.scalar("I"), self.scalar("Q")
        self.items_left -= count
        if self.items_left < 0:
            raise RowloomError(
                f"the key {key!r} declares {count} items, and all arrays together may have "
                f"{MAX_ARRAY_ITEMS}; {DAMAGED}"
            )
        return self.values(key, item_type, count), (ARRAY, item_type)

    def tensor_entry(self) -> TensorEntry:
        name = self.name()
        shape = self.scalars("Q", self.count("I", f"dimensions for {name!r}", MAX_DIMENSIONS))
        return TensorEntry(name, shape, self.scalar("I"), self.scalar("Q"))

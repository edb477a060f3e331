"""A GGUF writer that holds only a few rows in memory per thread."""

import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import numpy as np

from rowloom.codegen.files.metadata import Metadata, encode_strings, encode_value
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.system.atomic import whole_file
from rowloom.codegen.system.progress import bar
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import DEFAULT_ALIGNMENT
from rowloom.runtime.gguf.tensor_types import DEFINITION_KEYS, definition_metadata
from rowloom.runtime.native.cores import thread_count

T = TypeVar("T")


def write_gguf(
    path: Path,
    metadata: Metadata,
    tensors: Sequence[TensorStream],
    force: bool = False,
    threads: int | None = None,
) -> None:
    """Write `path` whole or not at all. Each thread makes and writes one chunk at a time."""
    alignment = int(np.asarray(metadata.get("general.alignment", DEFAULT_ALIGNMENT)))

    def padded(size: int) -> int:
        return size + -size % alignment

    *offsets, data_size = accumulate((padded(tensor.size) for tensor in tensors), initial=0)
    header = _header(_with_definitions(metadata, tensors), tensors, offsets)
    data_start = padded(len(header))

    def write_chunk(chunk: tuple[TensorStream, int, range]) -> None:
        tensor, offset, rows = chunk
        with tensor.read(rows) as data:
            assert data.nbytes == len(rows) * tensor.row_bytes
            _write_at(descriptor, data.data, data_start + offset + rows.start * tensor.row_bytes)
            advance(data.nbytes)

    with (
        whole_file(path, data_start + data_size, force) as descriptor,
        bar(f"Writing {path.name}", data_size) as advance,
    ):
        _write_at(descriptor, memoryview(header), 0)
        placed = zip(tensors, offsets, strict=True)
        _share_out(
            write_chunk,
            ((t, offset, rows) for t, offset in placed for rows in t.chunks()),
            thread_count(threads),
        )


def _with_definitions(metadata: Metadata, tensors: Sequence[TensorStream]) -> Metadata:
    """With the keys of just those users' formats that the tensors have."""
    kept = {key: value for key, value in metadata.items() if not key.startswith(DEFINITION_KEYS)}
    for tensor in tensors:
        kept.update(definition_metadata(tensor.type))
    return kept


def _header(metadata: Metadata, tensors: Sequence[TensorStream], offsets: Sequence[int]) -> bytes:
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [encode_strings(key), encode_value(value)]
    for tensor, offset in zip(tensors, offsets, strict=True):
        rank = len(tensor.shape)
        placement = struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type.id, offset)
        parts += [encode_strings(tensor.name), placement]
    return b"".join(parts)


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    data = data.cast("B")
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _share_out(run: Callable[[T], None], jobs: Iterable[T], threads: int) -> None:
    """Run the jobs on `threads` threads. An error or Ctrl-C stops them all before it is passed on."""
    remaining, taking, stopped = iter(jobs), threading.Lock(), threading.Event()

    def work() -> None:
        while not stopped.is_set():
            with taking:
                job = next(remaining, None)
            if job is None:
                return
            run(job)

    with ThreadPoolExecutor(threads) as pool:
        try:
            finished, _ = wait([pool.submit(work) for _ in range(threads)], return_when=FIRST_EXCEPTION)
        except RuntimeError as error:
            raise RowloomError(f"cannot start {threads} threads; ask for fewer with -t") from error
        finally:
            stopped.set()
    for worker in finished:
        worker.result()

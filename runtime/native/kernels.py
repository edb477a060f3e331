"""A generated library, loaded into this process."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import TensorType, add_type, tensor_type
from rowloom.runtime.memory import HUGE_PAGE, reserve
from rowloom.runtime.native import abi
from rowloom.runtime.native.cores import thread_count
from rowloom.runtime.native.loader import REBUILD, open_build
from rowloom.runtime.native.thread_pool import ThreadPool, starting_threads


def _as_array(x: Any) -> NDArray[Any]:
    try:
        return np.from_dlpack(x) if hasattr(x, "__dlpack__") else np.asarray(x)
    except (BufferError, RuntimeError, ValueError) as error:
        raise RowloomError(
            f"cannot read this {type(x).__name__} as an array ({error}); "
            "for PyTorch, pass x.detach().float().cpu()"
        ) from error


class Kernels:
    """Repacks, dequantises and multiplies weights. Any thread may call it."""

    def __init__(self, library: ctypes.CDLL, manifest: dict[str, Any]) -> None:
        self.library, self.manifest = library, manifest
        self.target: str = library.rowloom_target().decode()
        for kind in manifest["user_types"]:
            add_type(TensorType(**kind))
        layouts = map(tensor_type, manifest["targets"][self.target]["matmul"])
        self._types = {kind.id: kind for kind in layouts}
        self._local = threading.local()

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Kernels":
        """Load what `codegen build` wrote to a folder."""
        library, manifest = open_build(Path(folder).absolute())
        abi.declare(library)
        if feature := library.rowloom_missing_feature():
            raise RowloomError(
                f"the library in {folder} needs {feature.decode()}, which this CPU or system lacks; {REBUILD}"
            )
        return cls(library, manifest)

    def supports(self, format: str | TensorType) -> bool:
        """A user's format must also have the definition that the library was built from."""
        kind = tensor_type(format)
        return self._types.get(kind.id) == kind

    def fastest_layout(self, w: Tensor) -> TensorType:
        """The type of the same size that `w` runs fastest in."""
        return self._types.get(self.library.rowloom_fastest_layout(w.type.id, w.rows, w.cols), w.type)

    def repack(self, w: Tensor, format: str | TensorType, out: Any = None, threads: int = 1) -> Tensor:
        """The same weights in another layout, without loss. They go to `out`, a writable buffer, if given."""
        kind = tensor_type(format)
        if kind.family != w.type.family:
            raise RowloomError(
                f"{w.format} does not repack to {kind.name} without loss; use `codegen quantize`"
            )
        self._require(w.type, w.cols)
        self._require(kind)
        result = Tensor(np.empty(w.data.size, np.uint8) if out is None else out, kind, w.rows, w.cols)
        if not result.data.flags.writeable or np.may_share_memory(result.data, w.data):
            raise RowloomError("`out` must be writable, and apart from the tensor's own bytes")
        if kind == w.type:
            result.data[:] = w.data
        else:
            self._share(threads, self.library.rowloom_repack, w, kind.id, result.data.ctypes.data, 0)
        return result

    def dequantize(self, w: Tensor, threads: int = 1) -> NDArray[np.float32]:
        """float32 [rows, cols]."""
        self._require(w.type, w.cols)
        y = np.empty((w.rows, w.cols), np.float32)
        self._share(threads, self.library.rowloom_dequantize, w, y.ctypes.data, 4 * w.cols)
        return y

    def matmul(self, w: Tensor, x: Any, threads: int = 1) -> NDArray[np.float32]:
        """[..., cols] to float32 [..., rows]. `x` is an array, or has DLPack; dense float32 is not copied."""
        if type(x) is not np.ndarray:
            x = _as_array(x)
        if x.shape[-1:] != (w.cols,) or x.dtype.kind not in "fiu":
            raise RowloomError(
                f"{w} multiplies real numbers shaped [tokens, {w.cols}], not {x.dtype} {list(x.shape)}"
            )
        if x.dtype != np.float32 or not x.flags.carray:
            x = np.require(x, np.float32, ["C", "A"])
        tokens, y = x.size // w.cols, np.empty((*x.shape[:-1], w.rows), np.float32)
        pool, shared = self._workspace(w, tokens, threads)
        pool.wake()
        self.library.rowloom_pool_matmul(
            pool.pointer, ctypes.byref(abi.Weights.of(w)), x.ctypes.data, tokens, y.ctypes.data, shared
        )
        return y

    def _workspace(self, w: Tensor, tokens: int, threads: int) -> tuple[ThreadPool, int]:
        """This thread's pool and shared activations, grown to suit a product."""
        kept = self._local.__dict__
        if kept.get("threads") != (threads, os.getpid()):  # a forked child has no helpers
            pool = ThreadPool(self.library, thread_count(threads))
            kept.update(threads=(threads, os.getpid()), pool=pool, shared=b"", fits={})
        if kept["fits"].get((w.type.id, w.cols), -1) < tokens:
            self._require(w.type, w.cols)
            kept["pool"].reserve(self.library.rowloom_scratch_size(w.type.id, w.cols, tokens))
            size = self.library.rowloom_activations_size(w.type.id, w.cols, tokens)
            if size > len(kept["shared"]):
                kept["shared"] = reserve(
                    size, "activations", "use fewer tokens", huge_pages=size >= HUGE_PAGE
                )
                kept["address"] = kept["shared"].ctypes.data
            kept["fits"][w.type.id, w.cols] = tokens
        return kept["pool"], kept["address"]

    def _require(self, kind: TensorType, cols: int | None = None) -> None:
        if not self.supports(kind):
            raise RowloomError(
                f"this library has no {kind.name} kernels; build it with that among its formats"
            )
        if cols and not self.library.rowloom_row_size(kind.id, cols):
            raise RowloomError(f"{cols} columns are more than the kernels take; split the matrix")

    def _share(self, threads: int, function: Callable[..., int], w: Tensor, *arguments: int) -> None:
        """Call a function that ends in (ith, nth) from that many threads."""
        threads, weights = thread_count(threads), ctypes.byref(abi.Weights.of(w))
        with ThreadPoolExecutor(threads) as pool:
            with starting_threads(threads):
                others = [
                    pool.submit(function, weights, *arguments, ith, threads) for ith in range(1, threads)
                ]
            status = max([function(weights, *arguments, 0, threads), *(other.result() for other in others)])
        if status:
            raise RowloomError(f"{w}: {self.library.rowloom_status_message(status).decode()}")

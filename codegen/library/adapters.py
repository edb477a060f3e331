"""Adapters: libraries that another runtime preloads to run its hot path on our kernels."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from rowloom.codegen.library.machine import Platform
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import STORED_TYPES
from rowloom.schedules.formats import FORMATS

TRIAL_FORMAT = "F32"  # in every adapter, for the product that proves the host's layouts
ONLY_MAINLINE = ("TQ1_0", "TQ2_0", "NVFP4", "Q2_0", "F8_E4M3")


@dataclass(frozen=True)
class Adapter:
    host: str
    library: str  # without "lib" and the suffix
    templates: tuple[str, ...]  # the folders that hold its sources
    exports: tuple[str, ...]
    host_types: tuple[str, ...]  # the tensor types that the host can read

    @property
    def file_name(self) -> str:
        return f"lib{self.library}.so"

    def unreadable_types(self, file: GgufFile) -> list[str]:
        names = {tensor.type.name for tensor in file.tensors.values() if tensor.type.known}
        return sorted(names.difference(self.host_types))


ADAPTERS = (
    Adapter(
        "llama.cpp",
        "rowloom-llama",
        ("adapters", "adapters/llama", "adapters/llama/operations"),
        ("ggml_*", "_Z39ggml_backend_cpu_get_extra_buffer*"),
        tuple(kind.name for kind in STORED_TYPES if kind.mainline),
    ),
    Adapter(
        "ik_llama.cpp",
        "rowloom-ik",
        ("adapters", "adapters/ik"),
        ("ggml_graph_compute", "iqk_*"),
        tuple(kind.name for kind in STORED_TYPES if kind.name not in ONLY_MAINLINE),
    ),
)


def named_adapters(names: str | Iterable[str]) -> list[Adapter]:
    """Adapters by their hosts' names, in any case. A name may be several, with commas."""
    listed = ",".join([names] if isinstance(names, str) else names)
    wanted = {name.strip().lower() for name in listed.split(",")} if listed else set()
    hosts = [adapter.host for adapter in ADAPTERS]
    if unknown := wanted.difference(hosts):
        raise RowloomError(f"unknown adapter {min(unknown)!r}; choose from {', '.join(hosts)}")
    return [adapter for adapter in ADAPTERS if adapter.host in wanted]


def find_adapters(names: str | Iterable[str], platform: Platform) -> list[Adapter]:
    adapters = named_adapters(names)
    if adapters and not platform.name.startswith("linux"):
        raise RowloomError(
            f"there are no adapters for {platform.name}; build for Linux, or without --adapter"
        )
    return adapters


def formats_for_hosts(file: GgufFile, adapters: Iterable[Adapter]) -> list[str]:
    """The formats that a model needs. Types without kernels are left to the hosts, which must know them."""
    for adapter in adapters:
        if types := adapter.unreadable_types(file):
            able = [other.host for other in ADAPTERS if not other.unreadable_types(file)]
            advice = f"run it with {able[0]}, or use another file" if able else "use another file"
            raise file.error(f"{adapter.host} cannot read its {', '.join(types)} tensors; {advice}")
    if unknown := sorted({tensor.type.name for tensor in file.tensors.values() if not tensor.type.known}):
        warnings.warn(
            f"the model has tensors of {', '.join(unknown)}, which only a newer host may read", stacklevel=2
        )
    return sorted({TRIAL_FORMAT, *(tensor.type.name for tensor in file.tensors.values())} & FORMATS.keys())

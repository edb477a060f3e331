"""Adapters: libraries that another runtime preloads to run its matrix products on our kernels."""

from collections.abc import Iterable
from dataclasses import dataclass

from rowloom.codegen.library.machine import Platform
from rowloom.runtime.errors import RowloomError


@dataclass(frozen=True)
class Adapter:
    host: str
    library: str  # without "lib" and the suffix
    templates: tuple[str, ...]  # the folders that hold its sources
    exports: tuple[str, ...]


ADAPTERS = (
    Adapter(
        "llama.cpp",
        "rowloom-llama",
        ("adapters", "adapters/llama", "adapters/llama/operations"),
        ("ggml_backend_init", "_Z39ggml_backend_cpu_get_extra_buffer_typesv"),
    ),
    Adapter(
        "ik_llama.cpp",
        "rowloom-ik",
        ("adapters", "adapters/ik"),
        ("ggml_graph_compute", "iqk_*"),
    ),
)


def find_adapters(names: str | Iterable[str], platform: Platform) -> list[Adapter]:
    """Adapters by their hosts' names, in any case. A name may be several, with commas."""
    listed = ",".join([names] if isinstance(names, str) else names)
    wanted = {name.strip().lower() for name in listed.split(",")} if listed else set()
    hosts = [adapter.host for adapter in ADAPTERS]
    if unknown := wanted.difference(hosts):
        raise RowloomError(f"unknown adapter {min(unknown)!r}; choose from {', '.join(hosts)}")
    if wanted and not platform.name.startswith("linux"):
        raise RowloomError(
            f"there are no adapters for {platform.name}; build for Linux, or without --adapter"
        )
    return [adapter for adapter in ADAPTERS if adapter.host in wanted]

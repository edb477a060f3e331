"""Platforms to build for, and which targets this machine runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowloom.codegen.library.cpu import Cpu, this_cpu
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.loader import host_platform_name
from rowloom.schedules.targets import TARGETS, Target


@dataclass(frozen=True)
class Platform:
    name: str
    architecture: str
    llvm_triple: str
    zig_triple: str
    suffix: str = ".so"


PLATFORMS = {
    item.name: item
    for item in (
        Platform("linux-x86_64", "x86_64", "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17"),
        Platform("linux-arm64", "aarch64", "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17"),
        Platform("macos-arm64", "aarch64", "arm64-apple-macosx11.0.0", "aarch64-macos.11.0", ".dylib"),
    )
}


def host_platform() -> Platform:
    name = host_platform_name()
    if name not in PLATFORMS:
        raise RowloomError(
            f"{name} is not supported; build for one of {', '.join(PLATFORMS)} with --platform"
        )
    return PLATFORMS[name]


def require_target(target: Target, cpu: Cpu, way_out: str) -> None:
    if lacking := [feature for feature in target.features if feature not in cpu.features]:
        raise RowloomError(
            f"{target.name} needs {lacking[0]}, which {cpu.model} or its system lacks; {way_out}"
        )


def find_targets(names: str | Sequence[str], cpu: Cpu | None = None) -> list[Target]:
    """Targets by name, in any case, the best first. `native` is the best for `cpu`, or this machine."""
    wanted = {name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)}
    if unknown := wanted - {"native", *TARGETS} or not wanted and {""}:
        raise RowloomError(f"unknown target {min(unknown)!r}; choose from native, {', '.join(TARGETS)}")
    if "native" in wanted:
        wanted.add(next(name for name, target in TARGETS.items() if (cpu or this_cpu()).runs(target)))
    return [target for name, target in TARGETS.items() if name in wanted]


def find_platform(name: str | None, targets: Sequence[Target]) -> Platform:
    """The named platform. By default this machine's, or Linux for another architecture's targets."""
    architectures = {target.architecture for target in targets} - {None}
    if len(architectures) > 1:
        raise RowloomError("one library cannot hold both x86 and Arm targets; build them one after the other")
    if name is None:
        return next(p for p in (host_platform(), *PLATFORMS.values()) if architectures <= {p.architecture})
    found = PLATFORMS.get(name.lower().replace("aarch64", "arm64").replace("x86-64", "x86_64"))
    if not found:
        raise RowloomError(f"unknown platform {name!r}; choose from {', '.join(PLATFORMS)}")
    if not architectures <= {found.architecture}:
        suitable = [t.name for t in TARGETS.values() if t.architecture in (None, found.architecture)]
        raise RowloomError(
            f"{found.name} cannot run {targets[0].name}; choose --target from {', '.join(suitable)}"
        )
    return found

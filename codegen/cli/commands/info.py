"""`codegen info`"""

import textwrap
from collections.abc import Iterable

from rowloom.codegen import build
from rowloom.codegen.cli import options
from rowloom.codegen.files.roles import is_convolution
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.machine import find_targets
from rowloom.codegen.library.records.store import nearest, stored_records
from rowloom.codegen.loading import formats_in
from rowloom.codegen.model_source import resolve_model
from rowloom.codegen.system.table import markdown
from rowloom.runtime.architectures import ARCHITECTURES
from rowloom.runtime.gguf.file import GgufFile, StoredTensor
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.native.cores import default_threads
from rowloom.runtime.native.kernels import Kernels
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.operands import exact_operands
from rowloom.schedules.tiles.settings import shape_class

LABEL_WIDTH = 16


def info(
    spec: options.ModelOption = None,
    target: options.TargetOption = "native",
    no_repack: options.NoRepackOption = False,
    define: options.DefineOption = None,
) -> None:
    """Show CPU features, the chosen target and the formats; with -m, each tensor's format and kernel."""
    cpu = this_cpu()
    _show("CPU", [cpu.model])
    _show("Features", cpu.features or ["none that a target uses"])
    _show("Threads", [str(default_threads())])
    chosen = find_targets(target)[0]
    _show("Target", [chosen.name])
    _show("Runs here", (name for name, each in TARGETS.items() if cpu.runs(each)))
    _show(
        "Tuned", list(map(str, nearest(stored_records(cpu), chosen, None))) or ["nothing; run `codegen tune`"]
    )
    if spec is None:
        _show("Architectures", ARCHITECTURES)
        _show("Formats", sorted(FORMATS))
        return

    with GgufFile.open(resolve_model(spec)) as file:
        name = file.text("general.architecture")
        _show("Model", [str(file.path)])
        _show("Architecture", [name if name in ARCHITECTURES else f"{name[:80]!r} (not supported)"])
        _show("Weights", [f"{sum(tensor.data.size for tensor in file.tensors.values()) / 1e6:.1f} MB"])
        kernels = Kernels.load(build(target, formats_in(file)))
        rows = [
            [repr(name)[1:-1], " x ".join(map(str, tensor.shape)), tensor.type.name]
            + [_kernel(file, tensor, kernels, not no_repack)]
            for name, tensor in file.tensors.items()
        ]
    print(f"\n{markdown([['tensor', 'shape', 'format', 'kernel'], *rows])}")


def _show(label: str, items: Iterable[str]) -> None:
    lines = textwrap.wrap(", ".join(items), 100 - LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
    print(f"{label}:".ljust(LABEL_WIDTH) + ("\n" + " " * LABEL_WIDTH).join(lines))


def _kernel(file: GgufFile, tensor: StoredTensor, kernels: Kernels, repack: bool) -> str:
    if not kernels.supports(tensor.type):
        return "none"
    if len(tensor.shape) == 1:
        return f"{kernels.target} vector"
    if is_convolution(tensor.name):
        return f"{kernels.target} convolution"
    if tensor.name == "token_embd.weight" and "output.weight" in file.tensors:
        return f"{kernels.target} look-up, {tensor.type.name}"
    cols, rows = tensor.shape[:2]
    first = Tensor(tensor.data[: rows * tensor.type.row_bytes(cols)], tensor.type, rows, cols)
    layout = kernels.fastest_layout(first) if repack else tensor.type
    element = exact_operands(TARGETS[kernels.target], FORMATS[layout.name]).element
    tuned = f"{layout.name} {shape_class(cols)}" in kernels.manifest["targets"][kernels.target]["tuned"]
    return f"{kernels.target} {element} matmul, {layout.name}" + ", tuned" * tuned

"""From a model's name to a model that runs."""

import contextlib
import os

from rowloom.codegen import build
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.machine import find_targets, require_target
from rowloom.codegen.library.records.store import stored_records
from rowloom.codegen.model_source import resolve_model
from rowloom.codegen.system import progress
from rowloom.codegen.system.paths import user_path
from rowloom.codegen.workload import threads_task, workload_of_model
from rowloom.runtime.architectures import architecture_of
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.drafts import WITHOUT_WEIGHTS, Draft
from rowloom.runtime.model.model import DEFAULT_BATCH, Model
from rowloom.runtime.native.cores import default_threads
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.quantizer import DRAFT_FORMAT
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.schedules.formats import FORMATS

SLOW_LOAD_BYTES = 1 << 30


def load_model(
    spec: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    target: str = "native",
    repack: bool = True,
    context: int | None = None,
    *,
    batch: int = DEFAULT_BATCH,
    prompt_threads: int | None = None,
    kernels: str | os.PathLike[str] | None = None,
    draft: Draft = "lookup",
) -> Model:
    """Get the model that `-m` would name, build the kernels for its formats unless cached, and load it.

    `kernels` is a folder from `codegen build` to use instead, which needs no compiler.
    """
    if kernels is not None and target != "native":
        raise RowloomError("give --target or --kernels, not both")
    library = None if kernels is None else Kernels.load(user_path(kernels))
    file = _open_runnable(spec, context)
    formats = formats_in(file)
    if draft == "self":
        formats.append(DRAFT_FORMAT)
    elif draft not in WITHOUT_WEIGHTS:
        with _open_runnable(_draft_spec(draft), context) as draft_file:
            draft, formats = draft_file.path, formats + formats_in(draft_file)
    if library is None:
        require_target(find_targets(target)[-1], this_cpu(), "use --target native")
        library = Kernels.load(build(target, formats, threads=threads))
    elif lacking := [name for name in formats if not library.supports(name)]:
        raise RowloomError(
            f"{kernels} has no {lacking[0]} kernels; build it with `codegen build -m {file.path.name}`"
        )
    if not threads:
        threads, tuned_for_prompts = _tuned_threads(file, library)
        prompt_threads = prompt_threads or tuned_for_prompts

    slow = repack and sum(tensor.data.size for tensor in file.tensors.values()) > SLOW_LOAD_BYTES
    with (
        progress.bar("Loading the weights", 1) if slow else contextlib.nullcontext(lambda _: None) as advance
    ):
        return Model.load(
            file,
            library,
            threads,
            context,
            repack,
            batch,
            progress=advance,
            prompt_threads=prompt_threads,
            draft=draft,
        )


def _open_runnable(spec: str | os.PathLike[str] | None, context: int | None) -> GgufFile:
    """A model that cannot run is refused before the wait for its kernels."""
    file = GgufFile.open(resolve_model(spec))
    architecture_of(file)
    Hyperparameters(file, context)
    return file


def _draft_spec(draft: Draft) -> Draft:
    if isinstance(draft, str) and not set(draft) & {"/", "."} and not os.path.exists(draft):
        raise RowloomError(f"there is no drafter {draft!r}; give lookup, self, none, or a model as for -m")
    return draft


def _tuned_threads(file: GgufFile, kernels: Kernels) -> tuple[int | None, int | None]:
    """For generation and for prompts, if they were tuned with the cores that this process has."""
    if workload := workload_of_model(file):
        wanted = threads_task(workload)
        # A record of another layout of the same weights serves if this one has none.
        for record in sorted(stored_records(this_cpu()), key=lambda record: record.task != wanted):
            same_setup = (record.target, record.threads) == (kernels.target, default_threads())
            if same_setup and record.task.in_base_format == wanted.in_base_format:
                return record.tuned.generation, record.tuned.prompt
    return None, None


def formats_in(file: GgufFile) -> list[str]:
    """Those that there can be kernels for. A tensor of another type is refused only by what must read it."""
    kinds = {tensor.type for tensor in file.tensors.values()}
    return sorted(kind.name for kind in kinds if kind.name in FORMATS or kind.definition) or ["F32"]

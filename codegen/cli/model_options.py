"""The options of every command that loads a model and runs it: `run`, `chat` and `perplexity`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from rowloom.codegen.cli import options
from rowloom.codegen.system.progress import note

if TYPE_CHECKING:
    from rowloom.runtime.model.model import Model


@dataclass(frozen=True)
class ModelOptions:
    spec: options.ModelOption = None
    hub_file: Annotated[
        str | None,
        Option("--hf-file", "-hff", metavar="FILE", help="The file to take from -hf's repository."),
    ] = None
    threads: options.ThreadsOption = None
    prompt_threads: Annotated[
        int | None, Option("--threads-batch", "-tb", min=1, help="Threads for prompts. By default, as -t.")
    ] = None
    batch: Annotated[
        int | None,
        Option(
            "--batch-size", "-b", min=1, help="Prompt tokens that are evaluated together. By default, 512."
        ),
    ] = None
    physical_batch: Annotated[
        int | None, Option("--ubatch-size", "-ub", min=1, help="Like -b. The smaller of the two applies.")
    ] = None
    target: options.TargetOption = "native"
    kernels: Annotated[
        Path | None,
        Option("--kernels", metavar="DIR", help="Use this folder from `codegen build`, and compile nothing."),
    ] = None
    no_repack: options.NoRepackOption = False
    define: options.DefineOption = None
    gpu_layers: Annotated[str, Option("--n-gpu-layers", "--gpu-layers", "-ngl", hidden=True)] = "0"

    def __post_init__(self) -> None:
        if self.gpu_layers != "0":
            raise BadParameter("rowloom runs on the CPU only; give 0, or leave it out", param_hint="-ngl")
        if self.hub_file and not self.spec:
            raise BadParameter("name its repository with -hf OWNER/NAME", param_hint="-hff")

    def load(self, context: int | None, spec: str | None = None, **settings: Any) -> "Model":
        """The model that the options name, or else `spec`. `settings` are further ones of `load_model`."""
        from rowloom.codegen.loading import load_model

        if spec is None:
            spec = f"{self.spec}:{self.hub_file}" if self.hub_file else self.spec
        if batches := [size for size in (self.batch, self.physical_batch) if size]:
            settings["batch"] = min(batches)
        model = load_model(
            spec,
            self.threads,
            self.target,
            not self.no_repack,
            context,
            prompt_threads=self.prompt_threads,
            kernels=self.kernels,
            **settings,
        )
        if context and context > model.context:
            note(f"The context holds {model.context} tokens, since the model was trained for no more.")
        return model

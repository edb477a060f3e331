"""`codegen build`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from rowloom.codegen.cli.options import DefineOption, ModelOption
from rowloom.runtime.errors import RowloomError


def build(
    target: Annotated[
        str, Option(help="One or more instruction sets of one architecture, with commas.")
    ] = "native",
    formats: Annotated[str | None, Option(help="Formats, with commas. By default, all.")] = None,
    model: ModelOption = None,
    out: Annotated[Path | None, Option(help="The folder to write to. By default, one in the cache.")] = None,
    platform: Annotated[str | None, Option(help="linux-x86_64, linux-arm64 or macos-arm64.")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="Also write a library for llama.cpp or ik_llama.cpp to preload."),
    ] = None,
    static: Annotated[bool, Option("--static", help="Also write a static archive.")] = False,
    emit: Annotated[
        bool, Option("--emit", help="Also save each kernel's TIR, LLVM IR and assembly.")
    ] = False,
    tuning: Annotated[
        Path | None, Option(metavar="FILE", help="Build for the machine that exported these records.")
    ] = None,
    no_tuning: Annotated[
        bool, Option("--no-tuning", help="Ignore this machine's records and cache sizes.")
    ] = False,
    threads: Annotated[
        int | None, Option("--threads", "-t", min=1, help="Prefer the records tuned for so many threads.")
    ] = None,
    define: DefineOption = None,
) -> None:
    """Generate a kernel library, and print its folder."""
    from rowloom.codegen.library import builder
    from rowloom.codegen.library.adapters import formats_for_hosts, named_adapters
    from rowloom.codegen.loading import formats_in
    from rowloom.codegen.model_source import resolve_model
    from rowloom.runtime.gguf.file import GgufFile

    if formats is not None and model is not None:
        raise RowloomError("give --formats or --model, not both")
    if tuning and no_tuning:
        raise RowloomError("give --tuning or --no-tuning, not both")
    wanted: str | list[str] | None = formats
    if model is not None:
        file = GgufFile.open(resolve_model(model))
        wanted = formats_for_hosts(file, named_adapters(adapter)) if adapter else formats_in(file)
    print(
        builder.build(
            target,
            wanted,
            out,
            platform=platform,
            adapters=adapter or (),
            static=static,
            emit=emit,
            tuning=tuning or not no_tuning,
            threads=threads,
        )
    )

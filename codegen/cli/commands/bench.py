"""`codegen bench`"""

import contextlib
import itertools
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from rowloom.codegen.cli import options
from rowloom.codegen.cli.bench_answers import bench_answers
from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.codegen.system.progress import bar
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import default_threads, thread_count


class Output(StrEnum):
    MD = "md"
    JSON = "json"


def _counts(*names: str, help: str) -> Any:
    return Option(*names, metavar="N,...", help=help, show_default=False)


def bench(
    specs: Annotated[
        list[str] | None, Option("--model", "-m", "-hf", metavar="MODEL,...", help="Files or repositories.")
    ] = None,
    prompts: Annotated[list[str] | None, _counts("--n-prompt", "-p", help="Prompt lengths; 512.")] = None,
    lengths: Annotated[list[str] | None, _counts("--n-gen", "-n", help="Tokens to generate; 128.")] = None,
    depths: Annotated[list[str] | None, _counts("--n-depth", "-d", help="Tokens already held; 0.")] = None,
    threads: Annotated[list[str] | None, _counts("--threads", "-t", help="Thread counts.")] = None,
    repetitions: Annotated[
        int | None, Option("--repetitions", "-r", min=1, help="Of each test; 5, or 1 with --prompts.")
    ] = None,
    output: Annotated[Output, Option("--output", "-o", case_sensitive=False)] = Output.MD,
    against: Annotated[
        list[Path] | None,
        Option(
            "--against",
            metavar="PEER",
            help="Take turns with this llama-bench or Python with openvino-genai; for --kernels, a libggml.",
        ),
    ] = None,
    twins: Annotated[
        list[str] | None,
        Option("--twin", metavar="FILE,...", help="Each model's base or interleaved twin, for the peers."),
    ] = None,
    plot: Annotated[Path | None, Option("--plot", help="Also draw a chart: .png, .svg or .pdf.")] = None,
    bandwidth: Annotated[
        bool, Option("--bandwidth", help="Also give generation as a share of the memory's read rate.")
    ] = False,
    target: options.TargetOption = "native",
    no_repack: options.NoRepackOption = False,
    kernels: Annotated[
        bool, Option("--kernels", help="Time matrix products alone; -p is their token counts.")
    ] = False,
    formats: Annotated[
        str | None, Option(help="With --kernels: formats, with commas. By default, all.")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        Option("--prompts", metavar="FILE", help="Time real answers to these prompts, one a line."),
    ] = None,
    draft: Annotated[
        str | None, Option("--draft", "-md", help="With --prompts: lookup, self, none or a smaller model.")
    ] = None,
    define: options.DefineOption = None,
) -> None:
    """Measure a model's speed in tokens per second, as llama-bench does. A count of 0 skips a test."""
    if prompt_file:
        one_each: list[list[Any]] = [
            _names(specs),
            _names(twins),
            _numbers(lengths, 256, "-n"),
            _numbers(threads, 0, "-t"),
        ]
        if prompts or depths or plot or bandwidth or kernels or formats or max(map(len, one_each)) > 1:
            raise RowloomError(
                "--prompts takes --draft, --against, -r, -o, --target, --no-repack, "
                "and one value for each of -m, --twin, -n and -t"
            )
        spec, twin, limit, pool = ((values or [None])[0] for values in one_each)
        model_options = ModelOptions(spec, threads=pool or None, target=target, no_repack=no_repack)
        bench_answers(
            prompt_file,
            model_options,
            draft or "lookup",
            limit or 0,
            repetitions or 1,
            against or [],
            twin,
            output,
        )
        return
    if draft:
        raise RowloomError("--draft needs --prompts, since random tokens say nothing about guessing")
    repetitions = repetitions or 5
    if kernels:
        if specs or twins or bandwidth or plot or lengths or depths or len(against or ()) > 1:
            raise RowloomError(
                "--kernels takes --formats, -p, -t, -r, -o, --target, --no-repack and one --against"
            )
        counts = [count for count in _numbers(prompts or ["1,4,16,512"], 0, "-p") if count] or [1]
        for size in map(thread_count, _numbers(threads, default_threads(), "-t")):
            _bench_kernels(target, formats, counts, size, repetitions, against, not no_repack, output)
        return
    if formats:
        raise RowloomError("--formats needs --kernels; a model's formats come from its file")

    from rowloom.codegen.benchmarks import models, report
    from rowloom.codegen.benchmarks.ceilings import Ceilings
    from rowloom.codegen.benchmarks.llama_bench import LlamaBench
    from rowloom.codegen.benchmarks.results import Result, SpeedTest
    from rowloom.codegen.loading import load_model
    from rowloom.codegen.model_source import resolve_model
    from rowloom.schedules.targets import TARGETS

    tests = [(count, 0) for count in _numbers(prompts, 512, "-p") if count]
    tests += [(0, count) for count in _numbers(lengths, 128, "-n") if count]
    starts = _numbers(depths, 0, "-d")
    pools = [thread_count(count) for count in _numbers(threads, 0, "-t")] if threads else [None]
    if not tests:
        raise RowloomError("there is nothing to time; give -p or -n a count over 0")
    if plot:
        report.check_chart(plot)
    peers = [LlamaBench(program) for program in against or ()]
    files = [[resolve_model(spec)] for spec in _names(specs)] or [[resolve_model(None)]]
    if twins:
        if not peers or len(_names(twins)) != len(files):
            raise RowloomError("--twin needs --against, and one file for each model, in the same order")
        for group, twin in zip(files, _names(twins), strict=True):
            group.append(Path(twin))
            models.check_twin(*group)

    results: list[Result] = []
    context = max(starts) + max(map(sum, tests))
    for group, pool in itertools.product(files, pools):
        with (
            load_model(group[0], pool, target, not no_repack, context) as model,
            bar(f"Timing {group[0].name}", len(starts) * repetitions) as advance,
        ):
            measured = bandwidth and any(generated for _, generated in tests)
            ceilings = Ceilings(TARGETS[model.kernels.target], model.threads) if measured else None
            for depth in starts:
                some = [
                    Result(
                        group[0],
                        model.kernels.target,
                        not no_repack,
                        model.prompt_threads if each.prompt > 1 else model.threads,
                        each,
                    )
                    for each in (SpeedTest(*test, depth) for test in tests)
                ]
                models.compare(model, some, repetitions, peers, group, ceilings, advance)
                results += some

    versions = {peer.program: peer.version for peer in peers}
    print((report.as_json if output is Output.JSON else report.as_table)(results, versions))
    if plot:
        report.draw_chart(results, plot)
    if peers and not any(result.peers for result in results):
        raise RowloomError("no peer ran any test; give a file that it reads with --twin, or another peer")


def _bench_kernels(
    target: str,
    formats: str | None,
    counts: list[int],
    threads: int,
    repetitions: int,
    against: list[Path] | None,
    repack: bool,
    output: Output,
) -> None:
    from rowloom.codegen import build
    from rowloom.codegen.benchmarks import products
    from rowloom.codegen.benchmarks.ceilings import Ceilings
    from rowloom.codegen.benchmarks.ggml_peer import GgmlPeer
    from rowloom.runtime import Kernels
    from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME, tensor_type
    from rowloom.schedules.targets import TARGETS

    with contextlib.closing(GgmlPeer(against[0])) if against else contextlib.nullcontext() as peer:
        library = Kernels.load(build(target, formats))
        names = (
            [tensor_type(name.strip()).name for name in formats.split(",")]
            if formats
            else [kind.name for kind in TYPES_BY_NAME.values() if library.supports(kind)]
        )
        ceilings = Ceilings(TARGETS[library.target], threads)
        speeds = list(
            products.measure_products(library, names, counts, threads, repetitions, ceilings, peer, repack)
        )
    print((products.as_json if output is Output.JSON else products.as_table)(speeds, ceilings))


def _names(values: list[str] | None) -> list[str]:
    return [
        name for value in values or () for name in ([value] if os.path.exists(value) else value.split(","))
    ]


def _numbers(values: list[str] | None, default: int, flag: str) -> list[int]:
    parts = [part.strip() for value in values or [str(default)] for part in value.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise BadParameter("give whole numbers from 0 up, with commas between them", param_hint=flag)
    return list(dict.fromkeys(map(int, parts)))

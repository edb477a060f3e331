"""`codegen tune`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from rowloom.codegen.cli import options
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import encode, read_records
from rowloom.codegen.system.atomic import check_output, write_whole
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError

DEFAULT_BUDGET = 240


def tune(
    model: options.ModelOption = None,
    formats: Annotated[str | None, Option(help="Formats, with commas. By default, the common ones.")] = None,
    target: options.TargetOption = "native",
    threads: options.ThreadsOption = None,
    budget: Annotated[int, Option(metavar="SECONDS", min=5, help="How long to search.")] = DEFAULT_BUDGET,
    again: Annotated[bool, Option("--again", help="Search also what earlier runs have finished.")] = False,
    rpc: Annotated[str | None, Option(metavar="HOST:PORT", help="Measure on this TVM RPC server.")] = None,
    plot: Annotated[Path | None, Option("--plot", help="Also draw a chart: .png, .svg or .pdf.")] = None,
    show: Annotated[bool, Option("--show", help="List this machine's records.")] = False,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Write the machine's records to a file.")
    ] = None,
    source: Annotated[
        Path | None, Option("--import", metavar="FILE", help="Take in exported records.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Let --export replace a file.")] = False,
) -> None:
    """Search for the fastest kernels on a machine. Later builds and runs use them."""
    from rowloom.codegen.benchmarks.report import check_chart
    from rowloom.codegen.tuning import report, tuner

    if formats is not None and model is not None:
        raise RowloomError("give --formats or --model, not both")
    asked = again or (model, formats, rpc, threads, target, budget) != (None,) * 4 + (
        "native",
        DEFAULT_BUDGET,
    )
    if asked and (show or source):
        raise RowloomError("--show and --import do not tune; leave out the options of a search")
    if plot:
        check_chart(plot)
    if export:
        check_output(export, force)
    if source:
        _import(source)

    if asked or not (show or export or source):
        cpu, records = tuner.tune(model, formats, target, threads, budget, rpc, again)
    else:
        cpu, records = this_cpu(), store.stored_records(this_cpu())
    if not records:
        if export or plot:
            raise RowloomError(f"there are no tuning records for {cpu.model}; run `codegen tune` first")
        note(f"There are no tuning records for {cpu.model}.")
        return
    print(report.as_table(records))
    if export:
        write_whole(export, encode(store.stored_records(cpu)))
    if plot:
        report.draw_chart(records, plot)


def _import(path: Path) -> None:
    records = read_records(path)
    for record in records:
        store.take_in(record)
    for differences in dict.fromkeys("; ".join(this_cpu().differences(record.cpu)) for record in records):
        if differences:
            note(
                f"Records for another CPU ({differences}) are kept apart and not used here; "
                "see `codegen build --tuning`."
            )

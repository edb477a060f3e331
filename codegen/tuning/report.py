"""Records as a before-and-after table, or as a chart against the machine's ceilings."""

import statistics
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from rowloom.codegen.benchmarks.ceilings import Ceilings
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.records.record import ATTENTION, Record
from rowloom.codegen.system.table import markdown
from rowloom.codegen.tuning.subjects import GENERATION, WORKLOADS
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.operands import exact_operands


def as_table(records: Sequence[Record]) -> str:
    rows = [["target", "threads", "task", *(f"{name}, G/s" for name in WORKLOADS), "changed"]]
    for record in records:
        speeds = [record.speeds.get(name) for name in WORKLOADS]
        cells = [
            f"{s.before:.1f} -> {s.after:.1f} ({s.after / s.before - 1:+.0%})" if s else "-" for s in speeds
        ]
        changed = ", ".join(f"{name}={value}" for name, value in record.changes.items())
        rows.append([record.target, str(record.threads), str(record.task), *cells, changed or "-"])
    return markdown(rows)


def draw_chart(records: Sequence[Record], path: Path) -> None:
    """The ceilings are measured now, so only this machine's matrix products have them."""
    from matplotlib.figure import Figure

    shown = [record for record in records if record.speeds.keys() >= WORKLOADS.keys()]
    ceilings = cache(Ceilings)

    def ceiling(record: Record, workload: str) -> float:
        if this_cpu().differences(record.cpu) or record.task.kind == ATTENTION:
            return float("nan")
        target, format = TARGETS[record.target], FORMATS[record.task.format]
        limits = ceilings(target, record.threads)
        if workload == "prompt":
            return limits.multiply_adds[exact_operands(target, format).element] / 1e9
        weights = limits.read_bytes() * format.rows * format.columns / format.block_bytes
        return weights * statistics.fmean(GENERATION) / 1e9

    figure = Figure(figsize=(11, 1.6 + 0.5 * len(shown)), layout="constrained")
    places = range(len(shown))
    for axes, workload in zip(figure.subplots(1, 2, sharey=True), WORKLOADS, strict=True):
        for offset, side, colour in ((-0.2, "before", "#b8c4ce"), (0.2, "after", "#2f6f9f")):
            speeds = [getattr(record.speeds[workload], side) for record in shown]
            axes.barh([place + offset for place in places], speeds, 0.4, color=colour, label=side)
        axes.scatter([ceiling(r, workload) for r in shown], places, 400, "black", marker="|", label="ceiling")
        axes.set_xlabel(f"{workload}, G multiply-adds/s")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_yticks(places, [f"{record.task}, {record.target}" for record in shown])
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, markerscale=0.5)
    figure.savefig(path, dpi=130)

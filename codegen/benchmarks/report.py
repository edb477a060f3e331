"""The model benchmark's results as a table, JSON or a chart."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from rowloom.codegen.benchmarks.results import Result, Setting, Speed
from rowloom.codegen.system.table import markdown
from rowloom.runtime.errors import RowloomError

Versions = Mapping[Path, str]  # of each peer's program
CHART_SUFFIXES = (".png", ".svg", ".pdf")


def as_table(results: Sequence[Result], versions: Versions) -> str:
    shares = any(result.read_share for result in results)
    heading = ["model", "target", "threads", "test", "t/s", *["of bandwidth"] * shares]
    rows = [[*heading, "peer t/s", "ratio", "fastest peer setting"] if versions else heading]
    for result in results:
        row = [
            result.model.name,
            result.target,
            str(result.threads),
            result.test.name,
            _spread(result.ours),
            *[f"{result.read_share:.0%}" if result.read_share else "-"] * shares,
        ]
        if best := result.best_peer:
            row += [_spread(result.peers[best]), f"{result.ratio:.2f}", _describe(best, result, versions)]
        rows.append(row + ["-"] * (len(rows[0]) - len(row)))
    return markdown(rows)


def as_json(results: Sequence[Result], versions: Versions) -> str:
    """llama-bench's keys, and with peers also `ratio` and `peers`, the fastest first."""
    rows = []
    for result in results:
        row = {
            "model_filename": str(result.model),
            "target": result.target,
            "repack": result.repack,
            "n_threads": result.threads,
            **dict(zip(("n_prompt", "n_gen", "n_depth"), result.test, strict=True)),
            "test": result.test.name,
            **_statistics(result.ours),
            **({"bandwidth_share": result.read_share} if result.read_share else {}),
        }
        peers = [
            {
                "program": str(setting.program),
                "build_commit": versions[setting.program],
                "model_filename": str(setting.model),
                "flags": setting.flags,
                **_statistics(speed),
            }
            for setting, speed in sorted(result.peers.items(), key=lambda item: -item[1].mean)
        ]
        rows.append(row | {"ratio": result.ratio, "peers": peers} if versions else row)
    return json.dumps(rows, indent=2)


def check_chart(path: Path) -> None:
    """Fail before the timing, not after it."""
    if path.suffix.lower() not in CHART_SUFFIXES:
        raise RowloomError(f"{path}: cannot draw this kind of file; use {', '.join(CHART_SUFFIXES)}")
    if not path.parent.is_dir():
        raise RowloomError(f"{path.parent}: no such folder; create it, or choose another")
    if importlib.util.find_spec("matplotlib") is None:
        raise RowloomError("a chart needs matplotlib; install rowloom's `plot` extra, or matplotlib itself")


def draw_chart(results: Sequence[Result], path: Path) -> None:
    """One bar for each result: our speed over the fastest peer's, or tokens per second without peers."""
    from matplotlib.figure import Figure

    compared = [result for result in results if result.ratio]
    shown = compared or results
    several = len({result.threads for result in shown}) > 1
    names = [f"{r.model.stem}, {r.test.name}" + f", {r.threads} threads" * several for r in shown]
    labels = [
        f"{r.ratio:.2f}x ({r.ours.mean:.0f} vs {r.ours.mean / r.ratio:.0f} t/s)"
        if r.ratio
        else f"{r.ours.mean:.1f}"
        for r in shown
    ]
    figure = Figure(figsize=(9, 1 + 0.32 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(shown)), [r.ratio or r.ours.mean for r in shown], color="#2f6f9f")
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set_xlabel("rowloom's speed over the fastest peer setting" if compared else "tokens per second")
    if compared:
        axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.35)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _spread(speed: Speed) -> str:
    return f"{speed.mean:.2f} +/- {speed.deviation:.2f}"


def _statistics(speed: Speed) -> dict[str, object]:
    return {"avg_ts": speed.mean, "stddev_ts": speed.deviation, "samples_ts": speed.samples}


def _describe(setting: Setting, result: Result, versions: Versions) -> str:
    twin = [f"on {setting.model.name}"] if setting.model != result.model else []
    return " ".join([setting.program.name, versions[setting.program], *setting.flags, *twin])

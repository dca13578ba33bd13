"""Presents results as Markdown tables and as a plot."""

import pathlib
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .workloads import SIX

Group = dict[str, dict[str, Any]]  # workload -> contender -> timing
_COLOURS = {
    "native": "C0",
    "bridge": "C2",
    "xla": "C9",
    "bfloat16": "C4",
    "fbgemm": "C1",
    "floor": "0.75",
}
_COLOURS |= {"torch": "C3", "dense": "C5", "one call": "C0", "two calls": "C9", "plain": "C4"}
_COLOURS |= {"rows": "C7", "raw ids": "C0", "fused": "C0", "grad": "C2", "loss": "0.75"}


def speedup(timings: dict[str, Any], name: str, baseline: str | None = None) -> float:
    """Returns how many times faster `name` is than the baseline, by default the first contender."""
    return timings[baseline or next(iter(timings))]["median_ms"] / timings[name]["median_ms"]


def tables(results: dict[str, Group]) -> str:
    """Returns a Markdown section for each group, with its speed-ups and then all its measurements."""
    sections = (
        f"## {name}\n\n"
        + (_devices(group) if name == "devices" else _ratios(group))
        + "\n\n"
        + _details(group)
        for name, group in results.items()
    )
    return "\n\n".join(sections) + "\n"


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _ratios(group: Group) -> str:
    baseline, *others = dict.fromkeys(name for timings in group.values() for name in timings)

    def cell(timings: dict[str, Any], name: str) -> str:
        ratio = speedup(timings, name) if name in timings else None
        return "" if ratio is None else f"{ratio:.{1 if ratio >= 1 else 3}f}×"

    rows = [
        [w, f"{t[baseline]['median_ms']:.2f}", *(cell(t, n) for n in others)]
        for w, t in group.items()
    ]
    # A group's mean covers its six workloads, and not an extra one that follows them.
    six = list(group.values())[:6]
    if len(six) == 6 and (len(group) == 6 or all(workload.name in group for workload in SIX)):
        means = (statistics.geometric_mean(speedup(t, name) for t in six) for name in others)
        rows.insert(
            len(six),
            ["**geometric mean**", "", *(f"**{m:.{1 if m >= 1 else 3}f}×**" for m in means)],
        )
    return _markdown(["Workload", f"{baseline}, ms", *others], rows)


def _details(group: Group) -> str:
    header = ["Workload", "Contender", "Median, ms", "Quartiles, ms", "First step, s", "Distance"]
    header.append("Temporaries, in ids × width × 4 bytes")
    rows = (
        [
            workload,
            name,
            f"{t['median_ms']:.3f}",
            "{:.3f} to {:.3f}".format(*t["quartiles_ms"]),
            f"{t['first_step_s']:.2f}",
            "" if t["distance"] is None else f"{t['distance']:.0e}",
            "" if t.get("temporaries") is None else f"{t['temporaries']:.2f}",
        ]
        for workload, timings in group.items()
        for name, t in timings.items()
    )
    return _markdown(header, rows)


def _devices(group: Group) -> str:
    (timings,) = group.values()
    sizes = "held_bytes", "temporary_bytes", "exchanged_bytes"
    rows = (
        [n, f"{t['median_ms']:.1f}", *(f"{t[size] / 1e6:.1f}" for size in sizes)]
        for n, t in timings.items()
    )
    return _markdown(["Devices", "A step, ms", "Held, MB", "Temporary, MB", "Exchanged, MB"], rows)


def plot(results: dict[str, Group], path: pathlib.Path) -> None:
    """Saves a figure with a panel for each group of more than two workloads, if there is any."""
    groups = {name: group for name, group in results.items() if len(group) > 2}
    if not groups:
        return
    figure = Figure(figsize=(10, 2.7 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False)[:, 0]
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        baseline, *others = next(iter(group.values()))
        places = np.arange(len(group))
        if "sweep" in title:
            for name in (baseline, *others):
                axes.plot(
                    places,
                    [t[name]["median_ms"] for t in group.values()],
                    "o-",
                    label=name,
                    color=_COLOURS[name],
                )
            axes.set_ylabel("ms a step")
        else:
            shown = [name for name in others if name != "dense"]
            for i, name in enumerate(shown):
                heights, width = [speedup(t, name) for t in group.values()], 0.85 / len(shown)
                bars = axes.bar(
                    places + (i + 0.5) * width - 0.425,
                    heights,
                    width,
                    label=name,
                    color=_COLOURS[name],
                )
                axes.bar_label(bars, fmt="%.1f", fontsize=6)
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set_ylabel(f"times faster than {baseline}")
        axes.set(title=title, yscale="log", xticks=places, xticklabels=list(group))
        axes.margins(y=0.12)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=100)

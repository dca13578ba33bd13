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
_COLOURS |= {
    "rows": "C7",
    "raw ids": "C0",
    "fused": "C0",
    "grad": "C2",
    "jax": "C4",
    "loss": "0.75",
}


def speedup(timings: dict[str, Any], name: str, baseline: str | None = None) -> float:
    """Returns how many times faster `name` is than the baseline, by default the first contender."""
    return timings[baseline or next(iter(timings))]["median_ms"] / timings[name]["median_ms"]


def summary(timings: dict[str, Any]) -> str:
    """Returns one line with each contender's median time, or with each plain number."""
    return ", ".join(
        f"{name} {x['median_ms']:.2f} ms" if isinstance(x, dict) else f"{name} {x:.2f}"
        for name, x in timings.items()
    )


def tables(results: dict[str, Group]) -> str:
    """Returns a Markdown section for each group, with its speed-ups and then all its measurements."""

    def section(name: str, group: Group) -> str:
        if not _is_race(group):
            return _numbers(group)
        return f"{_devices(group) if name == 'devices' else _ratios(group)}\n\n{_details(group)}"

    return "\n".join(f"## {name}\n\n{section(name, group)}\n" for name, group in results.items())


def _is_race(group: Group) -> bool:
    return all(isinstance(x, dict) for timings in group.values() for x in timings.values())


def _numbers(group: Group) -> str:
    names = list(next(iter(group.values())))
    rows = ([row, *(f"{numbers[name]:.2f}" for name in names)] for row, numbers in group.items())
    return _markdown(["", *names], rows)


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _ratios(group: Group) -> str:
    baseline, *others = dict.fromkeys(name for timings in group.values() for name in timings)

    def cell(timings: dict[str, Any], name: str) -> str:
        ratio = speedup(timings, name) if name in timings else None
        return "" if ratio is None else f"{ratio:.{2 if ratio >= 0.1 else 3}f}×"

    rows = [
        [w, f"{t[baseline]['median_ms']:.2f}", *(cell(t, n) for n in others)]
        for w, t in group.items()
    ]
    # The mean of the optimizers' six workloads leaves out the extra one that follows them.
    has_extra = all(workload.name in group for workload in SIX)
    counted = list(group.values())[: len(SIX) if has_extra else None]
    if len(counted) >= len(SIX):
        ratios = ([speedup(t, name) for t in counted] for name in others)
        cells = (f"**{statistics.geometric_mean(x):.2f}× ({min(x):.2f})**" for x in ratios)
        rows.insert(len(counted), ["**geometric mean (worst)**", "", *cells])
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
    groups = {name: group for name, group in results.items() if len(group) > 2 and _is_race(group)}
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
                    color=_COLOURS.get(name),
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
                    color=_COLOURS.get(name),
                )
                axes.bar_label(bars, fmt="%.1f", fontsize=6)
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set_ylabel(f"times faster than {baseline}")
        axes.set(title=title, yscale="log", xticks=places, xticklabels=list(group))
        axes.margins(y=0.12)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=100)

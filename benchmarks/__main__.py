"""Runs the benchmarks, and writes results.md, results.json and results.png."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import platform
import warnings

import jax

from . import report
from .suites import SUITES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--rounds", type=int, default=4, help="blocks of 32 steps for each contender"
    )
    parser.add_argument(
        "--out", type=pathlib.Path, default="out/bench", help="default: %(default)s"
    )
    args = parser.parse_args()
    if args.rounds < 1 or set(args.suites) - SUITES.keys():
        parser.error(f"choose at least one round, and suites from {', '.join(SUITES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Sparse invariant checks")

    machine = {name: importlib.metadata.version(name) for name in ("jax", "optax", "torch")}
    machine |= {
        "device": jax.devices()[0].device_kind,
        "cores": f"{os.cpu_count()} {platform.machine()}",
    }
    results: dict[str, report.Group] = {}
    for suite in args.suites or SUITES:
        for group, workload, timings in SUITES[suite](args.rounds):
            results.setdefault(group, {})[workload] = timings
            print(f"{group}, {workload}: {report.summary(timings)}", flush=True)
            (args.out / "results.json").write_text(
                json.dumps({"machine": machine, **results}, indent=1)
            )
    tables = report.tables(results)
    (args.out / "results.md").write_text(f"{machine}\n\n{tables}", "utf-8")
    report.plot(results, args.out / "results.png")
    print(f"\n{tables}\nWritten to {args.out}")


if __name__ == "__main__":
    main()

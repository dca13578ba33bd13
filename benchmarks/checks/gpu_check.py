"""Runs the tests that concern devices, races the pooled workloads under Adam, and writes a report.

It installs nothing and needs no network. Each contender has a process to itself, since their tables
do not fit on a GPU together, and neither framework gives memory back to the other.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np

from ..workloads import POOLED, PUBLISHED, Workload

_PACKAGES = "jax", "torch", "optax", "scipy", "pytest", "hypothesis"
_CONTENDERS = {
    "torch": "torch's SparseAdam",
    "one call": "jaxsparse",
    "bridge": "the bridge",
    "dense": "dense optax",
}
_TESTS = (
    "tests/backend/test_gpu_form.py",
    "tests/bridge/test_devices.py",
    "tests/bridge/test_numbers.py",
    "tests/optim/test_contract.py::test_the_donated_step_needs_no_table_sized_temporary",
)
_TEST_SECONDS, _CONTENDER_SECONDS = 270, 75  # Under ten minutes in all.
_BATCHES, _STEPS, _TOLERANCE = 4, 20, 2e-3
_HAS_GPU = """
import jax, torch
if jax.default_backend() == "gpu" and torch.cuda.is_available():
    print(jax.devices()[0].device_kind)
"""


def workloads(small: bool) -> list[Workload]:
    """Returns the workloads to time, shrunk for a rehearsal on the CPU if `small`."""

    def shrunk(w: Workload) -> Workload:
        return dataclasses.replace(w, rows=(2_000,) * min(len(w.rows), 3), ids=16 * (w.bag or 1))

    return [shrunk(w) if small else w for w in (*POOLED, PUBLISHED)]


def measure(contender: str, small: bool, folder: pathlib.Path) -> None:
    """Saves each workload's median time, and samples of its tables after the first and last step."""
    from .. import pooled_steps  # The parent must not take any of the GPU's memory.

    build = pooled_steps.in_torch if contender in ("torch", "bridge") else pooled_steps.in_jax
    for workload in workloads(small):
        runner = build("adam", workload, workload.batches(_BATCHES), contender)
        assert runner.moved
        times, samples = [], []
        for step in range(_STEPS):
            start = time.perf_counter()
            runner.step(step % _BATCHES)
            times.append(time.perf_counter() - start)
            if step in (0, _STEPS - 1):
                moved = runner.moved()
                samples.append(moved[:: len(moved) // 2**20 | 1].copy())
        ms = 1e3 * np.median(times[_BATCHES:])
        np.savez(folder / f"{contender} {workload.name}", ms=ms, samples=samples)
        del runner


def _run(seconds: int, *arguments: str) -> tuple[bool, str]:
    """Runs Python, and returns whether it succeeded in time and the end of what it printed."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return False, f"It was stopped after {seconds} s."
    output = done.stdout + done.stderr if done.returncode else done.stdout
    return done.returncode == 0, output[-4000:].strip()


def _race_table(small: bool, folder: pathlib.Path) -> tuple[list[str], list[str]]:
    """Returns the lines of the table of timings, and a sentence for each result that disagrees."""
    lines = [f"| Workload | {' | '.join(_CONTENDERS.values())} |", "|---" * 5 + "|"]
    faults = []
    for workload in workloads(small):
        paths = {name: folder / f"{name} {workload.name}.npz" for name in _CONTENDERS}
        found = {name: np.load(path) for name, path in paths.items() if path.exists()}
        cells = dict.fromkeys(_CONTENDERS, "no result")
        for name, result in found.items():
            cells[name] = f"{result['ms']:.2f} ms"
            if name != "torch" and (peer := found.get("torch")):
                cells[name] += f" ({peer['ms'] / result['ms']:.2f}×)"
                steps = 1 if name == "dense" else 2  # Dense Adam differs from its second step on.
                ours, theirs = result["samples"][:steps], peer["samples"][:steps]
                distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
                if not distance <= _TOLERANCE:
                    faults.append(f"On {workload.name}, {name} is {distance:.1e} away from torch.")
        lines.append(f"| {workload.name} | {' | '.join(cells.values())} |")
    return lines, faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at small sizes")
    parser.add_argument("--out", type=pathlib.Path, default="out/gpu-check.md")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure[0], args.cpu, pathlib.Path(args.measure[1]))
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Set PYTHON to one that has jax and torch. For "
            "the rest, run `make gpu-check-packages` where there is a network, and bring its folder."
        )
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAXSPARSE_CPU_BACKEND": "xla_gpu"}
    if args.cpu:
        device = "the CPU, at small sizes, so the times mean nothing"
        os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    else:
        started, device = _run(60, "-c", _HAS_GPU)
        if not (started and device):
            sys.exit(
                f"{device}\nJAX or torch finds no GPU. To rehearse on the CPU, add ARGS=--cpu.".strip()
            )

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES[:3])
    print(f"Testing on {device}.", flush=True)
    passed, tests = _run(
        _TEST_SECONDS, "-m", "pytest", "-q", "--tb=short", "-k", "not native", *_TESTS
    )
    faults = [] if passed else ["The tests failed."]
    with tempfile.TemporaryDirectory() as folder:
        for name, title in _CONTENDERS.items():
            print(f"Timing {title}.", flush=True)
            command = (
                "-m",
                "benchmarks.checks.gpu_check",
                "--measure",
                name,
                folder,
                *["--cpu"] * args.cpu,
            )
            finished, output = _run(_CONTENDER_SECONDS, *command)
            faults += [] if finished else [f"Timing {title} failed:\n\n```\n{output}\n```"]
        table, disagreements = _race_table(args.cpu, pathlib.Path(folder))
    faults += disagreements
    sections = (
        f"# On {device}\n\n{versions}",
        f"## Tests\n\n```\n{tests}\n```",
        "## A whole step under Adam, and how many times faster it is than torch\n\n"
        + "\n".join(table),
        "## Faults\n\n" + ("\n\n".join(faults) or "None."),
    )
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("\n\n".join(sections) + "\n", "utf-8")
    print(f"\n{args.out.read_text('utf-8')}\nWritten to {args.out}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

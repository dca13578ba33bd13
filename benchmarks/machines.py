"""Measures what a step costs under settings that hold for a whole process, and prints JSON.

Each measurement runs in a process of its own, since the settings must be made before JAX starts.
"""

import ctypes
import itertools
import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jaxsparse
from jaxsparse._backend import kernels

from .workloads import BATCHES, HISTORY, LARGE_BATCH, MILLION_IDS

Figures = dict[str, Any]


def in_new_process(function: Callable[..., Figures], *arguments: object, **environ: str) -> Figures:
    """Calls a function of this module in a new process, with more environment variables."""
    command = [sys.executable, "-m", __name__, json.dumps([function.__name__, *arguments])]
    output = subprocess.check_output(command, text=True, env=os.environ | environ)
    return json.loads(output.splitlines()[-1])


def _for_each_step(step: Callable[[int], object], counter: Callable[[], float]) -> float:
    """Returns how much `counter` grows in one step: the median of five passes over the batches."""
    readings = []
    for _ in range(6):
        for i in range(BATCHES):
            step(i)
        readings.append(counter())
    return statistics.median(b - a for a, b in itertools.pairwise(readings)) / BATCHES


def large_temporaries(keep: bool, rounds: int) -> Figures:
    """Races a step with 100 MB of temporaries against FBGEMM, and counts each one's page faults."""
    if keep:
        jaxsparse.keep_memory()
    from . import measure, pooled_steps, torch_steps  # These start JAX and torch.

    batches = LARGE_BATCH.batches(4) * (BATCHES // 4)
    args, contenders = ("rowwise_adagrad", LARGE_BATCH, batches), {}
    if torch_steps.HAS_FBGEMM:
        contenders["fbgemm"] = pooled_steps.in_torch(*args, "fbgemm")
    contenders["one call"] = pooled_steps.in_jax(*args, "one call")
    timings = measure.race_and_free(dict(contenders), rounds)

    def faults(step: Callable[[int], object]) -> float:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for i in range(8):
            step(i)
        return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / 8

    return {
        name: timing | {"page_faults": faults(contenders[name].step)}
        for name, timing in timings.items()
    }


def processor_time(quota: int | None) -> Figures:
    """Returns the CPU time of a whole step, in a mock of a container with `quota` cores if given."""
    with tempfile.TemporaryDirectory() as root:
        files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota}00000 100000"}
        for name, text in files.items() if quota else ():
            pathlib.Path(root, name).parent.mkdir(parents=True)
            pathlib.Path(root, name).write_text(text)
        kernels.threads.ROOT = pathlib.Path(root)
        kernels.library()
    from . import pooled_steps

    step = pooled_steps.in_jax("rowwise_adagrad", HISTORY, HISTORY.batches(), "one call").step
    return {"CPU time, ms": 1e3 * _for_each_step(step, time.process_time)}


def divided_work(*part_counts: int) -> dict[str, Figures]:
    """Times the kernels' tasks for a million ids, divided as for each of several numbers of threads.

    This is a simulation: the tasks run on the cores that there are, and each is timed by its thread's
    own clock. It shows how evenly the work is divided, and nothing of contention for memory.
    """
    from . import jax_steps

    library, total, longest = kernels.library(), ctypes.c_int64(), ctypes.c_int64()
    batches = MILLION_IDS.batches(2)
    step = jax_steps.lazy("adam", MILLION_IDS, batches, "native").step
    samples: dict[int, list[tuple[int, int]]] = {parts: [] for parts in part_counts}
    for i in range(15):
        for parts, taken in samples.items():
            library.jaxsparse_simulate_threads(ctypes.c_int64(parts))
            step(i % len(batches))
            library.jaxsparse_take_task_times(ctypes.byref(total), ctypes.byref(longest))
            taken.append((total.value, longest.value))
    return {
        f"{parts} parts": {
            "Total work, ms": statistics.median(whole for whole, _ in taken) / 1e6,
            "Longest task, % of it": statistics.median(100 * one / whole for whole, one in taken),
        }
        for parts, taken in samples.items()
    }


if __name__ == "__main__":
    name, *given = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*given)))

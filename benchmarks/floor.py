"""Times a lower bound on a step: reading the gradient, and reading and writing each touched row once."""

import ctypes
import functools
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse._backend import on_huge_pages

from .measure import Contender
from .workloads import Batch, Workload


@functools.cache
def kernel() -> Any:
    """Compiles and returns the loop in floor.cc, or returns None on a machine that cannot build it."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = pathlib.Path(__file__).with_suffix(".cc"), f"{folder}/floor.so"
        try:
            subprocess.run(
                ["c++", "-O2", "-fopenmp", "-shared", "-fPIC", source, "-o", built], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            print(
                f"Leaving out the floor, which needs a compiler with OpenMP: {error}",
                file=sys.stderr,
            )
            return None
        touch = ctypes.CDLL(built).touch
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    touch.argtypes = [pointer, size, pointer, size, pointer, pointer, size]
    return touch


def floor(rule: str, workload: Workload, batches: list[Batch]) -> Contender:
    """Returns a contender that makes only the memory accesses of a step of `rule`."""
    width = workload.width
    widths = np.array(
        {"adam": [width] * 3, "adagrad": [width] * 2, "rowwise_adagrad": [width, 1]}[rule]
    )
    # As under jaxsparse, only the state is on huge pages. NumPy would put the table on them too.
    tables = [
        [jnp.zeros((rows, w), jnp.uint32).block_until_ready() for w in widths]
        for rows in workload.rows
    ]
    for _, *state in tables:
        for table in state:
            on_huge_pages(table)
    addresses = [
        np.array([table.unsafe_buffer_pointer() for table in group], np.uint64) for group in tables
    ]
    operands = [[(jnp.array(g.values), np.unique(g.ids)) for g in batch] for batch in batches]
    calls = [
        [
            (
                values.unsafe_buffer_pointer(),
                values.size,
                rows.ctypes.data,
                len(rows),
                pointers.ctypes.data,
                widths.ctypes.data,
                len(widths),
            )
            for (values, rows), pointers in zip(batch, addresses, strict=True)
        ]
        for batch in operands
    ]

    # The calls hold raw pointers, so the default argument keeps their arrays alive.
    def step(i: int, _alive: object = (tables, addresses, operands, widths)) -> None:
        for call in calls[i]:
            kernel()(*call)

    return Contender(step, None)

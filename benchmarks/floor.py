"""The floor: the time to read the gradient, and to read and write each touched row once."""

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
    """The compiled loop, or None on a machine that cannot build it."""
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
    width = workload.width
    widths = np.array(
        {"adam": [width] * 3, "adagrad": [width] * 2, "rowwise_adagrad": [width, 1]}[rule]
    )
    # As for jaxsparse, the state has huge pages and the table has not. NumPy would give them to all.
    tables = [
        [jnp.zeros((rows, w), jnp.uint32).block_until_ready() for w in widths]
        for rows in workload.rows
    ]
    for _, *state in tables:
        for table in state:
            on_huge_pages(table)
    addresses = [
        np.array([table.unsafe_buffer_pointer() for table in own], np.uint64) for own in tables
    ]
    operands = [[(jnp.array(g.values), np.unique(g.ids)) for g in batch] for batch in batches]
    calls = [
        [
            (
                values.unsafe_buffer_pointer(),
                values.size,
                rows.ctypes.data,
                len(rows),
                own.ctypes.data,
                widths.ctypes.data,
                len(widths),
            )
            for (values, rows), own in zip(batch, addresses, strict=True)
        ]
        for batch in operands
    ]

    def step(i: int, _alive: object = (tables, addresses, operands, widths)) -> None:
        for call in calls[i]:
            kernel()(*call)

    return Contender(step, None)

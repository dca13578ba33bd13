"""The back end for a CPU without kernels: XLA's form, with large steps a block of rows at a time.

This skips the padding, and keeps temporaries under the 32 MB above which glibc maps fresh pages on
every call.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..entries import Entries
from ..job import Bags, Job, Result, Task
from ..precision import is_half
from . import reference as xla

_BLOCK_ENTRIES = 2**16
_Carry = tuple[Array, tuple[Array, ...]]

sum_bags, dot_rows = xla.sum_short_bags, xla.dot_rows
overwrite, find, insert = xla.overwrite, xla.find, xla.insert


def supports(task: Task) -> bool:
    if isinstance(task, Bags):  # For several gathers, XLA would widen a half-precision table whole.
        return xla.are_short(task) and not is_half(task.table.dtype)
    return isinstance(task, Job) and task.grad.slots >= 4 * _block_rows(task.grad)


def step(jobs: Sequence[Job]) -> list[Result]:
    return list(map(_step, jobs))


@jax.jit
def _step(job: Job) -> Result:
    return xla.step_with(_apply_rule_in_blocks, job)


def _apply_rule_in_blocks(job: Job) -> Result:
    rows, count, size = job.grad.ids, job.grad.table_rows, _block_rows(job.grad)
    blocks = -(-jnp.sum(rows < count, dtype=jnp.int32) // size)

    def block(i: Array, carry: _Carry) -> _Carry:
        values, state = carry
        # Gathered, not sliced: XLA would repeat a slice in each consumer, and copy `values` for them.
        slots = i * size + jnp.arange(size, dtype=jnp.int32)
        ids = rows.at[slots].get(mode="fill", fill_value=count)
        grad = Entries(ids, values.at[slots].get(mode="clip"), count, summed=True)
        result = xla.apply_rule(dataclasses.replace(job, grad=grad, state=state))
        update = result.update.values.astype(values.dtype)
        return values.at[slots].set(update, mode="drop", unique_indices=True), result.state

    values, state = lax.fori_loop(0, blocks, block, (job.grad.values.astype(job.dtype), job.state))
    return Result(Entries(rows, values, count, summed=True), state)


def _block_rows(entries: Entries) -> int:
    return max(_BLOCK_ENTRIES // max(math.prod(entries.row_shape), 1), 2)

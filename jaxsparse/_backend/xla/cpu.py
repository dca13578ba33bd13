"""Defines the back end for a CPU without kernels, which takes a large step a block of rows at a time.

Working in blocks skips the padding. It also keeps the temporaries under 32 MB, above which glibc maps
fresh pages on every call.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..entries import Entries
from ..job import Bags, Job, Result
from ..precision import is_half
from ..task import Backend, Implementation, one_by_one
from . import reference

_BLOCK_ENTRIES = 2**16
_Carry = tuple[Array, tuple[Array, ...]]


def _is_large(job: Job) -> bool:
    return job.grad.capacity >= 4 * _block_rows(job.grad)


def _can_sum_by_position(bags: Bags) -> bool:
    # Given several gathers from a half-precision table, XLA would convert the whole table first.
    return reference.are_short(bags) and not is_half(bags.table.dtype)


@jax.jit
def _step(job: Job) -> Result:
    return reference.step_with(_apply_rule_in_blocks, job)


BACKEND: Backend = {
    Job: Implementation(one_by_one(_step), _is_large),
    Bags: Implementation(one_by_one(reference.sum_short_bags), _can_sum_by_position),
}


def _apply_rule_in_blocks(job: Job) -> Result:
    rows, count, size = job.grad.ids, job.grad.table_rows, _block_rows(job.grad)
    blocks = -(-jnp.sum(rows < count, dtype=jnp.int32) // size)

    def block(i: Array, carry: _Carry) -> _Carry:
        values, state = carry
        # This is a gather, since XLA would repeat a slice in each consumer and copy `values` for them.
        positions = i * size + jnp.arange(size, dtype=jnp.int32)
        ids = rows.at[positions].get(mode="fill", fill_value=count)
        grad = Entries(ids, values.at[positions].get(mode="clip"), count, summed=True)
        result = reference.apply_rule(dataclasses.replace(job, grad=grad, state=state))
        update = result.update.values.astype(values.dtype)
        return values.at[positions].set(update, mode="drop", unique_indices=True), result.state

    values, state = lax.fori_loop(0, blocks, block, (job.grad.values.astype(job.dtype), job.state))
    return Result(Entries(rows, values, count, summed=True), state)


def _block_rows(entries: Entries) -> int:
    return max(_BLOCK_ENTRIES // max(math.prod(entries.row_shape), 1), 2)

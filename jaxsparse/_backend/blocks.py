"""The XLA form of a large step, taken a block of rows at a time on the CPU.

This skips the padding, and keeps temporaries under the 32 MB above which glibc maps fresh pages on
every call.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from . import xla
from .entries import Entries
from .rule import Step, arithmetic_dtype

_BLOCK_ENTRIES = 2**16


def helps(entries: Entries) -> bool:
    return entries.slots >= 4 * _block_rows(entries)


def step_rows(
    step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]
) -> tuple[Entries, tuple[Array, ...]]:
    entries = xla.sum_duplicates(entries)
    rows, count, size = entries.ids, entries.table_rows, _block_rows(entries)
    blocks = -(-jnp.sum(rows < count, dtype=jnp.int32) // size)

    def block(i: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        values, state = carry
        # Gathered, not sliced: XLA would repeat a slice in each consumer, and copy `values` for them.
        slots = i * size + jnp.arange(size, dtype=jnp.int32)
        ids = rows.at[slots].get(mode="fill", fill_value=count)
        grad = values.at[slots].get(mode="clip")
        update, state = xla.step_rows(step, Entries(ids, grad, count, summed=True), param, state)
        return values.at[slots].set(update.values, mode="drop", unique_indices=True), state

    values = entries.values.astype(arithmetic_dtype(entries.values, param, *state))
    values, state = lax.fori_loop(0, blocks, block, (values, state))
    return Entries(rows, values, count, summed=True), state


def _block_rows(entries: Entries) -> int:
    return max(_BLOCK_ENTRIES // math.prod(entries.values.shape[1:]), 2)

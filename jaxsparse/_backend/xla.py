"""The definition of every operation on rows, in portable XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from .entries import Entries
from .precision import round_to, widen
from .rule import Step


def sum_duplicates(entries: Entries) -> Entries:
    """Summed entries. Unless they came so, their padding holds zeros."""
    if entries.summed:
        return entries
    ids, count = entries.ids, entries.table_rows
    ids = jnp.where((ids >= 0) & (ids < count), ids, count)
    # Marking rows costs a pass over one integer a row, and sorting some twenty times that an id.
    group = _group_by_marking if count <= 16 * len(ids) else _group_by_sorting
    rows, segments = group(ids, count, entries.slots)
    values = entries.values.astype(widen(entries.values.dtype))
    segments = jnp.where(ids < count, segments, entries.slots)
    return Entries(rows, jax.ops.segment_sum(values, segments, entries.slots), count, summed=True)


def _group_by_sorting(ids: Array, count: int, slots: int) -> tuple[Array, Array]:
    # On the CPU, sorting the ids alone and searching is far faster than sorting (id, position).
    ordered = lax.sort(ids, is_stable=False)
    first = jnp.concatenate([jnp.ones(1, bool), ordered[1:] != ordered[:-1]])
    rows = _compact(ordered, first, count, slots)[0]
    return rows, jnp.searchsorted(rows, ids, method="scan_unrolled").astype(jnp.int32)


def _group_by_marking(ids: Array, count: int, slots: int) -> tuple[Array, Array]:
    touched = jnp.zeros(count, bool).at[ids].set(True, mode="drop")
    rows, slot_of_row = _compact(jnp.arange(count, dtype=jnp.int32), touched, count, slots)
    return rows, slot_of_row.at[ids].get(mode="clip")


def _compact(ids: Array, keep: Array, count: int, slots: int) -> tuple[Array, Array]:
    """The kept ids, moved to the front, and the place of each."""
    places = jnp.cumsum(keep, dtype=jnp.int32) - 1
    padding = jnp.full(slots, count, jnp.int32)
    return padding.at[jnp.where(keep, places, slots)].set(ids, mode="drop"), places


def read_rows(table: Array, rows: Array, table_rows: int, row_shape: tuple[int, ...]) -> Array:
    """Padding reads as some row of the table."""
    if len(rows) == 1:
        # XLA makes a slice of a gather of one row, repeats it in every consumer, and then has to
        # copy the table to keep it for them.
        return read_rows(table, jnp.append(rows, jnp.int32(table_rows)), table_rows, row_shape)[:1]
    table = table.reshape(table_rows, *row_shape)
    return table.at[rows].get(mode="clip", indices_are_sorted=True, wrap_negative_indices=False)


def write_rows(table: Array, entries: Entries) -> Array:
    return _scatter(table, entries, entries.values.astype(table.dtype), add=False)


def add_rows(table: Array, entries: Entries, seed: Array | None) -> Array:
    entries = sum_duplicates(entries)
    values = entries.values
    dtype = jnp.result_type(widen(table.dtype), widen(values.dtype))
    if dtype == table.dtype:
        return _scatter(table, entries, values.astype(dtype), add=True)
    old = read_rows(table, entries.ids, entries.table_rows, values.shape[1:])
    new = round_to(table.dtype, old.astype(dtype) + values.astype(dtype), seed, entries.ids)
    return _scatter(table, entries, new, add=False)


def step_rows(
    step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]
) -> tuple[Entries, tuple[Array, ...]]:
    entries = sum_duplicates(entries)
    shape = entries.values.shape[1:]

    def read(table: Array, position: int | None) -> Array:
        row_shape = step.rule.row_shape(position, table, shape)
        return read_rows(table, entries.ids, entries.table_rows, row_shape)

    old = [read(table, i) for i, table in enumerate(state)]
    update, new = step(entries.values, None if param is None else read(param, None), old)
    written = (_scatter(s, entries, n, add=False) for s, n in zip(state, new, strict=True))
    return dataclasses.replace(entries, values=update), tuple(written)


def _scatter(table: Array, entries: Entries, values: Array, *, add: bool) -> Array:
    rows, count = entries.ids.astype(jnp.uint32), entries.table_rows
    # Numbering the padding makes the promise of distinct, sorted indices true.
    rows = jnp.where(rows < count, rows, count + jnp.arange(len(rows), dtype=jnp.uint32))
    place = table.reshape(count, *values.shape[1:]).at[rows]
    write = place.add if add else place.set
    written = write(values, mode="drop", indices_are_sorted=True, unique_indices=True)
    return written.reshape(table.shape)

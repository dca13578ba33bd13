"""The back end for GPUs: XLA's form, arranged for few launches and no temporary row for each id.

All tables of a step share one sort and one segment sum, which reads the bags' gradients directly.
No scatter is boolean, and none that adds floats has repeated indices out of order, since XLA would
make a compare-and-swap loop of it. `make gpu-compile` checks what the compiler makes of all this.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..entries import MAX_ROWS, Entries, concatenate, expand
from ..job import Bags, Job, Result, Task
from ..precision import widen, widened
from . import accumulators
from . import reference as xla

dot_rows, overwrite, find, insert = xla.dot_rows, xla.overwrite, xla.find, xla.insert


def supports(task: Task) -> bool:
    return isinstance(task, Job | Bags)


def step(jobs: Sequence[Job]) -> list[Result]:
    grads = _coalesce([job.grad for job in jobs])
    return [_step(dataclasses.replace(job, grad=g)) for job, g in zip(jobs, grads, strict=True)]


def sum_bags(bags: Bags) -> Array:
    if xla.are_short(bags):
        return xla.sum_short_bags(bags)
    if bags.offsets is None:
        return xla.sum_bags(bags)
    rows, segments = xla.rows_of(bags), xla.segments_of(bags)
    return jax.ops.segment_sum(rows, segments, bags.count, indices_are_sorted=True)


@jax.jit
def _step(job: Job) -> Result:
    return xla.step_with(accumulators.apply_rule, job)


def _coalesce(grads: Sequence[Entries]) -> list[Entries]:
    """`xla.coalesce` of each."""
    kinds: dict[object, list[int]] = {}
    for i, grad in enumerate(grads):
        if not grad.summed:
            kinds.setdefault((grad.row_shape, widen(grad.values.dtype)), []).append(i)
    results = list(grads)
    for batch in _numbered_in_int32([i for kind in kinds.values() for i in kind], grads):
        factors, parts = zip(*(grads[i].without_common_factor() for i in batch), strict=True)
        for i, factor, summed in zip(batch, factors, _coalesce_together(parts), strict=True):
            results[i] = summed.with_common_factor(factor)
    return results


def _numbered_in_int32(places: list[int], grads: Sequence[Entries]) -> Iterator[list[int]]:
    """Batches of tables whose rows, and whose entries, can all be numbered end to end."""
    batch: list[int] = []
    total = 0
    for i in places:
        size = max(grads[i].table_rows + 1, len(grads[i].ids), len(grads[i].values))
        if batch and total + size > MAX_ROWS + 1:
            yield batch
            batch, total = [], 0
        batch, total = [*batch, i], total + size
    if batch:
        yield batch


def _coalesce_together(parts: Sequence[Entries]) -> Iterator[Entries]:
    """Sorts all ids as those of one table, in which each part has one more row, for its padding.

    A part's entries then keep the same stretch of the order, so its result is a static slice.
    """
    first_rows = _starts([part.table_rows + 1 for part in parts])
    first_entries = _starts([len(part.ids) for part in parts])
    first_slots = _starts([min(len(part.ids), part.table_rows + 1) for part in parts])
    total = int(first_entries[-1])
    place = lax.iota(jnp.int32, total)
    owner = sum((place >= n).astype(jnp.int32) for n in first_entries[1:-1].tolist())

    def of_owner(numbers: Sequence[int] | np.ndarray | Array) -> Array:
        return jnp.asarray(numbers, jnp.int32)[owner]

    counts, offsets = of_owner([part.table_rows for part in parts]), of_owner(first_rows[:-1])
    ids = jnp.concatenate([part.ids for part in parts])
    keys = jnp.where((ids >= 0) & (ids < counts), ids, counts) + offsets
    keys, order = lax.sort((keys, place), num_keys=1)
    ranks = jnp.cumsum(keys != jnp.concatenate([keys[:1], keys[:-1]]), dtype=jnp.int32)
    slots = ranks + of_owner(first_slots[:-1].astype(np.int32) - ranks[first_entries[:-1]])
    ids, real = keys - offsets, keys - offsets < counts
    rows = jnp.full(first_slots[-1], MAX_ROWS, jnp.int32)
    rows = rows.at[slots].min(ids, indices_are_sorted=True, mode="promise_in_bounds")

    def kind(i: int) -> object:
        return parts[i].row_shape, widen(parts[i].values.dtype)

    for _, group in itertools.groupby(range(len(parts)), kind):
        alike = list(group)
        begin, end = int(first_entries[alike[0]]), int(first_entries[alike[-1] + 1])
        low, high = int(first_slots[alike[0]]), int(first_slots[alike[-1] + 1])
        joined = concatenate([parts[i] for i in alike])
        values = _in_order(joined, order[begin:end] - begin, real[begin:end])
        sums = jax.ops.segment_sum(
            values, slots[begin:end] - low, high - low, indices_are_sorted=True
        )
        for i in alike:
            start, size, count = int(first_slots[i]), parts[i].slots, parts[i].table_rows
            own = jnp.minimum(rows[start : start + size], count)
            yield Entries(own, sums[start - low : start - low + size], count, summed=True)


def _in_order(entries: Entries, order: Array, real: Array) -> Array:
    """A row for each entry, and zeros for padding. XLA computes them inside the segment sum."""
    source = order if entries.source is None else entries.source[order]
    weights = None if entries.weights is None else entries.weights[order]
    return widened(expand(entries.values, jnp.where(real, source, -1), weights))


def _starts(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *sizes])

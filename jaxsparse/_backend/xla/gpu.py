"""Defines the back end for GPUs: XLA, arranged for few launches and no temporary row for each id.

All tables of a step share one sort and one segment sum, which reads the bags' gradients directly.
No scatter is boolean, and no scatter that adds floats has repeated indices out of order, since XLA
would compile either to a compare-and-swap loop. `make gpu-compile` checks the compiled programs.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..entries import MAX_ROWS, Entries, concatenate, expand
from ..job import Bags, Job, Result
from ..precision import widen, widened
from ..task import Backend, Implementation, one_by_one
from . import accumulators, reference

# XLA fuses up to about 32 gathers into one kernel. Given more, it launches a kernel for each.
_MOST_GATHERS = 30


def _step_all(jobs: Sequence[Job]) -> list[Result]:
    grads = _coalesce([job.grad for job in jobs])
    return [_step(dataclasses.replace(job, grad=g)) for job, g in zip(jobs, grads, strict=True)]


def _sum_bags(bags: Bags) -> Array:
    if bags.count is None and bags.ids.size:
        return bags.with_nans(_sum_in_pieces(bags))
    if bags.offsets is None:
        return reference.sum_bags(bags)
    rows, segments = reference.rows_of(bags), reference.segments_of(bags)
    return bags.with_nans(jax.ops.segment_sum(rows, segments, bags.count, indices_are_sorted=True))


def _sum_in_pieces(bags: Bags) -> Array:
    """Sums bags of one size in one kernel, position by position within a few pieces of each bag."""
    *batch, size = bags.ids.shape
    pieces = -(-size // _MOST_GATHERS)
    length = -(-size // pieces)

    def cut(x: Array, fill: int) -> Array:
        padding = [(0, 0)] * len(batch) + [(0, pieces * length - size)]
        return jnp.pad(x, padding, constant_values=fill).reshape(*batch, pieces, length)

    weights = None if bags.weights is None else cut(bags.weights, 0)
    sums = reference.sum_short_bags(Bags(bags.table, cut(bags.ids, -1), weights))
    if size > 1:
        # Otherwise XLA tries to fuse the gathers of many tables into one consumer, and when that
        # grows too large, it leaves a launch for each position of the remaining tables.
        sums = lax.optimization_barrier(sums)
    return functools.reduce(operator.add, jnp.unstack(sums, axis=len(batch)))


BACKEND: Backend = {
    Job: Implementation(_step_all, traced_late=True),
    Bags: Implementation(one_by_one(_sum_bags), traced_late=True),
}


@jax.jit
def _step(job: Job) -> Result:
    return reference.step_with(accumulators.apply_rule, job)


def _coalesce(grads: Sequence[Entries]) -> list[Entries]:
    """Sums the entries of each gradient by row, with as few sorts as int32 keys allow."""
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
    """Yields batches of tables whose rows, and whose entries, can be numbered end to end in int32."""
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
    """Coalesces several gradients with one sort, by treating their tables as one long table.

    Each part gets one extra row in the long table, for its padding. After the sort, a part's entries
    therefore occupy the same range of positions as before, so its result is a static slice.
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
            start, size, count = int(first_slots[i]), parts[i].capacity, parts[i].table_rows
            part_rows = jnp.minimum(rows[start : start + size], count)
            yield Entries(part_rows, sums[start - low : start - low + size], count, summed=True)


def _in_order(entries: Entries, order: Array, real: Array) -> Array:
    """Returns each entry's row in sorted order, with zeros for padding.

    XLA computes these rows inside the segment sum, and never materializes them.
    """
    source = order if entries.source is None else entries.source[order]
    weights = None if entries.weights is None else entries.weights[order]
    return widened(expand(entries.values, jnp.where(real, source, -1), weights))


def _starts(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *sizes])

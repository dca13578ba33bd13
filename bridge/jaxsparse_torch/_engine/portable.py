"""Takes sparse steps without the kernels, by passing only the touched rows through XLA.

torch gathers the rows, XLA steps them, and torch writes them back. CUDA tensors also take this
path, and each wait for a result leaves the GPU idle. The host therefore waits only three times in a
step, however many tables there are: for the check of the ids, for the new rows, and for the writes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from jaxsparse import _interop
from jaxsparse._interop import Entries, Step, regroup

from .._convert import array, capacity, from_entries, to_entries, unchecked_entries, unravel
from .._tensors import runtime
from .._tensors.gradients import CooGrad, arithmetic_dtype, check_together

if TYPE_CHECKING:
    from .step import Job, TensorJob


class _NewRows(NamedTuple):
    """Holds the result of one job before it is written, and the indices at which it belongs."""

    place: tuple[Tensor, ...]
    rows: list[jax.Array]  # The parameter's new rows, then those of each state array.
    read_by_torch: Entries  # Kept alive, or JAX could reuse it before torch's stream reads it.


def prepare(jobs: Sequence["TensorJob"], all_jobs: Sequence["Job"]) -> Callable[[], None]:
    """Does the part of some steps that can fail, without writing anything.

    Args:
        jobs: The jobs to run through XLA.
        all_jobs: All jobs of the optimizer's step, among which to look for shared memory.

    Returns:
        A function that writes the results.
    """
    check_together([(job.grad, job.param.shape) for job in jobs])
    # A parameter that shares memory with another must see that one's step, so it is computed late.
    early = [None if _shares_memory(job, all_jobs) else _compute(job) for job in jobs]
    jax.block_until_ready([new.rows for new in early if new])

    def commit() -> None:
        held = []  # Keeps JAX's buffers alive until torch has finished reading them.
        for job, ready in zip(jobs, early, strict=True):
            held.append(new := ready or _compute(job))
            for table, rows in zip((job.param, *job.state), new.rows, strict=True):
                table.index_put_(new.place, torch.from_dlpack(rows))
        for device in {job.param.device for job in jobs}:
            runtime.finish(device)

    return commit


def coalesced(rows: CooGrad, shape: torch.Size) -> CooGrad:
    """Sums a gradient's repeated rows through XLA.

    Args:
        rows: A sparse gradient.
        shape: The shape of its table.

    Returns:
        Each row once, in at least float32. The values may share JAX's memory.
    """
    if rows.values.numel() == 0:
        return CooGrad(rows.indices, rows.values.to(arithmetic_dtype(rows.values.dtype)))
    with runtime.precision_for([rows.values]):
        entries = to_entries(rows, shape, capacity(len(rows.values)))
        return from_entries(_coalesce(entries, tuple(shape), len(rows.indices)), shape)


def _shares_memory(job: "TensorJob", jobs: Sequence["Job"]) -> bool:
    address = job.param.untyped_storage().data_ptr()
    others = (tensor for other in jobs if other is not job for tensor in other.written)
    return any(tensor.untyped_storage().data_ptr() == address for tensor in others)


def _compute(job: "TensorJob") -> _NewRows:
    """Sums a job's gradient, gathers the rows that it touches, and returns their new values."""
    step, tables, shape = job.step, (job.param, *job.state), job.param.shape
    k = len(job.grad.indices)
    if step.rule.needs_whole_rows:
        k = min(k, max(len(shape) - 1, 1))
    with runtime.precision_for(tables):
        entries = unchecked_entries(job.grad, shape, capacity(len(job.grad.values)))
        summed = _coalesce(entries, tuple(shape), k)
        ids, values = _without_padding(summed)
        place = tuple(unravel(ids, shape[:k]))
        hyper = {name: array(x) if isinstance(x, Tensor) else x for name, x in step.hyper.items()}
        grad, *old = map(array, (values, *(table[place] for table in tables)))
        rounding = None if job.seed is None else (np.array(job.seed, np.uint32), array(ids))
        rows = _step_rows(dataclasses.replace(step, hyper=hyper), grad, old, rounding)
    return _NewRows(place, rows, summed)


def _without_padding(summed: Entries) -> tuple[Tensor, Tensor]:
    """Returns the ids and values of `summed`, with each padding entry replaced by the first entry.

    A repeated entry writes the same new row again, which is harmless. The host thus need not learn
    how many entries are real, which on a GPU would mean a wait. On the CPU the count is free, so
    most of the padding is dropped.
    """
    ids, values = torch.from_dlpack(summed.ids), torch.from_dlpack(summed.values)
    count = (ids < summed.table_rows).sum()
    size = capacity(int(count)) if runtime.waits_for_free(ids) else len(ids)
    positions = torch.arange(size, device=ids.device)
    positions = positions * (positions < count)
    return ids[positions], values[positions]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _coalesce(entries: Entries, shape: tuple[int, ...], k: int) -> Entries:
    return _interop.coalesce(regroup(entries, shape, k))


@jax.jit
def _step_rows(step: Step, grad: jax.Array, old: list[jax.Array], rounding: Any) -> list[jax.Array]:
    """Returns the new rows of the parameter and its state. `rounding` is None, or a seed and ids."""
    param, *state = old
    update, new = step(grad, param, state)
    moved = _interop.round_to(param.dtype, _interop.widened(param) + update, *(rounding or [None]))
    return [moved, *new]

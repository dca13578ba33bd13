"""Sparse steps without the kernels: torch reads the touched rows, XLA steps them, torch writes them.

This is also the form for CUDA tensors, where a wait leaves the GPU idle. So the host waits three
times a step, however many tables there are: for the ids' check, for the new rows, and for the writes.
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
    from .step import TensorJob


class _NewRows(NamedTuple):
    place: tuple[Tensor, ...]
    rows: list[jax.Array]  # The parameter's, then the state's.
    read_by_torch: Entries  # JAX would reuse this memory before torch's stream has read it.


def prepare(jobs: Sequence["TensorJob"], everyone: Sequence["TensorJob"]) -> Callable[[], None]:
    """Does all that can fail, and returns a function that writes the result."""
    check_together([(job.gradient, job.param.shape) for job in jobs])
    # Rows that another of the step's parameters is a view of are read once that has been written.
    early = [None if _shares_memory(job, everyone) else _compute(job) for job in jobs]
    jax.block_until_ready([new.rows for new in early if new])

    def commit() -> None:
        held = []
        for job, ready in zip(jobs, early, strict=True):
            held.append(new := ready or _compute(job))
            for table, rows in zip((job.param, *job.state), new.rows, strict=True):
                table.index_put_(new.place, torch.from_dlpack(rows))
        for device in {job.param.device for job in jobs}:
            runtime.finish(device)

    return commit


def coalesced(rows: CooGrad, shape: torch.Size) -> CooGrad:
    """Each row once, summed in at least float32."""
    if rows.values.numel() == 0:
        return CooGrad(rows.indices, rows.values.to(arithmetic_dtype(rows.values.dtype)))
    with runtime.precision_for([rows.values]):
        entries = to_entries(rows, shape, capacity(len(rows.values)))
        return from_entries(_coalesce(entries, tuple(shape), len(rows.indices)), shape)


def _shares_memory(job: "TensorJob", jobs: Sequence["TensorJob"]) -> bool:
    address = job.param.untyped_storage().data_ptr()
    return any(x is not job and x.param.untyped_storage().data_ptr() == address for x in jobs)


def _compute(job: "TensorJob") -> _NewRows:
    step, tables, shape = job.step, (job.param, *job.state), job.param.shape
    k = len(job.grad.ids)
    if step.rule.needs_whole_rows:
        k = min(k, max(len(shape) - 1, 1))
    with runtime.precision_for(tables):
        entries = unchecked_entries(job.gradient, shape, capacity(len(job.grad.values)))
        summed = _coalesce(entries, tuple(shape), k)
        ids, values = _without_padding(summed)
        place = tuple(unravel(ids, shape[:k]))
        hyper = {name: array(x) if isinstance(x, Tensor) else x for name, x in step.hyper.items()}
        grad, *old = map(array, (values, *(table[place] for table in tables)))
        noise = None if job.seed is None else (np.array(job.seed, np.uint32), array(ids))
        rows = _step_rows(dataclasses.replace(step, hyper=hyper), grad, old, noise)
    return _NewRows(place, rows, summed)


def _without_padding(summed: Entries) -> tuple[Tensor, Tensor]:
    """Spare slots repeat the first row, so they write what it does, and nobody need count them."""
    ids, values = torch.from_dlpack(summed.ids), torch.from_dlpack(summed.values)
    count = (ids < summed.table_rows).sum()
    size = capacity(int(count)) if runtime.waits_for_free(ids) else len(ids)
    slots = torch.arange(size, device=ids.device)
    slots = slots * (slots < count)
    return ids[slots], values[slots]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _coalesce(entries: Entries, shape: tuple[int, ...], k: int) -> Entries:
    return _interop.coalesce(regroup(entries, shape, k))


@jax.jit
def _step_rows(step: Step, grad: jax.Array, old: list[jax.Array], noise: Any) -> list[jax.Array]:
    param, *state = old
    update, new = step(grad, param, state)
    moved = _interop.round_to(param.dtype, _interop.widened(param) + update, *(noise or [None]))
    return [moved, *new]

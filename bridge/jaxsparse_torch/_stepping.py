"""Taking sparse steps: all of them, in the tensors' own memory, or else none."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np
import torch
from torch import Tensor

from jaxsparse import _interop
from jaxsparse._interop import Entries, Job, Step, count_rows, regroup

from . import _runtime
from ._convert import array, capacity, from_entries, padded, to_entries
from ._gradients import CooGrad, arithmetic_dtype

Seed = tuple[int, int] | None
TensorJob: TypeAlias = Any  # A Job that holds tensors, as HostRuntime.step describes it.


def make_job(
    step: Step, grad: CooGrad, weights: Tensor, state: Sequence[Tensor], seed: Seed
) -> Job:
    """Complex numbers are stepped as pairs of real ones, as in torch, and a scalar as a vector."""
    values = grad.values
    if weights.dim() == 0:
        weights, state = weights[None], [table[None] for table in state]
    if weights.is_complex():
        weights, values = torch.view_as_real(weights), torch.view_as_real(values.resolve_conj())
        state = [torch.view_as_real(table) for table in state]
    if values.shape[1:] != weights.shape[grad.indices.shape[0] :]:
        raise ValueError(
            f"A gradient has rows of shape {tuple(values.shape[1:])}, but its parameter has shape "
            f"{tuple(weights.shape)}. After resizing a parameter, set its grad to None."
        )
    if values.dtype is not weights.dtype:
        values = values.to(arithmetic_dtype(weights.dtype))
    # The core's types speak of JAX arrays, in whose places these hold tensors.
    ids, values, param, tables, bits = cast(
        Any, (grad.indices, values, weights, tuple(state), seed)
    )
    entries = Entries(ids, values, math.prod(weights.shape[: ids.shape[0]]), summed=False)
    return Job(entries, step, param, tables, "add", bits)


def run(jobs: Sequence[TensorJob]) -> None:
    direct, commits = [], []
    written: list[Tensor] = []
    for job in jobs:
        indices, values = job.grad.ids, job.grad.values
        if values.numel() == 0:
            continue
        _runtime.enter(job.param)
        if not _suits_kernel(job):
            commits.append(_deferred(job) if _shares_memory(job, jobs) else _portable(job))
            continue
        if job.step.rule.reads_grad:
            values = values.resolve_neg().contiguous()
        if values is not job.grad.values or not indices.is_contiguous():
            grad = dataclasses.replace(job.grad, ids=indices.contiguous(), values=values)
            job = dataclasses.replace(job, grad=grad)
        direct.append(job)
        written += job.param, *job.state
    if direct:
        try:
            _runtime.host().step(direct)
        except IndexError:
            for job in direct:
                _gradient(job).check(job.param.shape)
            raise
        torch.autograd.graph.increment_version(written)
    for commit in commits:
        commit()


def _gradient(job: TensorJob) -> CooGrad:
    return CooGrad(job.grad.ids, job.grad.values)


def coalesced(rows: CooGrad, shape: Any, whole_rows: bool = False) -> CooGrad:
    """Each row once, summed in at least float32. With `whole_rows`, entries become their rows."""
    if rows.values.numel() == 0:
        return CooGrad(rows.indices, rows.values.to(arithmetic_dtype(rows.values.dtype)))
    k = min(len(rows.indices), max(len(shape) - 1, 1)) if whole_rows else len(rows.indices)
    with _runtime.precision_for([rows.values]):
        entries = to_entries(rows, shape, capacity(len(rows.values)))
        return from_entries(_coalesce(entries, tuple(shape), k), shape)


def assign(weights: Tensor, wide: Tensor, seed: Seed) -> None:
    """Rounds `wide` into `weights`, stochastically if there is a seed."""
    if seed is not None and weights.dtype != wide.dtype:
        dtype = jax.numpy.dtype(str(weights.dtype).removeprefix("torch."))
        wide = torch.from_dlpack(_round(dtype, array(wide), np.array(seed, np.uint32))).clone()
    weights.copy_(wide)


def _suits_kernel(job: TensorJob) -> bool:
    step, param = job.step, job.param
    if step.rule.needs_whole_rows and job.grad.ids.shape[0] == param.dim() > 1:
        return False
    if param.numel() > _interop.MAX_ROWS:
        count_rows(param.shape[: len(job.grad.ids)])
    contiguous = param.is_contiguous() and all(map(Tensor.is_contiguous, job.state))
    return param.is_cpu and contiguous and _interop.has_kernel(step)


def _shares_memory(job: TensorJob, jobs: Sequence[TensorJob]) -> bool:
    address = job.param.untyped_storage().data_ptr()
    return any(x is not job and x.param.untyped_storage().data_ptr() == address for x in jobs)


def _deferred(job: TensorJob) -> Callable[[], None]:
    """Reads its rows only once the other views of its memory have been written."""
    _gradient(job).check(job.param.shape)
    return lambda: _portable(job)()


def _portable(job: TensorJob) -> Callable[[], None]:
    """Torch reads the touched rows and XLA steps them. The result writes them back."""
    step, tables = job.step, (job.param, *job.state)
    indices, values = coalesced(_gradient(job), job.param.shape, step.rule.needs_whole_rows)
    count, size, place = len(values), capacity(len(values)), tuple(indices)
    with _runtime.precision_for(tables):
        hyper = {k: array(v) if isinstance(v, Tensor) else v for k, v in step.hyper.items()}
        grad, *old = (array(padded(x, size, 0)) for x in (values, *(t[place] for t in tables)))
        noise = None
        if job.seed is not None:
            ids = CooGrad(indices, values).flat_ids(job.param.shape)
            noise = np.array(job.seed, np.uint32), array(padded(ids, size, 0))
        results = _step_rows(dataclasses.replace(step, hyper=hyper), grad, old, noise)
        new = [torch.from_dlpack(x) for x in jax.block_until_ready(results)]

    def commit() -> None:
        for table, rows in zip(tables, new, strict=True):
            table.index_put_(place, rows[:count])
        _runtime.finish(job.param.device)

    return commit


@functools.partial(jax.jit, static_argnums=(1, 2))
def _coalesce(entries: Entries, shape: tuple[int, ...], k: int) -> Entries:
    return _interop.coalesce(regroup(entries, shape, k))


@jax.jit
def _step_rows(step: Step, grad: jax.Array, old: list[jax.Array], noise: Any) -> list[jax.Array]:
    param, *state = old
    update, new = step(grad, param, state)
    moved = _interop.round_to(param.dtype, _interop.widened(param) + update, *(noise or [None]))
    return [moved, *new]


_round = jax.jit(_interop.round_to, static_argnums=0)

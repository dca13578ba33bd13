"""Taking sparse steps: all of them, in the tensors' own memory, or else none."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import torch
from torch import Tensor

from jaxsparse import _interop
from jaxsparse._interop import Entries, Rule, Step, count_rows, regroup

from . import _runtime
from ._checks import FLOATS, ID_DTYPES, TRAINABLE, check_tensor, check_writable, is_ordinary
from ._convert import array, capacity, from_entries, jax_dtype, padded, to_entries
from ._gradients import CooGrad, arithmetic_dtype

Seed = tuple[int, int] | None


class _TensorEntries(NamedTuple):
    ids: Tensor
    values: Tensor
    summed: bool = False


class TensorJob(NamedTuple):
    """What `HostRuntime.step` reads of a Job, in tensors, and quicker to build than one."""

    grad: _TensorEntries
    step: Step
    param: Tensor
    state: Sequence[Tensor]
    seed: Seed
    suits_kernel: bool


def make_job(
    step: Step, grad: CooGrad, weights: Tensor, state: Sequence[Tensor], seed: Seed
) -> TensorJob:
    """The only way by which a step's tensors reach the kernels, so each is checked here."""
    ids, values = grad
    dtype = weights.dtype
    wide = (arithmetic_dtype(dtype),)
    suits_kernel = (
        is_ordinary(weights, FLOATS)
        and is_ordinary(ids, ID_DTYPES)
        and (is_ordinary(values, (dtype, *wide)) or not step.rule.reads_grad)
    )
    for table in state:
        suits_kernel = suits_kernel and is_ordinary(table, wide)
    if not suits_kernel:
        (ids, values), weights, state = _checked(grad, weights, state)
        suits_kernel = weights.is_cpu and all(map(Tensor.is_contiguous, (weights, *state)))
        if suits_kernel:
            ids, values = ids.contiguous(), values.contiguous() if step.rule.reads_grad else values
    if not (shape := weights.shape):  # A scalar is stepped as a vector.
        weights, state = weights[None], [table[None] for table in state]
        shape = weights.shape
    k, nnz = ids.shape
    if k > len(shape) or values.shape != (nnz, *(*shape,)[k:]):
        raise ValueError(
            f"A gradient has {k} sparse dimensions and rows of shape {tuple(values.shape[1:])}, but "
            f"its parameter has shape {tuple(shape)}. After resizing a parameter, set its grad to None."
        )
    if weights.numel() > _interop.MAX_ROWS:
        count_rows(shape[:k])
    if k == len(shape) > 1 and step.rule.needs_whole_rows:
        suits_kernel = False
    return TensorJob(_TensorEntries(ids, values), step, weights, state, seed, suits_kernel)


def _checked(
    grad: CooGrad, weights: Tensor, state: Sequence[Tensor]
) -> tuple[CooGrad, Tensor, Sequence[Tensor]]:
    """Complex numbers become pairs of real ones, as in torch."""
    check_tensor(weights, "A parameter", TRAINABLE)
    wide = arithmetic_dtype(weights.dtype)
    for table in state:
        check_tensor(table, "A parameter's state", (wide,))
    ids, values = grad.readable()
    if not ids.device == values.device == weights.device:
        raise ValueError(
            f"A gradient is on {values.device}, but its parameter is on {weights.device}. After "
            "moving a parameter, set its grad to None."
        )
    if values.dtype is not weights.dtype:
        values = values.to(wide)
    if weights.is_complex():
        if weights.dim() == 0:
            weights, state = weights[None], [table[None] for table in state]
        weights, values, *state = map(torch.view_as_real, (weights, values, *state))
    return CooGrad(ids, values), weights, state


def run(jobs: Sequence[TensorJob]) -> None:
    """Takes every step, or raises and takes none."""
    direct, commits = [], []
    written: list[Tensor] = []
    has_kernel: dict[Rule, bool] = {}
    for job in jobs:
        if job.grad.values.numel() == 0:
            continue
        if (rule := job.step.rule) not in has_kernel:
            has_kernel[rule] = _interop.has_kernel(job.step)
        if job.suits_kernel and has_kernel[rule]:
            direct.append(job)
            written += job.param, *job.state
            continue
        _runtime.enter(job.param)
        for table in job.param, *job.state:
            check_writable(table, "A parameter or its state")
        commits.append(_deferred(job) if _shares_memory(job, jobs) else _portable(job))
    if direct:
        try:
            _runtime.host().step(cast(Any, direct))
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
        dtype = jax_dtype(weights.dtype)
        wide = torch.from_dlpack(_round(dtype, array(wide), np.array(seed, np.uint32))).clone()
    weights.copy_(wide)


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

"""Taking sparse steps: all of them, in the tensors' own memory, or else none."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from jaxsparse import _backend
from jaxsparse._backend import Entries, Loan, Step
from jaxsparse._rows.indices import count_rows
from jaxsparse._rows.regroup import regroup

from . import _runtime
from ._convert import array, capacity, from_entries, padded, to_entries
from ._gradients import Rows, arithmetic_dtype

Seed = tuple[int, int] | None


def loan(step: Step, grad: Rows, weights: Tensor, state: Sequence[Tensor], seed: Seed) -> Loan:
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
    return Loan(step, grad.indices, values, weights, state, seed)


def run(loans: Sequence[Loan]) -> None:
    borrowed, commits = [], []
    written: list[Tensor] = []
    for own in loans:
        step, indices, values, param, state, seed = own
        if values.numel() == 0:
            continue
        _runtime.enter(param)
        if not _can_lend(own):
            commits.append(_deferred(own) if _shares_memory(own, loans) else _portable(own))
            continue
        values = values.resolve_neg().contiguous() if step.rule.reads_grad else None
        borrowed.append(Loan(step, indices.contiguous(), values, param, state, seed))
        written += param, *state
    if borrowed:
        try:
            _backend.step_borrowed(borrowed, _runtime.lender())
        except IndexError:
            for own in borrowed:
                Rows(own.indices, own.values).check(own.param.shape)
            raise
        torch.autograd.graph.increment_version(written)
    for commit in commits:
        commit()


def coalesced(rows: Rows, shape: Any, whole_rows: bool = False) -> Rows:
    """Each row once, summed in at least float32. With `whole_rows`, entries become their rows."""
    if rows.values.numel() == 0:
        return Rows(rows.indices, rows.values.to(arithmetic_dtype(rows.values.dtype)))
    k = min(len(rows.indices), max(len(shape) - 1, 1)) if whole_rows else len(rows.indices)
    with _runtime.precision_for([rows.values]):
        entries = to_entries(rows, shape, capacity(len(rows.values)))
        return from_entries(_sum_duplicates(entries, tuple(shape), k), shape)


def assign(weights: Tensor, wide: Tensor, seed: Seed) -> None:
    """Rounds `wide` into `weights`, stochastically if there is a seed."""
    if seed is not None and weights.dtype != wide.dtype:
        dtype = jax.numpy.dtype(str(weights.dtype).removeprefix("torch."))
        wide = torch.from_dlpack(_round(dtype, array(wide), np.array(seed, np.uint32))).clone()
    weights.copy_(wide)


def _can_lend(own: Loan) -> bool:
    step, param = own.step, own.param
    if step.rule.needs_whole_rows and own.indices.shape[0] == param.dim() > 1:
        return False
    if param.numel() > _backend.MAX_ROWS:
        count_rows(param.shape[: len(own.indices)])
    contiguous = param.is_contiguous() and all(map(Tensor.is_contiguous, own.state))
    return param.is_cpu and contiguous and _backend.can_borrow(step)


def _shares_memory(own: Loan, loans: Sequence[Loan]) -> bool:
    address = own.param.untyped_storage().data_ptr()
    return any(x is not own and x.param.untyped_storage().data_ptr() == address for x in loans)


def _deferred(own: Loan) -> Callable[[], None]:
    """Reads its rows only once the other views of its memory have been written."""
    Rows(own.indices, own.values).check(own.param.shape)
    return lambda: _portable(own)()


def _portable(own: Loan) -> Callable[[], None]:
    """Torch reads the touched rows and XLA steps them. The result writes them back."""
    step, tables = own.step, (own.param, *own.state)
    indices, values = coalesced(
        Rows(own.indices, own.values), own.param.shape, step.rule.needs_whole_rows
    )
    count, size, place = len(values), capacity(len(values)), tuple(indices)
    with _runtime.precision_for(tables):
        hyper = {k: array(v) if isinstance(v, Tensor) else v for k, v in step.hyper.items()}
        grad, *old = (array(padded(x, size, 0)) for x in (values, *(t[place] for t in tables)))
        noise = None
        if own.seed is not None:
            ids = Rows(indices, values).flat_ids(own.param.shape)
            noise = np.array(own.seed, np.uint32), array(padded(ids, size, 0))
        results = _step_rows(dataclasses.replace(step, hyper=hyper), grad, old, noise)
        new = [torch.from_dlpack(x) for x in jax.block_until_ready(results)]

    def commit() -> None:
        for table, rows in zip(tables, new, strict=True):
            table.index_put_(place, rows[:count])
        _runtime.finish(own.param.device)

    return commit


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sum_duplicates(entries: Entries, shape: tuple[int, ...], k: int) -> Entries:
    return _backend.sum_duplicates(regroup(entries, shape, k))


@jax.jit
def _step_rows(step: Step, grad: jax.Array, old: list[jax.Array], noise: Any) -> list[jax.Array]:
    param, *state = old
    update, new = step(grad, param, state)
    moved = _backend.round_to(param.dtype, _backend.widened(param) + update, *(noise or [None]))
    return [moved, *new]


_round = jax.jit(_backend.round_to, static_argnums=0)

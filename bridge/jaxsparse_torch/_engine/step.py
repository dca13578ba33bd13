"""Taking sparse steps: all of them, in the tensors' own memory, or else none."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import torch
from torch import Tensor

from jaxsparse import _interop
from jaxsparse._interop import Rule, Step, count_rows

from .._convert import array, jax_dtype
from .._tensors import runtime
from .._tensors.checks import (
    FLOATS,
    ID_DTYPES,
    TRAINABLE,
    check_tensor,
    check_writable,
    is_ordinary,
)
from .._tensors.gradients import CooGrad, arithmetic_dtype, state_dtype
from . import portable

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

    @property
    def gradient(self) -> CooGrad:
        return CooGrad(self.grad.ids, self.grad.values)


def make_job(
    step: Step, grad: CooGrad, weights: Tensor, state: Sequence[Tensor], seed: Seed
) -> TensorJob:
    """The only way by which a step's tensors reach the kernels, so each is checked here."""
    ids, values = grad
    dtype = weights.dtype
    wide = arithmetic_dtype(dtype)
    suits_kernel = (
        is_ordinary(weights, FLOATS)
        and is_ordinary(ids, ID_DTYPES)
        and (is_ordinary(values, (dtype, wide)) or not step.rule.reads_grad)
    )
    dtypes = [(state_dtype(slot, wide),) for slot in step.rule.slots]
    suits_kernel = suits_kernel and all(map(is_ordinary, state, dtypes))
    if not suits_kernel:
        (ids, values), weights, state = _checked(grad, weights, state, dtypes)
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
    grad: CooGrad, weights: Tensor, state: Sequence[Tensor], dtypes: list[tuple[torch.dtype]]
) -> tuple[CooGrad, Tensor, Sequence[Tensor]]:
    """Complex numbers become pairs of real ones, as in torch."""
    check_tensor(weights, "A parameter", TRAINABLE)
    wide = arithmetic_dtype(weights.dtype)
    for table, allowed in zip(state, dtypes, strict=True):
        check_tensor(table, "A parameter's state", allowed)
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
    direct, through_xla = [], []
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
        runtime.enter(job.param)
        for table in job.param, *job.state:
            check_writable(table, "A parameter or its state")
        through_xla.append(job)
    commit = portable.prepare(through_xla, jobs) if through_xla else None
    if direct:
        try:
            runtime.host().step(cast(Any, direct))
        except IndexError:
            for job in direct:
                job.gradient.check(job.param.shape)
            raise
        torch.autograd.graph.increment_version(written)
    if commit:
        commit()


def assign(weights: Tensor, wide: Tensor, seed: Seed) -> None:
    """Rounds `wide` into `weights`, stochastically if there is a seed."""
    if seed is not None and weights.dtype != wide.dtype:
        dtype = jax_dtype(weights.dtype)
        wide = torch.from_dlpack(_round(dtype, array(wide), np.array(seed, np.uint32))).clone()
    weights.copy_(wide)


_round = jax.jit(_interop.round_to, static_argnums=0)

"""Takes sparse steps in the tensors' own memory: either all of them, or none if one raises."""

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
    """Holds a gradient under the field names of the core's `Entries`."""

    ids: Tensor
    values: Tensor
    summed: bool = False


class TensorJob(NamedTuple):
    """Describes one table's step, with the fields of the core's `Job` that `HostRuntime.step` reads.

    It holds tensors in place of arrays, and is quicker to build than a `Job`. `suits_kernel` says
    whether the tensors' device and layout allow a kernel to step them.
    """

    grad: _TensorEntries
    step: Step
    param: Tensor
    state: Sequence[Tensor]
    seed: Seed
    suits_kernel: bool

    @property
    def gradient(self) -> CooGrad:
        """Returns `grad` as a `CooGrad`."""
        return CooGrad(self.grad.ids, self.grad.values)


def make_job(
    step: Step, grad: CooGrad, weights: Tensor, state: Sequence[Tensor], seed: Seed
) -> TensorJob:
    """Checks the tensors of one table's step. They reach the kernels only through this function.

    Args:
        step: The rule and its hyperparameters.
        grad: The sparse gradient. Its ids are checked later, by `run`.
        weights: The tensor that is trained.
        state: The state arrays, in the order of the rule's slots.
        seed: The seed for stochastic rounding, or None to round to nearest.

    Returns:
        A job for `run`.
    """
    ids, values = grad
    dtype = weights.dtype
    compute_dtype = arithmetic_dtype(dtype)
    suits_kernel = (
        is_ordinary(weights, FLOATS)
        and is_ordinary(ids, ID_DTYPES)
        and (is_ordinary(values, (dtype, compute_dtype)) or not step.rule.reads_grad)
    )
    dtypes = [(state_dtype(slot, compute_dtype),) for slot in step.rule.slots]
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
    """Checks and converts tensors that failed the quick test of `is_ordinary`.

    As in torch, a complex number is stepped as a pair of real numbers.
    """
    check_tensor(weights, "A parameter", TRAINABLE)
    compute_dtype = arithmetic_dtype(weights.dtype)
    for table, allowed in zip(state, dtypes, strict=True):
        check_tensor(table, "A parameter's state", allowed)
    ids, values = grad.readable()
    if not ids.device == values.device == weights.device:
        raise ValueError(
            f"A gradient is on {values.device}, but its parameter is on {weights.device}. After "
            "moving a parameter, set its grad to None."
        )
    if values.dtype is not weights.dtype:
        values = values.to(compute_dtype)
    if weights.is_complex():
        if weights.dim() == 0:
            weights, state = weights[None], [table[None] for table in state]
        weights, values, *state = map(torch.view_as_real, (weights, values, *state))
    return CooGrad(ids, values), weights, state


def run(jobs: Sequence[TensorJob]) -> None:
    """Takes every step, or raises and takes none.

    Jobs that need XLA are computed first and written last. Between the two, one call to the kernels
    checks and takes all the other steps, so any error comes before the first write.

    Args:
        jobs: The results of `make_job`.
    """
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
        except IndexError:  # The kernel does not say which id is outside its table.
            for job in direct:
                job.gradient.check(job.param.shape)
            raise
        torch.autograd.graph.increment_version(written)
    if commit:
        commit()


def assign(weights: Tensor, computed: Tensor, seed: Seed) -> None:
    """Rounds new values into a parameter.

    Args:
        weights: The tensor to overwrite.
        computed: Its new values, in the compute dtype.
        seed: The seed for stochastic rounding, or None to round to nearest.
    """
    if seed is not None and weights.dtype != computed.dtype:
        dtype = jax_dtype(weights.dtype)
        computed = torch.from_dlpack(
            _round(dtype, array(computed), np.array(seed, np.uint32))
        ).clone()
    weights.copy_(computed)


_round = jax.jit(_interop.round_to, static_argnums=0)

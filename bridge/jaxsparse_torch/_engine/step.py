"""Takes sparse steps in the tensors' own memory: either all of them, or none if one raises."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from jaxsparse import _interop
from jaxsparse._interop import MatrixSteps, Step, count_rows, pack_factored, pack_tables

from .._convert import array, jax_dtype
from .._tensors import runtime
from .._tensors.checks import (
    FLOATS,
    ID_DTYPES,
    TRAINABLE,
    check_tensor,
    check_writable,
    is_ordinary,
    memory_of,
)
from .._tensors.gradients import CooGrad, arithmetic_dtype, state_dtype
from . import portable
from .pending import FactoredGrad

Seed = tuple[int, int] | None


class TensorJob(NamedTuple):
    """Describes the step of a table whose gradient lists indices and values.

    `suits_kernel` says whether the tensors' device and layout allow a kernel to step them.
    """

    grad: CooGrad
    step: Step
    param: Tensor
    state: Sequence[Tensor]
    seed: Seed
    suits_kernel: bool

    @property
    def written(self) -> Sequence[Tensor]:
        """Returns the table and its state arrays."""
        return self.param, *self.state


class MatrixJob(NamedTuple):
    """Describes the steps of matrices whose tensors are checked, and described to the kernel.

    Attributes:
        steps: The steps, as the kernel takes them.
        written: The tables and their state arrays.
        held: Whatever keeps the memory of the factored gradients alive.
        listed: The ids and the values of each other gradient, and its table's shape.
    """

    steps: Sequence[MatrixSteps]
    written: Sequence[Tensor]
    held: list[object]
    listed: Sequence[tuple[Tensor, Tensor, torch.Size]] = ()


Job = TensorJob | MatrixJob


def make_job(
    step: Step, grad: CooGrad | FactoredGrad, weights: Tensor, state: Sequence[Tensor], seed: Seed
) -> Job:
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
    if isinstance(grad, FactoredGrad):
        if tables := _described(step, grad, weights, state):
            held: list[object] = []
            shares = grad.shares(held)
            steps = MatrixSteps(step, [seed], tables, pack_factored([shares]), shares)
            return MatrixJob([steps], (weights, *state), held)
        grad = grad.summed()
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
    return TensorJob(CooGrad(ids, values), step, weights, state, seed, suits_kernel)


def _described(
    step: Step, grad: FactoredGrad, weights: Tensor, state: Sequence[Tensor]
) -> bytes | None:
    """Describes a table and its state to the kernel, or returns None if they do not suit it.

    The answer is kept with the gradient for as long as the tensors stay as they are.
    """
    facts = step.rule, memory_of((weights, *state))
    if grad.described is not None and grad.described[0] == facts:
        return grad.described[1]
    grad.described = None
    if not (
        _interop.has_kernel(step)
        and is_ordinary(weights, FLOATS)
        and (weights.shape, arithmetic_dtype(weights.dtype)) == (grad.shape, grad.dtype)
        and all(
            is_ordinary(array, (state_dtype(slot, grad.dtype),))
            and array.shape == slot.shape_for(grad.shape)
            for array, slot in zip(state, step.rule.slots, strict=True)
        )
    ):
        return None
    grad.described = facts, pack_tables(map(runtime.matrix, (weights, *state)))
    return grad.described[1]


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


def run(jobs: Sequence[Job]) -> None:
    """Takes every step, or raises and takes none.

    Jobs that need XLA are computed first and written last. Between the two, one call to the kernels
    checks and takes all the other steps, so any error comes before the first write.

    Args:
        jobs: The results of `make_job`.
    """
    direct, through_xla = [], []
    matrices: list[MatrixSteps] = []
    written: list[Tensor] = []
    step, has_kernel = None, False
    for job in jobs:
        if isinstance(job, MatrixJob):
            matrices += job.steps
            written += job.written
            continue
        if job.grad.values.numel() == 0:
            continue
        if job.step is not step:  # Most jobs share their step with the one before.
            step = job.step
            has_kernel = _interop.has_kernel(step)
        if job.suits_kernel and has_kernel:
            direct.append(job)
            written += job.param, *job.state
            continue
        runtime.enter(job.param)
        for table in job.param, *job.state:
            check_writable(table, "A parameter or its state")
        through_xla.append(job)
    commit = portable.prepare(through_xla, jobs) if through_xla else None
    if direct or matrices:
        try:
            runtime.host().step(direct, matrices)
        except IndexError:  # The kernel does not say which id is outside its table.
            for job in jobs:
                if isinstance(job, MatrixJob):
                    for ids, values, shape in job.listed:
                        CooGrad(ids, values).check(shape)
            for job in direct:
                job.grad.check(job.param.shape)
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

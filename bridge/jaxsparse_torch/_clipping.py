"""Clips sparse and dense gradients together, with the results that dense gradients would give."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.masked import MaskedTensor

from ._compat import coo_indices, coo_values
from ._engine import lookup
from ._engine.pending import store_gradients
from ._engine.portable import coalesced
from ._tensors.gradients import CooGrad, arithmetic_dtype, gradient_of, plain, weights_of


@torch.compiler.disable
@torch.no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Computes the norm of the tensors' dense equivalents, taken as one vector.

    This replaces `torch.nn.utils.get_total_norm`. Repeated rows are summed first.

    Args:
        tensors: A tensor or several, dense or sparse.
        norm_type: The order of the norm, which may be `inf`.
        error_if_nonfinite: Whether to raise if the norm is NaN or infinite.
        foreach: Whether to use torch's multi-tensor form for the norm.

    Returns:
        The norm, in at least float32.

    >>> jaxsparse_torch.get_total_norm([torch.tensor([0.0, 3.0]).to_sparse(), torch.tensor([4.0])])
    tensor(5.)
    """
    values = [_entries(_summed(plain(x), x.shape), x.shape) for x in _listed(tensors)]
    return _total_norm(values, float(norm_type), error_if_nonfinite, foreach)


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales gradients so that their total norm is at most `max_norm`.

    This replaces `torch.nn.utils.clip_grad_norm_`. A sparse `.grad` is replaced by a new tensor and
    is not changed in place, since two layers' gradients can share their values.

    Args:
        parameters: A parameter or several. Those without a gradient are skipped.
        max_norm: The largest norm to allow.
        norm_type: The order of the norm, which may be `inf`.
        error_if_nonfinite: Whether to raise if the norm is NaN or infinite.
        foreach: Whether to use torch's multi-tensor form for the norm.

    Returns:
        The total norm before clipping.

    >>> table = torch.nn.Embedding(9, 4, sparse=True)
    >>> table(torch.full((100,), 3)).sum().backward()
    >>> jaxsparse_torch.clip_grad_norm_(table.parameters(), 1.0)
    tensor(200.)
    """
    params = _with_gradients(parameters)
    grads = [_summed(gradient_of(param), weights_of(param).shape) for param in params]
    values = [_entries(grad, weights_of(p).shape) for grad, p in zip(grads, params, strict=True)]
    norm = _total_norm(values, float(norm_type), error_if_nonfinite, foreach)
    scale = _scaling(max_norm, norm)
    for param, grad in zip(params, grads, strict=True):
        if isinstance(grad, CooGrad) and _may_become(param, grad):
            param.grad = CooGrad(grad.indices, scale(grad.values)).to_coo(
                param.shape, coalesced=True
            )
        else:
            _change(param, scale, summed=False)
    return norm


@torch.compiler.disable
@torch.no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Scales gradients as `clip_grad_norm_` would if their norm were `total_norm`.

    This replaces `torch.nn.utils.clip_grads_with_norm_`.

    Args:
        parameters: A parameter or several. Those without a gradient are skipped.
        max_norm: The largest norm to allow.
        total_norm: The norm to assume, such as the result of `get_total_norm`.
        foreach: Accepted for compatibility with torch, and unused.

    >>> table = torch.nn.Embedding(2, 1, sparse=True)
    >>> table(torch.tensor([1])).sum().backward()
    >>> jaxsparse_torch.clip_grads_with_norm_(table.parameters(), 1.0, torch.tensor(4.0))
    >>> table.weight.grad.to_dense().flatten()
    tensor([0.0000, 0.2500])
    """
    scale = _scaling(max_norm, total_norm)
    for param in _with_gradients(parameters):
        _change(param, scale, summed=False)


@torch.compiler.disable
@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamps gradients to ±`clip_value`, after summing repeated rows.

    This replaces `torch.nn.utils.clip_grad_value_`.

    Args:
        parameters: A parameter or several. Those without a gradient are skipped.
        clip_value: The largest magnitude to allow.
        foreach: Accepted for compatibility with torch, and unused.

    >>> table = torch.nn.Embedding(2, 1, sparse=True)
    >>> table(torch.full((100,), 1)).sum().backward()
    >>> jaxsparse_torch.clip_grad_value_(table.parameters(), 0.5)
    >>> table.weight.grad.to_dense().flatten()
    tensor([0.0000, 0.5000])
    """
    limit = float(clip_value)
    for param in _with_gradients(parameters):
        _change(param, lambda values: values.clamp_(-limit, limit), summed=True)


def summed_rows(x: Tensor) -> CooGrad:
    """Returns the rows of COO tensor `x`, with repeats summed in at least float32, in new memory."""
    return _coalesced(CooGrad(coo_indices(x), coo_values(x)), x.shape)


def _scaling(max_norm: float, norm: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns a function that scales values in place, as clipping `norm` to `max_norm` requires."""
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)

    def scale(values: Tensor) -> Tensor:
        # Reading the factor is free on the CPU, but on a GPU it would wait for the device.
        return values if factor.is_cpu and factor == 1 else values.mul_(factor.to(values.device))

    return scale


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Returns the parameters that have a gradient, after making any fused table's an ordinary one."""
    params = [param for param in _listed(parameters) if param.grad is not None]
    store_gradients(params)
    return params


def _summed(grad: Tensor | CooGrad, shape: torch.Size) -> Tensor | CooGrad:
    """Returns a gradient in at least float32, with any repeated rows summed."""
    if isinstance(grad, CooGrad):
        return _coalesced(grad, shape or torch.Size([1]))
    return grad.to(arithmetic_dtype(grad.dtype))


def _coalesced(grad: CooGrad, shape: torch.Size) -> CooGrad:
    """Sums repeated rows into new memory, on the kernels if possible and otherwise through XLA."""
    if lookup.can_coalesce(grad, shape):
        return lookup.coalesce(grad, shape[0])
    indices, values = coalesced(grad, shape)
    return CooGrad(indices, values.clone())


def _entries(summed: Tensor | CooGrad, shape: torch.Size) -> list[Tensor]:
    """Returns tensors that hold the dense equivalent's entries, with one zero for all absent ones."""
    if not isinstance(summed, CooGrad):
        return [summed]
    values = summed.values
    return [values, values.new_zeros(1)] if values.numel() < shape.numel() else [values]


def _may_become(param: Tensor, summed: CooGrad) -> bool:
    """Returns whether `summed` can replace `param.grad`, which saves the step from sorting again.

    A half-precision gradient is not replaced, since storing the float32 sums would round them.
    """
    grad = param.grad
    plain_coo = type(grad) is Tensor and grad.is_sparse and param.layout == torch.strided
    return plain_coo and grad is not None and grad.dtype == summed.values.dtype


def _total_norm(
    values: list[list[Tensor]], norm_type: float, error_if_nonfinite: bool, foreach: bool | None
) -> Tensor:
    parts = [part for entries in values for part in entries if part.numel()]
    return torch.nn.utils.get_total_norm(parts, norm_type, error_if_nonfinite, foreach)


def _change(param: Tensor, in_place: Callable[[Tensor], Tensor], *, summed: bool) -> None:
    """Applies `in_place` to the values of `param.grad`, whatever its layout.

    A COO gradient's values are copied first, and with `summed` its repeated rows are summed.
    """
    grad = param.grad
    assert grad is not None
    if isinstance(grad, MaskedTensor):
        in_place(weights_of(grad))
    elif grad.layout == torch.strided:
        if 0 in grad.stride():
            grad = param.grad = grad.contiguous()
        in_place(grad)
    elif grad.layout != torch.sparse_coo:
        in_place(grad.values())
    else:
        indices, values = (
            summed_rows(grad)
            if summed
            else (coo_indices(grad), coo_values(grad).clone(memory_format=torch.contiguous_format))
        )
        values = in_place(values).to(grad.dtype)
        param.grad = CooGrad(indices, values).to_coo(grad.shape, summed or grad.is_coalesced())

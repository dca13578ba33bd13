"""Registers the operators that torch's clipping functions need, and that sparse tensors lack."""

import functools

import torch
from torch import Tensor

from ._clipping import summed_rows
from ._tensors.gradients import CooGrad


def enable_sparse_clipping() -> None:
    """Makes torch's own `clip_grad_norm_` and `clip_grad_value_` exact for sparse gradients.

    Lightning and the Hugging Face `Trainer` call those functions, so call this once before either
    trains. For the rest of the process, sparse COO tensors then support `clamp_`, `clamp_min_`,
    `clamp_max_`, and `torch.linalg.vector_norm` of the whole tensor. Each of them sums repeated
    rows first, in at least float32.

    >>> jaxsparse_torch.enable_sparse_clipping()
    >>> table = torch.nn.Embedding(9, 4, sparse=True)
    >>> table(torch.full((100,), 3)).sum().backward()
    >>> torch.nn.utils.clip_grad_norm_(table.parameters(), 1.0)
    tensor(200.)
    """
    _library()


@functools.cache  # torch unregisters the operators when their Library is collected.
def _library() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for key in ("SparseCPU", "SparseCUDA"):
        library.impl("linalg_vector_norm", _vector_norm, key)
        library.impl("clamp_", _clamp_, key)
        library.impl("clamp_min_", _clamp_, key)
        library.impl("clamp_max_", lambda x, max: _clamp_(x, None, max), key)
    return library


def _vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the norm of the dense equivalent of COO tensor `x`."""
    if dim or keepdim or (x.requires_grad and torch.is_grad_enabled()):
        raise NotImplementedError(
            "vector_norm of a sparse tensor supports neither dim, keepdim nor autograd. "
            "Call to_dense() first."
        )
    values = summed_rows(x).values.to(dtype)
    if values.numel() == 0 or (ord < 0 and values.numel() < x.numel()):
        values = values.new_zeros(1)  # One implicit zero makes a norm of negative order 0.
    return torch.linalg.vector_norm(values, ord).to((dtype or x.dtype).to_real())


def _clamp_(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """Clamps the summed rows of COO tensor `x` in place. The range must include 0."""
    if (min or 0) > 0 or (max or 0) < 0:
        raise ValueError(
            f"Clamping to [{min}, {max}] would change a sparse tensor's zeros. "
            "Use a range that includes 0, or call to_dense() first."
        )
    indices, values = summed_rows(x)
    clamped = CooGrad(indices, values.clamp_(min, max).to(x.dtype))
    return x.copy_(clamped.to_coo(x.shape, coalesced=True))

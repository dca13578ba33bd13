"""Every kind of parameter and gradient, reduced to a strided tensor and its dense or sparse gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.masked import MaskedTensor

from jaxsparse._interop import Slot, count_rows

from .._compat import coo_entry_count, coo_indices, coo_values, masked_data
from .checks import ID_DTYPES, check_storage, readable


class CooGrad(NamedTuple):
    """A sparse gradient. Its indices may repeat, and have not been checked."""

    indices: Tensor  # int64, [k, nnz]
    values: Tensor

    @classmethod
    def of_dense(cls, dense: Tensor) -> "CooGrad":
        dense = torch.atleast_1d(readable(dense, "A gradient"))
        return cls(torch.arange(len(dense), device=dense.device)[None], dense)

    def readable(self) -> "CooGrad":
        """The same entries, if their memory may be read."""
        indices = readable(self.indices, "A sparse gradient's list of ids", ID_DTYPES)
        values = readable(self.values, "A gradient")
        return (
            self if indices is self.indices and values is self.values else CooGrad(indices, values)
        )

    def outside(self, shape: torch.Size) -> Tensor:
        """Which indices lie outside the table."""
        return torch.stack([(x < 0) | (x >= n) for x, n in zip(self.indices, shape, strict=False)])

    def check(self, shape: torch.Size) -> None:
        if (outside := self.outside(shape)).any():
            axis, place = outside.nonzero()[0].tolist()
            raise IndexError(
                f"A sparse gradient has id {int(self.indices[axis, place])}, but dimension {axis} of "
                f"its {tuple(shape)} table has {shape[axis]} rows. Use ids from 0 to "
                f"{shape[axis] - 1}; torch has no padding id."
            ) from None

    def flat_ids(self, shape: torch.Size) -> Tensor:
        """Row numbers, in int32."""
        count_rows(shape[: len(self.indices)])
        return _ravel(self.indices, shape).int()

    def to_coo(self, shape: Any, coalesced: bool = False) -> Tensor:
        return torch.sparse_coo_tensor(
            *self, shape, device=self.values.device, is_coalesced=coalesced, check_invariants=False
        )


def check_together(grads: Sequence[tuple[CooGrad, torch.Size]]) -> None:
    """Checks each against its table's shape, and waits for a GPU only once."""
    faults = [grad.outside(shape).any() for grad, shape in grads]
    if torch.stack([fault.to(faults[0].device) for fault in faults]).any():
        for grad, shape in grads:
            grad.check(shape)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def state_dtype(slot: Slot, wide: torch.dtype) -> torch.dtype:
    """A slot that names its type is a count."""
    return wide if slot.dtype is None else torch.int32


def weights_of(param: Tensor) -> Tensor:
    """What is trained, in the parameter's own memory."""
    if isinstance(param, MaskedTensor):
        param = masked_data(param)
    if param.layout == torch.strided:
        return param
    if param.layout == torch.sparse_coo:
        return coo_values(param.detach())
    if param.layout == torch.sparse_csr and param.dim() == 2 + param.dense_dim():
        return param.detach().values()
    raise TypeError(
        f"A {param.dim()}-D {param.layout} parameter cannot be trained. Convert it with to_sparse_coo()."
    )


def gradient_of(param: Tensor) -> Tensor | CooGrad:
    """The gradient of `weights_of(param)`. That of a sparse parameter is always CooGrad."""
    grad = plain(cast(Tensor, param.grad))
    if param.layout == torch.strided:
        return grad
    check_storage(param, "A parameter")
    return CooGrad.of_dense(_at_pattern(param, grad))


def plain(grad: Tensor) -> Tensor | CooGrad:
    """A strided tensor or a CooGrad. Whoever reads a CooGrad's memory first calls its `readable`."""
    masked = isinstance(grad, MaskedTensor)
    if not masked and grad.is_sparse and grad.sparse_dim():
        return CooGrad(coo_indices(grad), coo_values(grad))
    check_storage(grad, "A gradient")
    if isinstance(grad, MaskedTensor):
        data, mask = grad.get_data().detach(), grad.get_mask()
        data, mask = torch.atleast_1d(data.to_dense(), mask.to_dense())
        return CooGrad(mask.nonzero().T, data[mask])
    if grad.is_sparse:
        return coo_values(grad).sum(0)
    return grad if grad.layout == torch.strided else plain(grad.to_sparse_coo())


def merge_repeats(param: Tensor) -> None:
    """Each copy of a sparse parameter's entry would take the whole step."""
    if param.layout == torch.sparse_coo and not param.is_coalesced():
        check_storage(param, "A parameter")
        merged = param.detach().coalesce()
        if coo_entry_count(merged) < coo_entry_count(param):
            with torch.no_grad():
                param.copy_(merged)


def _at_pattern(param: Tensor, grad: Tensor | CooGrad) -> Tensor:
    pattern = _pattern(param)
    grad = grad.readable() if isinstance(grad, CooGrad) else grad
    if isinstance(grad, CooGrad) and len(grad.indices) != len(pattern):
        grad.check(param.shape)
        grad = grad.to_coo(param.shape).to_dense()
    if not isinstance(grad, CooGrad):
        return grad[tuple(pattern)]
    grad.check(param.shape)
    keys, order = _ravel(pattern, param.shape).sort()
    values = grad.values.to(arithmetic_dtype(grad.values.dtype))
    sums = values.new_zeros((len(keys), *values.shape[1:]))
    if len(keys):
        wanted = _ravel(grad.indices, param.shape)
        places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        found = keys[places] == wanted
        sums.index_add_(0, order[places[found]], values[found])
    return sums


def _pattern(param: Tensor) -> Tensor:
    if param.layout == torch.sparse_csr:
        param = param.detach()
        rows = torch.repeat_interleave(param.crow_indices().diff().long())
        return torch.stack([rows, param.col_indices().long()])
    return coo_indices(param.detach())


def _ravel(indices: Tensor, shape: torch.Size) -> Tensor:
    k = len(indices)
    flat = indices[k - 1]
    for axis in range(k - 1):
        flat = flat + indices[axis] * math.prod(shape[axis + 1 : k])
    return flat.contiguous()

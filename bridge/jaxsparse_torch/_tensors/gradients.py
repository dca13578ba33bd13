"""Reduces every kind of parameter to a strided tensor, and its gradient to a tensor or a `CooGrad`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.masked import MaskedTensor
from torch.nn import Parameter

from jaxsparse._interop import Slot, count_rows

from .._compat import coo_entry_count, coo_indices, coo_values, masked_data
from .checks import ID_DTYPES, check_storage, readable

_MOST_PARTS = 1024


class CooGrad(NamedTuple):
    """Holds the parts of a sparse gradient, whose indices may repeat and have not been checked.

    Attributes:
        indices: An int64 tensor of shape `[sparse axes, entries]`.
        values: One row of values for each entry.
    """

    indices: Tensor
    values: Tensor

    @classmethod
    def of_dense(cls, dense: Tensor) -> "CooGrad":
        """Returns a sparse gradient that lists every row of `dense`."""
        dense = torch.atleast_1d(readable(dense, "A gradient"))
        return cls(torch.arange(len(dense), device=dense.device)[None], dense)

    def readable(self) -> "CooGrad":
        """Returns these entries in memory that JAX and the kernels may read, or raises."""
        indices = readable(self.indices, "A sparse gradient's list of ids", ID_DTYPES)
        values = readable(self.values, "A gradient")
        return (
            self if indices is self.indices and values is self.values else CooGrad(indices, values)
        )

    def outside(self, shape: torch.Size) -> Tensor:
        """Returns a mask of the indices that lie outside a table of `shape`."""
        return torch.stack([(x < 0) | (x >= n) for x, n in zip(self.indices, shape, strict=False)])

    def check(self, shape: torch.Size) -> None:
        """Raises `IndexError`, naming the first index that lies outside a table of `shape`."""
        if (outside := self.outside(shape)).any():
            axis, place = outside.nonzero()[0].tolist()
            raise IndexError(
                f"A sparse gradient has id {int(self.indices[axis, place])}, but dimension {axis} of "
                f"its {tuple(shape)} table has {shape[axis]} rows. Use ids from 0 to "
                f"{shape[axis] - 1}; torch has no padding id."
            ) from None

    def flat_ids(self, shape: torch.Size) -> Tensor:
        """Returns each entry's row number in int32, with the sparse axes of `shape` flattened."""
        count_rows(shape[: len(self.indices)])
        return _ravel(self.indices, shape).int()

    def to_coo(self, shape: Any, coalesced: bool = False) -> Tensor:
        """Returns a COO tensor of `shape` on the same memory. `coalesced` is taken on trust."""
        return torch.sparse_coo_tensor(
            *self, shape, device=self.values.device, is_coalesced=coalesced, check_invariants=False
        )


def as_gradient(rows: CooGrad, shape: torch.Size, dtype: torch.dtype, cast: bool = True) -> Tensor:
    """Returns summed rows as the COO gradient of a table.

    A row's sum can exceed float16 although none of its terms does. Such a row is listed several
    times, in equal parts that fit, and the step sums those in float32.

    Args:
        rows: Distinct rows in rising order, in the compute dtype.
        shape: The table's shape.
        dtype: The table's dtype.
        cast: Whether to cast the values to `dtype`. Autograd casts the gradients that it is given.
    """
    (ids, values), coalesced = rows, True
    if dtype is torch.float16 and values.numel():
        limit = torch.finfo(dtype).max
        parts = (values.reshape(len(values), -1).abs().amax(1) / limit).ceil().nan_to_num(1, 1)
        if parts.max() > 1:
            # A sum that needs more parts than this is taken to have diverged, and becomes infinite.
            parts = parts.clamp(1, _MOST_PARTS).long()
            values = values / parts.view(-1, *[1] * (values.dim() - 1))
            rows = CooGrad(ids.repeat_interleave(parts, 1), values.repeat_interleave(parts, 0))
            coalesced = False
    return (CooGrad(rows.indices, rows.values.to(dtype)) if cast else rows).to_coo(shape, coalesced)


def check_together(grads: Sequence[tuple[CooGrad, torch.Size]]) -> None:
    """Checks the indices of several gradients, and waits for a GPU only once.

    Args:
        grads: Pairs of a gradient and the shape of its table.
    """
    faults = [grad.outside(shape).any() for grad, shape in grads]
    if torch.stack([fault.to(faults[0].device) for fault in faults]).any():
        for grad, shape in grads:
            grad.check(shape)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the compute dtype for `dtype`: float32 for half precision, and otherwise `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def state_dtype(slot: Slot, compute_dtype: torch.dtype) -> torch.dtype:
    """Chooses the dtype of a state array.

    Args:
        slot: The array's description. Only a count specifies a dtype.
        compute_dtype: The compute dtype of the parameter.

    Returns:
        int32 for a count, and otherwise `compute_dtype`.
    """
    return compute_dtype if slot.dtype is None else torch.int32


def weights_of(param: Tensor) -> Tensor:
    """Finds the numbers that an optimizer trains.

    Args:
        param: A dense, masked, COO or CSR parameter.

    Returns:
        A dense parameter itself, or else the data or values in the parameter's own memory.
    """
    if type(param) is not Parameter and isinstance(param, MaskedTensor):
        param = masked_data(param)
    if param.layout is torch.strided:
        return param
    if param.layout == torch.sparse_coo:
        return coo_values(param.detach())
    if param.layout == torch.sparse_csr and param.dim() == 2 + param.dense_dim():
        return param.detach().values()
    raise TypeError(
        f"A {param.dim()}-D {param.layout} parameter cannot be trained. Convert it with to_sparse_coo()."
    )


def gradient_of(param: Tensor) -> Tensor | CooGrad:
    """Finds the gradient of `weights_of(param)`.

    Args:
        param: A parameter whose `grad` is not None.

    Returns:
        A strided tensor or a `CooGrad`. A sparse parameter always gets a `CooGrad`, with one entry
            for each of its values.
    """
    grad = plain(cast(Tensor, param.grad))
    if param.layout is torch.strided:
        return grad
    check_storage(param, "A parameter")
    return CooGrad.of_dense(_at_pattern(param, grad))


def plain(grad: Tensor) -> Tensor | CooGrad:
    """Reduces a gradient of any layout to one of two forms.

    Args:
        grad: A dense, sparse or masked tensor.

    Returns:
        A strided tensor or a `CooGrad`. Call the latter's `readable` before reading its memory.
    """
    masked = type(grad) is not Tensor and isinstance(grad, MaskedTensor)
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
    """Coalesces a sparse parameter in place, since each copy of an entry would take the whole step.

    Args:
        param: Any parameter. Only a COO tensor with repeated indices changes.
    """
    if param.layout == torch.sparse_coo and not param.is_coalesced():
        check_storage(param, "A parameter")
        merged = param.detach().coalesce()
        if coo_entry_count(merged) < coo_entry_count(param):
            with torch.no_grad():
                param.copy_(merged)


def _at_pattern(param: Tensor, grad: Tensor | CooGrad) -> Tensor:
    """Sums `grad` at the positions that sparse `param` stores, and drops its other entries."""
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
    """Returns the positions that a COO or CSR parameter stores, as COO indices."""
    if param.layout == torch.sparse_csr:
        param = param.detach()
        rows = torch.repeat_interleave(param.crow_indices().diff().long())
        return torch.stack([rows, param.col_indices().long()])
    return coo_indices(param.detach())


def _ravel(indices: Tensor, shape: torch.Size) -> Tensor:
    """Returns the row-major position of each index among the first `len(indices)` axes of `shape`."""
    k = len(indices)
    flat = indices[k - 1]
    for axis in range(k - 1):
        flat = flat + indices[axis] * math.prod(shape[axis + 1 : k])
    return flat.contiguous()

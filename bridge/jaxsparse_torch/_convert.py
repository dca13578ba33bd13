"""Tensors to JAX arrays and back, over DLPack."""

import math
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import DLDeviceType

from jaxsparse import SparseRows, is_sparse
from jaxsparse._interop import Entries, entries_of, sparse_rows_of

from ._tensors import runtime
from ._tensors.checks import check_storage, readable
from ._tensors.gradients import CooGrad, plain


def to_jax(tensor: Tensor) -> jax.Array | SparseRows:
    """A dense tensor as a JAX array, and a sparse one as `SparseRows`.

    A contiguous, aligned dense tensor shares its memory with the array, so leave it unchanged while
    the array is in use. float64 is refused unless `jax_enable_x64` is on, and so are integers that
    32 bits cannot hold. An id outside a sparse tensor raises `IndexError`.

    >>> jaxsparse_torch.to_jax(torch.eye(3).to_sparse(1))
    SparseRows(shape=(3, 3), slots=3, dtype=float32)
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_jax takes a tensor, not a {type(tensor).__name__}. Use jax.tree.map.")
    if torch.compiler.is_compiling():
        return torch.compiler.disable(to_jax)(tensor)
    check_storage(tensor, "The tensor")
    if jax.dtypes.canonicalize_dtype("float64") != "float64":
        _check_narrowing(tensor)
    value = plain(tensor)
    if not isinstance(value, CooGrad):
        return array(value)
    values = (
        value.values
        if value.values.is_floating_point() or value.values.is_complex()
        else value.values.float()
    )
    entries = to_entries(CooGrad(value.indices, values), tensor.shape)
    return jax.block_until_ready(sparse_rows_of(entries, tuple(tensor.shape)))


def to_torch(value: jax.Array | SparseRows) -> Tensor:
    """A JAX array as a tensor that shares its memory, and `SparseRows` as a coalesced COO tensor.

    Do not write to a dense result: the JAX array would change with it. Write to its `clone()`.

    >>> jaxsparse_torch.to_torch(jaxsparse.SparseRows([1, 1, -1], [1.0, 2.0, 9.0], (3,))).to_dense()
    tensor([0., 3., 0.])
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(to_torch)(value)
    if is_sparse(value):
        rows = from_entries(entries_of(value), value.shape)
        return CooGrad(rows.indices, rows.values.clone()).to_coo(value.shape, coalesced=True)
    if not isinstance(value, jax.Array):
        raise TypeError(f"to_torch takes a JAX array or SparseRows, not a {type(value).__name__}.")
    return torch.from_dlpack(value.block_until_ready())


def array(tensor: Tensor, what: str = "The tensor") -> jax.Array:
    """The only way by which a tensor reaches JAX."""
    runtime.enter(tensor)
    tensor = readable(tensor, what).detach().contiguous()
    if not is_aligned(tensor):  # JAX would copy it on the CPU, but XLA refuses it on a GPU.
        tensor = tensor.clone()
    if tensor.is_cpu:
        return jax.dlpack.from_dlpack(_OnTheCpu(tensor))
    with torch.cuda.device(tensor.device):  # torch exports only from the current GPU.
        return jax.dlpack.from_dlpack(tensor)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 64 == 0


class _OnTheCpu:
    """torch announces a pinned tensor as CUDA's host memory, which JAX takes to its CUDA back end."""

    def __init__(self, tensor: Tensor) -> None:
        self.__dlpack__ = tensor.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLDeviceType.kDLCPU, 0


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


def capacity(nnz: int) -> int:
    """One of a few sizes, since each new one compiles."""
    return max(64, 1 << (nnz - 1).bit_length())


def to_entries(rows: CooGrad, shape: Any, size: int | None = None) -> Entries:
    """Checked entries, padded to `size`."""
    rows = rows.readable()
    rows.check(shape)
    return unchecked_entries(rows, shape, size)


def unchecked_entries(rows: CooGrad, shape: Any, size: int | None = None) -> Entries:
    ids, values = rows.flat_ids(shape), rows.values
    if size is not None:
        ids, values = padded(ids, size, -1), padded(values, size, 0)
    return Entries(array(ids), array(values), math.prod(shape[: len(rows.indices)]), summed=False)


def from_entries(entries: Entries, shape: Any) -> CooGrad:
    """Summed entries without their padding. The values share JAX's memory."""
    ids, values = (torch.from_dlpack(x.block_until_ready()) for x in (entries.ids, entries.values))
    count = int((ids < entries.table_rows).sum())
    sparse = shape[: len(shape) - values.dim() + 1]
    return CooGrad(torch.stack(unravel(ids[:count], sparse)), values[:count])


def unravel(ids: Tensor, shape: Any) -> list[Tensor]:
    ids, columns = ids.long(), []
    for size in reversed(shape[1:]):
        columns.append(ids % size)
        ids = ids // size
    return [ids, *reversed(columns)]


def padded(tensor: Tensor, size: int, filler: int) -> Tensor:
    result = tensor.new_empty((size, *tensor.shape[1:]))
    result[: len(tensor)] = tensor.detach()
    result[len(tensor) :].fill_(filler)
    return result


def _check_narrowing(tensor: Tensor) -> None:
    fix = 'Call jax.config.update("jax_enable_x64", True), or cast the tensor.'
    if tensor.dtype in (torch.float64, torch.complex128, torch.uint64):
        raise TypeError(f"JAX would silently narrow {tensor.dtype} to half its bits. {fix}")
    if (
        tensor.dtype == torch.int64
        and tensor.layout == torch.strided
        and (tensor.int() != tensor).any()
    ):
        raise OverflowError(f"JAX would silently wrap {int(tensor.abs().max())} to 32 bits. {fix}")

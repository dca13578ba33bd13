"""Converts between torch tensors and JAX arrays, through DLPack."""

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
    """Converts a dense tensor to a JAX array, and a sparse tensor to `SparseRows`.

    A contiguous, aligned dense tensor shares its memory with the array, so leave the tensor
    unchanged while the array is in use. Unless `jax_enable_x64` is on, float64 is refused, and so
    are integers that do not fit in 32 bits.

    Args:
        tensor: A dense, sparse or masked tensor, on the CPU or a CUDA device.

    Returns:
        An array or `SparseRows` of the same shape.

    Raises:
        IndexError: If a sparse tensor has an id outside its shape.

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
    """Converts a JAX array to a tensor, and `SparseRows` to a coalesced COO tensor.

    A dense result shares the array's memory, so writing to it would change the JAX array. Write to
    its `clone()` instead.

    Args:
        value: A JAX array or `SparseRows`.

    Returns:
        A tensor of the same shape.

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
    """Checks a dense tensor and hands it to JAX. Every tensor reaches JAX through this function.

    Args:
        tensor: A strided tensor.
        what: The tensor's name at the start of an error message.

    Returns:
        An array that shares the tensor's memory, if that is contiguous and aligned, or else a copy.
    """
    runtime.enter(tensor)
    tensor = readable(tensor, what).detach().contiguous()
    if not is_aligned(tensor):  # JAX copies unaligned memory on the CPU, but refuses it on a GPU.
        tensor = tensor.clone()
    if tensor.is_cpu:
        return jax.dlpack.from_dlpack(_OnTheCpu(tensor))
    with torch.cuda.device(tensor.device):  # torch exports only from the current GPU.
        return jax.dlpack.from_dlpack(tensor)


def is_aligned(tensor: Tensor) -> bool:
    """Returns whether `tensor` starts on a 64-byte boundary, which XLA needs to use it in place."""
    return tensor.data_ptr() % 64 == 0


class _OnTheCpu:
    """Presents a tensor to DLPack as ordinary CPU memory.

    torch describes a pinned tensor as CUDA host memory, which JAX would send to its CUDA back end.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.__dlpack__ = tensor.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLDeviceType.kDLCPU, 0


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """Returns the JAX dtype that has the same name as torch's `dtype`."""
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


def capacity(nnz: int) -> int:
    """Rounds a number of entries up to one of a few sizes, since XLA compiles again for each size.

    Args:
        nnz: The number of entries in a sparse gradient.

    Returns:
        A power of two, at least 64.
    """
    return max(64, 1 << (nnz - 1).bit_length())


def to_entries(rows: CooGrad, shape: Any, size: int | None = None) -> Entries:
    """Checks a sparse gradient's memory and ids, and converts it to the core's `Entries`.

    Args:
        rows: The gradient.
        shape: The shape of its table.
        size: The number of entries to pad to, or None for no padding.

    Returns:
        Entries that are not summed, with flat int32 ids and -1 for padding.
    """
    rows = rows.readable()
    rows.check(shape)
    return unchecked_entries(rows, shape, size)


def unchecked_entries(rows: CooGrad, shape: Any, size: int | None = None) -> Entries:
    """Converts a sparse gradient to the core's `Entries`, once the caller has checked it.

    Args:
        rows: The gradient, in readable memory and with its ids inside the table.
        shape: The shape of its table.
        size: The number of entries to pad to, or None for no padding.

    Returns:
        The same entries as `to_entries` would.
    """
    ids, values = rows.flat_ids(shape), rows.values
    if size is not None:
        ids, values = padded(ids, size, -1), padded(values, size, 0)
    return Entries(array(ids), array(values), math.prod(shape[: len(rows.indices)]), summed=False)


def from_entries(entries: Entries, shape: Any) -> CooGrad:
    """Converts summed `Entries` to a sparse gradient.

    Args:
        entries: Entries with distinct ids, and any padding at the end.
        shape: The shape of their table.

    Returns:
        The entries without the padding. The values share JAX's memory.
    """
    ids, values = (torch.from_dlpack(x.block_until_ready()) for x in (entries.ids, entries.values))
    count = int((ids < entries.table_rows).sum())
    sparse = shape[: len(shape) - values.dim() + 1]
    return CooGrad(torch.stack(unravel(ids[:count], sparse)), values[:count])


def unravel(ids: Tensor, shape: Any) -> list[Tensor]:
    """Splits flat row numbers into indices.

    Args:
        ids: Row numbers, in row-major order.
        shape: The sizes of the sparse axes.

    Returns:
        One int64 tensor of indices for each axis.
    """
    ids, columns = ids.long(), []
    for size in reversed(shape[1:]):
        columns.append(ids % size)
        ids = ids // size
    return [ids, *reversed(columns)]


def padded(tensor: Tensor, size: int, filler: int) -> Tensor:
    """Copies a tensor into a longer one.

    Args:
        tensor: The tensor to copy.
        size: The length of the result's first axis.
        filler: The value of the added entries.

    Returns:
        A new tensor, outside autograd.
    """
    result = tensor.new_empty((size, *tensor.shape[1:]))
    result[: len(tensor)] = tensor.detach()
    result[len(tensor) :].fill_(filler)
    return result


def _check_narrowing(tensor: Tensor) -> None:
    """Raises if JAX, without `jax_enable_x64`, would lose bits of `tensor`."""
    fix = 'Call jax.config.update("jax_enable_x64", True), or cast the tensor.'
    if tensor.dtype in (torch.float64, torch.complex128, torch.uint64):
        raise TypeError(f"JAX would silently narrow {tensor.dtype} to half its bits. {fix}")
    if (
        tensor.dtype == torch.int64
        and tensor.layout == torch.strided
        and (tensor.int() != tensor).any()
    ):
        raise OverflowError(f"JAX would silently wrap {int(tensor.abs().max())} to 32 bits. {fix}")

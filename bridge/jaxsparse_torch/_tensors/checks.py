"""Decides which tensors' memory may be handed to the kernels or to JAX.

Neither the kernels nor JAX check a pointer, and DLPack will describe a tensor that has no memory of
its own, so a wrong guess would crash the process. A tensor is therefore refused unless it is known
to be plain.
"""

from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.masked import MaskedTensor

from .._compat import (
    coo_indices,
    coo_values,
    has_storage,
    inner_tensors,
    is_zero_tensor,
    masked_data,
    masked_mask,
)

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
TRAINABLE = FLOATS | {torch.complex64, torch.complex128}
ID_DTYPES = frozenset({torch.int64})  # The dtype of a sparse tensor's indices.
KERNEL_DTYPES = FLOATS | {torch.int32, torch.int64}
JAX_DTYPES = TRAINABLE | {
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu),
    *(torch.float8_e5m2, torch.float8_e5m2fnuz),
}

_PLAIN = Tensor, nn.Parameter
_STRIDED = torch.strided
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")
_PARTS: dict[torch.layout, tuple[Callable[[Tensor], Tensor], ...]] = {
    torch.sparse_coo: (coo_indices, coo_values),
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_bsr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
    torch.sparse_bsc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
}


class IdError(IndexError, RuntimeError):
    """Reports an id outside its table. It is also the `RuntimeError` that torch's layers raise."""


class OffsetsError(ValueError, RuntimeError):
    """Reports offsets that do not delimit bags. It is also the `RuntimeError` that torch raises."""


def outside_error(ids: Tensor, rows: int, where: str = "") -> IdError:
    """Returns the error that names the first of `ids` outside a table of `rows` rows."""
    outside = int(ids[(ids < 0) | (ids >= rows)][0])
    return IdError(
        f"There is an id {outside}{where}, but the table has {rows} rows. Use ids from 0 to "
        f"{rows - 1}, and padding_idx for padding."
    )


def memory_of(tensors: Sequence[Any]) -> object:
    """Returns facts that are equal for two lists only if their tensors read the same memory alike.

    A check of the tensors, and their description for the kernels, thus hold while these facts do not
    change. Reading the facts costs a fraction of either. Resizing or freeing a storage shows in its
    address, and so does moving it to another device.
    """
    if set(map(type, tensors)).issubset(_PLAIN):
        try:
            if all(map(Tensor.is_contiguous, tensors)):
                return [
                    *map(Tensor.data_ptr, tensors),
                    *map(_shape, tensors),
                    *map(_dtype, tensors),
                ]
        except RuntimeError:  # A tensor has no memory, or no strides.
            pass
    return object()


def check_tensor(
    tensor: Tensor, what: str, dtypes: Collection[torch.dtype] = KERNEL_DTYPES
) -> None:
    """Raises unless a tensor's pointer, strides and dtype describe its values.

    A non-contiguous or CUDA tensor passes, so a caller of the kernels must also check `is_cpu` and
    `is_contiguous()`.

    Args:
        tensor: The tensor to check.
        what: The tensor's name at the start of a message, such as "The table".
        dtypes: The dtypes to allow. The default covers both tables and ids, so pass `FLOATS` for a
            table.
    """
    if error := _fault(tensor, what, dtypes):
        raise error


def is_understood(tensor: Tensor, dtypes: Collection[torch.dtype] = KERNEL_DTYPES) -> bool:
    """Returns whether `check_tensor` would accept `tensor` with these `dtypes`."""
    return is_ordinary(tensor, dtypes) or _fault(tensor, "", dtypes) is None


def is_ordinary(tensor: Tensor, dtypes: Collection[torch.dtype]) -> bool:
    """Recognises the commonest kind of acceptable tensor, quickly enough for every step.

    Args:
        tensor: The tensor to test.
        dtypes: The dtypes to allow.

    Returns:
        Whether the tensor passes `check_tensor` and is also contiguous, on the CPU and not empty.
    """
    try:
        return (
            type(tensor) in _PLAIN
            and tensor.dtype in dtypes
            and tensor.layout is _STRIDED
            and tensor.is_cpu
            and tensor.is_contiguous()
            and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
            and tensor.data_ptr() > (start := tensor.storage_offset() * tensor.itemsize)
            and start + tensor.nbytes <= tensor.untyped_storage().nbytes()
        )
    except RuntimeError:
        return False


def readable(tensor: Tensor, what: str, dtypes: Collection[torch.dtype] = JAX_DTYPES) -> Tensor:
    """Checks a tensor that will only be read, so that a negating or conjugating view can be copied.

    Args:
        tensor: The tensor to check.
        what: The tensor's name at the start of a message, such as "The table".
        dtypes: The dtypes to allow.

    Returns:
        The tensor or its copy, which passes `check_tensor`.
    """
    if _fault(tensor, what, dtypes):
        check_storage(tensor, what)
        if not is_wrapper(tensor) and not nn.parameter.is_lazy(tensor):
            tensor = tensor.resolve_conj().resolve_neg()
        check_tensor(tensor, what, dtypes)
    return tensor


def check_storage(tensor: Tensor, what: str) -> None:
    """Raises if any memory of a tensor has been freed, which not all of torch's kernels check.

    Args:
        tensor: A tensor of any layout or subclass, which torch is about to read.
        what: The tensor's name at the start of a message, such as "The table".
    """
    if is_ordinary(tensor, KERNEL_DTYPES):
        return
    parts: list[object] = []
    if type(tensor) in _PLAIN or not (is_wrapper(tensor) or nn.parameter.is_lazy(tensor)):
        if tensor.layout is not _STRIDED:
            parts = [part_of(tensor.detach()) for part_of in _PARTS.get(tensor.layout, ())]
        elif not tensor.is_nested and has_storage(tensor) and _is_freed(tensor):
            raise _freed(tensor, what)
    elif isinstance(tensor, MaskedTensor):
        parts = [masked_data(tensor), masked_mask(tensor)]
    else:
        parts = inner_tensors(tensor)
    for part in parts:
        if isinstance(part, Tensor):
            check_storage(part, what)


def check_writable(tensor: Tensor, what: str) -> None:
    """Raises if torch would refuse to write to a tensor, which would otherwise stop a step halfway.

    Args:
        tensor: A strided tensor.
        what: The tensor's name at the start of a message, such as "The table".
    """
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{what} was made under torch.inference_mode(), so it cannot change outside it. "
            "Replace it with a clone."
        )
    if is_zero_tensor(tensor) or tensor.is_neg() or tensor.is_conj():
        raise RuntimeError(
            f"{what} is a ZeroTensor, or a view that negates or conjugates its memory. "
            "Replace it with a clone."
        )
    if not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise RuntimeError(
            f"{what} is expanded, so several of its entries share one place in memory. "
            "Replace it with its contiguous()."
        )


def is_wrapper(tensor: Tensor) -> bool:
    """Returns whether `tensor` is of a subclass, such as DTensor, that redefines torch's operators."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _fault(tensor: Tensor, what: str, dtypes: Collection[torch.dtype]) -> Exception | None:
    """Returns the error that `check_tensor` should raise, or None."""
    if is_ordinary(tensor, dtypes):
        return None
    if type(tensor) not in _PLAIN:
        if not isinstance(tensor, Tensor):
            return TypeError(f"{what} is a {type(tensor).__name__}. Make it a torch.Tensor.")
        if nn.parameter.is_lazy(tensor):
            return ValueError(f"{what} is uninitialized. Run its lazy module once first.")
        if is_wrapper(tensor):
            return TypeError(
                f"{what} is a {type(tensor).__name__}, whose memory jaxsparse cannot read. Use a "
                "plain tensor, such as a DTensor's to_local(). Adam, AdamW, Adagrad and SGD step "
                "such parameters if their gradients are dense."
            )
    if tensor.layout is not _STRIDED or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        return TypeError(f"{what} is a {kind} tensor, where a dense one is needed. Convert it.")
    if tensor.dtype not in dtypes:
        return TypeError(
            f"{what} has dtype {tensor.dtype}, which is not supported here. Cast it to one of "
            f"{', '.join(sorted(str(dtype).removeprefix('torch.') for dtype in dtypes))}."
        )
    if tensor.is_neg() or tensor.is_conj():
        return TypeError(
            f"{what} is a view that negates or conjugates its memory. "
            "Replace it with its resolve_neg().resolve_conj()."
        )
    try:
        if _is_freed(tensor):
            return _freed(tensor, what)
        if (not tensor.is_meta and tensor.untyped_storage().data_ptr()) or not tensor.numel():
            return None
    except RuntimeError:  # Inside torch.func's transforms a tensor has no storage.
        pass
    return RuntimeError(
        f"{what} has no memory, as on the meta device or inside a torch.func transform. "
        "Use a tensor that holds its values."
    )


def _is_freed(tensor: Tensor) -> bool:
    """Returns whether the storage of `tensor` ends before its last element."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    end = (tensor.storage_offset() + span) * tensor.itemsize
    return end > tensor.untyped_storage().nbytes() and tensor.numel() > 0


def _freed(tensor: Tensor, what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} has shape {tuple(tensor.shape)}, but its storage is freed or cut short, to "
        f"{tensor.untyped_storage().nbytes()} bytes. Restore it first; offloading and FSDP free "
        "storage between uses."
    )

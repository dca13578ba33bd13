"""The one list of tensors whose memory may be handed to the kernels or to JAX.

Neither checks a pointer, and DLPack describes a tensor that has no memory of its own as readily as
one that has. So a tensor is refused unless it is known to be plain.
"""

from collections.abc import Callable, Collection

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
ID_DTYPES = frozenset({torch.int64})  # Of a sparse tensor.
KERNEL_DTYPES = FLOATS | {torch.int32, torch.int64}
JAX_DTYPES = TRAINABLE | {
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu),
    *(torch.float8_e5m2, torch.float8_e5m2fnuz),
}

_PLAIN = Tensor, nn.Parameter
_STRIDED = torch.strided
_PARTS: dict[torch.layout, tuple[Callable[[Tensor], Tensor], ...]] = {
    torch.sparse_coo: (coo_indices, coo_values),
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_bsr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
    torch.sparse_bsc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
}


def check_tensor(
    tensor: Tensor, what: str, dtypes: Collection[torch.dtype] = KERNEL_DTYPES
) -> None:
    """Raises unless the tensor's pointer, strides and dtype describe its values.

    `what` starts the message, as in "The table". The default `dtypes` are those of tables and of ids
    together, so pass `FLOATS` for a table. A strided or CUDA tensor passes, and the kernels also
    need `is_cpu` and `is_contiguous()`.
    """
    if error := _fault(tensor, what, dtypes):
        raise error


def is_understood(tensor: Tensor, dtypes: Collection[torch.dtype] = KERNEL_DTYPES) -> bool:
    """Whether `check_tensor` would pass."""
    return _fault(tensor, "", dtypes) is None


def is_ordinary(tensor: Tensor, dtypes: Collection[torch.dtype]) -> bool:
    """The commonest case of `is_understood`, quickly: also contiguous, on the CPU, and not empty."""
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
    """`check_tensor` for what is only read, so that a negating or conjugating view can be copied."""
    if _fault(tensor, what, dtypes):
        check_storage(tensor, what)
        if not is_wrapper(tensor) and not nn.parameter.is_lazy(tensor):
            tensor = tensor.resolve_conj().resolve_neg()
        check_tensor(tensor, what, dtypes)
    return tensor


def check_storage(tensor: Tensor, what: str) -> None:
    """Raises if the memory of a tensor that torch will read is freed. Not all its kernels look."""
    if is_ordinary(tensor, FLOATS):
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
    """Raises if torch would refuse to write to the tensor, which it finds out in mid-step."""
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
    """Whether it is a subclass, such as DTensor, that gives torch's operators a meaning of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _fault(tensor: Tensor, what: str, dtypes: Collection[torch.dtype]) -> Exception | None:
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
    except RuntimeError:  # Inside torch.func's transforms a tensor has no storage to ask.
        pass
    return RuntimeError(
        f"{what} has no memory, as on the meta device or inside a torch.func transform. "
        "Use a tensor that holds its values."
    )


def _is_freed(tensor: Tensor) -> bool:
    """Whether the storage ends before the tensor does."""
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

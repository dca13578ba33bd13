"""The one list of tensors whose memory may be handed to the kernels or to JAX.

Neither checks a pointer, and DLPack describes a tensor that has no memory of its own as readily as
one that has. So a tensor is refused unless it is known to be plain.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
TRAINABLE = FLOATS | {torch.complex64, torch.complex128}
KERNEL_DTYPES = FLOATS | {torch.int32, torch.int64}

_PLAIN = Tensor, nn.Parameter
_STRIDED = torch.strided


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


def check_storage(tensor: Tensor, what: str) -> None:
    """Raises if the memory of a tensor that only torch will read is freed. Not all its kernels look."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                check_storage(inner, what)
    elif tensor.layout is _STRIDED and not is_wrapper(tensor) and _is_freed(tensor):
        raise _freed(tensor, what)


def check_writable(tensor: Tensor, what: str) -> None:
    """Raises if torch would refuse to write to the tensor, which it finds out in mid-step."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{what} was made under torch.inference_mode(), so it cannot change outside it. "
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
        if tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel():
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

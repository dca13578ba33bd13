"""x"""

import torch
from torch import Tensor

from .._engine.step import Seed
from .._tensors import runtime
from .._tensors.checks import (
    FLOATS,
    TRAINABLE,
    check_storage,
    check_tensor,
    check_writable,
    is_ordinary,
    is_wrapper,
)
from .._tensors.gradients import arithmetic_dtype
from .base import Group, State


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.resolve_neg().to(dtype)


def check_dense(
    weights: Tensor, grad: Tensor, arrays: list[Tensor], seed: Seed, number: int
) -> None:
    """Finds, before anything is written, what torch's step would raise on halfway."""
    if grad.shape != weights.shape or grad.device != weights.device:
        raise ValueError(
            f"Parameter {number} is {tuple(weights.shape)} on {weights.device}, but its "
            f"gradient is {tuple(grad.shape)} on {grad.device}. Set its grad to None."
        )
    ordinary = type(grad) is Tensor
    for tensor in weights, *arrays:
        if not is_ordinary(tensor, FLOATS) or tensor.is_inference():
            ordinary = False
            check_storage(tensor, "A parameter or its state")
            check_writable(tensor, "A parameter or its state")
    if ordinary and seed is None:
        return
    rounded_by_jax = seed is not None and weights.dtype != arithmetic_dtype(weights.dtype)
    if rounded_by_jax or (weights.dtype not in TRAINABLE and not is_wrapper(weights)):
        check_tensor(weights, f"Parameter {number}", TRAINABLE)
        runtime.enter(weights)
    tensors = weights, grad, *arrays
    if len({is_wrapper(x) and hasattr(x, "device_mesh") for x in tensors}) > 1:
        raise TypeError(
            f"Parameter {number}, its gradient and its state mix DTensors with plain tensors: "
            f"{', '.join(type(x).__name__ for x in tensors)}. Distribute all of them or none."
        )


def dense_counts(group: Group, weights: list[Tensor], states: list[State]) -> list[Tensor]:
    """The counts as torch's steps need them. A SparseAdam checkpoint has plain integers."""
    for param, state in zip(weights, states, strict=True):
        if not isinstance(state["step"], Tensor):
            device = param.device if group.get("fused") else "cpu"
            state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device=device)
    return [state["step"] for state in states]

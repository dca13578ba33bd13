"""Prepares dense gradients for torch's functional optimizers."""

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
    """Returns `tensor` itself if it has `dtype`, and otherwise a converted copy."""
    return tensor if tensor.dtype is dtype else tensor.resolve_neg().to(dtype)


def check_dense(
    weights: Tensor, grad: Tensor, arrays: list[Tensor], seed: Seed, number: int
) -> None:
    """Raises, before anything is written, wherever torch's dense step would raise halfway.

    Args:
        weights: The tensor that is trained.
        grad: Its dense gradient.
        arrays: Its state arrays.
        seed: The seed for stochastic rounding, which runs in JAX, or None.
        number: The parameter's number in `state_dict`, for messages.
    """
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
    """Converts step counts to the tensors that torch needs. A SparseAdam checkpoint has integers.

    Args:
        group: The parameters' group. A fused step needs each count on its parameter's device.
        weights: The tensors that are trained.
        states: Their states, in which the counts are replaced.

    Returns:
        Each state's `"step"`.
    """
    for param, state in zip(weights, states, strict=True):
        if not isinstance(state["step"], Tensor):
            device = param.device if group.get("fused") else "cpu"
            state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device=device)
    return [state["step"] for state in states]

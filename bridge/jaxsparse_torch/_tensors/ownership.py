"""Tells whether anything but autograd holds the gradient that a Function's `backward` receives.

A fused table keeps that gradient until the step. If the caller, a hook or another node can still reach
it, they might refill it meanwhile, so it must be copied. Usually nothing can, and the copy would cost a
pass over the batch's output.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .._compat import storage_handle, storage_use_count, tensor_use_count


def holders(grad: Tensor) -> tuple[int, ...]:
    """Counts the references to a gradient and to its memory. Call this from `backward` itself."""
    if grad.layout is not torch.strided:
        return ()
    storage = grad.untyped_storage()
    counts = (
        sys.getrefcount(grad),
        tensor_use_count(grad),
        storage_use_count(storage_handle(storage)),
    )
    # Memory that cannot be resized belongs to someone else, such as NumPy.
    return counts if storage.resizable() else ()


@functools.cache
def holders_of_a_temporary() -> tuple[int, ...]:
    """Returns `holders` for a gradient that only autograd holds, which differs between releases."""
    found = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> None:
            found.append(holders(grad))

    with torch.inference_mode(False), torch.enable_grad():
        Probe.apply(torch.ones(2, device="cpu", requires_grad=True)).square().sum().backward()
    return found[0]

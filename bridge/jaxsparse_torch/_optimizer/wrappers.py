"""Finds the optimizer behind a wrapper of Lightning's, such as the result of `self.optimizers()`.

Such a wrapper makes itself a subclass of its optimizer's class, and leaves `step` to that optimizer.
Any other method runs with the wrapper as `self`, so an attribute that the method set there would never
be seen by a step.
"""

from typing import TypeVar

from torch.optim import Optimizer

Wrapped = TypeVar("Wrapped", bound=Optimizer)


def unwrapped(optimizer: Wrapped) -> Wrapped:
    """Returns the optimizer that takes the steps of `optimizer`, which is usually the same object."""
    inner = getattr(optimizer, "optimizer", optimizer)
    is_wrapper = type(inner) in type(optimizer).__bases__
    return unwrapped(inner) if is_wrapper else optimizer

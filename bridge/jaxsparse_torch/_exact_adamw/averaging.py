"""Tells `ExactAdamW` when torch or Lightning is about to average a model's weights, or replace them.

Those libraries reach the weights through `model.parameters()`, for which torch has no hook. Clipping
calls that method at every step too, so it cannot be the sign to catch up. The public methods that
average are therefore wrapped, once in a process, when an `ExactAdamW` is first used.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

_CALLBACKS = {
    "WeightAveraging": ("on_validation_epoch_start", "on_train_end"),
    "StochasticWeightAveraging": ("on_train_epoch_start", "on_train_end"),
}
# The methods by module and class. Each takes the model as an argument.
_METHODS: dict[str, Mapping[str, tuple[str, ...]]] = {
    "torch.optim.swa_utils": {"AveragedModel": ("update_parameters",)},
    "lightning.pytorch.callbacks": _CALLBACKS,
    "pytorch_lightning.callbacks": _CALLBACKS,
}

_listeners: set[weakref.WeakMethod[Callable[[nn.Module], None]]] = set()


def watch(listener: Callable[[nn.Module], None]) -> None:
    """Arranges a call to `listener` with each model that is about to be averaged or replaced.

    Args:
        listener: A bound method, whose object is not kept alive.
    """
    _listeners.add(weakref.WeakMethod(listener, _listeners.discard))
    for module, classes in _METHODS.items():
        for name, methods in classes.items():
            # A library that is not imported is not in use, and an older release may lack the class.
            if owner := getattr(sys.modules.get(module), name, None):
                for method in methods:
                    _wrap(owner, method)


@functools.cache
def _wrap(owner: type, name: str) -> None:
    """Makes a method call the listeners first, with the module among its arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: object, *args: Any, **kwargs: Any) -> Any:
        for model in *args, *kwargs.values():
            if isinstance(model, nn.Module):
                for reference in tuple(_listeners):
                    if listener := reference():
                        listener(model)
        return method(self, *args, **kwargs)

    setattr(owner, name, wrapped)

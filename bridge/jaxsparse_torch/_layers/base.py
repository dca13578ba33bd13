"""Defines what `Embedding` and `EmbeddingBag` share, and which of their calls the kernels may run."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._engine.lookup import suits_kernels
from .._hooks import Hook
from .._optimizer.accumulation import guard


class Layer(nn.Module):
    """Makes a subclass of one of torch's embedding layers fusable and revertible."""

    def _layers(self) -> Mapping[str, Any]:
        return {"": self}

    def _label(self, table: str) -> str:
        return f"The table of {type(self).__name__}({self.extra_repr()})"

    @classmethod
    def _torch_class(cls) -> type[nn.Module]:
        """Returns the nearest base class that is not one of jaxsparse's."""
        return next(c for c in cls.__mro__ if issubclass(c, nn.Module) and not issubclass(c, Layer))

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's quantizers give every module a `qconfig`, and then skip the classes that they do not
        # know, without a word.
        if name == "qconfig":
            warnings.warn(
                f"torch.ao.quantization leaves jaxsparse_torch.{type(self).__name__} unquantized. "
                "Call jaxsparse_torch.revert(model) before quantizing.",
                stacklevel=2,
            )
        super().__setattr__(name, value)


def is_transformed() -> bool:
    """Says whether torch is tracing, transforming or faking the model, and must see its operators."""
    return bool(
        torch.compiler.is_compiling()
        or _compat.is_tracing()
        or _compat.is_in_func_transform()
        or _compat.dispatch_mode_count()
    )


def prefer_sparse(layer: Any) -> None:
    """Gives a layer sparse gradients, unless torch has none for its `mode` or `scale_grad_by_freq`."""
    if getattr(layer, "mode", None) != "max" and not layer.scale_grad_by_freq:
        layer.sparse = True


def is_covered(layer: Any, table: Tensor) -> bool:
    """Says whether the kernels can read a layer's table, and give it the gradient that it asks for.

    Any other layer goes through torch's operators, which also raise the errors for an invalid one.
    """
    return (
        layer.sparse
        and layer.max_norm is None
        and not layer.scale_grad_by_freq
        and suits_kernels(table)
        and not torch.overrides.has_torch_function((table,))
        and table.dim() == 2
        and table.is_contiguous()
        and (layer.padding_idx is None or -len(table) <= layer.padding_idx < len(table))
    )


def padding_of(layer: Any, rows: int) -> int | None:
    """Returns a layer's `padding_idx`, which may have been set to a negative number, as an id."""
    padding = layer.padding_idx
    return padding + rows if padding is not None and padding < 0 else padding


def must_be_called(layer: nn.Module) -> bool:
    """Says whether a layer has to be called as a module, for its hooks or for a `forward` of its own.

    The hooks of `ExactAdamW.attach` do not count, since `catch_up` runs those.
    """
    forward = type(layer).forward
    return (
        not (forward is nn.EmbeddingBag.forward or _is_ours(forward))
        or "forward" in vars(layer)
        or _compat.has_later_hooks(layer)
        or not all(isinstance(hook, Hook) for hook in _compat.forward_pre_hooks(layer).values())
    )


def _is_ours(forward: Callable[..., Any]) -> bool:
    return forward.__module__.startswith("jaxsparse_torch.")


def catch_up(layer: nn.Module, ids: Tensor) -> None:
    """Runs the hooks of `ExactAdamW.attach`, for a lookup that does not call `layer` as a module."""
    for hook in _compat.forward_pre_hooks(layer).values():
        if isinstance(hook, Hook):
            hook(layer, (ids,), {})


def watch_for_dense_gradient(layer: Any, owner: Any, table: str = "") -> None:
    """Arranges one warning if a table that should get sparse gradients gets a dense one.

    Args:
        layer: The layer that holds the table.
        owner: The `Fusable` module that names the table in the warning.
        table: The table's name in `owner`.
    """
    weight = _compat.parameters_of(layer).get("weight")
    if type(weight) is nn.Parameter:
        hook = guard(weight, protects=False)
        if not layer.sparse:
            hook.label = None
        elif hook.label is None:
            hook.label = owner._label(table)

"""Swaps a model's embedding layers for jaxsparse's, and back.

A layer changes its class in place. Its parameters, hooks and attributes stay, and so does every
reference to it, including an optimizer's and the caller's own.
"""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from ._embedding import Embedding
from ._embedding_bag import EmbeddingBag
from ._layers.base import Layer, prefer_sparse
from ._optimizer.fusion import unfuse

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type[nn.Module], type[Layer]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
_WAS_SPARSE = "_sparse_before_convert"


def convert(model: Model) -> Model:
    """Turns a model's `Embedding` and `EmbeddingBag` layers into jaxsparse's, with sparse gradients.

    The parameters stay the same objects, and `state_dict` is unchanged. A subclass with a `forward`
    of its own is left alone, and so is a parametrized layer. The gradient stays dense under
    `mode="max"` and `scale_grad_by_freq`, for which torch has no sparse one.

    Args:
        model: A module, which may itself be such a layer.

    Returns:
        The same model.

    >>> model = jaxsparse_torch.convert(torch.nn.Sequential(torch.nn.Embedding(9, 4)))
    >>> isinstance(model[0], jaxsparse_torch.Embedding), model[0].sparse
    (True, True)
    """
    layer: Any
    for layer in _modules_of(model):
        if not isinstance(layer, Layer) and (kind := _kind_of(layer)):
            vars(layer)[_WAS_SPARSE] = layer.sparse
            prefer_sparse(layer)
            layer.__class__ = _converted_class(type(layer), kind)  # type: ignore[arg-type]
    return model


def revert(model: Model) -> Model:
    """Turns jaxsparse's `Embedding` and `EmbeddingBag` layers into torch's, for quantizing or serving.

    A converted layer gets back its class and its `sparse` option, and is not fused. The parameters stay
    the same objects. A subclass with a `forward` of its own is left alone. An `EmbeddingBagCollection`
    stays, and its layers become torch's.

    Args:
        model: A module, which may itself be such a layer.

    Returns:
        The same model.

    >>> type(jaxsparse_torch.revert(jaxsparse_torch.Embedding(9, 4))) is torch.nn.Embedding
    True
    """
    layer: Any
    for layer in _modules_of(model):
        if isinstance(layer, Layer) and _kind_of(layer):
            unfuse(layer)
            layer.sparse = vars(layer).pop(_WAS_SPARSE, layer.sparse)
            layer.__class__ = layer._torch_class()  # type: ignore[assignment]
    return model


def _modules_of(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model is a {type(model).__name__}. Pass an nn.Module.")
    return list(model.modules())


def _kind_of(layer: nn.Module) -> type[nn.Module] | None:
    """Returns the class of torch's whose lookup a layer runs unchanged, or None if there is none."""
    if "forward" in vars(layer) or parametrize.is_parametrized(layer):
        return None
    for theirs, ours in _OURS.items():
        if isinstance(layer, theirs) and type(layer).forward in (theirs.forward, ours.forward):
            return theirs
    return None


@functools.cache
def _converted_class(original: type[nn.Module], kind: type[nn.Module]) -> type[nn.Module]:
    """Returns our class for `kind`. A subclass of `kind` gets one that keeps its methods too."""
    if original is kind:
        return _OURS[kind]

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (original, kind), layer.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    return type(original.__name__, (original, _OURS[kind]), members)


# Pickles of converted subclasses refer to this function by its module and name.
def _new_converted(original: type[nn.Module], kind: type[nn.Module]) -> nn.Module:
    return object.__new__(_converted_class(original, kind))  # type: ignore[arg-type]

"""Provides jaxsparse's optimizers for PyTorch. JAX is imported when a public name is first used."""

import importlib
import os
import typing

# A public name is listed three times: for type checkers, for loading, and for `import *`.
if typing.TYPE_CHECKING:
    from ._adagrad import Adagrad, RowWiseAdagrad
    from ._adam import Adam, AdamW, SparseAdam
    from ._clipping import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
    from ._collection import EmbeddingBagCollection
    from ._combined import CombinedOptimizer
    from ._convert import to_jax, to_torch
    from ._embedding import Embedding
    from ._embedding_bag import EmbeddingBag
    from ._exact_adamw import ExactAdamW
    from ._ftrl import Ftrl
    from ._id_map import IdMap
    from ._operators import enable_sparse_clipping
    from ._optax import OptaxOptimizer
    from ._partial_rowwise_adam import PartialRowWiseAdam
    from ._rowwise_rmsprop import RowWiseRMSprop
    from ._sgd import SGD
    from ._swapping import convert, revert

_MODULES = {
    "_adagrad": ("Adagrad", "RowWiseAdagrad"),
    "_adam": ("Adam", "AdamW", "SparseAdam"),
    "_clipping": ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"),
    "_collection": ("EmbeddingBagCollection",),
    "_combined": ("CombinedOptimizer",),
    "_convert": ("to_jax", "to_torch"),
    "_embedding": ("Embedding",),
    "_embedding_bag": ("EmbeddingBag",),
    "_exact_adamw": ("ExactAdamW",),
    "_ftrl": ("Ftrl",),
    "_id_map": ("IdMap",),
    "_operators": ("enable_sparse_clipping",),
    "_optax": ("OptaxOptimizer",),
    "_partial_rowwise_adam": ("PartialRowWiseAdam",),
    "_rowwise_rmsprop": ("RowWiseRMSprop",),
    "_sgd": ("SGD",),
    "_swapping": ("convert", "revert"),
}

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CombinedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "ExactAdamW",
    "Ftrl",
    "IdMap",
    "OptaxOptimizer",
    "PartialRowWiseAdam",
    "RowWiseAdagrad",
    "RowWiseRMSprop",
    "SparseAdam",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "convert",
    "enable_sparse_clipping",
    "get_total_norm",
    "revert",
    "to_jax",
    "to_torch",
]

_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
# By default JAX reserves most of a GPU's memory, which torch needs. A user's own setting is kept.
if not any(name in os.environ for name in _MEMORY_SETTINGS):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

if not typing.TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept misspelt names.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("_"))})

"""Provides sparse optimizers for JAX, whose steps cost in proportion to the batch, not the table.

`jaxsparse.grad` gives an embedding table a `SparseRows` gradient that lists only the rows that were
looked up. The optimizers are optax transformations that update only those rows. The submodules
`nnx`, `equinox` and `keras` adapt this to those frameworks.
"""

import importlib
import typing

from ._autodiff import embedding_bag, grad, rows_read, value_and_grad
from ._backend import cpu_backend, keep_memory
from ._check import check_step
from ._optim import (
    MultiSteps,
    adagrad,
    adam,
    adamw,
    add_decayed_weights,
    apply_gradients,
    apply_updates,
    catch_up,
    chain,
    clip_by_global_norm,
    exact_adamw,
    ftrl,
    global_norm,
    lift,
    partial_rowwise_adam,
    rowwise_adagrad,
    rowwise_rmsprop,
    scale_by_adam,
    scale_by_learning_rate,
    scale_by_rss,
    sgd,
)
from ._rows import SparseRows, is_sparse, pmean, psum, sparse_mask
from ._tables import (
    IdMap,
    apply_changes,
    averaged_params,
    encode_ids,
    freeze_rows,
    grow,
    reset_rows,
    select_rows,
    take_changes,
    track_average,
    track_changes,
)

__version__ = "0.2.0"

__all__ = [
    "IdMap",
    "MultiSteps",
    "SparseRows",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_changes",
    "apply_gradients",
    "apply_updates",
    "averaged_params",
    "catch_up",
    "chain",
    "check_step",
    "clip_by_global_norm",
    "cpu_backend",
    "embedding_bag",
    "encode_ids",
    "exact_adamw",
    "freeze_rows",
    "ftrl",
    "global_norm",
    "grad",
    "grow",
    "is_sparse",
    "keep_memory",
    "lift",
    "partial_rowwise_adam",
    "pmean",
    "psum",
    "reset_rows",
    "rows_read",
    "rowwise_adagrad",
    "rowwise_rmsprop",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rss",
    "select_rows",
    "sgd",
    "sparse_mask",
    "take_changes",
    "track_average",
    "track_changes",
    "value_and_grad",
]

# Each adapter imports its framework, which is optional and slow to load, so an adapter is imported
# on first use.
if typing.TYPE_CHECKING:
    from . import equinox as equinox
    from . import keras as keras
    from . import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        if name in ("equinox", "keras", "nnx"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

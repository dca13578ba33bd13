"""jaxsparse's optimizers for PyTorch. Importing this starts no JAX back end."""

from ._adagrad import Adagrad, RowWiseAdagrad
from ._adam import Adam, AdamW, SparseAdam
from ._clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
from ._convert import to_jax, to_torch
from ._exact_adamw import ExactAdamW
from ._optax import OptaxOptimizer
from ._sgd import SGD

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ExactAdamW",
    "OptaxOptimizer",
    "RowWiseAdagrad",
    "SparseAdam",
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "to_jax",
    "to_torch",
]

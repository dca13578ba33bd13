"""Collects the optimizers and the other gradient transformations.

Each optimizer has a module that states its *rule*: the arithmetic of one step, written for dense
arrays. core/transform.py turns a rule into a transformation, which applies the rule to the whole of
a dense gradient, and to only the *touched* rows of a sparse one, meaning the rows that the gradient
lists. An optimizer that leaves all other rows and their state alone is called *lazy*.
"""

from .adagrad import adagrad, scale_by_rss
from .adam import adam, adamw, scale_by_adam
from .apply import apply_gradients, apply_updates
from .clipping import clip_by_global_norm, global_norm
from .exact_adamw import catch_up, exact_adamw
from .ftrl import ftrl
from .lift import chain, lift
from .multi_steps import MultiSteps
from .partial_rowwise_adam import partial_rowwise_adam
from .rowwise_adagrad import rowwise_adagrad
from .rowwise_rmsprop import rowwise_rmsprop
from .scaling import add_decayed_weights, scale_by_learning_rate
from .sgd import sgd

__all__ = [
    "MultiSteps",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_gradients",
    "apply_updates",
    "catch_up",
    "chain",
    "clip_by_global_norm",
    "exact_adamw",
    "ftrl",
    "global_norm",
    "lift",
    "partial_rowwise_adam",
    "rowwise_adagrad",
    "rowwise_rmsprop",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rss",
    "sgd",
]

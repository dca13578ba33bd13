"""Implements gradient descent, with or without momentum."""

import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._backend import Rule, Slot
from .core.averages import EmaWeights
from .core.transform import SparseTransformation, precondition
from .scaling import PLAIN, Rate, with_rate


def _momentum(grad: Array, trace: Array, *, momentum: EmaWeights) -> tuple[Array, Array]:
    trace = momentum.blend(trace, grad)
    return trace, trace


def _nesterov_momentum(grad: Array, trace: Array, *, momentum: EmaWeights) -> tuple[Array, Array]:
    trace = momentum.blend(trace, grad)
    return grad + momentum.decay * trace, trace


_SLOTS = (Slot("trace"),)
MOMENTUM = Rule(_momentum, _SLOTS, {"momentum": 2}, kernel="momentum")
NESTEROV_MOMENTUM = Rule(_nesterov_momentum, _SLOTS, {"momentum": 2}, kernel="nesterov_momentum")


def sgd(
    learning_rate: Rate,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> SparseTransformation:
    """Builds lazy gradient descent, with the arguments and state of `optax.sgd`.

        t = momentum·t + g        update = −η · t

    Repeated rows are summed first. Momentum moves a row only in the steps that touch the row,
    whereas optax would go on moving it.

    Sutskever et al., "On the importance of initialization and momentum in deep learning", ICML
    2013.

    Args:
        learning_rate: η, a number or a schedule.
        momentum: The decay rate of t, or `None` for no momentum and no state.
        nesterov: Whether to use Nesterov's update, −η·(g + momentum·t).
        accumulator_dtype: The dtype in which t is stored.

    Returns:
        A transformation that accepts dense and sparse gradients.

    >>> tx, table = jaxsparse.sgd(0.5), jnp.zeros(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1, 1], [1.0, 3.0], (2,)), tx.init(table))
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [0.0, -2.0]
    """
    if momentum is None:
        return with_rate(PLAIN, learning_rate)
    rule = NESTEROV_MOMENTUM if nesterov else MOMENTUM
    hyper, dtypes = {"momentum": EmaWeights(momentum, 1.0)}, {"trace": accumulator_dtype}
    return with_rate(precondition(rule, optax.TraceState, hyper, dtypes=dtypes), learning_rate)

"""Gradient descent, with or without momentum."""

from typing import Any

import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._backend import Rule, Step
from .averages import Decay
from .mechanism import Core, Lazy, Tail, as_state, full_state, step_tree
from .scaling import PLAIN, Rate, with_rate
from .trees import Tree


def _momentum(grad: Array, trace: Array, *, decay: Decay) -> tuple[Array, Array]:
    trace = decay.blend(trace, grad)
    return trace, trace


def _nesterov_momentum(grad: Array, trace: Array, *, decay: Decay) -> tuple[Array, Array]:
    trace = decay.blend(trace, grad)
    return grad + decay.keep * trace, trace


MOMENTUM = Rule("momentum", _momentum)
NESTEROV_MOMENTUM = Rule("nesterov_momentum", _nesterov_momentum)


def sgd(
    learning_rate: Rate,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Lazy:
    """Gradient descent on touched rows, with the arguments and state of `optax.sgd`.

        t = momentum·t + g        update = −η · t

    Repeated rows are summed first. Momentum acts on a row only in the steps that touch it.

    Args:
        learning_rate: η, a number or a schedule.
        momentum: The decay of t, or `None` for no state.
        nesterov: Whether the update is −η·(g + momentum·t).
        accumulator_dtype: The type in which t is stored.

    >>> tx, table = jaxsparse.sgd(0.5), jnp.zeros(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1, 1], [1.0, 3.0], (2,)), tx.init(table))
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [0.0, -2.0]
    """
    if momentum is None:
        return with_rate(PLAIN, learning_rate)
    step = Step(NESTEROV_MOMENTUM if nesterov else MOMENTUM, {"decay": Decay(momentum, 1.0)})

    def init(params: Tree) -> optax.TraceState:
        return optax.TraceState(full_state(params, 0, accumulator_dtype))

    def update(updates: Tree, state: Any, params: Tree, tail: Tail) -> tuple[Tree, Any]:
        trace = as_state(state.trace, accumulator_dtype)
        updates, trees = step_tree(step, updates, params, [trace], tail)
        return updates, optax.TraceState(*trees)

    return with_rate(Core(init, update), learning_rate)

"""Adam with one second moment a row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Step
from .averages import Decay, mean_square
from .mechanism import Core, Lazy, Tail, full_state, step_tree
from .scaling import Rate, with_decay_and_rate
from .trees import Tree


def _partial_rowwise_adam(
    grad: Array,
    mu: Array,
    nu: Array,
    *,
    b1: Decay,
    b2: Decay,
    eps: Array,
    corrections: tuple[Array, Array],
) -> tuple[Array, Array, Array]:
    c1, c2 = corrections
    mu, nu = b1.blend(mu, grad), b2.blend(nu, mean_square(grad))
    return mu / c1 / (jnp.sqrt(nu / c2) + eps), mu, nu


_RULE = Rule("partial_rowwise_adam", _partial_rowwise_adam, per_row=(1,))


class PartialRowwiseAdamState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def partial_rowwise_adam(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    weight_decay: Rate = 0.0,
) -> Lazy:
    """FBGEMM's partial row-wise Adam, with about half the state of `adam`.

        m = b1·m + (1 − b1)·g        v = b2·v + (1 − b2)·mean(g²)
        update = −η · ((m / (1 − b1^t)) / (√(v / (1 − b2^t)) + eps) + weight_decay·w)

    The mean is over the last axis; in a vector every entry is a row. Repeated rows are summed
    first, and untouched rows keep every bit. The arguments are those of `adamw`.

    >>> state = jaxsparse.partial_rowwise_adam(0.1).init(jnp.zeros((1000, 64)))[0]
    >>> state.mu.shape, state.nu.shape
    ((1000, 64), (1000,))
    """
    first, second = Decay.of(b1, "b1"), Decay.of(b2, "b2")

    def init(params: Tree) -> PartialRowwiseAdamState:
        nu = full_state(params, 0, per_row=True)
        return PartialRowwiseAdamState(jnp.zeros((), jnp.int32), full_state(params, 0), nu)

    def update(updates: Tree, state: Any, params: Tree, tail: Tail) -> tuple[Tree, Any]:
        count = jnp.asarray(optax.safe_increment(state.count))
        corrections = first.correction(count), second.correction(count)
        step = Step(_RULE, {"b1": first, "b2": second, "eps": eps, "corrections": corrections})
        updates, trees = step_tree(step, updates, params, [state.mu, state.nu], tail)
        return updates, PartialRowwiseAdamState(count, *trees)

    return with_decay_and_rate(Core(init, update), weight_decay, None, learning_rate)

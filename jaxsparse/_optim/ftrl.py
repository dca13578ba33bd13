"""Follow the regularised leader (FTRL-Proximal)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._backend import Rule, Step
from .mechanism import Lazy, Tail, full_state, lazy, step_tree
from .scaling import Rate
from .trees import Tree


def _ftrl(
    grad: Array, z: Array, n: Array, *, param: Array, rate: Array, l1: Array, l2: Array, beta: Array
) -> tuple[Array, Array, Array]:
    new_n = n + grad**2
    new_z = z + (grad - (jnp.sqrt(new_n) - jnp.sqrt(n)) * param / rate)
    curvature = (beta + jnp.sqrt(new_n)) / rate + 2 * l2
    change = (jnp.clip(new_z, -l1, l1) - new_z) / curvature - param
    paused = rate == 0
    return (
        jnp.where(paused | (curvature == 0), 0, change),
        jnp.where(paused, z, new_z),
        jnp.where(paused, n, new_n),
    )


_RULE = Rule("ftrl", _ftrl, reads_param=True)


class FtrlState(NamedTuple):
    count: Array  # type: ignore[assignment]
    linear: Tree
    sum_of_squares: Tree


def ftrl(
    learning_rate: Rate,
    *,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    beta: ArrayLike = 0.0,
    initial_accumulator_value: ArrayLike = 0.1,
) -> Lazy:
    """FTRL-Proximal, whose L1 term sets weights to exactly zero.

        n' = n + g²        z += g − (√n' − √n)·w/η
        w' = (clip(z, ±l1) − z) / ((beta + √n')/η + 2·l2)        update = w' − w

    Repeated rows are summed first, and untouched rows keep every bit. A step whose rate is 0 changes
    no weight and no accumulator. The update is a finished one, so put nothing after it in a chain.

    Args:
        learning_rate: η, a number or a schedule.
        l1: The L1 penalty.
        l2: The L2 penalty.
        beta: Damps the first steps.
        initial_accumulator_value: Where n starts.

    >>> tx, table = jaxsparse.ftrl(0.1, l1=100.0), jnp.ones(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [1.0], (2,)), tx.init(table), table)
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [1.0, 0.0]
    """

    def init(params: Tree) -> FtrlState:
        sums = full_state(params, initial_accumulator_value)
        return FtrlState(jnp.zeros((), jnp.int32), full_state(params, 0), sums)

    def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, FtrlState]:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        step = Step(_RULE, {"rate": rate, "l1": l1, "l2": l2, "beta": beta})
        trees = [state.linear, state.sum_of_squares]
        updates, trees = step_tree(step, updates, params, trees, Tail())
        return updates, FtrlState(jnp.asarray(optax.safe_increment(state.count)), *trees)

    return lazy(init, update)

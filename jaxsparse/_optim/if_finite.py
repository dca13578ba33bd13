"""Runs `optax.apply_if_finite` so that its step can be fused.

optax's own wrapper steps under a plain `cond`, so the updates are always materialized. Around
`MultiSteps` that costs k micro-batches in every call. `lift`, `chain` and `apply_gradients` therefore
replace it by the wrapper here, which has the same state and takes the same decisions.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._rows import is_sparse
from .._rows.finite import STOCK_UPDATE, is_finite
from .._types import Params, Updates
from .core.conditional import update_if
from .core.transform import with_checks

Transformation: TypeAlias = optax.GradientTransformation


def replace_if_finite(
    tx: Transformation, prepare: Callable[[Transformation], Transformation] = lambda inner: inner
) -> Transformation:
    """Replaces a result of `optax.apply_if_finite` by an equivalent that is made for `SparseRows`.

    optax keeps the wrapper's arguments only in a closure. If a release of optax keeps them under
    other names, the wrapper is not recognised, which costs speed and nothing else.

    Args:
        tx: Any transformation.
        prepare: Is applied to the transformation inside the wrapper.

    Returns:
        The equivalent, or `tx` itself if it is anything else.
    """
    stock: Any = getattr(tx, "update", None)
    is_from_optax = inspect.isfunction(stock) and str(stock.__module__).startswith("optax.")
    if not is_from_optax or stock.__qualname__ != STOCK_UPDATE:
        return tx
    arguments = inspect.getclosurevars(stock).nonlocals
    if not arguments.keys() >= {"inner", "max_consecutive_errors"}:
        return tx
    inner, patience = prepare(arguments["inner"]), arguments["max_consecutive_errors"]

    def update(
        updates: Updates, state: optax.ApplyIfFiniteState, params: Params, **extra: object
    ) -> tuple[Updates, optax.ApplyIfFiniteState]:
        leaves = jax.tree.leaves(updates, is_leaf=is_sparse)
        finite = jnp.all(jnp.array(list(map(_is_finite, leaves))))
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        in_all = jnp.where(
            finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        results, inner_state = update_if(
            finite | (in_a_row > patience),
            lambda: inner.update(updates, state.inner_state, params, **extra),
            state.inner_state,
            params,
            "apply_if_finite",
        )
        return results, optax.ApplyIfFiniteState(in_a_row, finite, in_all, inner_state)

    init = optax.apply_if_finite(inner, patience).init
    return with_checks(init, update, getattr(inner, "must_be_last", None))


def _is_finite(grad: Any) -> Array:
    return is_finite(grad._cheapest_entries()) if is_sparse(grad) else jnp.isfinite(grad).all()

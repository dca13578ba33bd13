"""Applying a rule to a tree: whole to a dense leaf, and to the touched rows of a sparse one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .. import _backend
from .._backend import Step
from .._rows import SparseRows, is_sparse
from .._rows.bcoo import stored
from .trees import Gradients, Tree, map_params, shape_of


class Lazy(optax.GradientTransformationExtraArgs):
    """A transformation that understands SparseRows, which `lift` therefore leaves as it is."""


class Last(Lazy):
    """One whose updates nothing may change, since its state assumes that they are applied."""


def lazy(
    init: Callable[[Tree], Any], update: Callable[[Tree, Any, Tree], tuple[Tree, Any]]
) -> Lazy:
    def ignoring_extras(updates: Tree, state: Any, params: Tree = None, **_: Any) -> Any:
        with _backend.within(updates, state, params):
            return update(updates, state, params)

    return Lazy(init, ignoring_extras)


class Tail(NamedTuple):
    """The later members of an optimizer's chain, which run in the same pass as its rule."""

    scale: ArrayLike | None = None
    decay: ArrayLike | None = None
    decay_mask: Tree = None  # Booleans in a tree like the parameters. None means everywhere.


class Core(NamedTuple):
    """The stateful start of an optimizer: `update(updates, state, params, tail)`."""

    init: Callable[[Tree], Any]
    update: Callable[[Tree, Any, Tree, Tail], tuple[Tree, Any]]


def step_tree(
    step: Step, updates: Tree, params: Tree, state: Sequence[Tree], tail: Tail
) -> tuple[Tree, list[Tree]]:
    """The updates, and each tree of state, after one step."""
    grads = Gradients(updates)
    tables = [grads.align(tree, "state") for tree in state]
    weights = None if params is None else grads.align(params, "parameter")
    decays = None if tail.decay_mask is None else grads.align(tail.decay_mask, "mask")
    grads.check_floats()
    results: list[Any] = []
    for i, grad in enumerate(grads.leaves):
        if grad is None:
            results.append(None)
            continue
        decay = tail.decay if decays is None or decays[i] else None
        own = dataclasses.replace(step, scale=tail.scale, decay=decay)
        if weights is not None:
            grads.check_shape(i, shape_of(weights[i]), "parameter")
        elif own.reads_param:
            raise ValueError(
                "This optimizer reads the parameters: tx.update(grads, state, params)."
            )
        for j, table in enumerate(tables):
            expected = row_state_shape(shape_of(grad)) if j in step.rule.per_row else None
            if j in step.rule.records:
                expected = (*row_state_shape(shape_of(grad)), *shape_of(table[i])[-1:])
            grads.check_shape(i, shape_of(table[i]), "state", expected)
        param = stored(weights[i]) if weights is not None and own.reads_param else None
        update, new = step_leaf(own, grad, param, tuple(table[i] for table in tables))
        results.append(update)
        for table, part in zip(tables, new, strict=True):
            table[i] = part
    return grads.as_updates(results), [grads.unflatten(table) for table in tables]


def step_leaf(
    step: Step, grad: Array | SparseRows, param: Array | None, state: tuple[Array, ...]
) -> tuple[Array | SparseRows, tuple[Array, ...]]:
    if not is_sparse(grad):
        return step(grad, param, state)  # type: ignore[arg-type]
    whole_rows = step.rule.needs_whole_rows and grad._sparse_ndim == grad.ndim > 1
    entries = grad._unfinished(grad.ndim - 1 if whole_rows else None)
    update, state = _backend.step_rows(step, entries, param, state)
    return SparseRows._from_entries(update, grad.shape), state


def row_state_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:-1] if len(shape) > 1 else shape


def full_state(
    params: Tree, value: ArrayLike, dtype: DTypeLike | None = None, *, per_row: bool = False
) -> Tree:
    """An array for each parameter, sharded like it, by default of its type but at least float32."""

    def full(param: Array) -> Array:
        own, shape = _backend.widen(jnp.result_type(param)), jnp.shape(param)
        if per_row:
            shape = row_state_shape(shape)
            own = jnp.finfo(own).dtype if jnp.issubdtype(own, jnp.inexact) else own
        return _backend.full_like(
            param, value, jax.dtypes.canonicalize_dtype(dtype or own), len(shape)
        )

    return map_params(full, params)


def as_state(tree: Tree, dtype: DTypeLike | None = None) -> Tree:
    """State in the type that `full_state` gives. Stock optax saves half-precision state as it is."""
    if dtype is None:
        return jax.tree.map(_backend.widened, tree)
    return jax.tree.map(lambda x: jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype)), tree)

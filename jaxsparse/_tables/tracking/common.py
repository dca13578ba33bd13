"""Provides what the two trackers share: wrapping a transformation, and finding their state."""

import math
from collections.abc import Iterator
from typing import TypeVar

import jax
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

from ..._optim.core.pending import states_with_pending_steps
from ..._optim.core.transform import SparseTransformation
from ..._optim.core.trees import is_leaf, refuse_nnx_variables
from ..._optim.lift import lift_if_needed
from ..._rows import SparseRows, is_sparse
from ..._types import Params, State, Updates

TrackerState = TypeVar("TrackerState")


def trackable(tx: optax.GradientTransformation, name: str) -> SparseTransformation:
    """Returns `tx` in a form that takes sparse gradients, for the tracker called `name` to wrap."""
    if not hasattr(tx, "update"):
        raise TypeError(
            f"tx is a {type(tx).__name__}, not a transformation. Pass the optimizer first, as in "
            f"{name}(jaxsparse.adam(1e-3), ...)."
        )
    return lift_if_needed(tx)


def refuse_pending_steps(state: State, name: str) -> State:
    """Returns `state`, or raises if it belongs to an optimizer that moves rows outside its steps."""
    for node in states_with_pending_steps(state):
        raise ValueError(
            f"{name} cannot be used with {node.optimizer_name}, under which every row moves at every "
            "step. Use a lazy optimizer, such as adamw, or call catch_up and then copy whole tables."
        )
    return state


def trackers_in(
    state: State, kind: type[TrackerState], tracker: str
) -> list[tuple[KeyPath, TrackerState]]:
    """Finds one tracker's states, however deep in chains and wrappers.

    Args:
        state: The state of any transformation.
        kind: The class of the tracker's state.
        tracker: The tracker's public name, for errors.

    Returns:
        Each state with its path. An outer one comes before those that it wraps.

    Raises:
        ValueError: If there is none, or if no tracker can follow the optimizer.
    """
    refuse_nnx_variables(state)
    found = list(states_of_kind(refuse_pending_steps(state, tracker), kind))
    if not found:
        raise ValueError(
            f"The state holds nothing from {tracker}. Wrap the optimizer in jaxsparse.{tracker} "
            "before tx.init, and pass the parameters before the state."
        )
    return found


def states_of_kind(
    state: State, kind: type[TrackerState], prefix: KeyPath = ()
) -> Iterator[tuple[KeyPath, TrackerState]]:
    """Yields each node of class `kind` with its path, including those in a node's `inner_state`."""
    for path, node in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, kind)):
        if isinstance(node, kind):
            yield (*prefix, *path), node
            inner = (*prefix, *path, jax.tree_util.GetAttrKey("inner_state"))
            yield from states_of_kind(node.inner_state, kind, inner)  # type: ignore[attr-defined]


def position_in(params: Params, paths: list[KeyPath]) -> list[int]:
    """Returns the place of each path among the leaves of `params`, where `None` counts as a leaf."""
    pairs = jax.tree.leaves_with_path(params, is_leaf=is_leaf)
    places = {path: i for i, (path, leaf) in enumerate(pairs) if leaf is not None}
    for path in paths:
        if path not in places:
            raise ValueError(
                f"The state tracks a parameter at {keystr(path) or 'the root'}, but there is none. "
                "Pass the tree of parameters that tx.init was given."
            )
    return [places[path] for path in paths]


def with_lasting_ids(grads: Updates) -> Updates:
    """Returns gradients that give the same array of ids to everyone who asks.

    The trackers recognize a step on the gradient's own rows by the identity of that array. A
    `SparseRows` that has been flattened, as by jit, would build a new one each time.
    """

    def lasting(leaf: object) -> object:
        if not is_sparse(leaf) or leaf._coalesced is not None:
            return leaf
        return SparseRows._from_entries(leaf._cheapest_entries(), leaf.shape)

    return jax.tree.map(lasting, grads, is_leaf=is_leaf)


def listed_rows(x: SparseRows) -> tuple[Array, int]:
    """Lists the rows of a gradient or update, without keeping its step from being fused.

    Returns:
        Flat ids, which may repeat or be padding, and the number of leading axes that they index.
        A single entry stands for its row.
    """
    ids, k = x._fused.ids if x._fused else x._cheapest_entries().ids, x._sparse_ndim
    return (ids // max(x.shape[-1], 1), k - 1) if k == x.ndim > 1 else (ids, k)


def has_rows_of(update: object, grad: object) -> bool:
    """Says whether `update` comes straight from a fused step on the very ids that `grad` lists."""
    if not (is_sparse(update) and is_sparse(grad) and update._fused):
        return False
    return update._fused.ids is grad._cheapest_entries().ids and math.prod(grad.shape) > 0

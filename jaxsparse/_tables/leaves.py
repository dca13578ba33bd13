"""Reads the arguments that name a table's rows: trees of ids, of values and of flags."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr

from .. import _backend
from .._masks import spread
from .._optim.core.trees import is_leaf, shape_of
from .._rows.bcoo import is_bcoo
from .._types import Params, Tree


class ChosenTable(NamedTuple):
    """Describes a table, and what the user's argument holds for it.

    Attributes:
        path: The table's path in the parameters.
        name: The entry as the user would write it, such as `rows['items']`, for errors.
        shape: The table's shape.
        given: The entry itself.
    """

    path: KeyPath
    name: str
    shape: tuple[int, ...]
    given: Any


def chosen_tables(params: Params, tree: Tree, argument: str) -> dict[int, ChosenTable]:
    """Finds the parameters for which `tree` holds something other than `None`.

    Args:
        params: The parameters.
        tree: The user's argument, a tree like `params`.
        argument: The name of that argument, for errors.

    Returns:
        The tables, keyed by position among the leaves of `params`, where `None` counts as a leaf.

    Raises:
        ValueError: If the trees do not match, or `tree` has an entry for a scalar or a BCOO.
    """
    pairs, chosen = jax.tree.leaves_with_path(params, is_leaf=is_leaf), {}
    for i, ((path, leaf), given) in enumerate(
        zip(pairs, spread(tree, params, is_leaf, argument), strict=True)
    ):
        if leaf is None or given is None:
            continue
        name = argument + keystr(path)
        if is_bcoo(leaf) or not shape_of(leaf):
            kind = "a BCOO" if is_bcoo(leaf) else "a scalar"
            raise ValueError(f"{name} is for {kind}, which has no rows. Put None there.")
        chosen[i] = ChosenTable(path, name, shape_of(leaf), given)
    return chosen


def check_order(call: str, tx: object) -> None:
    """Raises if `tx` is not a transformation, which suggests that the arguments are out of order."""
    if not hasattr(tx, "init"):
        raise TypeError(f"tx is a {type(tx).__name__}, not a transformation. The order is {call}.")


def rows_of_values(values: Tree, batch: tuple[int, ...], table: ChosenTable, k: int) -> Array:
    """Broadcasts `values` to one row for each id, or to a single row that serves all ids.

    The ids have shape `batch`, and index the first `k` axes of the table.
    """
    array, row = _backend.replicated(jnp.asarray(values)), table.shape[k:]
    ids = batch if array.ndim > len(row) else ()
    try:
        return jnp.broadcast_to(array, (*ids, *row)).reshape(math.prod(ids), *row)
    except ValueError:
        raise ValueError(
            f"The values for {table.name} have shape {array.shape}, which does not broadcast to "
            f"{(*batch, *row)}. Give one number, one row, or a row for each id."
        ) from None

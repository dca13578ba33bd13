"""Finds the tables for which a user's tree of ids, values or flags has an entry."""

from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath, keystr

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

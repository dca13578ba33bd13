"""Finding the tables that a tree of rows, values or flags speaks of."""

from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath, keystr

from .._masks import spread
from .._optim.core.trees import is_leaf, shape_of
from .._rows.bcoo import is_bcoo
from .._types import Params, Tree


class Chosen(NamedTuple):
    path: KeyPath
    name: str  # As the user would write it, such as rows['items'].
    shape: tuple[int, ...]  # The table's.
    given: Any


def chosen_tables(params: Params, tree: Tree, argument: str) -> dict[int, Chosen]:
    """What `tree` has at each parameter, by that one's place among the leaves, counting None."""
    pairs, chosen = jax.tree.leaves_with_path(params, is_leaf=is_leaf), {}
    for i, ((path, leaf), given) in enumerate(
        zip(pairs, spread(tree, params, is_leaf, argument), strict=True)
    ):
        if leaf is None or given is None:
            continue
        name = argument + keystr(path)
        if is_bcoo(leaf) or not shape_of(leaf):
            kind = "a BCOO" if is_bcoo(leaf) else "a scalar"
            raise ValueError(f"{name} is for {kind}, which is no table of rows. Put None there.")
        chosen[i] = Chosen(path, name, shape_of(leaf), given)
    return chosen

"""Matches arguments that say something about each parameter, such as masks, to the parameters."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from ._rows.bcoo import is_bcoo
from ._types import Mask, Params, Tree, TreeDef


def tree_for(choice: Tree, params: Params) -> Tree:
    """Resolves an argument that is either a tree or a function that computes the tree.

    Args:
        choice: A tree, or a function of the parameters.
        params: The parameters.

    Returns:
        `choice(params)` if `choice` is a function, and otherwise `choice`.
    """
    # An equinox module is callable too, but its leaves are not.
    is_function = callable(choice) and all(map(callable, jax.tree.leaves(choice)))
    return choice(params) if is_function else choice


def spread(
    tree: Tree,
    params: Params,
    is_leaf: Callable[[object], bool],
    name: str,
    *,
    prefix: bool = False,
    expected: str = "a tree like the parameters, with None where nothing is needed",
) -> list[Tree]:
    """Lists what `tree` holds for each leaf of `params`.

    The walk follows the structure of `params`, so the item for one leaf may itself be a container,
    such as a list of ids. A `None` in `tree` stands for every leaf below it.

    Args:
        tree: The user's argument.
        params: The parameters.
        is_leaf: Picks the nodes of `params` that count as one leaf, as in `jax.tree.leaves`.
        name: The name of the user's argument, for the error.
        prefix: Whether any leaf of `tree`, and not only `None`, stands for every leaf below it.
        expected: What the error says that the argument must be.

    Returns:
        One item for each of `jax.tree.leaves(params, is_leaf)`.

    Raises:
        ValueError: If the two trees do not match.
    """

    def items(given: Tree, part: Params) -> list[Tree]:
        given, part = _unwrapped(given), _unwrapped(part)
        # A subtree that `optax.partition` has masked has no leaves, and so matches anything.
        count = len(jax.tree.leaves(part, is_leaf=is_leaf))
        stands_for_all = given is None or (prefix and jax.tree_util.all_leaves([given]))
        if stands_for_all or not count or is_leaf(part) or jax.tree_util.all_leaves([part]):
            return [given] * count
        structure: TreeDef
        children, structure = jax.tree.flatten(part, is_leaf=lambda x: x is not part)
        pairs = zip(structure.flatten_up_to(given), children, strict=True)
        return [item for pair in pairs for item in items(*pair)]

    try:
        return items(tree, params)
    except ValueError as error:
        raise ValueError(f"{name} must be {expected}. {error}") from None


def _unwrapped(node: Tree) -> Tree:
    """Returns the value of an `nnx.Variable`, and any other node as it is.

    `nnx.Optimizer` gives `tx.init` variables and `tx.update` bare arrays, and one tree must match both.
    """
    # flax is optional, and no variable can exist unless the user has imported it.
    variable: Any = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    return (
        jax.tree.flatten(node, lambda x: x is not node)[0][0]
        if isinstance(node, variable)
        else node
    )


def spread_mask(mask: Mask, params: Params, name: str) -> list[Tree]:
    """Lists the flag that a mask gives to each parameter.

    Args:
        mask: A tree of booleans like `params`, a prefix of one, or a function that returns either.
        params: The parameters. A BCOO counts as one parameter, and `None` as no parameter.
        name: The name of the user's argument, for the error.

    Returns:
        One flag for each parameter. A flag is a boolean, `None`, or the BCOO of booleans that
        `jax.tree.map` makes of a BCOO parameter.

    Raises:
        ValueError: If the mask does not match the parameters.
    """
    expected = "a tree of booleans like the parameters, or a prefix of one"
    flags = spread(tree_for(mask, params), params, is_bcoo, name, prefix=True, expected=expected)
    for flag in flags:
        if not (flag is None or is_bcoo(flag) or jax.tree_util.all_leaves([flag])):
            raise ValueError(
                f"{name} must be {expected}. It has a {type(flag).__name__} where the parameters "
                "have a single array."
            )
    return flags

"""Arguments that choose among parameters: a tree of flags, a prefix of one, or a function."""

from collections.abc import Callable

import jax

from ._types import Mask, Params, Tree, TreeDef


def tree_for(choice: Tree, params: Params) -> Tree:
    """`choice`, or its result if it is a function of the parameters."""
    # An equinox module is callable too, but its leaves are not.
    is_function = callable(choice) and all(map(callable, jax.tree.leaves(choice)))
    return choice(params) if is_function else choice


def flagged_parts(
    name: str, mask: Mask, params: Params, is_flag: Callable[[object], bool]
) -> tuple[list[tuple[Tree, Params]], TreeDef]:
    """Each flag with the part of `params` that it stands for, and the structure of the flags."""
    structure: TreeDef
    flags, structure = jax.tree.flatten(tree_for(mask, params), is_leaf=is_flag)
    try:
        parts = structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(
            f"{name} must be a tree of booleans like the parameters, or a prefix of one. {error}"
        ) from None
    return list(zip(flags, parts, strict=True)), structure

"""Optimizers whose updates must be applied as they are, and noticing when they are not.

`optax.chain` is a closure, so its members cannot see each other. But the SparseRows that such an
optimizer returns bear its name, and whichever transformation of ours changes them next objects.
"""

import warnings
from typing import Literal

import jax

from ..._rows import is_sparse
from ..._types import Updates
from .trees import is_leaf

Final = Literal["exact_adamw", "ftrl"]


def mark(updates: Updates, name: Final) -> None:
    for leaf in jax.tree.leaves(updates, is_leaf=is_leaf):
        if is_sparse(leaf):
            leaf._finished_by = name


def check_unchanged(before: Updates, after: Updates) -> None:
    """Objects if a transformation replaced a marked update. It may look at one, and pass it on."""
    marked = [
        x for x in jax.tree.leaves(before, is_leaf=is_leaf) if is_sparse(x) and x._finished_by
    ]
    kept = set(map(id, jax.tree.leaves(after, is_leaf=is_leaf))) if marked else ()
    for name in {x._finished_by for x in marked if id(x) not in kept}:
        object_to_follower(name)


def object_to_follower(name: str | None) -> None:
    if name == "exact_adamw":
        raise ValueError(
            "exact_adamw must come last in a chain, since what follows it would not act on the steps "
            "that absent rows catch up. Put clipping before it, and any scaling in its learning rate."
        )
    if name == "ftrl":
        warnings.warn(
            "ftrl must come last in a chain: its update is the way to weights that it has solved for, "
            "so a changed one misses them, and their exact zeros. Put clipping before it, and any "
            "scaling in its learning rate.",
            stacklevel=1,  # One place, so that it shows once though both the chain and its step warn.
        )

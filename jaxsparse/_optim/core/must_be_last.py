"""Detects a transformation that follows an optimizer whose updates must be applied unchanged.

`exact_adamw` and `ftrl` are such optimizers. The members of an `optax.chain` cannot see each other,
since the chain is a closure. So these optimizers mark each `SparseRows` that they return with their
name, and any jaxsparse transformation that then changes a marked update raises or warns.
"""

import warnings
from typing import Literal

import jax

from ..._rows import is_sparse
from ..._types import Updates
from .trees import is_leaf

# The name of an optimizer that must come last in a chain, or "key" for one that has rounded ahead.
Final = Literal["exact_adamw", "ftrl", "key"]


def mark(updates: Updates, name: Final) -> None:
    """Marks each `SparseRows` in `updates`, in place, as the result of the optimizer called `name`."""
    for leaf in jax.tree.leaves(updates, is_leaf=is_leaf):
        if is_sparse(leaf):
            leaf._finished_by = name


def check_unchanged(before: Updates, after: Updates) -> None:
    """Raises or warns if a transformation replaced a marked update. Passing one through is allowed.

    Args:
        before: The updates that the transformation was given.
        after: The updates that it returned.
    """
    marked = [
        x for x in jax.tree.leaves(before, is_leaf=is_leaf) if is_sparse(x) and x._finished_by
    ]
    kept = set(map(id, jax.tree.leaves(after, is_leaf=is_leaf))) if marked else ()
    for name in {x._finished_by for x in marked if id(x) not in kept}:
        object_to_follower(name)


def object_to_follower(name: str | None) -> None:
    """Reports that another transformation follows an optimizer in a chain, if that is a mistake.

    Args:
        name: The optimizer that is followed. "ftrl" and "key" give a warning, and `None` does nothing.

    Raises:
        ValueError: If `name` is "exact_adamw".
    """
    if name == "exact_adamw":
        raise ValueError(
            "exact_adamw must come last in a chain: catch_up applies the steps that untouched rows "
            "skipped, and a later transformation would never see those steps. Put clipping before "
            "exact_adamw, and any scaling in its learning rate."
        )
    if name == "key":
        warnings.warn(
            "tx.update was given a key, but a transformation changes the updates after the optimizer "
            "has rounded them, so half-precision weights may lose small steps. Put that transformation "
            "before the optimizer, or pass the key to jaxsparse.apply_updates.",
            stacklevel=1,
        )
    if name == "ftrl":
        warnings.warn(
            "ftrl must come last in a chain: it computes the new weights directly and returns the "
            "difference. Scaling that difference gives other weights and loses L1's exact zeros. Put "
            "clipping before ftrl, and any scaling in its learning rate.",
            # Both building the chain and stepping it warn. With one location, Python shows it once.
            stacklevel=1,
        )

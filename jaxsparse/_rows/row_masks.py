"""Recognizes a boolean mask that a user gives in place of row ids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._backend import replicated
from .._compat import is_traced


def as_mask(rows: Any, shape: tuple[int, ...], name: str) -> Array | np.ndarray | None:
    """Converts a user's choice of rows to an array, if the choice is a boolean mask.

    Args:
        rows: A mask over the table's leading axes, or ids in any form.
        shape: The shape of the table.
        name: The argument's name, for the error.

    Returns:
        The mask, in NumPy unless it is traced, or `None` if `rows` is not a mask.

    Raises:
        ValueError: If the mask does not have the shape of the table's leading axes.
    """
    first = rows
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, bool) and getattr(first, "dtype", None) != np.bool_:
        return None
    rows = jax.tree.map(replicated, rows)
    mask = jnp.asarray(rows) if is_traced(rows) else np.asarray(rows)
    if mask.ndim == 0 or mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"{name} is a mask of shape {mask.shape}, but its table has shape {shape}. Give one "
            "boolean for each row, or give integer ids."
        )
    return mask


def ids_of_mask(
    mask: Array | np.ndarray, *, padded: bool = False
) -> tuple[Array | np.ndarray, ...]:
    """Lists the rows that a mask chooses.

    Args:
        mask: The result of `as_mask`.
        padded: Whether to keep the mask's shape, with -1 where the mask is false. A traced mask
            always keeps it, since the number of its rows is unknown.

    Returns:
        An array of ids for each axis of the mask.
    """
    if padded or not isinstance(mask, np.ndarray):
        return tuple(jnp.where(mask, ids, -1) for ids in jnp.indices(mask.shape, sparse=True))
    return np.nonzero(mask)

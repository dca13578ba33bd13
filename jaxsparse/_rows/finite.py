"""Checks cheaply that a `SparseRows` is finite, and fits one to the stock `optax.apply_if_finite`.

That wrapper offers no hook, and the only code of ours that it runs is the flattening of a gradient.
It flattens each one twice, and the true leaves serve it badly both times.

1. It tests each leaf with `isfinite`. Summing the rows and reading them all would double the step's
   time, so here the values are one number, which is finite if and only if the gradient is.
2. It then runs a `lax.cond`. One branch, `do_update`, returns the optimizer's updates. The other,
   `reject_update`, returns `zeros_like` of the gradients, and JAX requires both to have one type.
   But the update of `MultiSteps` has room for k gradients, and a row-wise optimizer turns single
   entries into whole rows. So in the first branch each gradient notes the `Layout` of the update
   that it becomes, and in the second it flattens as an empty `SparseRows` of that layout.

These places are recognised by their names on the call stack, so no other flattening changes. If optax
renames them, the test is slower, and JAX reports any branches of different types.
"""

import dataclasses
import inspect
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import _backend
from .._backend import Entries, widened
from .._backend.mesh import varying_alike

STOCK_UPDATE = "apply_if_finite.<locals>.update"  # The qualified name of optax's function.
_FLATTEN_DEPTH = 8  # More than the number of frames between `jax.tree.flatten` and a node's method.


def is_finite(entries: Entries) -> Array:
    """Returns whether every row of `entries` is finite, once the entries of each row are summed."""
    with _backend.use_mesh_of(entries):
        entries = jax.tree.map(_backend.replicated, entries)
        # No row's sum can exceed this bound, so the rows need summing only if it is not finite. They
        # may be finite even then, since padding can hold anything.
        bound = 2.0 * len(entries.ids) * jnp.abs(widened(entries.values)).sum()
        if entries.weights is not None:
            bound *= 1 + jnp.abs(widened(entries.weights)).sum()
        bounded, entries = varying_alike((jnp.isfinite(bound), entries))
        return lax.cond(~bounded, _sums_are_finite, lambda bounded, _: bounded, bounded, entries)


def _sums_are_finite(_: Array, entries: Entries) -> Array:
    return jnp.isfinite(_backend.coalesce(entries).values).all()


@dataclasses.dataclass(eq=False)
class Layout:
    """Describes the leaves of a `SparseRows`. It holds no array, and so may outlive a trace.

    Attributes:
        sparse_ndim: The number of sparse dimensions.
        slots: The number of entries, including padding.
        dtype: The dtype of the values.
        becomes: The layout of what a transformation has made of this `SparseRows`, if any has.
    """

    sparse_ndim: int
    slots: int
    dtype: np.dtype
    becomes: "Layout | None" = None

    def last(self) -> "Layout":
        """Returns the layout that comes out of the last transformation of a chain."""
        return self.becomes.last() if self.becomes else self


def is_flattened_for_the_test() -> bool:
    """Returns whether the caller serves the `jax.tree.flatten` whose leaves optax tests for NaN."""
    frame = inspect.currentframe()
    for _ in range(_FLATTEN_DEPTH):
        if frame is None or frame.f_back is None:
            break
        if frame.f_code.co_name == "flatten" and frame.f_back.f_code.co_qualname == STOCK_UPDATE:
            return str(frame.f_back.f_globals.get("__name__")).startswith("optax.")
        frame = frame.f_back
    return False


def is_in_branch(name: Literal["do_update", "reject_update"]) -> bool:
    """Returns whether the caller runs inside the given branch of `optax.apply_if_finite`."""
    wanted, frame = f"{STOCK_UPDATE}.<locals>.{name}", inspect.currentframe()
    while frame and frame.f_code.co_qualname != wanted:
        frame = frame.f_back
    return frame is not None

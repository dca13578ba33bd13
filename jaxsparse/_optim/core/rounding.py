"""Chooses the random bits of stochastic rounding, and rounds ahead for callers that cannot.

`apply_updates(key=)` rounds while it adds. `nnx.Optimizer.update` adds with `optax.apply_updates`,
which rounds to nearest, but it passes its keyword arguments on to `tx.update`. So an optimizer that
is given `key` rounds the new weights itself, and returns their difference from the old ones. That
sum is then exact in half precision, however it is rounded.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from ... import _backend
from ..._rows import SparseRows, is_sparse
from ..._rows.bcoo import stored
from ..._types import Params, Updates
from .trees import Gradients

# Takes the number of leaves and the index of one, and returns that leaf's rounding seed, if any.
SeedSource = Callable[[int, int], Array | None]


def seed_source(key: Array | None) -> SeedSource:
    """Returns a source that gives the same object for the same leaf, as `FusedResult` requires."""
    if key is None:
        return lambda count, index: None
    draw = functools.cache(lambda count: jax.random.bits(key, (count, 2), jnp.uint32))
    return functools.cache(lambda count, index: draw(count)[index])


def seeds_of(leaves: Sequence[Params], source: SeedSource) -> list[Array | None]:
    """Returns a seed for each half-precision leaf, and None for the leaves that need no rounding."""
    return [source(len(leaves), i) if _is_half(leaf) else None for i, leaf in enumerate(leaves)]


def asks_for_rounding(params: Params, key: object) -> bool:
    """Returns whether `key`, an extra argument of `tx.update`, could round any of the parameters."""
    return isinstance(key, Array) and any(map(_is_half, jax.tree.leaves(params)))


def round_ahead(updates: Updates, params: Params, key: Array) -> Updates:
    """Changes updates so that adding them gives the weights of `apply_updates(key=key)`."""
    changes = Gradients(updates)
    weights = changes.align(params, "parameter")
    seeds = seeds_of(weights, seed_source(key))
    return changes.as_updates(
        update if update is None or seed is None else _rounded(update, stored(weight), seed)
        for update, weight, seed in zip(changes.leaves, weights, seeds, strict=True)
    )


def _rounded(update: Array | SparseRows, param: Array, seed: Array) -> Array | SparseRows:
    rows = update._entries().ids if is_sparse(update) else None

    def difference(values: Array, old: Array) -> Array:
        old = _backend.widened(old)
        new = _backend.widened(_backend.round_to(param.dtype, old + values, seed, rows))
        # An infinite weight, such as a masking bias, would otherwise become NaN.
        return jnp.where(jnp.isfinite(old), new - old, values)

    if isinstance(update, SparseRows):
        return update.map(difference, param)
    return difference(update, param)


def _is_half(leaf: Params) -> bool:
    dtype = getattr(stored(leaf), "dtype", None)
    return dtype is not None and _backend.is_half(dtype)

"""Defines the rules for moving entries, which come from slicing, joining or reshaping a table."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ...._backend import MAX_ROWS
from ...._jaxprs import JOINS, RESHAPES, SPLITS, shape_of
from ...._rows.indices import ravel, unravel
from ..interpreter import sparsity_rule
from ..values import Dense, Scatter, ScatterSum, Sparsity, Value, add, blocked, each, is_zero

Shape = tuple[int, ...]


def place(
    scatter: Scatter,
    inner: Shape,
    outer: Shape,
    corner: Sequence[Any],
    strides: Sequence[int] | None = None,
) -> Scatter:
    """Moves a scatter from an array into a larger array of zeros that contains it.

    Args:
        scatter: A scatter of the inner array.
        inner: The inner array's shape.
        outer: The larger array's shape.
        corner: The position of the inner array's first entry, on each axis.
        strides: The distance between the inner array's entries on each axis, by default 1.

    Returns:
        A scatter of the larger array. Padding stays padding.
    """
    k, strides = scatter.k, strides or [1] * len(outer)
    moved = scatter.indices * jnp.array([strides[:k]], jnp.int32) + jnp.array(
        [corner[:k]], jnp.int32
    )
    values = scatter.values
    if inner[k:] != outer[k:]:
        gaps = [(0, 0, 0), *((0, 0, stride - 1) for stride in strides[k:])]
        spread = lax.pad(values, jnp.zeros((), values.dtype), gaps)
        rows = jnp.zeros((len(values), *outer[k:]), values.dtype)
        values = lax.dynamic_update_slice(rows, spread, [jnp.int32(x) for x in (0, *corner[k:])])
    return scatter.having(jnp.where(scatter.inside(inner)[:, None], moved, -1), values)


@sparsity_rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: Value, *_: Value) -> Sparsity:
    if is_zero(x.sparsity):
        return ScatterSum()
    same_size = math.prod(shape_of(eqn.invars[0])) == math.prod(shape_of(eqn.outvars[0]))
    return _reshape(eqn, x) if same_size else Dense(eqn)


@sparsity_rule(*RESHAPES)
def _reshape(eqn: JaxprEqn, x: Value, *_: Value) -> Sparsity:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return blocked(eqn, [x.sparsity])
    return _reshaped(eqn, x.sparsity, shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]))


@sparsity_rule("transpose")
def _transpose(eqn: JaxprEqn, x: Value) -> Sparsity:
    """Permutes a scatter's axes, first making it finer until no sparse axis swaps with a dense one."""
    order = [int(axis) for axis in eqn.params["permutation"]]

    def transposed(scatter: Scatter) -> Scatter:
        k = next(k for k in range(scatter.k, len(order) + 1) if max(order[:k]) == k - 1)
        scatter = scatter.finer(k)
        values = scatter.values.transpose(0, *(axis - k + 1 for axis in order[k:]))
        return scatter.having(scatter.indices[:, order[:k]], values)

    return each(eqn, x.sparsity, transposed)


@sparsity_rule(*JOINS)
def _join(eqn: JaxprEqn, *parts: Value) -> Sparsity:
    """Moves the scatters of each part to that part's place in a concatenation or a stack."""
    shape = shape_of(eqn.outvars[0])
    axis = eqn.params["axis" if "axis" in eqn.params else "dimension"]
    sparsities, corner = [], [0] * len(shape)
    for atom, part in zip(eqn.invars, parts, strict=True):
        part_shape, sparsity = shape_of(atom), part.sparsity
        if eqn.primitive.name == "stack":
            part_shape = (*part_shape[:axis], 1, *part_shape[axis:])
            sparsity = _reshaped(eqn, sparsity, shape_of(atom), part_shape)
        placed = functools.partial(place, inner=part_shape, outer=shape, corner=tuple(corner))
        sparsities.append(each(eqn, sparsity, placed))
        corner[axis] += part_shape[axis]
    return add(eqn, *sparsities)


@sparsity_rule(*SPLITS)
def _split(eqn: JaxprEqn, x: Value) -> list[Sparsity]:
    """Gives each part every scatter, in which the entries of the other parts become padding."""
    shape, axis = shape_of(eqn.invars[0]), int(eqn.params["axis"])
    sizes = [int(size) for size in eqn.params.get("sizes", [1] * shape[axis])]

    def part(start: int, size: int, result: Any) -> Sparsity:
        sparsity = each(eqn, x.sparsity, lambda scatter: _cut(scatter, axis, start, size))
        return _reshaped(eqn, sparsity, (*shape[:axis], size, *shape[axis + 1 :]), shape_of(result))

    return list(map(part, itertools.accumulate([0, *sizes]), sizes, eqn.outvars))


def _cut(scatter: Scatter, axis: int, start: int, size: int) -> Scatter:
    """Returns the scatter of the slice from `start` to `start + size` along `axis`."""
    if axis < scatter.k:  # An index that falls outside the part is padding, so it needs no mask.
        return scatter.having(indices=scatter.indices.at[:, axis].add(-start))
    return scatter.having(
        values=lax.slice_in_dim(scatter.values, start, start + size, axis=axis - scatter.k + 1)
    )


def _reshaped(eqn: JaxprEqn, sparsity: Sparsity, old: Shape, new: Shape) -> Sparsity:
    """Returns the sparsity after a reshape, or dense if the row count would overflow an int32."""
    if is_zero(sparsity) or old == new:
        return sparsity
    if not new or 0 in new or isinstance(sparsity, Dense):
        return blocked(eqn, [sparsity])
    # Maps a number of rows to the fewest leading axes of the new shape that hold that many. A scatter
    # is made finer until its own number of rows is one of these.
    depths = {math.prod(new[:k]): k for k in range(len(new), 0, -1)}

    def depth(scatter: Scatter) -> int:
        return next(k for k in range(scatter.k, len(old) + 1) if math.prod(old[:k]) in depths)

    if any(math.prod(old[: depth(scatter)]) > MAX_ROWS for scatter in sparsity.scatters):
        return blocked(eqn, [sparsity])

    def reshaped(scatter: Scatter) -> Scatter:
        scatter = scatter.finer(depth(scatter))
        count = math.prod(old[: scatter.k])
        rows = jnp.where(scatter.inside(old), ravel(scatter.indices, old[: scatter.k]), count)
        k = depths[count]
        return scatter.having(
            unravel(rows, new[:k]), scatter.values.reshape(len(scatter.values), *new[k:])
        )

    return each(eqn, sparsity, reshaped)

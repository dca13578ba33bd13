"""Primitives that move entries about: the transposes of slicing, joining and reshaping a table."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ..._backend import MAX_ROWS
from ..._jaxprs import shape_of
from ..._rows.indices import ravel, unravel
from ..forms import Dense, Form, Piece, Sum, Value, add, blocked, each, is_zero
from ..interpreter import form_rule

Shape = tuple[int, ...]


def place(
    piece: Piece,
    inner: Shape,
    outer: Shape,
    corner: Sequence[Any],
    strides: Sequence[int] | None = None,
) -> Piece:
    """A piece of an array of shape `inner`, once that is set into zeros of shape `outer`."""
    k, strides = piece.k, strides or [1] * len(outer)
    moved = piece.indices * jnp.array([strides[:k]], jnp.int32) + jnp.array([corner[:k]], jnp.int32)
    values = piece.values
    if inner[k:] != outer[k:]:
        gaps = [(0, 0, 0), *((0, 0, stride - 1) for stride in strides[k:])]
        spread = lax.pad(values, jnp.zeros((), values.dtype), gaps)
        rows = jnp.zeros((len(values), *outer[k:]), values.dtype)
        values = lax.dynamic_update_slice(rows, spread, [jnp.int32(x) for x in (0, *corner[k:])])
    return piece.having(jnp.where(piece.inside(inner)[:, None], moved, -1), values)


@form_rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: Value, *_: Value) -> Form:
    if is_zero(x.form):
        return Sum()
    same_size = math.prod(shape_of(eqn.invars[0])) == math.prod(shape_of(eqn.outvars[0]))
    return _reshape(eqn, x) if same_size else Dense(eqn)


@form_rule("reshape", "squeeze")
def _reshape(eqn: JaxprEqn, x: Value, *_: Value) -> Form:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return blocked(eqn, [x.form])
    return _reshaped(eqn, x.form, shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]))


@form_rule("transpose")
def _transpose(eqn: JaxprEqn, x: Value) -> Form:
    order = [int(axis) for axis in eqn.params["permutation"]]

    def transposed(piece: Piece) -> Piece:
        k = next(k for k in range(piece.k, len(order) + 1) if max(order[:k]) == k - 1)
        piece = piece.finer(k)
        values = piece.values.transpose(0, *(axis - k + 1 for axis in order[k:]))
        return piece.having(piece.indices[:, order[:k]], values)

    return each(eqn, x.form, transposed)


@form_rule("concatenate", "stack")
def _join(eqn: JaxprEqn, *parts: Value) -> Form:
    shape, axis = (
        shape_of(eqn.outvars[0]),
        eqn.params["axis" if "axis" in eqn.params else "dimension"],
    )
    forms, corner = [], [0] * len(shape)
    for atom, part in zip(eqn.invars, parts, strict=True):
        own, form = shape_of(atom), part.form
        if eqn.primitive.name == "stack":
            own = (*own[:axis], 1, *own[axis:])
            form = _reshaped(eqn, form, shape_of(atom), own)
        forms.append(each(eqn, form, lambda piece: place(piece, own, shape, corner)))  # noqa: B023
        corner[axis] += own[axis]
    return add(eqn, *forms)


@form_rule("split", "unstack")
def _split(eqn: JaxprEqn, x: Value) -> list[Form]:
    shape, axis = shape_of(eqn.invars[0]), int(eqn.params["axis"])
    sizes = [int(size) for size in eqn.params.get("sizes", [1] * shape[axis])]

    def part(start: int, size: int, result: Any) -> Form:
        form = each(eqn, x.form, lambda piece: _cut(piece, axis, start, size))
        return _reshaped(eqn, form, (*shape[:axis], size, *shape[axis + 1 :]), shape_of(result))

    return list(map(part, itertools.accumulate([0, *sizes]), sizes, eqn.outvars))


def _cut(piece: Piece, axis: int, start: int, size: int) -> Piece:
    if axis < piece.k:  # Whatever falls outside the part becomes padding by itself.
        return piece.having(indices=piece.indices.at[:, axis].add(-start))
    return piece.having(
        values=lax.slice_in_dim(piece.values, start, start + size, axis=axis - piece.k + 1)
    )


def _reshaped(eqn: JaxprEqn, form: Form, old: Shape, new: Shape) -> Form:
    if is_zero(form) or old == new:
        return form
    if not new or 0 in new or isinstance(form, Dense):
        return blocked(eqn, [form])
    # The places where both shapes can be cut into as many rows.
    cuts = {math.prod(new[:k]): k for k in range(len(new), 0, -1)}

    def depth(piece: Piece) -> int:
        return next(k for k in range(piece.k, len(old) + 1) if math.prod(old[:k]) in cuts)

    if any(math.prod(old[: depth(piece)]) > MAX_ROWS for piece in form.pieces):
        return blocked(eqn, [form])

    def reshaped(piece: Piece) -> Piece:
        piece = piece.finer(depth(piece))
        count = math.prod(old[: piece.k])
        rows = jnp.where(piece.inside(old), ravel(piece.indices, old[: piece.k]), count)
        k = cuts[count]
        return piece.having(unravel(rows, new[:k]), piece.values.reshape(len(rows), *new[k:]))

    return each(eqn, form, reshaped)

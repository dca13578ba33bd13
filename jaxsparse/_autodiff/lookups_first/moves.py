"""Defines the rules for primitives that move rows: lookups, slices, joins, reshapes and writes.

Each rule translates the picked positions of a result into positions in its operands.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ..._backend import MAX_ROWS, along_rows
from ..._jaxprs import JOINS, RESHAPES, SPLITS, shape_of
from .reader import MOVES, Move, Node, Pick, Reader, share_of
from .rowwise import Axes, row_shape

_Mode = lax.GatherScatterMode
_KNOWN_MODES = _Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS
_MAX_WRITES = 8  # Each row that a scatter writes costs a pass over the looked-up rows.
_COMBINERS = {
    "scatter": None,
    "scatter-add": operator.add,
    "scatter-sub": operator.sub,
    "scatter-mul": operator.mul,
}


def _move(*names: str) -> Callable[[Move], Move]:
    def register(function: Move) -> Move:
        MOVES.update(dict.fromkeys(names, function))
        return function

    return register


def lookup_of(eqn: JaxprEqn) -> tuple[Axes, float] | None:
    """Returns the axes on which an equation looks rows up and the share that it reads, if it does."""
    name, params = eqn.primitive.name, eqn.params
    if name == "slice":  # Beside its lookups, a model may read a few fixed rows of the same table.
        old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        is_few = old and 0 < 8 * new[0] <= old[0] and max(params["strides"] or [1]) == 1
        return ((0,), new[0] / old[0]) if is_few else None
    if name == "gather" and params["mode"] in _KNOWN_MODES:
        numbers, count = params["dimension_numbers"], math.prod(shape_of(eqn.invars[1])[:-1])
        indexed = [*numbers.start_index_map, *numbers.operand_batching_dims]
    elif name == "dynamic_slice":
        indexed, count = list(range(len(eqn.invars) - 1)), 1
    else:
        return None
    shape, sizes = shape_of(eqn.invars[0]), params["slice_sizes"]
    axes = _axes_to_pick(shape, sizes, indexed)
    return (
        (axes, share_of(shape, axes, count * math.prod(sizes[a] for a in axes))) if axes else None
    )


def look_up(reader: Reader, eqn: JaxprEqn, operands: Sequence[Node]) -> Array:
    """Computes the whole result of an equation for which `lookup_of` gives axes."""
    shape, once = shape_of(eqn.outvars[0]), Pick({}, 1)
    if eqn.primitive.name == "slice":
        starts = dict(enumerate(map(int, eqn.params["start_indices"])))
        return reader.blocks(operands[0], starts, shape, (0,), once).reshape(shape)
    read = _gather_rows if eqn.primitive.name == "gather" else _window_rows
    return read(reader, eqn, operands, once).reshape(shape)


def _axes_to_pick(shape: Sequence[int], sizes: Sequence[int], indexed: Collection[int]) -> Axes:
    """Chooses the axes of a block that make a row, as the gradient of its lookup would.

    They reach to the last indexed axis on which one position is read, or else to the first on which
    the block is partial.
    """
    partial = [axis for axis, size in enumerate(shape) if sizes[axis] < size]
    chosen = [axis for axis in partial if axis in indexed]
    if not chosen:
        return ()
    last = max((axis for axis in chosen if sizes[axis] == 1), default=chosen[0])
    return tuple(axis for axis in partial if axis <= last)


@_move("gather", "dynamic_slice")
def _second_lookup(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array | None:
    """Turns `table[order][ids]` into `table[order[ids]]`, if the first result is itself a table.

    Otherwise the first result is a batch, whose rows all count as touched, and is left as it is.
    """
    lookup, size = lookup_of(eqn), math.prod(node.shape)
    few_of_many = size >= 2**14 and share_of(node.shape, pick.ids, pick.count) <= 1 / 8
    is_table = few_of_many or 8 * size >= math.prod(node.operands[0].shape)
    if eqn.primitive.name == "gather":
        return _gather_rows(reader, eqn, node.operands, pick) if lookup and is_table else None
    is_stack = len(node.shape) > 2  # As in `tables[feature][ids]`, which touches only the ids.
    if is_table or is_stack or not lookup or 0 not in lookup[0]:
        return _window_rows(reader, eqn, node.operands, pick)
    return None


def _gather_rows(reader: Reader, eqn: JaxprEqn, operands: Sequence[Node], pick: Pick) -> Array:
    """Computes rows of a gather's result, with the gather's own meaning for ids out of range."""
    (table, indices), numbers = operands, eqn.params["dimension_numbers"]
    mode, sizes = eqn.params["mode"], list(eqn.params["slice_sizes"])
    batch_axes = [a for a in range(len(shape_of(eqn.outvars[0]))) if a not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(sizes)) if axis not in dropped]
    in_batch = {i: pick.ids[axis] for i, axis in enumerate(batch_axes) if axis in pick.ids}
    columns = reader.rows(indices, pick.at(in_batch))
    batch, count = columns.shape[:-1], math.prod(columns.shape[:-1])

    def for_each_block(x: Array) -> Array:
        return x if count == pick.count else jnp.repeat(x, count // pick.count)

    starts: dict[int, Any] = {}
    inside = jnp.ones(count, bool)
    for i, axis in enumerate(numbers.start_index_map):
        starts[axis], fits = _clipped(
            columns[..., i].reshape(count), table.shape[axis] - sizes[axis]
        )
        inside &= fits
    if mode == _Mode.FILL_OR_DROP:
        # Padding reads a row that the batch reads anyway. Any other might give an infinite derivative.
        starts = {a: jnp.where(inside, x, jnp.where(inside, x, 0).max()) for a, x in starts.items()}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, i in pairs:
        positions = lax.broadcasted_iota(jnp.int32, batch, i + 1).reshape(count)
        starts[axis] = for_each_block(in_batch[i]) if i in in_batch else positions
    for axis, place in zip(window_axes, numbers.offset_dims, strict=True):
        if place in pick.ids:
            starts[axis], sizes[axis] = starts.get(axis, 0) + for_each_block(pick.ids[place]), 1

    like = Pick({}, count, None if pick.live is None else for_each_block(pick.live))
    axes = _axes_to_pick(table.shape, sizes, starts)
    rows = reader.blocks(
        table, starts, sizes, axes, like if mode == _Mode.CLIP else like.only(inside)
    )
    if mode == _Mode.FILL_OR_DROP:
        rows = _where(inside, rows, lax.full((), eqn.params["fill_value"], rows.dtype))
    elif mode == _Mode.PROMISE_IN_BOUNDS and jnp.issubdtype(rows.dtype, jnp.inexact):
        rows = _without_gradient_outside(inside, rows)
    rows = rows.reshape(*batch, *(sizes[axis] for axis in window_axes))
    return rows.transpose(0, *(1 + np.argsort([*batch_axes, *numbers.offset_dims], kind="stable")))


@jax.custom_jvp
def _without_gradient_outside(inside: Array, rows: Array) -> Array:
    """Returns `rows`. JAX reads an id past the end as the last row, but drops its gradient."""
    return rows


@_without_gradient_outside.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return primals[1], _where(primals[0], tangents[1], 0)


def _window_rows(reader: Reader, eqn: JaxprEqn, operands: Sequence[Node], pick: Pick) -> Array:
    """Computes rows of a dynamic slice."""
    (table, *corner), sizes = operands, eqn.params["slice_sizes"]
    starts = [
        _clipped(reader.whole(start), whole - size)[0] if size < whole else 0
        for start, whole, size in zip(corner, table.shape, sizes, strict=True)
    ]
    if pick.ids:
        return _sliced(reader, table, starts, sizes, pick)
    axes = _axes_to_pick(table.shape, sizes, range(len(sizes)))
    return reader.blocks(table, dict(enumerate(starts)), sizes, axes, pick)


def _sliced(
    reader: Reader, table: Node, starts: Sequence[Any], sizes: Sequence[int], pick: Pick
) -> Array:
    """Computes rows of the block of `table` that has these starts and sizes."""
    moved = dict(enumerate(starts))
    for axis, ids in pick.ids.items():
        moved[axis] = ids if sizes[axis] == table.shape[axis] else ids + starts[axis]
    last = max(pick.ids)
    axes = tuple(a for a in range(last + 1) if a in pick.ids or sizes[a] < table.shape[a])
    return reader.blocks(table, moved, row_shape(sizes, list(pick.ids)), axes, pick)


@_move("slice")
def _slice(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array | None:
    starts = [int(start) for start in eqn.params["start_indices"]]
    strides = [int(stride) for stride in eqn.params["strides"] or [1] * len(starts)]
    if any(strides[a] > 1 and a not in pick.ids for a in range(max(pick.ids))):
        return None  # The rows in the gaps would count as touched.
    spans = [(size - 1) * stride + 1 for size, stride in zip(node.shape, strides, strict=True)]
    ids = {axis: x * strides[axis] if strides[axis] > 1 else x for axis, x in pick.ids.items()}
    rows = _sliced(reader, node.operands[0], starts, spans, pick.at(ids))
    return lax.slice(rows, [0] * rows.ndim, rows.shape, [1, *strides]) if max(strides) > 1 else rows


@_move(*SPLITS)
def _split(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array:
    table, axis = node.operands[0], int(eqn.params["axis"])
    lengths = [int(size) for size in eqn.params.get("sizes", [1] * table.shape[axis])]
    starts, sizes = [0] * len(table.shape), list(table.shape)
    starts[axis], sizes[axis] = sum(lengths[: node.result]), lengths[node.result]
    lost = len(table.shape) - len(node.shape)  # `unstack` drops the axis.
    ids = {a + lost * (a >= axis): x for a, x in pick.ids.items()}
    rows = _sliced(reader, table, starts, sizes, pick.at(ids))
    return rows.reshape(pick.count, *row_shape(node.shape, list(pick.ids)))


@_move(*JOINS)
def _join(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array:
    """Reads each row from every part, and keeps the one from the part that holds it."""
    stacks = eqn.primitive.name == "stack"
    axis = eqn.params["axis" if stacks else "dimension"]
    shape, start, found = (pick.count, *row_shape(node.shape, list(pick.ids))), 0, None
    for part in node.operands:
        size = 1 if stacks else part.shape[axis]
        positions, inside = _clipped(pick.ids[axis] - start, size - 1)
        ids = {**pick.ids, axis: positions}
        if stacks:
            ids = {a - (a > axis): x for a, x in ids.items() if a != axis}
        rows = reader.rows(part, pick.only(inside).at(ids)).reshape(shape)
        found, start = rows if found is None else _where(inside, rows, found), start + size
    assert found is not None
    return found


@_move("pad")
def _pad(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array | None:
    (table, filler), config = node.operands, eqn.params["padding_config"]
    if any(config[axis][2] for axis in pick.ids):
        return None
    ids, inside = dict(pick.ids), jnp.ones(pick.count, bool)
    padded = [axis for axis in ids if any(config[axis])]
    for axis in padded:
        ids[axis], fits = _clipped(ids[axis] - int(config[axis][0]), table.shape[axis] - 1)
        inside &= fits
    rows = reader.rows(table, (pick.only(inside) if padded else pick).at(ids))
    rest = [(0, 0, 0), *((0, 0, 0) if a in ids else x for a, x in enumerate(config))]
    return _where(inside, lax.pad(rows, reader.whole(filler), rest), reader.whole(filler))


@_move("rev")
def _reverse(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array:
    axes = eqn.params["dimensions"]
    ids = {a: node.shape[a] - 1 - x if a in axes else x for a, x in pick.ids.items()}
    return lax.rev(reader.rows(node.operands[0], pick.at(ids)), [a + 1 for a in axes])


@_move("tile")
def _tile(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array:
    table, repeats = node.operands[0], eqn.params["reps"]
    ids = {a: x % table.shape[a] if repeats[a] > 1 else x for a, x in pick.ids.items()}
    return jnp.tile(reader.rows(table, pick.at(ids)), (1, *row_shape(repeats, list(ids))))


@_move("iota")
def _iota(_: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array:
    axis, dtype = eqn.params["dimension"], eqn.params["dtype"]
    shape = pick.count, *row_shape(node.shape, list(pick.ids))
    if axis in pick.ids:
        return lax.broadcast_in_dim(pick.ids[axis].astype(dtype), shape, [0])
    return lax.broadcasted_iota(dtype, shape, axis + 1)


@_move(*RESHAPES)
def _reshape(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array | None:
    """Renumbers rows, if the axes up to the last picked one are a regrouping of leading axes."""
    old, new, depth = node.operands[0].shape, node.shape, max(pick.ids) + 1
    count, shape = math.prod(new[:depth]), row_shape(new, list(pick.ids))
    old_depth = next((k for k in range(1, len(old) + 1) if math.prod(old[:k]) == count), None)
    reorders = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if old_depth is None or reorders or count > MAX_ROWS:
        return None
    # Each position on an earlier axis that is not picked is a row of its own in the operand.
    grid = pick.count, *shape[:depth]
    flat = jnp.zeros(grid, jnp.int32)
    for axis in range(depth):
        if axis in pick.ids:
            flat = flat * new[axis] + lax.broadcast_in_dim(pick.ids[axis], grid, [0])
        else:
            flat = flat * new[axis] + lax.broadcasted_iota(jnp.int32, grid, axis + 1)
    flat = flat.reshape(-1)
    ids = {a: flat // math.prod(old[a + 1 : old_depth]) % old[a] for a in range(old_depth)}
    live = None if pick.live is None else jnp.repeat(pick.live, len(flat) // pick.count)
    return reader.rows(node.operands[0], Pick(ids, len(flat), live)).reshape(pick.count, *shape)


class _Write(NamedTuple):
    """Describes one block that is written into a table.

    Attributes:
        values: The array that holds the block.
        axes: For the table's axes along which the block extends, the matching axes of `values`.
        place: The block's position on the other axes of `values`.
        starts: The block's start on each axis of the table.
        fits: Whether the block is written at all.
    """

    values: Node
    axes: dict[int, int]
    place: dict[int, int]
    starts: Sequence[Array]
    fits: Array


@_move("dynamic_update_slice")
def _update_slice(reader: Reader, node: Node, _: JaxprEqn, pick: Pick) -> Array:
    table, update, *corner = node.operands
    starts = [
        _clipped(reader.whole(start), whole - size)[0]
        for start, whole, size in zip(corner, table.shape, update.shape, strict=True)
    ]
    write = _Write(update, {axis: axis for axis in range(len(starts))}, {}, starts, jnp.bool_(True))
    return _written(reader, table, [write], None, pick)


@_move(*_COMBINERS)
def _scatter(reader: Reader, node: Node, eqn: JaxprEqn, pick: Pick) -> Array | None:
    """Applies a scatter of a few blocks, such as `table.at[0].set(0)`, to the picked rows."""
    (table, indices, updates), numbers = node.operands, eqn.params["dimension_numbers"]
    batch, combine = indices.shape[:-1], _COMBINERS[eqn.primitive.name]
    applies = combine is None and eqn.params["update_jaxpr"] is not None  # As `.at[].apply` does.
    if math.prod(batch) > _MAX_WRITES or numbers.operand_batching_dims or applies:
        return None
    spanned = [axis for axis in range(len(node.shape)) if axis not in numbers.inserted_window_dims]
    axes, writes = dict(zip(spanned, numbers.update_window_dims, strict=True)), []
    batch_axes = [axis for axis in range(len(updates.shape)) if axis not in axes.values()]
    for position in np.ndindex(*batch):
        starts, fits = [jnp.int32(0)] * len(node.shape), jnp.bool_(True)
        corner = jnp.asarray(reader.whole(indices))[position]
        for i, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            size = updates.shape[axes[axis]] if axis in axes else 1
            starts[axis], inside = _clipped(corner[i], table.shape[axis] - size)
            fits &= inside | (eqn.params["mode"] == _Mode.CLIP)
        place = dict(zip(batch_axes, position, strict=True))
        writes.append(_Write(updates, axes, place, starts, fits))
    return _written(reader, table, writes, combine, pick)


def _written(
    reader: Reader,
    table: Node,
    writes: Sequence[_Write],
    combine: Callable[[Array, Array], Array] | None,
    pick: Pick,
) -> Array:
    """Computes rows of a table after blocks have replaced its entries, or been combined with them."""
    shape, changes, remaining = row_shape(table.shape, list(pick.ids)), [], pick
    for values, axes, place, starts, fits in writes:
        window = [values.shape[axes[a]] if a in axes else 1 for a in range(len(shape))]
        ids = {a: jnp.full(pick.count, at, jnp.int32) for a, at in place.items()}
        hit = lax.broadcast(fits, [pick.count])
        for axis, positions in pick.ids.items():
            within, inside = _clipped(positions - starts[axis], window[axis] - 1)
            ids, hit = ids | ({axes[axis]: within} if axis in axes else {}), hit & inside
        # A block of one row is used whole, as a bias is.
        ids = {axis: x for axis, x in ids.items() if values.shape[axis] > 1}
        new = reader.rows(values, pick.only(hit).at(ids))
        new = new.reshape(pick.count, *row_shape(window, list(pick.ids)))
        corner = [jnp.int32(0) if a in pick.ids else x for a, x in enumerate(starts)]
        changes.append((hit, new, [jnp.int32(0), *corner]))
        if combine is None and new.shape[1:] == shape:
            remaining = remaining.only(~hit)  # A row that is replaced is not touched.
    rows = reader.rows(table, remaining)
    for hit, new, corner in changes:
        if combine is not None:
            new = combine(lax.dynamic_slice(rows, corner, new.shape), new)
        if new.shape != rows.shape:
            new = lax.dynamic_update_slice(rows, new, corner)
        rows = _where(hit, new, rows)
    return rows


def _clipped(start: Any, last: int) -> tuple[Array, Array]:
    """Returns starts clipped to `[0, last]` as int32, and whether each was inside that range."""
    start = jnp.asarray(start)
    start = start.astype(jnp.int32) if start.dtype.itemsize < 4 else start
    clipped = jnp.clip(start, 0, last)
    return clipped.astype(jnp.int32), clipped == start


def _where(flags: Array, rows: Array, otherwise: Any) -> Array:
    return jnp.where(along_rows(flags, rows), rows, otherwise)

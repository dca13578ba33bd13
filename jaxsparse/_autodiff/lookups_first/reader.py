"""Computes some rows of an array from rows of the arrays that it was made from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ... import _jaxprs
from ..._backend import MAX_ROWS
from .rowwise import Axes, Plan, plan_for, row_shape

# These bound Python's recursion and the work of tracing. Beyond them, arrays are computed whole.
_MAX_DEPTH, _MAX_STEPS = 120, 2000


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Holds an array of the forward pass, and the equation that made it.

    Attributes:
        array: The whole array. It is always traced, and is dead code if only its rows are needed.
        eqn: The equation, or `None` if rows can be had only from the array itself.
        operands: The equation's operands.
        result: The array's position among the equation's results.
        key: Identifies the array in every replay of the program.
        trips: How often the array is computed, which is the product of the enclosing scans' lengths.
        required: Whether the array is a table made from a leaf whose gradient has to become sparse.
            Its lookups are moved whatever that costs.
        needs: The nodes from whose whole arrays `array` was computed.
        shares: For a moved lookup, the nodes that it computed rows of, with the share of their rows.
    """

    array: Any
    eqn: JaxprEqn | None = None
    operands: Sequence["Node"] = ()
    result: int = 0
    key: Hashable = None
    trips: int = 1
    required: bool = False
    needs: Sequence["Node"] = ()
    shares: Sequence[tuple["Node", float]] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.array)


class Pick(NamedTuple):
    """Lists rows of an array.

    Attributes:
        ids: For each picked axis, int32 `[count]` positions, all inside the array.
        count: The number of rows.
        live: Which rows take a gradient, or `None` for all. The others stand in for padding. They are
            real rows, so no fill value passes through a function, but they do not count as touched.
    """

    ids: Mapping[int, Array]
    count: int
    live: Array | None = None

    def only(self, live: Array) -> "Pick":
        """Returns the same rows, of which those outside `live` take no gradient."""
        return self._replace(live=live if self.live is None else self.live & live)


# Computes the picked rows of a node whose equation moves rows, or returns `None` if it cannot.
Move = Callable[["Reader", Node, JaxprEqn, Pick], Array | None]
MOVES: dict[str, Move] = {}


def share_of(shape: Sequence[int], axes: Collection[int], count: int) -> float:
    """Returns the share of an array's rows that `count` picks are. An entry counts as its row."""
    rows = [axis for axis in axes if axis < len(shape) - 1] or axes
    return count / math.prod(shape[axis] for axis in rows)


@dataclasses.dataclass
class Reader:
    """Computes the rows for one lookup, and records what that took.

    Attributes:
        kept: The keys of arrays that are computed whole anyway, so that rows are best read from them.
        needs: The nodes whose whole arrays were used.
        shares: The nodes of which rows were computed, each with the share of its rows.
    """

    kept: Collection[Hashable]
    needs: list[Node] = dataclasses.field(default_factory=list)
    shares: list[tuple[Node, float]] = dataclasses.field(default_factory=list)
    _depth: int = 0
    _known: dict[Hashable, tuple[Array, Pick]] = dataclasses.field(default_factory=dict)

    def whole(self, node: Node) -> Any:
        """Returns a node's whole array."""
        self.needs.append(node)
        return node.array

    def rows(self, node: Node, pick: Pick) -> Array:
        """Returns rows of a node, stacked on a new first axis, with length 1 on the picked axes."""
        if not pick.ids:
            return lax.broadcast(self.whole(node), [pick.count])
        key = node, id(pick.live), *((axis, id(ids)) for axis, ids in sorted(pick.ids.items()))
        if key not in self._known:
            self._depth += 1
            rows = self._computed(node, pick) if self._can_open(node) else None
            self._depth -= 1
            if rows is None:
                rows = _gathered(jnp.asarray(self.whole(node)), pick)
            else:
                self.shares.append((node, share_of(node.shape, pick.ids, pick.count)))
            self._known[key] = rows, pick  # Holding the pick keeps the ids in the key unique.
        return self._known[key][0]

    def blocks(
        self, node: Node, starts: Mapping[int, Any], sizes: Sequence[int], axes: Axes, like: Pick
    ) -> Array:
        """Returns blocks of a node, as `[like.count, *sizes]`.

        Args:
            node: The array.
            starts: For some axes, where the blocks start: at one position, or at one for each block.
                On other axes they start at 0. Every block lies inside the array.
            sizes: The shape of a block.
            axes: The axes on which to pick, in order. On the others, blocks are cut from whole rows.
            like: Gives the number of blocks, and which of them take a gradient.
        """
        count, window = like.count, [sizes[axis] for axis in axes]
        volume, others = math.prod(window), [a for a in range(len(sizes)) if a not in axes]
        ids = {axis: _for_each(starts.get(axis, 0), count) for axis in axes}
        if volume == 1:
            rows = self.rows(node, like._replace(ids=ids))
        else:
            offsets = jnp.indices(window, jnp.int32).reshape(len(axes), 1, volume)
            ids = {a: (ids[a][:, None] + offsets[i]).reshape(-1) for i, a in enumerate(axes)}
            live = None if like.live is None else jnp.repeat(like.live, volume)
            rows = self.rows(node, Pick(ids, count * volume, live))
            rows = rows.reshape(count, *window, *(node.shape[axis] for axis in others))
            rows = rows.transpose(0, *(1 + np.argsort([*axes, *others])))
        for axis in others:
            if sizes[axis] < node.shape[axis]:
                rows = _cut(rows, starts.get(axis, 0), sizes[axis], axis)
        return rows

    def _can_open(self, node: Node) -> bool:
        """Returns whether to try computing a node's rows from its operands."""
        if node.eqn is None or (node.key in self.kept and not node.required):
            return False
        within_bounds = self._depth < _MAX_DEPTH and len(self._known) < _MAX_STEPS
        return within_bounds and all(map(is_plain, (*node.eqn.invars, *node.eqn.outvars)))

    def _computed(self, node: Node, pick: Pick) -> Array | None:
        """Computes rows by a rule for the node's equation, or returns `None` if none applies."""
        eqn, axes = node.eqn, tuple(sorted(pick.ids))
        assert eqn is not None
        if plan := plan_for(eqn, node.result, axes):
            return self._planned(node, plan, axes, pick)
        move = MOVES.get(eqn.primitive.name)
        if move and (rows := move(self, node, eqn, pick)) is not None:
            return rows
        # Single entries of a function that mixes columns are cut from its whole rows.
        *outer, last = axes
        by_entry = outer and last == len(node.shape) - 1
        if by_entry and (plan := plan_for(eqn, node.result, tuple(outer))):
            return _cut(self._planned(node, plan, tuple(outer), pick), pick.ids[last], 1, last)
        return None

    def _planned(self, node: Node, plan: Plan, axes: Axes, pick: Pick) -> Array:
        """Runs a plan for one row on all the picked rows."""
        args, mapped = [], []
        for position, sources in plan.reads:
            ids = {s: pick.ids[a] for a, s in zip(axes, sources, strict=True) if s is not None}
            operand = node.operands[position]
            args.append(self.rows(operand, pick._replace(ids=ids)) if ids else self.whole(operand))
            mapped.append(0 if ids else None)
        if 0 not in mapped:
            return lax.broadcast(plan.compute(*args), [pick.count])
        # vmap would turn the literals among its arguments into arrays, so they are closed over.
        rows = {i: x for i, x in enumerate(args) if mapped[i] == 0}
        return jax.vmap(lambda row: plan.compute(*(row.get(i, x) for i, x in enumerate(args))))(
            rows
        )


def is_plain(atom: _jaxprs.Atom) -> bool:
    """Returns whether a variable is a non-empty array of numbers whose positions fit in an int32."""
    aval = atom.aval
    if not isinstance(aval, jax.core.ShapedArray) or jnp.issubdtype(
        aval.dtype, jax.dtypes.extended
    ):
        return False
    return all(0 < size <= MAX_ROWS for size in aval.shape) and not aval.sharding.mesh.explicit_axes


def _for_each(start: Any, count: int) -> Array:
    """Returns a start for each of `count` blocks. One that is so already stays the same object."""
    return start if jnp.ndim(start) else lax.broadcast(jnp.asarray(start, jnp.int32), [count])


def _cut(rows: Array, start: Any, size: int, axis: int) -> Array:
    """Slices each row along one of its axes, from one start or from a start for each row."""
    if isinstance(start, int):
        return lax.slice_in_dim(rows, start, start + size, axis=axis + 1)
    cut = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, axis=axis)
    return jax.vmap(cut, (0, 0 if jnp.ndim(start) else None))(rows, start)


def _gathered(table: Array, pick: Pick) -> Array:
    """Reads the picked rows from a whole array."""
    axes = tuple(sorted(pick.ids))
    shape = row_shape(table.shape, axes)
    if pick.count == 1 and pick.live is None:
        # The gradient of a slice, unlike that of a gather, stays sparse if the slice is looked up in.
        starts = [pick.ids[a].reshape(()) if a in axes else jnp.int32(0) for a in range(table.ndim)]
        return lax.dynamic_slice(table, starts, shape).reshape(1, *shape)
    index = jnp.stack([pick.ids[axis] for axis in axes], axis=1)
    if pick.live is None or not jnp.issubdtype(table.dtype, jnp.inexact):
        return _take(axes, table, index, "clip").reshape(pick.count, *shape)
    return _take_live(axes, table, index, pick.live).reshape(pick.count, *shape)


def _take(axes: Axes, table: Array, index: Array, mode: str) -> Array:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, 1 + table.ndim - len(axes))), axes, axes)
    return lax.gather(table, index, numbers, row_shape(table.shape, axes), mode=mode, fill_value=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _take_live(axes: Axes, table: Array, index: Array, live: Array) -> Array:
    """Reads all the rows, but gives the gradient padding in place of those that are not live."""
    return _take(axes, table, index, "clip")


@_take_live.defjvp
def _(axes: Axes, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    table, index, live = primals
    padded = jnp.where(live[:, None], index, -1)
    return _take(axes, table, index, "clip"), _take(axes, tangents[0], padded, "fill")

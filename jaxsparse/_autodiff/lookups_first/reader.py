"""Computes some rows of an array from rows of the arrays that it was made from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ... import _jaxprs
from ..._backend import MAX_ROWS
from .meshes import without_explicit_axes
from .rowwise import Axes, Plan, plan_for, row_shape

# These bound Python's recursion and the work of tracing. Beyond them, arrays are computed whole.
_MAX_DEPTH, _MAX_STEPS = 120, 2000
_MAX_ROW_SIZE = 2**14  # Anything larger is taken for one table of a stack, and not for a row.

_Part = tuple[tuple[int, int, int], ...]  # For each axis of a row: the axis, a start and a size.


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Holds an array of the forward pass, and the equation that made it.

    Attributes:
        array: The whole array. It is always traced, and is dead code if only its rows are needed.
        eqn: The equation, or `None` if rows can be had only from the array itself.
        operands: The equation's operands.
        result: The array's position among the equation's results.
        key: Identifies the array in every replay of the program. Arguments and constants have none.
        trips: How often the array is computed, which is the product of the enclosing scans' lengths.
        required: Whether the array is a table made from a leaf whose gradient has to become sparse.
            Its lookups are moved whatever that costs.
    """

    array: Any
    eqn: JaxprEqn | None = None
    operands: Sequence["Node"] = ()
    result: int = 0
    key: Hashable = None
    trips: int = 1
    required: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.array)


@dataclasses.dataclass(frozen=True)
class Pick:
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
        return Pick(self.ids, self.count, live if self.live is None else self.live & live)

    def at(self, ids: Mapping[int, Array]) -> "Pick":
        """Returns the matching rows of another array, in which they have these positions."""
        return Pick(ids, self.count, self.live)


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
        return without_explicit_axes(node.array)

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
                corner, sizes = (0,) * len(node.shape), row_shape(node.shape, list(pick.ids))
                rows = _gathered(jnp.asarray(self.whole(node)), pick, corner, sizes)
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
        corner = tuple(0 if a in axes else starts.get(a, 0) for a in range(len(sizes)))
        is_fixed = all(isinstance(start, int) for start in corner)
        if axes and volume == 1 < count and is_fixed and not self._can_open(node):
            return _gathered(jnp.asarray(self.whole(node)), like.at(ids), corner, sizes)
        if volume == 1:
            rows = self.rows(node, like.at(ids))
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
        # Parts of a row are cut from the whole row, if the function mixes or regroups its columns.
        for depth in reversed(range(1, len(axes))):
            outer, inner = axes[:depth], axes[depth:]
            is_short = node.required and math.prod(row_shape(node.shape, outer)) <= _MAX_ROW_SIZE
            by_entry = inner == (len(node.shape) - 1,)
            if (by_entry or is_short) and (plan := plan_for(eqn, node.result, outer)):
                rows = self._planned(node, plan, outer, pick)
                return functools.reduce(
                    lambda x, axis: _cut(x, pick.ids[axis], 1, axis), inner, rows
                )
        return None

    def _planned(self, node: Node, plan: Plan, axes: Axes, pick: Pick) -> Array:
        """Runs a plan for one row on all the picked rows."""
        args, mapped = [], []
        for position, sources in plan.reads:
            ids = {s: pick.ids[a] for a, s in zip(axes, sources, strict=True) if s is not None}
            operand = node.operands[position]
            args.append(self.rows(operand, pick.at(ids)) if ids else self.whole(operand))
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
    return all(0 < size <= MAX_ROWS for size in aval.shape) and not aval.sharding.spec.unreduced


def _for_each(start: Any, count: int) -> Array:
    """Returns a start for each of `count` blocks. One that is so already stays the same object."""
    return start if jnp.ndim(start) else lax.broadcast(jnp.asarray(start, jnp.int32), [count])


def _cut(rows: Array, start: Any, size: int, axis: int) -> Array:
    """Slices each row along one of its axes, from one start or from a start for each row."""
    if isinstance(start, int):
        return lax.slice_in_dim(rows, start, start + size, axis=axis + 1)
    cut = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, axis=axis)
    return jax.vmap(cut, (0, 0 if jnp.ndim(start) else None))(rows, start)


def _gathered(table: Array, pick: Pick, corner: Sequence[int], sizes: Sequence[int]) -> Array:
    """Reads the picked rows from a whole array, and of each row the part at `corner` of `sizes`."""
    axes = tuple(sorted(pick.ids))
    if pick.count == 1 and pick.live is None:
        # The gradient of a slice, unlike that of a gather, stays sparse if the slice is looked up in.
        starts = [pick.ids[a][0] if a in axes else jnp.int32(x) for a, x in enumerate(corner)]
        return lax.dynamic_slice(table, starts, sizes).reshape(1, *sizes)
    part = tuple((a, corner[a], size) for a, size in enumerate(sizes) if a not in axes)
    index = jnp.stack([pick.ids[axis] for axis in axes], axis=1)
    return _read(axes, part, table, index, pick.live).reshape(pick.count, *sizes)


def _take(axes: Axes, table: Array, index: Array, mode: str) -> Array:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, 1 + table.ndim - len(axes))), axes, axes)
    return lax.gather(table, index, numbers, row_shape(table.shape, axes), mode=mode, fill_value=0)


def _read_rows(axes: Axes, part: _Part, table: Array, index: Array, _: Array | None) -> Array:
    rows = _take(axes, table, index, "clip")
    for position, (axis, start, size) in enumerate(part):
        if size < table.shape[axis]:
            rows = _cut(rows, start, size, position)
    return rows


def _read_derivative(
    axes: Axes, part: _Part, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """Gives the gradient padding in place of the rows that are not live.

    The table's tangent is cut before it is looked up, which keeps a pooled gradient factored.
    """
    (_, index, live), tangent = primals, tangents[0]
    for axis, start, size in part:
        if size < tangent.shape[axis]:
            tangent = lax.slice_in_dim(tangent, start, start + size, axis=axis)
    padded = index if live is None else jnp.where(live[:, None], index, -1)
    return _read_rows(axes, part, *primals), _take(axes, tangent, padded, "fill")


_read = jax.custom_jvp(_read_rows, nondiff_argnums=(0, 1))
_read.defjvp(_read_derivative)

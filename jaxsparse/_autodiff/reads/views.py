"""Traces a read back through the slices, joins and reshapes between a lookup and a parameter.

A read is a set of boxes in an array. For each primitive that only moves entries, a function here turns
boxes in the result into boxes in an operand. The new boxes may cover more than was read, but never
less.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from ..._backend import MAX_ROWS, replicated
from ..._jaxprs import JOINS, RESHAPES, SPLITS, shape_of

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Boxes:
    """Holds n rectangular regions of one array, all of the same size and all inside the array.

    Attributes:
        corner: For each axis, the int32 `[n]` positions at which the boxes start.
        window: The size of a box.
        real: Booleans `[n]`. A box that is not real is padding, and is not read.
    """

    corner: tuple[Array, ...]
    window: Shape
    real: Array

    @classmethod
    def whole(cls, shape: Shape) -> "Boxes":
        """Returns one box that covers an array of `shape`."""
        return cls((jnp.zeros(1, jnp.int32),) * len(shape), shape, jnp.ones(1, bool))

    def having(self, axes: Sequence[tuple[Array, int]]) -> "Boxes":
        """Returns as many boxes, with the given starts and length on each axis."""
        return Boxes(tuple(start for start, _ in axes), tuple(size for _, size in axes), self.real)

    @property
    def axes(self) -> list[tuple[Array, int]]:
        """Returns the boxes' starts and their length, for each axis."""
        return list(zip(self.corner, self.window, strict=True))

    def axis_at(self, start: ArrayLike, size: int) -> tuple[Array, int]:
        """Returns an entry for `having`, in which every box has the same start."""
        return jnp.broadcast_to(jnp.asarray(start, jnp.int32), self.real.shape), size

    def cut_along(self, axis: int) -> "Boxes":
        """Returns boxes that cover the same entries and have length 1 on `axis`."""
        count, size = len(self.real), self.window[axis]
        if size == 1:
            return self
        axes = [(jnp.repeat(start, size), length) for start, length in self.axes]
        axes[axis] = axes[axis][0] + jnp.tile(jnp.arange(size, dtype=jnp.int32), count), 1
        return dataclasses.replace(self.having(axes), real=jnp.repeat(self.real, size))


# Turns boxes in an equation's result into boxes in one of its operands.
ToOperand = Callable[[Boxes], Boxes]


def gathered(eqn: JaxprEqn, indices: ArrayLike) -> Boxes:
    """Returns the boxes that a gather with these indices reads in its operand."""
    numbers, indices = eqn.params["dimension_numbers"], jnp.asarray(replicated(indices))
    starts = {axis: indices[..., i] for i, axis in enumerate(numbers.start_index_map)}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: lax.broadcasted_iota(jnp.int32, indices.shape[:-1], i) for axis, i in pairs}
    count, window = math.prod(indices.shape[:-1]), tuple(eqn.params["slice_sizes"])
    corner, real = [], jnp.ones(count, bool)
    for axis, size in enumerate(shape_of(eqn.invars[0])):
        start = starts[axis].reshape(count) if axis in starts else jnp.zeros(count, jnp.int32)
        inside = _clipped(start, size - window[axis])
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            real &= inside == start
        corner.append(inside.astype(jnp.int32))
    return Boxes(tuple(corner), window, real)


def picked(boxes: Boxes, axis: int, index: ArrayLike) -> Boxes:
    """Turns boxes in member `index` of a stack along `axis` into boxes in the stack."""
    return boxes.having([*boxes.axes[:axis], boxes.axis_at(index, 1), *boxes.axes[axis:]])


def to_operand(
    eqn: JaxprEqn, operand: int, result: int, indices: Sequence[ArrayLike]
) -> ToOperand | None:
    """Returns the function that turns boxes in an equation's result into boxes in an operand.

    Args:
        eqn: The equation.
        operand: The operand's position.
        result: The result's position.
        indices: The values of the operands after the first, or nothing if any of them is unknown. A
            `dynamic_slice` needs them.

    Returns:
        The function, or `None` unless the primitive only moves entries in a way that is known.
    """
    name, params = eqn.primitive.name, eqn.params
    if name not in _MOVES:
        return None
    old, new = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[result])
    if name == "transpose":
        return lambda boxes: boxes.having(
            [boxes.axes[i] for i in np.argsort(params["permutation"])]
        )
    if name == "slice":
        return lambda boxes: _sliced(boxes, params["start_indices"], params["strides"])
    if name == "dynamic_slice" and len(indices) == len(old):
        starts = [_clipped(x, size - part) for x, size, part in zip(indices, old, new, strict=True)]
        return lambda boxes: _sliced(boxes, starts)
    if name == "split":
        start = sum(map(int, params["sizes"][:result]))
        return lambda boxes: _sliced(
            boxes, [start * (a == params["axis"]) for a in range(len(old))]
        )
    if name == "unstack":
        return lambda boxes: picked(boxes, params["axis"], result)
    if name == "concatenate":
        axis = params["dimension"]
        start = sum(shape_of(x)[axis] for x in eqn.invars[:operand])
        return lambda boxes: _within_part(boxes, axis, start, old[axis])
    if name == "stack":
        axis = params["axis"]
        part = (*old[:axis], 1, *old[axis:])
        return lambda boxes: _reshaped(_within_part(boxes, axis, operand, 1), part, old)
    reorders = name == "reshape" and params["dimensions"] is not None
    if name in _RESHAPES and not reorders and math.prod(old) == math.prod(new) > 0:
        return lambda boxes: _reshaped(boxes, new, old)
    return None


_RESHAPES = RESHAPES | {"broadcast_in_dim"}  # A broadcast counts if it only adds axes of length 1.
_MOVES = _RESHAPES | JOINS | SPLITS | {"transpose", "slice", "dynamic_slice"}


def _clipped(start: ArrayLike, last: int) -> Array:
    """Clips starts to `[0, last]`, first widening integers that may be too narrow for `last`."""
    start = jnp.asarray(start)
    return jnp.clip(start.astype(jnp.int32) if start.dtype.itemsize < 4 else start, 0, last)


def _sliced(
    boxes: Boxes, starts: Sequence[ArrayLike], strides: Sequence[int] | None = None
) -> Boxes:
    """Turns boxes in a slice into boxes in the array that was sliced."""
    steps = map(int, strides or [1] * len(starts))
    return boxes.having(
        [
            (corner * step + jnp.asarray(start, jnp.int32), max((size - 1) * step + 1, 0))
            for (corner, size), start, step in zip(boxes.axes, starts, steps, strict=True)
        ]
    )


def _within_part(boxes: Boxes, axis: int, start: int, size: int) -> Boxes:
    """Turns boxes in a concatenation into boxes in the part at `start`, of length `size`."""
    axes = boxes.axes
    corner, length = axes[axis][0] - start, axes[axis][1]
    axes[axis] = jnp.clip(corner, 0, max(size - length, 0)), min(length, size)
    overlaps = (corner < size) & (corner + length > 0)
    return dataclasses.replace(boxes.having(axes), real=boxes.real & overlaps)


def _reshaped(boxes: Boxes, shape: Shape, target: Shape) -> Boxes:
    """Turns boxes in an array of `shape` into boxes that cover them after a reshape to `target`."""
    groups = list(_groups(shape, target))
    exact = []
    for old_axes, new_axes in groups:
        # A box is contiguous only if it has length 1 on every axis before its last partial one, so it
        # is cut into such pieces. If that takes too many, the group's axes are read whole.
        before = range(
            old_axes.start, max((a for a in old_axes if boxes.window[a] < shape[a]), default=0)
        )
        pieces = math.prod(boxes.window[a] for a in before)
        exact.append(
            pieces < target[new_axes.start] and math.prod(shape[a] for a in old_axes) <= MAX_ROWS
        )
        for axis in before if exact[-1] else ():
            boxes = boxes.cut_along(axis)
    axes = [boxes.axis_at(0, size) for size in target]
    for old_axes, new_axes in itertools.compress(groups, exact):
        # In row-major order a box starts at `first`, a multiple of `multiple`, and covers `length`.
        first, length, multiple = jnp.zeros_like(boxes.real, jnp.int32), 1, 0
        for axis in old_axes:
            stride = math.prod(shape[axis + 1 : old_axes.stop])
            first += boxes.corner[axis] * stride
            length += (boxes.window[axis] - 1) * stride
            multiple = stride if boxes.window[axis] < shape[axis] else multiple
        for axis in new_axes:
            stride = math.prod(target[axis + 1 : new_axes.stop])
            multiple = math.gcd(multiple, stride)
            size = min((stride - multiple + length - 1) // stride + 1, target[axis])
            axes[axis] = jnp.minimum(first // stride, target[axis] - size), size
            if size > 1:
                break
            first %= stride
    return boxes.having(axes)


def _groups(shape: Shape, target: Shape) -> Iterator[tuple[range, range]]:
    """Yields the shortest runs of axes of the two shapes that hold equally many entries.

    A reshape mixes axes only within such a pair of runs. Axes of length 1 between runs are left out.
    """
    i = j = 0
    while math.prod(shape[i:]) > 1:
        i += next(n for n, size in enumerate(shape[i:]) if size > 1)
        j += next(n for n, size in enumerate(target[j:]) if size > 1)
        end, target_end = i + 1, j + 1
        while difference := math.prod(shape[i:end]) - math.prod(target[j:target_end]):
            end, target_end = end + (difference < 0), target_end + (difference > 0)
        yield range(i, end), range(j, target_end)
        i, j = end, target_end

"""Tracing a read back through the slices, joins and reshapes that lie between it and a parameter.

A read is a set of boxes in an array. Each primitive here has a function that turns boxes in its
result into boxes in an operand. Those may cover more than was read, but never less.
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
    """n boxes of one size. Each lies inside its array, and is read only where `real` says."""

    corner: tuple[Array, ...]  # For each axis, int32 [n].
    window: Shape
    real: Array  # bool [n]

    @classmethod
    def whole(cls, shape: Shape) -> "Boxes":
        return cls((jnp.zeros(1, jnp.int32),) * len(shape), shape, jnp.ones(1, bool))

    def having(self, axes: Sequence[tuple[Array, int]]) -> "Boxes":
        return Boxes(tuple(start for start, _ in axes), tuple(size for _, size in axes), self.real)

    @property
    def axes(self) -> list[tuple[Array, int]]:
        return list(zip(self.corner, self.window, strict=True))

    def axis_at(self, start: ArrayLike, size: int) -> tuple[Array, int]:
        return jnp.broadcast_to(jnp.asarray(start, jnp.int32), self.real.shape), size

    def cut_along(self, axis: int) -> "Boxes":
        """The same entries, in boxes that are one long on this axis."""
        count, size = len(self.real), self.window[axis]
        if size == 1:
            return self
        axes = [(jnp.repeat(start, size), length) for start, length in self.axes]
        axes[axis] = axes[axis][0] + jnp.tile(jnp.arange(size, dtype=jnp.int32), count), 1
        return dataclasses.replace(self.having(axes), real=jnp.repeat(self.real, size))


Back = Callable[[Boxes], Boxes]


def gathered(eqn: JaxprEqn, indices: ArrayLike) -> Boxes:
    """What a gather reads."""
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
    """Boxes in a stack, from those in the one of its members that `index` names."""
    return boxes.having([*boxes.axes[:axis], boxes.axis_at(index, 1), *boxes.axes[axis:]])


def way_back(eqn: JaxprEqn, operand: int, result: int, others: Sequence[ArrayLike]) -> Back | None:
    """From a result to an operand, if the primitive only moves entries. `others` are its indices."""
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
    if name == "dynamic_slice" and len(others) == len(old):
        starts = [_clipped(x, size - part) for x, size, part in zip(others, old, new, strict=True)]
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
    start = jnp.asarray(start)
    return jnp.clip(start.astype(jnp.int32) if start.dtype.itemsize < 4 else start, 0, last)


def _sliced(
    boxes: Boxes, starts: Sequence[ArrayLike], strides: Sequence[int] | None = None
) -> Boxes:
    steps = map(int, strides or [1] * len(starts))
    return boxes.having(
        [
            (corner * step + jnp.asarray(start, jnp.int32), max((size - 1) * step + 1, 0))
            for (corner, size), start, step in zip(boxes.axes, starts, steps, strict=True)
        ]
    )


def _within_part(boxes: Boxes, axis: int, start: int, size: int) -> Boxes:
    axes = boxes.axes
    corner, length = axes[axis][0] - start, axes[axis][1]
    axes[axis] = jnp.clip(corner, 0, max(size - length, 0)), min(length, size)
    overlaps = (corner < size) & (corner + length > 0)
    return dataclasses.replace(boxes.having(axes), real=boxes.real & overlaps)


def _reshaped(boxes: Boxes, shape: Shape, target: Shape) -> Boxes:
    groups = list(_groups(shape, target))
    exact = []
    for own, other in groups:
        # A box is one stretch of memory only if it is one long before its last partial axis.
        before = range(own.start, max((a for a in own if boxes.window[a] < shape[a]), default=0))
        pieces = math.prod(boxes.window[a] for a in before)
        exact.append(pieces < target[other.start] and math.prod(shape[a] for a in own) <= MAX_ROWS)
        for axis in before if exact[-1] else ():
            boxes = boxes.cut_along(axis)
    axes = [boxes.axis_at(0, size) for size in target]
    for own, other in itertools.compress(groups, exact):
        first, length, multiple = jnp.zeros_like(boxes.real, jnp.int32), 1, 0
        for axis in own:
            stride = math.prod(shape[axis + 1 : own.stop])
            first += boxes.corner[axis] * stride
            length += (boxes.window[axis] - 1) * stride
            multiple = stride if boxes.window[axis] < shape[axis] else multiple  # Divides `first`.
        for axis in other:
            stride = math.prod(target[axis + 1 : other.stop])
            multiple = math.gcd(multiple, stride)
            size = min((stride - multiple + length - 1) // stride + 1, target[axis])
            axes[axis] = jnp.minimum(first // stride, target[axis] - size), size
            if size > 1:
                break
            first %= stride
    return boxes.having(axes)


def _groups(shape: Shape, target: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes of each shape that hold as many entries. Ones between are left out."""
    i = j = 0
    while math.prod(shape[i:]) > 1:
        i += next(n for n, size in enumerate(shape[i:]) if size > 1)
        j += next(n for n, size in enumerate(target[j:]) if size > 1)
        end, target_end = i + 1, j + 1
        while difference := math.prod(shape[i:end]) - math.prod(target[j:target_end]):
            end, target_end = end + (difference < 0), target_end + (difference > 0)
        yield range(i, end), range(j, target_end)
        i, j = end, target_end

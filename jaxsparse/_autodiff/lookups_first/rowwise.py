"""Defines the rules for primitives that compute each row of a result from the same row of operands.

A row here is what remains of an array when one position is picked on each of some axes. Those axes are
kept, with length 1, so that most primitives apply to a row with their parameters unchanged.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.extend.core import JaxprEqn

from ... import _jaxprs
from ..._backend.mesh import varying_alike
from ..._jaxprs import shape_of
from .meshes import automatic

Axes = tuple[int, ...]


class Read(NamedTuple):
    """Names the part of an operand that one row of a result needs.

    Attributes:
        operand: The operand's position.
        axes: For each picked axis of the result, the operand's axis on which the same position is
            picked, or `None` if the operand does not vary along it. With only `None`, the operand is
            needed whole.
    """

    operand: int
    axes: tuple[int | None, ...]


class Plan(NamedTuple):
    """Says how to compute one row of a result.

    Attributes:
        reads: The parts of the operands that the row needs.
        compute: Takes a value for each read, and returns the row.
    """

    reads: Sequence[Read]
    compute: Callable[..., Array]


# Takes an equation, the position of one result, and the picked axes of that result. Returns `None` if
# the equation mixes or moves positions on those axes.
Rule = Callable[[JaxprEqn, int, Axes], Plan | None]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a `Rule` for the named primitives."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def plan_for(eqn: JaxprEqn, result: int, axes: Axes) -> Plan | None:
    """Returns how to compute a row of an equation's result, or `None` if no rule here can."""
    known = RULES.get(eqn.primitive.name)
    return known(eqn, result, axes) if known and not eqn.effects else None


def row_shape(shape: Sequence[int], axes: Sequence[int | None]) -> tuple[int, ...]:
    """Returns `shape` with length 1 on the picked axes."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _same_primitive(
    eqn: JaxprEqn, result: int, axes: Sequence[Sequence[int | None]], **params: object
) -> Plan:
    """Plans to run the equation itself on rows, given each operand's axes and any new parameters."""
    unplaced = {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    params = eqn.primitive.get_bind_params({**eqn.params, **unplaced, **params})

    def compute(*rows: Array) -> Array:
        with _jaxprs.context_of(eqn), automatic(eqn.outvars[result].aval):
            results = eqn.primitive.bind(*varying_alike(rows), **params)
        return results[result] if eqn.primitive.multiple_results else results

    return Plan([Read(i, tuple(picked)) for i, picked in enumerate(axes)], compute)


@rule(*_jaxprs.ENTRYWISE)
def _entrywise(eqn: JaxprEqn, result: int, axes: Axes) -> Plan:
    shape = shape_of(eqn.outvars[result])

    def picked(operand: tuple[int, ...]) -> list[int | None]:
        return [a if operand and operand[a] == shape[a] else None for a in axes]

    return _same_primitive(eqn, result, [picked(shape_of(x)) for x in eqn.invars])


@rule(*_jaxprs.PLACEMENTS)
def _placement(_: JaxprEqn, __: int, axes: Axes) -> Plan:
    """Drops the placement of a table, which says nothing about where its looked-up rows belong."""
    return Plan([Read(0, axes)], lambda row: row)


@rule(*_jaxprs.REDUCTIONS)
def _reduction(eqn: JaxprEqn, result: int, axes: Axes) -> Plan:
    kept = [a for a in range(len(shape_of(eqn.invars[0]))) if a not in eqn.params["axes"]]
    return _same_primitive(eqn, result, [[kept[a] for a in axes]])


@rule(*_jaxprs.CUMULATIVE, "sort", "top_k", "fft", "rev", "concatenate", "split")
def _along_other_axes(eqn: JaxprEqn, result: int, axes: Axes) -> Plan | None:
    """Handles primitives that keep the rank, and work only along the axes that they name."""
    params, rank = eqn.params, len(shape_of(eqn.outvars[result]))
    if "fft_lengths" in params:
        worked = range(rank - len(params["fft_lengths"]), rank)
    else:
        worked = params.get("dimensions", [params.get("axis", params.get("dimension", -1)) % rank])
    if any(axis in worked for axis in axes):
        return None
    # A split of an earlier axis is left to `moves.py`, which reads only the part that is needed.
    if eqn.primitive.name == "split" and params["axis"] < max(axes):
        return None
    return _same_primitive(eqn, result, [axes] * len(eqn.invars))


@rule("stack")
def _stack(eqn: JaxprEqn, result: int, axes: Axes) -> Plan | None:
    new = eqn.params["axis"]
    if new in axes:
        return None
    return _same_primitive(eqn, result, [[a - (a > new) for a in axes]] * len(eqn.invars))


@rule("transpose")
def _transpose(eqn: JaxprEqn, result: int, axes: Axes) -> Plan:
    return _same_primitive(eqn, result, [[int(eqn.params["permutation"][a]) for a in axes]])


@rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, result: int, axes: Axes) -> Plan:
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[result])
    places = eqn.params["broadcast_dimensions"]
    sources = {int(place): axis for axis, place in enumerate(places) if old[axis] == new[place]}
    read = Read(0, tuple(map(sources.get, axes)))
    return Plan([read], lambda row: lax.broadcast_in_dim(row, row_shape(new, axes), places))


@rule(*_jaxprs.RESHAPES)
def _reshape(eqn: JaxprEqn, result: int, axes: Axes) -> Plan | None:
    """Handles a reshape that neither merges a picked axis with another nor splits it."""
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[result])
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return None
    sources = {(math.prod(old[:axis]), size): axis for axis, size in enumerate(old)}
    picked = tuple(sources.get((math.prod(new[:axis]), new[axis])) for axis in axes)
    if None in picked or len(set(picked)) < len(picked):
        return None
    return Plan([Read(0, picked)], lambda row: lax.reshape(row, row_shape(new, axes)))


@rule("dot_general")
def _dot(eqn: JaxprEqn, result: int, axes: Axes) -> Plan:
    """Follows each axis of the result, which is a batch axis or a free axis of one operand."""
    contracted, batch = eqn.params["dimension_numbers"]
    left, right = (
        [a for a in range(len(shape_of(x))) if a not in (*summed, *shared)]
        for x, summed, shared in zip(eqn.invars, contracted, batch, strict=True)
    )
    sources = (
        [*map(int, batch[0]), *left, *[None] * len(right)],
        [*map(int, batch[1]), *[None] * len(left), *right],
    )
    picked = [[source[a] for a in axes] for source in sources]
    return _same_primitive(eqn, result, picked)


@rule("gather")
def _columns(eqn: JaxprEqn, result: int, axes: Axes) -> Plan | None:
    """Handles a gather that chooses the same columns in every row, as `table[:, columns]` does."""
    numbers, shape = eqn.params["dimension_numbers"], shape_of(eqn.invars[0])
    if numbers.operand_batching_dims or not set(axes) <= set(numbers.offset_dims):
        return None
    kept = [a for a in range(len(shape)) if a not in numbers.collapsed_slice_dims]
    picked, sizes = [kept[numbers.offset_dims.index(a)] for a in axes], eqn.params["slice_sizes"]
    if any(sizes[a] < shape[a] for a in range(max(picked) + 1)):
        return None
    return _same_primitive(
        eqn, result, [picked, [None] * len(axes)], slice_sizes=row_shape(sizes, picked)
    )

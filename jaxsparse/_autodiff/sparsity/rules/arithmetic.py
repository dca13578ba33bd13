"""Defines the rules for the linear arithmetic of reusing, casting, scaling or masking a table."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ...._backend import mesh_of, take, widened
from ...._jaxprs import dtype_of, shape_of
from ..interpreter import rule, sparsity_rule
from ..values import Dense, Scatter, ScatterSum, Sparsity, Value, add, blocked, each


@sparsity_rule("add_any", "add")
def _add(eqn: JaxprEqn, x: Value, y: Value) -> Sparsity:
    return add(eqn, _unbroadcast(eqn, 0, x), _unbroadcast(eqn, 1, y))


@sparsity_rule("sub")
def _sub(eqn: JaxprEqn, x: Value, y: Value) -> Sparsity:
    negated = _on_values(eqn, _unbroadcast(eqn, 1, y), operator.neg)
    return add(eqn, _unbroadcast(eqn, 0, x), negated)


@sparsity_rule("neg")
def _neg(eqn: JaxprEqn, x: Value) -> Sparsity:
    return _on_values(eqn, x.sparsity, operator.neg)


@sparsity_rule("copy", "name")
def _identity(_: JaxprEqn, x: Value) -> Sparsity:
    return x.sparsity


@sparsity_rule("convert_element_type")
def _convert(eqn: JaxprEqn, x: Value) -> Sparsity:
    dtype = eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.inexact):
        return Dense(eqn)
    real = not jnp.issubdtype(dtype, jnp.complexfloating)
    return _on_values(eqn, x.sparsity, lambda v: (v.real if real else v).astype(dtype))


@sparsity_rule("mul")
def _mul(eqn: JaxprEqn, x: Value, y: Value) -> Sparsity:
    sparsities = _unbroadcast(eqn, 0, x), _unbroadcast(eqn, 1, y)
    # One operand is the gradient and the other scales it. If both are sparse, as when the scale
    # happens to be zero, the gradient is the one that comes from a lookup.
    swap = isinstance(sparsities[0], Dense) or (
        sparsities[1].looked_up and not sparsities[0].looked_up
    )
    sparsity, other = (sparsities[1], x) if swap else (sparsities[0], y)
    if isinstance(sparsity, Dense):
        return Dense(eqn, any(sparsity.looked_up for sparsity in sparsities))
    dtype = dtype_of(eqn.outvars[0])
    return _with_operand(eqn, sparsity, other.array, lambda v, at: (v * at).astype(dtype))


@sparsity_rule("div")
def _div(eqn: JaxprEqn, x: Value, y: Value) -> Sparsity:
    sparsity = _unbroadcast(eqn, 0, x)
    if isinstance(sparsity, Dense):
        return Dense(eqn, sparsity.looked_up)
    return _with_operand(eqn, sparsity, y.array, operator.truediv)


@sparsity_rule("select_n")
def _select(eqn: JaxprEqn, which: Value, *cases: Value) -> Sparsity:
    """Treats a selection as the sum of its cases, each masked to where it is chosen."""

    def masked(number: int, case: Value) -> Sparsity:
        def keep(values: Array, which: Array) -> Array:
            return jnp.where(jnp.asarray(which, jnp.int32) == number, values, 0)

        return _with_operand(eqn, case.sparsity, which.array, keep)

    return add(eqn, *(masked(number, case) for number, case in enumerate(cases)))


@rule("reduce_sum")
def _reduce_sum(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """Sums a sparse array from its scatters, without building it.

    Such a sum is the transpose of broadcasting a table, as vmap does, or the gradient of a learned
    scale.
    """
    sparsity, shape, axes = inputs[0].sparsity, shape_of(eqn.invars[0]), eqn.params["axes"]
    if not isinstance(sparsity, ScatterSum) or sparsity.carries or not sparsity.scatters:
        return None
    scatters = [_summed(scatter.expanded(), shape, axes) for scatter in sparsity.scatters]
    total = jnp.zeros(shape_of(eqn.outvars[0]), scatters[0].values.dtype)
    for scatter in scatters:
        if scatter.k == 0:
            total += scatter.values.sum(axis=0)
        else:
            total = total.at[tuple(scatter.indices.T)].add(scatter.values, mode="drop")
    dtype, mesh = inputs[0].array.dtype, mesh_of(inputs[0].array)
    if mesh and mesh.explicit_axes:
        total = jax.sharding.reshard(total, eqn.outvars[0].aval.sharding)  # type: ignore[attr-defined]
    # The sum stays sparse only if it has whole rows. Single entries are more likely the gradient of a
    # dense layer's bias, where the model picked some of the layer's outputs.
    if all(0 < scatter.k < total.ndim for scatter in scatters):
        summed = ScatterSum(
            tuple(scatter.having(values=scatter.values.astype(dtype)) for scatter in scatters)
        )
        return [Value(total.astype(dtype), summed)]
    return [Value(total.astype(dtype), Dense(eqn))]


def _summed(scatter: Scatter, shape: tuple[int, ...], axes: tuple[int, ...]) -> Scatter:
    """Sums a scatter over `axes`, by dropping those columns of its indices and summing its values."""
    inside = scatter.inside(shape)
    values = jnp.sum(widened(scatter.values), [a - scatter.k + 1 for a in axes if a >= scatter.k])
    values = jnp.where(lax.expand_dims(inside, range(1, values.ndim)), values, 0)
    kept = jnp.array([axis for axis in range(scatter.k) if axis not in axes], jnp.int32)
    return scatter.having(jnp.where(inside[:, None], scatter.indices[:, kept], -1), values)


def _unbroadcast(eqn: JaxprEqn, position: int, x: Value) -> Sparsity:
    """Returns an operand's sparsity, or dense if the primitive broadcasts it and it is not zero."""
    same = shape_of(eqn.invars[position]) == shape_of(eqn.outvars[0])
    if same or (isinstance(x.sparsity, ScatterSum) and x.sparsity.is_zero):
        return x.sparsity
    return Dense(eqn)


def _on_values(eqn: JaxprEqn, sparsity: Sparsity, f: Callable[[Array], Array]) -> Sparsity:
    """Applies a linear function that is the same for every row to each scatter's values."""
    return each(eqn, sparsity, lambda scatter: scatter.having(values=f(scatter.values)))


def _with_operand(
    eqn: JaxprEqn, sparsity: Sparsity, operand: Any, f: Callable[[Array, Array], Array]
) -> Sparsity:
    """Replaces each scatter's values by `f(values, operand at the scatter's indices)`."""
    if isinstance(sparsity, Dense):
        return blocked(eqn, [sparsity])

    def combined(scatter: Scatter) -> Scatter:
        at = operand
        if jnp.ndim(operand):
            scatter, at = scatter.expanded(), take(operand, tuple(scatter.indices.T))
        return scatter.having(values=f(scatter.values, at))

    return each(eqn, sparsity, combined)

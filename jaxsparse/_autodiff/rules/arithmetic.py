"""Linear arithmetic: the transposes of reusing, casting, scaling and masking a table."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ..._backend import mesh_of, take, widened
from ..._jaxprs import shape_of
from ..forms import Dense, Form, Piece, Sum, Value, add, blocked, each
from ..interpreter import form_rule, rule


@form_rule("add_any", "add")
def _add(eqn: JaxprEqn, x: Value, y: Value) -> Form:
    return add(eqn, _unbroadcast(eqn, 0, x), _unbroadcast(eqn, 1, y))


@form_rule("sub")
def _sub(eqn: JaxprEqn, x: Value, y: Value) -> Form:
    negated = _on_values(eqn, _unbroadcast(eqn, 1, y), operator.neg)
    return add(eqn, _unbroadcast(eqn, 0, x), negated)


@form_rule("neg")
def _neg(eqn: JaxprEqn, x: Value) -> Form:
    return _on_values(eqn, x.form, operator.neg)


@form_rule("copy", "name")
def _identity(_: JaxprEqn, x: Value) -> Form:
    return x.form


@form_rule("convert_element_type")
def _convert(eqn: JaxprEqn, x: Value) -> Form:
    dtype = eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.inexact):
        return Dense(eqn)
    real = not jnp.issubdtype(dtype, jnp.complexfloating)
    return _on_values(eqn, x.form, lambda v: (v.real if real else v).astype(dtype))


@form_rule("mul")
def _mul(eqn: JaxprEqn, x: Value, y: Value) -> Form:
    forms = _unbroadcast(eqn, 0, x), _unbroadcast(eqn, 1, y)
    # A factor that happens to be zero or sparse is not the gradient, if the other is looked up.
    swap = isinstance(forms[0], Dense) or (forms[1].looked_up and not forms[0].looked_up)
    form, other = (forms[1], x) if swap else (forms[0], y)
    if isinstance(form, Dense):
        return Dense(eqn, any(form.looked_up for form in forms))
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return _with_operand(eqn, form, other.array, lambda v, at: (v * at).astype(dtype))


@form_rule("div")
def _div(eqn: JaxprEqn, x: Value, y: Value) -> Form:
    form = _unbroadcast(eqn, 0, x)
    if isinstance(form, Dense):
        return Dense(eqn, form.looked_up)
    return _with_operand(eqn, form, y.array, operator.truediv)


@form_rule("select_n")
def _select(eqn: JaxprEqn, which: Value, *cases: Value) -> Form:
    def masked(number: int, case: Value) -> Form:
        def keep(values: Array, which: Array) -> Array:
            return jnp.where(jnp.asarray(which, jnp.int32) == number, values, 0)

        return _with_operand(eqn, case.form, which.array, keep)

    return add(eqn, *(masked(number, case) for number, case in enumerate(cases)))


@rule("reduce_sum")
def _reduce_sum(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """The transpose of broadcasting a table, as vmap does, or a learned scale's gradient."""
    form, shape, axes = inputs[0].form, shape_of(eqn.invars[0]), eqn.params["axes"]
    if not isinstance(form, Sum) or form.carries or not form.pieces:
        return None
    pieces = [_summed(piece, shape, axes) for piece in form.pieces]
    total = jnp.zeros(shape_of(eqn.outvars[0]), pieces[0].values.dtype)
    for piece in pieces:
        if piece.k == 0:
            total += piece.values.sum(axis=0)
        else:
            total = total.at[tuple(piece.indices.T)].add(piece.values, mode="drop")
    dtype, mesh = inputs[0].array.dtype, mesh_of(inputs[0].array)
    if mesh and mesh.explicit_axes:
        total = jax.sharding.reshard(total, eqn.outvars[0].aval.sharding)  # type: ignore[attr-defined]
    # Without whole rows it is more likely a bias, of whose layer some outputs were picked.
    if all(0 < piece.k < total.ndim for piece in pieces):
        summed = Sum(tuple(piece.having(values=piece.values.astype(dtype)) for piece in pieces))
        return [Value(total.astype(dtype), summed)]
    return [Value(total.astype(dtype), Dense(eqn))]


def _summed(piece: Piece, shape: tuple[int, ...], axes: tuple[int, ...]) -> Piece:
    inside = piece.inside(shape)
    values = jnp.sum(widened(piece.values), [a - piece.k + 1 for a in axes if a >= piece.k])
    values = jnp.where(lax.expand_dims(inside, range(1, values.ndim)), values, 0)
    kept = jnp.array([axis for axis in range(piece.k) if axis not in axes], jnp.int32)
    return piece.having(jnp.where(inside[:, None], piece.indices[:, kept], -1), values)


def _unbroadcast(eqn: JaxprEqn, position: int, x: Value) -> Form:
    """The operand's form, unless the primitive repeats its pieces by broadcasting."""
    same = shape_of(eqn.invars[position]) == shape_of(eqn.outvars[0])
    if same or (isinstance(x.form, Sum) and x.form.is_zero):
        return x.form
    return Dense(eqn)


def _on_values(eqn: JaxprEqn, form: Form, f: Callable[[Array], Array]) -> Form:
    return each(eqn, form, lambda piece: piece.having(values=f(piece.values)))


def _with_operand(
    eqn: JaxprEqn, form: Form, operand: Any, f: Callable[[Array, Array], Array]
) -> Form:
    if isinstance(form, Dense):
        return blocked(eqn, [form])

    def combined(piece: Piece) -> Piece:
        at = operand
        if jnp.ndim(operand):
            at = take(operand, tuple(piece.indices.T))
        return piece.having(values=f(piece.values, at))

    return each(eqn, form, combined)

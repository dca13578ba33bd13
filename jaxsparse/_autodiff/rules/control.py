"""Primitives that hold programs: jit, remat, cond and scan."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ... import _jaxprs
from ..forms import Dense, Form, Piece, Sum, Value, add, blocked
from ..interpreter import evaluate, rule


@rule("closed_call", "core_call", "call", "eval_jaxpr")
def _call(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    return evaluate(_jaxprs.body_of(eqn), inputs)


@rule("jit")
def _jit(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    def constrained(x: Value, sharding: Any) -> Value:
        if not isinstance(sharding, jax.sharding.Sharding):
            return x
        return Value(lax.with_sharding_constraint(x.array, sharding), x.form)

    def located(x: Value) -> Value:
        # The inside of a jax.numpy function has no line of the user's, but the call has.
        cause = x.form.cause if isinstance(x.form, Dense) else None
        if cause and not _jaxprs.source_line(cause):
            return Value(
                x.array, Dense(cause.replace(source_info=eqn.source_info), x.form.looked_up)
            )
        return x

    inputs = list(map(constrained, inputs, eqn.params["in_shardings"]))
    results = map(located, evaluate(eqn.params["jaxpr"], inputs))
    return list(map(constrained, results, eqn.params["out_shardings"]))


@rule(*_jaxprs.REMAT)
def _remat(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    body = eqn.params["jaxpr"]
    if not any(isinstance(form, Sum) or form.looked_up for form in _forms(body, inputs)):
        return None
    if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
        # This is what stops XLA from merging the recomputation with the forward pass.
        held = lax.optimization_barrier(
            [None if isinstance(x.form, Sum) else x.array for x in inputs]
        )
        inputs = [x if h is None else Value(h, x.form) for x, h in zip(inputs, held, strict=True)]
    return evaluate(body, inputs)


@rule("cond")
def _cond(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """A result lists the pieces of every branch, with padding for those that were not taken."""
    if eqn.params.get("branches_platforms") is not None:
        return None
    index, *operands = inputs
    branches = eqn.params["branches"]
    options = list(zip(*(_forms(branch, operands) for branch in branches), strict=True))
    merged = [_merged(eqn, forms) for forms in options]
    if not any(isinstance(form, Sum) and form.pieces for form in merged):
        return list(map(Value, _jaxprs.bind(eqn, [x.array for x in inputs]), merged))

    def run(taken: int) -> list[Value]:
        results = evaluate(branches[taken], operands)
        for i, form in enumerate(merged):
            if isinstance(form, Sum):
                own = [
                    results[i].form if b == taken else _padding(x) for b, x in enumerate(options[i])
                ]
                form = _merged(eqn, own)
            results[i] = Value(results[i].array, form)
        return results

    return lax.switch(index.array, [functools.partial(run, b) for b in range(len(branches))])


@rule("scan")
def _scan(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """A carry that only gains pieces becomes the stack of what each iteration adds."""
    consts, carried = _jaxprs.scan_layout(eqn)
    init, xs = inputs[consts : consts + carried], [x.array for x in inputs[consts + carried :]]
    fixed = [Value(x.array, _settled(eqn, x.form)) for x in inputs[:consts]]
    totals = [(object(),) for _ in init]

    def body(carry: list[Any], row: Any) -> tuple[list[Any], Any]:
        running = [Value(x, Sum((), total)) for x, total in zip(carry, totals, strict=True)]
        results = evaluate(
            eqn.params["jaxpr"], [*fixed, *running, *(Value(x, Dense()) for x in row)]
        )
        forms = [
            _gained(eqn, x.form, totals[i]) if i < carried else _settled(eqn, x.form)
            for i, x in enumerate(results)
        ]
        arrays = [x.array for x in results]
        return arrays[:carried], (arrays[carried:], forms)

    def run() -> tuple[list[Any], list[Form]]:
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(body, [x.array for x in init], xs, **options)
        return [*carry, *stacked[0]], stacked[1]

    forms = jax.eval_shape(lambda: run()[1])
    if any(isinstance(form, Sum) and form.pieces for form in forms):
        arrays, forms = run()
    else:
        arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
    forms = [
        add(eqn, init[i].form, _unstacked(form, False)) if i < carried else _unstacked(form, True)
        for i, form in enumerate(forms)
    ]
    return list(map(Value, arrays, forms))


def _forms(jaxpr: Any, inputs: list[Value]) -> list[Form]:
    """The forms of a program's results, with shapes in place of arrays."""
    return jax.eval_shape(lambda: [x.form for x in evaluate(jaxpr, inputs)])


def _merged(eqn: JaxprEqn, forms: Sequence[Form]) -> Form:
    total = add(eqn, *forms)
    carries = {form.carries for form in forms if isinstance(form, Sum)}
    if isinstance(total, Dense) or len(carries) > 1:
        return blocked(eqn, forms)
    return Sum(total.pieces, carries.pop())


def _padding(form: Any) -> Sum:
    def nothing(piece: Piece) -> Piece:
        indices, values = piece.indices, piece.values
        return piece.having(jnp.full_like(indices, -1), jnp.zeros_like(values))

    return Sum(tuple(map(nothing, form.pieces)), form.carries)


def _gained(eqn: JaxprEqn, form: Form, total: tuple[Any, ...]) -> Form:
    if isinstance(form, Sum) and form.carries == total:
        return Sum(form.pieces)
    return blocked(eqn, [form])


def _settled(eqn: JaxprEqn, form: Form) -> Form:
    return _gained(eqn, form, ())


def _unstacked(form: Form, iteration_is_axis: bool) -> Form:
    def flat(piece: Piece) -> Piece:
        indices, values = piece.indices, piece.values
        if iteration_is_axis:
            iteration = lax.broadcasted_iota(jnp.int32, (*indices.shape[:2], 1), 0)
            indices = jnp.concatenate([iteration, indices], axis=2)
        count = math.prod(indices.shape[:2])
        return piece.having(
            indices.reshape(count, indices.shape[2]), values.reshape(count, *values.shape[2:])
        )

    return form if isinstance(form, Dense) else Sum(tuple(map(flat, form.pieces)))

"""Defines the rules for primitives that hold jaxprs: calls, jit, remat, cond and scan."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from .... import _jaxprs
from ...._compat import is_ref, scan_layout
from ..interpreter import evaluate, rule
from ..values import Dense, Scatter, ScatterSum, Sparsity, Value, add, blocked


@rule(*_jaxprs.PLAIN_CALLS)
def _call(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    return evaluate(_jaxprs.body_of(eqn), inputs)


@rule("jit")
def _jit(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Inlines a jit, and turns its shardings into constraints."""

    def constrained(x: Value, sharding: Any) -> Value:
        if not isinstance(sharding, jax.sharding.Sharding):
            return x
        return Value(lax.with_sharding_constraint(x.array, sharding), x.sparsity)

    def located(x: Value) -> Value:
        # An equation inside a jax.numpy function has no line of user code, so use the call's.
        cause = x.sparsity.cause if isinstance(x.sparsity, Dense) else None
        if cause and not _jaxprs.user_line(cause):
            cause = cause.replace(source_info=eqn.source_info)
            return x._replace(sparsity=Dense(cause, x.sparsity.looked_up))
        return x

    inputs = list(map(constrained, inputs, eqn.params["in_shardings"]))
    results = map(located, evaluate(eqn.params["jaxpr"], inputs))
    return list(map(constrained, results, eqn.params["out_shardings"]))


@rule(*_jaxprs.REMAT)
def _remat(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """Inlines a rematerialized body if any of its results is sparse or holds a lookup's gradient."""
    body = eqn.params["jaxpr"]
    if not any(
        isinstance(sparsity, ScatterSum) or sparsity.looked_up
        for sparsity in _sparsities(body, inputs)
    ):
        return None
    if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
        # Without a barrier XLA would merge the recomputation with the forward pass. Sparse operands
        # bypass the barrier, which would keep their dense forms alive.
        held = lax.optimization_barrier(
            [
                None if isinstance(x.sparsity, ScatterSum) or is_ref(x.array) else x.array
                for x in inputs
            ]
        )
        inputs = [
            x if h is None else Value(h, x.sparsity) for x, h in zip(inputs, held, strict=True)
        ]
    return evaluate(body, inputs)


@rule("cond")
def _cond(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """Runs a cond whose sparse results list the scatters of every branch.

    All branches must return the same shapes. So each returns its own scatters, and padding in place of
    the scatters of the other branches.
    """
    if eqn.params.get("branches_platforms") is not None:
        return None
    index, *operands = inputs
    branches = eqn.params["branches"]
    options = list(zip(*(_sparsities(branch, operands) for branch in branches), strict=True))
    merged = [_merged(eqn, sparsities) for sparsities in options]
    if not any(isinstance(sparsity, ScatterSum) and sparsity.scatters for sparsity in merged):
        return list(map(Value, _jaxprs.bind(eqn, [x.array for x in inputs]), merged))

    def run(taken: int) -> list[Value]:
        results = evaluate(branches[taken], operands)
        for i, sparsity in enumerate(merged):
            if isinstance(sparsity, ScatterSum):
                parts = [
                    results[i].sparsity if b == taken else _padding(x)
                    for b, x in enumerate(options[i])
                ]
                sparsity = _merged(eqn, parts)
            results[i] = Value(results[i].array, sparsity)
        return results

    return lax.switch(index.array, [functools.partial(run, b) for b in range(len(branches))])


@rule("scan")
def _scan(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Runs a scan, and stacks the scatters that each iteration adds to a carry or returns.

    JAX accumulates the gradient of a table that a loop reads in a table-sized carry. The body is
    interpreted with a token in place of each carry's sparsity. If a carry comes back as its own token
    plus some scatters, the final carry is the initial one plus the scatters of all iterations. Those
    become outputs of the scan, and the dense carry becomes dead code. A carry that changes in any other
    way is dense.
    """
    consts, carried = scan_layout(eqn)
    init, xs = inputs[consts : consts + carried], [x.array for x in inputs[consts + carried :]]
    fixed = [Value(x.array, _settled(eqn, x.sparsity)) for x in inputs[:consts]]
    totals = [(object(),) for _ in init]

    def body(carry: list[Any], row: Any) -> tuple[list[Any], Any]:
        running = [Value(x, ScatterSum((), total)) for x, total in zip(carry, totals, strict=True)]
        results = evaluate(
            eqn.params["jaxpr"], [*fixed, *running, *(Value(x, Dense()) for x in row)]
        )
        sparsities = [
            _gained(eqn, x.sparsity, totals[i]) if i < carried else _settled(eqn, x.sparsity)
            for i, x in enumerate(results)
        ]
        arrays = [x.array for x in results]
        return arrays[:carried], (arrays[carried:], sparsities)

    def run() -> tuple[list[Any], list[Sparsity]]:
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(body, [x.array for x in init], xs, **options)
        return [*carry, *stacked[0]], stacked[1]

    sparsities = jax.eval_shape(lambda: run()[1])
    if any(isinstance(sparsity, ScatterSum) and sparsity.scatters for sparsity in sparsities):
        arrays, sparsities = run()
    else:
        arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
    sparsities = [
        add(eqn, init[i].sparsity, _unstacked(sparsity, False))
        if i < carried
        else _unstacked(sparsity, True)
        for i, sparsity in enumerate(sparsities)
    ]
    return list(map(Value, arrays, sparsities))


def _sparsities(jaxpr: _jaxprs.Program, inputs: list[Value]) -> list[Sparsity]:
    """Returns the sparsity of each of a jaxpr's results, with shapes in place of arrays."""
    return jax.eval_shape(lambda: [x.sparsity for x in evaluate(jaxpr, inputs)])


def _merged(eqn: JaxprEqn, sparsities: Sequence[Sparsity]) -> Sparsity:
    """Joins the scatters that the branches give for one result. All must hold the same carries."""
    total = add(eqn, *sparsities)
    carries = {sparsity.carries for sparsity in sparsities if isinstance(sparsity, ScatterSum)}
    if isinstance(total, Dense) or len(carries) > 1:
        return blocked(eqn, sparsities)
    return ScatterSum(total.scatters, carries.pop())


def _padding(sparsity: Any) -> ScatterSum:
    """Returns scatters of the same shapes as those of `sparsity` that add nothing."""

    def nothing(scatter: Scatter) -> Scatter:
        zeros = jax.tree.map(jnp.zeros_like, scatter)
        return zeros.having(jnp.full_like(scatter.indices, -1))

    return ScatterSum(tuple(map(nothing, sparsity.scatters)), sparsity.carries)


def _gained(eqn: JaxprEqn, sparsity: Sparsity, total: tuple[Any, ...]) -> Sparsity:
    """Returns what was added to the carry whose token is `total`, or dense if it changed otherwise."""
    if isinstance(sparsity, ScatterSum) and sparsity.carries == total:
        return ScatterSum(sparsity.scatters)
    return blocked(eqn, [sparsity])


def _settled(eqn: JaxprEqn, sparsity: Sparsity) -> Sparsity:
    """Returns `sparsity`, or dense if it includes a carry, whose token means nothing in another scope."""
    return _gained(eqn, sparsity, ())


def _unstacked(sparsity: Sparsity, iteration_is_axis: bool) -> Sparsity:
    """Flattens scatters that a scan has stacked along a leading axis of iterations.

    With `iteration_is_axis`, the array is a stacked output and the iteration becomes its first index.
    Otherwise the array is a carry, to which all iterations add.
    """

    def flat(scatter: Scatter) -> Scatter:
        indices, source = scatter.indices, scatter.source
        if iteration_is_axis:
            iteration = lax.broadcasted_iota(jnp.int32, (*indices.shape[:2], 1), 0)
            indices = jnp.concatenate([iteration, indices], axis=2)
        if source is not None:
            rows = scatter.values.shape[1]
            first = lax.broadcasted_iota(jnp.int32, source.shape, 0) * rows
            source = jnp.where((source >= 0) & (source < rows), first + source, -1)
        stacked = dataclasses.replace(scatter, indices=indices, source=source)
        return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:]), stacked)

    return (
        sparsity if isinstance(sparsity, Dense) else ScatterSum(tuple(map(flat, sparsity.scatters)))
    )

"""Defines the row-wise rules for calls, whose bodies were traced for whole tables.

A call with a custom derivative must keep that derivative. So the derivative is traced as well, and the
call is taken row by row only if both programs can be.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from ... import _jaxprs
from .meshes import typed_as, without_explicit_axes
from .rowwise import Axes, Plan, Read, plan_for, rule

_CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})
_CALLS = _CUSTOM | _jaxprs.PLAIN_CALLS | _jaxprs.REMAT | {"jit"}
# A derivative often calls its own function, so following custom rules has to stop at some order.
_ORDERS = 2

_Picked = tuple[int | None, ...]


@rule(*_CALLS)
def _call(eqn: JaxprEqn, result: int, axes: Axes) -> Plan | None:
    return _plan_of_call(eqn, result, axes, _ORDERS)


def _plan_of_call(eqn: JaxprEqn, result: int, axes: Axes, orders: int) -> Plan | None:
    """Plans a row of a call's result, with custom rules kept for `orders` derivatives."""
    body = _jaxprs.body_of(eqn)
    if eqn.primitive.name not in _CUSTOM:
        return _plan_of_program(body, result, axes, orders)
    value = _plan_of_program(body, result, axes, 0)
    if value is None or not orders or not _is_inexact(eqn.outvars[result]):
        return value
    first = eqn.params["num_consts"]
    moving = [i for i, x in enumerate(eqn.invars) if i >= first and _is_inexact(x)]
    with _jaxprs.context_of(eqn):
        program = _derivative(eqn, result, moving)
    if program is None:
        return None
    # While it is differentiated, a call has the value that its rule gives.
    plans = [_plan_of_program(program, output, axes, orders - 1) for output in range(2)]
    if plans[0] is None or plans[1] is None:
        return None
    primal, tangent = plans[0], plans[1]
    # The derivative's arguments are the operands, and then the tangents of those in `moving`.
    operands = [*range(len(eqn.invars)), *moving]

    def source(read: Read) -> Read:
        return Read(operands[read.operand], read.axes)

    reads = list(dict.fromkeys(map(source, (*value.reads, *primal.reads, *tangent.reads))))

    def run(plan: Plan, rows: Sequence[Array], tangents: Sequence[Array] = ()) -> Array:
        return plan.compute(
            *(
                (rows if read.operand < len(eqn.invars) else tangents)[reads.index(source(read))]
                for read in plan.reads
            )
        )

    compute = jax.custom_jvp(lambda *rows: run(value, rows))
    compute.defjvp(lambda *args: (run(primal, *args), run(tangent, *args)))
    return Plan(reads, compute)


def _plan_of_program(program: _jaxprs.Program, result: int, axes: Axes, orders: int) -> Plan | None:
    """Plans a row of one output, or returns `None` if any equation on the way has no plan."""
    jaxpr, whole = _jaxprs.opened(program), (None,) * len(axes)
    output = jaxpr.outvars[result]
    if jaxpr.effects or isinstance(output, Literal):
        return None
    needed: dict[Var, dict[_Picked, None]] = {output: {axes: None}}
    steps: list[tuple[JaxprEqn, Var, _Picked, Plan]] = []
    for eqn in reversed(jaxpr.eqns):
        for position, var in enumerate(eqn.outvars):
            for picked in needed.get(var, ()):
                if (plan := _plan_of_part(eqn, position, picked, orders)) is None:
                    return None
                steps.append((eqn, var, picked, plan))
                for operand, operand_axes in plan.reads:
                    if not isinstance(atom := eqn.invars[operand], Literal):
                        needed.setdefault(atom, {})[operand_axes] = None
    if any(picked != whole for var in jaxpr.constvars for picked in needed.get(var, ())):
        return None
    reads = [
        Read(i, picked) for i, var in enumerate(jaxpr.invars) for picked in needed.get(var, ())
    ]

    def compute(*rows: Array) -> Array:
        consts = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        values: dict[tuple[Var, _Picked], Any] = {(var, whole): x for var, x in consts}
        values |= {(jaxpr.invars[i], picked): x for (i, picked), x in zip(reads, rows, strict=True)}
        for eqn, var, picked, plan in reversed(steps):
            parts = ((eqn.invars[i], operand_axes) for i, operand_axes in plan.reads)
            values[var, picked] = plan.compute(
                *(x.val if isinstance(x, Literal) else values[x, part] for x, part in parts)
            )
        return values[output, axes]

    return Plan(reads, compute)


def _plan_of_part(eqn: JaxprEqn, result: int, picked: _Picked, orders: int) -> Plan | None:
    """Plans a result inside a call, which may vary along only some of the call's picked axes."""
    axes = tuple(axis for axis in picked if axis is not None)
    if not axes:
        reads = [Read(i, picked) for i in range(len(eqn.invars))]
        return Plan(reads, functools.partial(_whole, eqn, result))
    is_call = eqn.primitive.name in _CALLS
    plan = _plan_of_call(eqn, result, axes, orders) if is_call else plan_for(eqn, result, axes)
    if plan is None:
        return None

    def spread(read: Read) -> Read:
        sources = dict(zip(axes, read.axes, strict=True))
        return Read(read.operand, tuple(None if a is None else sources[a] for a in picked))

    return Plan(list(map(spread, plan.reads)), plan.compute)


def _whole(eqn: JaxprEqn, result: int, *operands: Array) -> Array:
    """Runs an equation unchanged, in the midst of computing rows."""
    typed = [typed_as(x, atom.aval) for x, atom in zip(operands, eqn.invars, strict=True)]
    return without_explicit_axes(_jaxprs.bind(eqn, typed)[result])


def _derivative(eqn: JaxprEqn, result: int, moving: Sequence[int]) -> _jaxprs.Program | None:
    """Traces a custom call's result and its tangent, from the operands and the tangents of `moving`.

    Returns `None` if there is no such function, as for a `custom_vjp` that clips its gradient.
    """

    def call(operands: Sequence[Array], *moved: Array) -> Array:
        changed = dict(zip(moving, moved, strict=True))
        return _jaxprs.bind(eqn, [changed.get(i, x) for i, x in enumerate(operands)])[result]

    def vjp(operands: Sequence[Array]) -> tuple[Array, Callable[[Array], tuple[Array, ...]]]:
        return jax.vjp(functools.partial(call, operands), *(operands[i] for i in moving))

    def jvp(operands: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        if eqn.primitive.name == "custom_jvp_call":
            primals = [operands[i] for i in moving]
            return jax.jvp(functools.partial(call, operands), primals, list(tangents))
        value, pull_back = vjp(operands)
        return value, jax.vjp(pull_back, jnp.zeros_like(value))[1](tuple(tangents))[0]

    operands = [x.aval for x in eqn.invars]
    try:
        if eqn.primitive.name == "custom_vjp_call":
            backward = jax.make_jaxpr(lambda x, g: vjp(x)[1](g))(operands, eqn.outvars[result].aval)
            kinds = _linearity(backward, [*["other"] * len(operands), "linear"])
            if len(eqn.outvars) > 1 or backward.effects or not {*kinds} <= {"linear", "zero"}:
                return None
        return jax.make_jaxpr(jvp)(operands, [operands[i] for i in moving])
    except (
        Exception
    ):  # A rule is the user's code, and may refuse operands that the loss holds fixed.
        return None


# These are linear in all their floating-point operands together.
_LINEAR = _jaxprs.ALIASES.union(
    _jaxprs.JOINS,
    _jaxprs.SPLITS,
    {"add", "add_any", "sub", "neg", "select_n", "copy", "convert_element_type"},
    {"broadcast_in_dim", "transpose", "slice", "pad", "rev", "reduce_sum"},
) - {"stop_gradient"}


def _linearity(program: _jaxprs.Program, args: Sequence[str]) -> list[str]:
    """Says how each output of a backward rule depends on the cotangent.

    A table's rule sees the sum of a repeated row's cotangents, and zeros for the other rows. Only a
    linear rule gives the same when it is applied to each looked-up row alone.

    Args:
        program: The rule.
        args: For each argument, "linear", "zero", "other" if it does not depend on the cotangent, or
            "nonlinear".

    Returns:
        One of those words for each output.
    """

    def kind(x: Any) -> str:
        if isinstance(x, str):
            return x
        return "zero" if not isinstance(x, Array) and np.ndim(x) == 0 and x == 0 else "other"

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[str]:
        name, kinds = eqn.primitive.name, list(map(kind, operands))
        if name in _jaxprs.PLAIN_CALLS | {"jit"}:
            return _linearity(_jaxprs.body_of(eqn), kinds)
        terms = set(kinds[name == "select_n" :])
        if name in _LINEAR and terms == {"zero"} and "nonlinear" not in kinds:
            found = "zero"
        elif {*kinds} <= {"zero", "other"}:
            found = "other"
        elif "nonlinear" in kinds or not all(map(_is_inexact, eqn.outvars)):
            found = "nonlinear"
        else:
            scales = name in ("mul", "dot_general") or (name == "div" and kinds[0] == "linear")
            adds = name in _LINEAR and terms <= {"linear", "zero"}
            found = "linear" if adds or (scales and kinds.count("linear") == 1) else "nonlinear"
        return [found] * len(eqn.outvars)

    return list(map(kind, _jaxprs.interpret(program, args, step)))


def _is_inexact(atom: _jaxprs.Atom) -> bool:
    return jnp.issubdtype(_jaxprs.dtype_of(atom), jnp.inexact)

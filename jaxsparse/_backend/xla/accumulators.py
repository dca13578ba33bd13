"""Updating a rule's sums and moving averages inside their scatters.

XLA cannot read a table's rows and write them back in one kernel, so gather, rule and scatter store
a row for each id and each table of state. But most state is `decay * old + increment`, which a
scatter's combiner can compute. The rest of the rule then gathers the new rows, inside the scatter
that writes the parameter. Such state is found in the rule's jaxpr, so that rules need not say.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from ... import _jaxprs
from ..._compat import is_traced
from ..entries import Entries
from ..job import Job, Result
from . import reference as xla


class _Unread(NamedTuple):
    """Stands for `decay` times the old rows of a table of state."""

    slot: int
    decay: Array | np.ndarray | None = None


def apply_rule(job: Job) -> Result:
    """As `xla.apply_rule`."""
    grad, state = job.grad, list(job.state)
    param, old = xla.read_operands(job)
    step = job.step.with_constants()
    program = jax.make_jaxpr(lambda old: step(grad.values, param, old))(old)
    jaxpr = _jaxprs.opened(program)
    unread = [
        old[slot].shape == grad.values.shape and _accumulates(jaxpr, x, jaxpr.outvars[1 + slot])
        for slot, x in enumerate(jaxpr.invars)
    ]

    def run(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        lazy = [x for x in inputs if isinstance(x, _Unread)]
        if not lazy:
            return _jaxprs.bind(eqn, inputs)
        (slot, decay), other = lazy[0], next(x for x in inputs if x is not lazy[0])
        if eqn.primitive.name == "mul":
            return [_Unread(slot, other)]
        state[slot] = _accumulate(state[slot], grad, decay, other)
        return [xla.read_rows(state[slot], grad.ids, grad.table_rows, grad.row_shape)]

    operands = [_Unread(slot) if unread[slot] else x for slot, x in enumerate(old)]
    update, *new = _jaxprs.interpret(program, operands, run)
    for slot, rows in enumerate(new):
        if not unread[slot]:
            state[slot] = xla.scatter(state[slot], grad, rows, add=False)
    return Result(dataclasses.replace(grad, values=update), tuple(state))


def _accumulates(jaxpr: Jaxpr, old: _jaxprs.Atom, new: _jaxprs.Atom) -> bool:
    """Whether `new` is `decay * old + increment`, for a scalar decay, and nothing else reads `old`."""
    for name, shape in (("mul", ()), ("add", _jaxprs.shape_of(old))):
        uses = [
            (e, e.invars[i - 1]) for e in jaxpr.eqns for i, x in enumerate(e.invars) if x is old
        ]
        if len(uses) != 1 or any(x is old for x in jaxpr.outvars):
            return False
        eqn, other = uses[0]
        if eqn.primitive.name == name and _jaxprs.shape_of(other) == shape:
            if name == "add":
                return eqn.outvars[0] is new
            old = eqn.outvars[0]
    return False


def _accumulate(
    table: Array, entries: Entries, decay: Array | np.ndarray | None, increments: Array
) -> Array:
    if decay is None:
        return xla.scatter(table, entries, increments, add=True)
    rows = xla.distinct_rows(entries)
    matrix = table.reshape(entries.table_rows, *entries.row_shape)
    options: dict[str, Any] = {"indices_are_sorted": True, "unique_indices": True}
    if is_traced(decay):  # A combiner can hold only constants, so this takes a second launch.
        scaled = matrix.at[rows].multiply(decay, mode="drop", **options)
        return xla.scatter(scaled.reshape(table.shape), entries, increments, add=True)
    factor, scalar = np.asarray(decay)[()], jax.ShapeDtypeStruct((), table.dtype)
    combiner = jax.make_jaxpr(lambda old, increment: increment + factor * old)(scalar, scalar)
    # No public function takes a combiner, and the primitive's parameters change between releases.
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, matrix.ndim)), (0,), (0,))
    operands = matrix, rows[:, None], increments
    write = functools.partial(lax.scatter, dimension_numbers=numbers, mode="drop", **options)
    plain = jax.make_jaxpr(write)(*operands)
    params = plain.eqns[-1].params | {"update_jaxpr": _jaxprs.opened(combiner), "update_consts": ()}
    return lax.scatter_p.bind(*operands, **params).reshape(table.shape)

"""Updates a rule's sums and moving averages inside their scatters, for the GPU back end.

XLA cannot read a table's rows and write them back in one kernel. So a plain gather, rule and scatter
materialize a row for each id and each state array. But most state has the form
`decay * old + increment`, which the combiner of a scatter can compute in place. The rest of the rule
then gathers the new rows, and XLA fuses that gather into the scatter that writes the parameter.

State of this form is recognized in the rule's jaxpr, so that a rule does not have to declare it.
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
from . import reference


class _Unread(NamedTuple):
    """Stands for `decay` times the old rows of a state array, which have not been gathered."""

    slot: int
    decay: Array | np.ndarray | None = None


def apply_rule(job: Job) -> Result:
    """Computes what `reference.apply_rule` does, without gathering the state that only accumulates."""
    grad, state = job.grad, list(job.state)
    param, old = reference.read_operands(job)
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
        return [reference.read_rows(state[slot], grad.ids, grad.table_rows, grad.row_shape)]

    operands = [_Unread(slot) if unread[slot] else x for slot, x in enumerate(old)]
    update, *new = _jaxprs.interpret(program, operands, run)
    for slot, rows in enumerate(new):
        if not unread[slot]:
            state[slot] = reference.scatter(state[slot], grad, rows, add=False)
    return Result(dataclasses.replace(grad, values=update), tuple(state))


def _accumulates(jaxpr: Jaxpr, old: _jaxprs.Atom, new: _jaxprs.Atom) -> bool:
    """Says whether `new` is `decay * old + increment`, with a scalar decay and no other use of `old`."""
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
    """Sets the touched rows of `table` to `decay * row + increment`. No decay counts as one."""
    if decay is None:
        return reference.scatter(table, entries, increments, add=True)
    rows = reference.distinct_rows(entries)
    matrix = table.reshape(entries.table_rows, *entries.row_shape)
    options: dict[str, Any] = {"indices_are_sorted": True, "unique_indices": True}
    if is_traced(decay):  # A combiner can hold only constants, so this takes a second launch.
        scaled = matrix.at[rows].multiply(decay, mode="drop", **options)
        return reference.scatter(scaled.reshape(table.shape), entries, increments, add=True)
    factor, scalar = np.asarray(decay)[()], jax.ShapeDtypeStruct((), table.dtype)
    combiner = jax.make_jaxpr(lambda old, increment: increment + factor * old)(scalar, scalar)
    # No public function takes a combiner, and the primitive's parameters change between releases.
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, matrix.ndim)), (0,), (0,))
    operands = matrix, rows[:, None], increments
    write = functools.partial(lax.scatter, dimension_numbers=numbers, mode="drop", **options)
    plain = jax.make_jaxpr(write)(*operands)
    params = plain.eqns[-1].params | {"update_jaxpr": _jaxprs.opened(combiner), "update_consts": ()}
    return lax.scatter_p.bind(*operands, **params).reshape(table.shape)

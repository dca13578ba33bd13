"""Runs the pooled lookups of many tables in one call to the back end.

A model looks its tables up one by one, and each call would wake the threads anew. Here the gradient's
jaxpr is reordered so that lookups which do not depend on each other stand together, and they are then
dispatched as one list of tasks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .. import _backend, _jaxprs
from .._backend import Bags
from .._compat import BACKEND_CALL, operands_of_custom_vmap, varying_axes
from .._jaxprs import dtype_of

_FEWEST = 4  # Fewer lookups gain less than their consumers may lose by reading strided sums.


class _Call(NamedTuple):
    """Holds a pooled lookup whose leaves are atoms of a jaxpr, and the variable of its sums."""

    task: Bags
    sums: Var


def evaluate_with_batched_lookups(jaxpr: Jaxpr, consts: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr that has no arguments and no dead code, with as few lookup calls as it allows.

    Args:
        jaxpr: The program.
        consts: The values of its constants.

    Returns:
        The value of each output.
    """
    calls = {id(eqn): call for eqn in jaxpr.eqns if (call := _find(eqn))}
    if len(calls) < _FEWEST or jaxpr.effects or not _backend.runs_on_kernels():
        return jax.core.eval_jaxpr(jaxpr, consts)
    values: dict[Var, Any] = dict(zip(jaxpr.constvars, consts, strict=True))

    def read(atom: _jaxprs.Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    sums = {id(call.sums) for call in calls.values()}
    before_cast = {
        id(eqn.outvars[0]): eqn.invars[0]
        for eqn in jaxpr.eqns
        if eqn.primitive.name == "convert_element_type" and id(eqn.invars[0]) in sums
    }

    def run(eqn: JaxprEqn) -> None:
        uncast = [before_cast[id(x)] for x in eqn.invars if id(x) in before_cast]
        is_uniform = len(uncast) == len(eqn.invars) and len(set(map(dtype_of, uncast))) == 1
        if eqn.primitive.name in _jaxprs.JOINS and is_uniform:
            # XLA drops the join of sums that lie side by side, but not if each was cast to half.
            results = [
                _jaxprs.bind(eqn, list(map(read, uncast)))[0].astype(dtype_of(eqn.outvars[0]))
            ]
        else:
            results = _jaxprs.bind(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))

    for stage in _stages(jaxpr, calls):
        lookups = [eqn for eqn in stage if id(eqn) in calls]
        # A lookup's own equation still runs, for the residuals that the backward pass needs from it.
        # Its sums are replaced below, which makes its own kernel call dead code.
        for eqn in (*(eqn for eqn in stage if id(eqn) not in calls), *lookups):
            run(eqn)
        found = [calls[id(eqn)] for eqn in lookups]
        tasks = [jax.tree.map(read, call.task) for call in found]
        # Inside shard_map, the results of one call all vary over the same axes.
        vary_alike = len({varying_axes(values[call.sums]) for call in found}) == 1
        if len(tasks) >= _FEWEST and vary_alike and not _backend.mesh_of(tasks):
            values.update(zip((call.sums for call in found), _backend.run_all(tasks), strict=True))
    return list(map(read, jaxpr.outvars))


def _stages(jaxpr: Jaxpr, calls: dict[int, _Call]) -> list[list[JaxprEqn]]:
    """Groups the equations by the length of the longest chain of lookups that each depends on."""
    ready: dict[int, int] = {}
    stages: list[list[JaxprEqn]] = []
    for eqn in jaxpr.eqns:
        stage = max((ready.get(id(atom), 0) for atom in eqn.invars), default=0)
        if stage == len(stages):
            stages.append([])
        stages[stage].append(eqn)
        ready.update(dict.fromkeys(map(id, eqn.outvars), stage + (id(eqn) in calls)))
    return stages


def _find(eqn: JaxprEqn, within: str = "") -> _Call | None:
    """Returns the pooled lookup that a call passes its own operands to, if it returns the sums.

    The dispatcher wraps a task in a jit, which `grad` may have inlined, then in a `custom_jvp`, and
    last in a `custom_vmap`. Any other nesting is the user's, whose own rules must not be bypassed.

    Args:
        eqn: Any equation.
        within: The primitive of the call whose body holds `eqn`, if any.
    """
    name = eqn.primitive.name
    if within == "custom_jvp_call":
        match name == "custom_vmap_call" and operands_of_custom_vmap(eqn):
            case ([Bags() as task],):
                return _Call(task, eqn.outvars[0])
        return None
    if name != "custom_jvp_call" and (name != "jit" or eqn.params["name"] != BACKEND_CALL):
        return None
    body = _jaxprs.opened(_jaxprs.body_of(eqn))
    inner = next(filter(None, (_find(x, name) for x in body.eqns)), None)
    # An operand that is also passed through as a result must map to the operand, so those come last.
    pairs = zip((*body.outvars, *body.invars), (*eqn.outvars, *eqn.invars), strict=True)
    outer = {id(inside): outside for inside, outside in pairs}
    if inner is None or not all(id(atom) in outer for atom in jax.tree.leaves(inner)):
        return None
    return jax.tree.map(lambda atom: outer[id(atom)], inner)

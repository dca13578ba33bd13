"""Sparing `tx.update` and `apply_updates` a large update that nothing else reads.

An update has a slot for each id. A large one leaves the cache between the two calls, and above 32 MB
glibc maps it afresh in every step, which can double the step's time. On a mesh, any update has to be
sent to every device. But `tx.update` has to return before anyone knows what becomes of the update. So it
also offers the new parameters, and a primitive decides while JAX drops dead code: if they are all wanted
and no update is, one pass writes them.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import JaxprEqn, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir, partial_eval

from .. import _jaxprs
from .._compat import holder_of_jaxprs, is_traced
from .._jaxprs import Program
from .._types import Tree
from .job import Job, Result
from .mesh import mesh_of
from .sharding import operations as sharded

# Below this the second call costs too little to repay tracing the step twice.
LARGE_BYTES = 4 << 20


class Offer(NamedTuple):
    """A parameter with an update added."""

    old: Array
    new: Array
    trace: object

    def fits(self, param: Array) -> bool:
        """In another trace, such as a cond's branch, the old table may have to stay as it is."""
        return param is self.old and self.trace == get_opaque_trace_state()


def step_and_offer(
    jobs: Sequence[Job], params: Sequence[Array | None]
) -> list[tuple[Result, Offer | None]]:
    """`step`, for jobs that output their updates, with an offer for each if the updates are costly."""
    sizes = (j.grad.slots * math.prod(j.grad.row_shape) * j.dtype.itemsize for j in jobs)
    tables = [x for x in params if x is not None and is_traced(x)]
    costly = sum(sizes) >= LARGE_BYTES or mesh_of(tables) is not None
    if not costly or len(tables) < len(jobs) or jax.sharding.get_abstract_mesh().manual_axes:
        return [(result, None) for result in sharded.step(jobs)]
    # New functions, since a cached trace may be of another back end. jit keeps any constants inside.
    two_passes, one_pass = (jax.jit(functools.partial(f)) for f in (_two_passes, _one_pass))
    jaxpr, shapes = jax.make_jaxpr(two_passes, return_shape=True)(list(jobs), tables)
    fused = jax.make_jaxpr(one_pass)(list(jobs), tables)
    leaves = _step_or_fuse.bind(
        *jax.tree.leaves((jobs, tables)), jaxpr=_jaxprs.opened(jaxpr), fused=_Hidden(fused)
    )
    updates, moved, states = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    trace = get_opaque_trace_state()
    return [
        (Result(update, state), Offer(old, new, trace))
        for update, state, old, new in zip(updates, states, tables, moved, strict=True)
    ]


def _two_passes(jobs: list[Job], tables: list[Array]) -> tuple[object, ...]:
    results = sharded.step(jobs)
    moved, _ = _one_pass([Job(result.update) for result in results], tables)
    return [result.update for result in results], moved, [result.state for result in results]


def _one_pass(jobs: list[Job], tables: list[Array]) -> tuple[object, ...]:
    pairs = zip(jobs, tables, strict=True)
    results = sharded.step([dataclasses.replace(j, param=x, output="add") for j, x in pairs])
    return [result.param for result in results], [result.state for result in results]


@dataclasses.dataclass(frozen=True, eq=False)
class _Hidden:
    """Keeps a second jaxpr from code that walks an equation's programs."""

    program: Program


def _run(*leaves: Array, jaxpr: Program, fused: _Hidden | None) -> list[Array]:
    return _jaxprs.interpret(jaxpr, leaves)


def _drop_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn: JaxprEqn = rest[-1]  # JAX 0.12 first says which refs are live, and a step has none.
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, wanted = eqn.params["jaxpr"], used
    if eqn.params["fused"]:
        fused = _jaxprs.opened(eqn.params["fused"].program)
        updates = len(used) - len(fused.outvars)  # Two leaves for each table come first.
        if not any(used[:updates]) and all(used[updates:][: updates // 2]):
            jaxpr, wanted = fused, used[updates:]
    live, inputs = partial_eval.dce_jaxpr(jaxpr, wanted)
    return inputs, eqn.replace(
        invars=[x for x, kept in zip(eqn.invars, inputs, strict=True) if kept],
        outvars=[x for x, kept in zip(eqn.outvars, used, strict=True) if kept],
        params={"jaxpr": live, "fused": None},
    )


def _derivative(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Tree:
    moving = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run, **params), list(primals), moving)


def _batch(_: object, leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Tree:
    if all(axis is None for axis in axes):
        results = _step_or_fuse.bind(*leaves, **params)
        return results, [None] * len(results)
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*leaves)
    return results, [0] * len(results)


_step_or_fuse = holder_of_jaxprs("jaxsparse_step_or_fuse")
_step_or_fuse.def_impl(_run)
_step_or_fuse.def_abstract_eval(lambda *_, jaxpr, fused: [x.aval for x in jaxpr.outvars])
mlir.register_lowering(_step_or_fuse, mlir.lower_fun(_run))
partial_eval.dce_rules[_step_or_fuse] = _drop_dead_code
ad.primitive_jvps[_step_or_fuse] = _derivative
batching.fancy_primitive_batchers[_step_or_fuse] = _batch

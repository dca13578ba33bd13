"""Fuses `tx.update` and `apply_updates` into one pass when nothing else reads the update.

optax takes a step in two calls: `tx.update` returns an update, and `apply_updates` adds it to the
parameters. A sparse update is a buffer with a row for each id of the batch. A large one falls out
of the cache between the two calls, and above 32 MB glibc maps fresh memory for it in every step,
which can double the step's time. On a mesh, any update has to be sent to every device. One kernel
call that steps each row and writes it straight into the table has none of these costs.

The difficulty is that `tx.update` must return before anyone knows what becomes of its update. The
caller may scale it, or log its norm. So the choice is put off, in three stages.

1. `step_with_fused_results` traces the step twice, as two passes and as one, and binds a primitive
   that holds both programs. The primitive returns the updates, the new parameters and the new state.
2. Each update carries its table's new parameters along, as a `FusedResult`. When
   `apply_updates` adds the update to that same table, it returns those parameters and reads no update.
   Scaling or otherwise changing an update makes a new `SparseRows`, which carries no such result.
3. When JAX removes dead code, it tells the primitive which of its results are used. If all the new
   parameters are and no update is, the primitive keeps the one-pass program. Otherwise it keeps the
   two-pass program, less whatever is unused.

Both programs compute the same numbers, so a missed chance to fuse costs only time. Only one of them
ever runs. If both did, both would write the state, and XLA would have to copy the whole of it.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from .sharding import operations

# Below this size, and off a mesh, a step is fused only under `request_fusing`. The saving would not
# repay tracing the step twice.
LARGE_BYTES = 4 << 20


class FusedResult(NamedTuple):
    """Holds a table with an update already added, and the conditions under which that sum is valid.

    Attributes:
        old: The table that the optimizer was given.
        new: That table plus the update.
        seed: The seed with which the sum was rounded stochastically, or None for the nearest value.
        trace: Identifies the JAX trace in which the sum was made.
        ids: The rows that were written, as the gradient listed them. Reading these, unlike reading
            the update's own ids, does not keep the step from being fused.
    """

    old: Array
    new: Array
    seed: Array | None
    trace: object
    ids: Array

    def stands_for(self, table: Array, seed: Array | None) -> bool:
        """Says whether `new` may be used as the sum of `table` and the update, rounded with `seed`.

        It may not inside another trace, such as one branch of a `cond`. The other branch may need
        the old table, and XLA would then copy the table to keep both.
        """
        return table is self.old and seed is self.seed and self.trace == get_opaque_trace_state()


class _Request(NamedTuple):
    seeds: dict[int, Array | None]  # Keyed by the `id` of each parameter.
    trace: object


# optax's wrappers are closures that forward only their own arguments, so a context variable is the
# only way for `jaxsparse.apply_gradients` to reach this package's optimizers inside them.
_request: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("request", default=None)


@contextlib.contextmanager
def request_fusing(params: Iterable[Array], seeds: Iterable[Array | None]) -> Iterator[None]:
    """Makes the steps that are traced in this block prepare fused results, however small they are.

    The request holds only in the current trace. A jitted function that is traced inside the block is
    cached for later calls, so it must not capture these seeds.

    Args:
        params: The parameters to which the caller is going to add the updates.
        seeds: For each parameter, the seed with which the caller will round the sum, or None.
    """
    by_id = dict(zip(map(id, params), seeds, strict=True))
    token = _request.set(_Request(by_id, get_opaque_trace_state()))
    try:
        yield
    finally:
        _request.reset(token)


def step_with_fused_results(
    jobs: Sequence[Job], params: Sequence[Array | None]
) -> list[tuple[Result, FusedResult | None]]:
    """Runs jobs that return their updates, and prepares to fuse them where that is worthwhile.

    Args:
        jobs: One optimizer step for each table, each with `output="update"`.
        params: Each job's table, or None if the optimizer was not given the parameters.

    Returns:
        For each job, its result and its fused result. The latter is None if fusing is not prepared.
    """
    tables = [table for table in params if table is not None]
    seeds = _seeds_if_fusing(jobs, tables) if jobs and len(tables) == len(jobs) else None
    if seeds is None:
        return [(result, None) for result in operations.step(jobs)]
    operands = list(jobs), tables, seeds
    updates, new_tables, states = step_or_fuse(_two_passes, _one_pass, *operands)
    trace = get_opaque_trace_state()
    return [
        (Result(update, state), FusedResult(old, new, seed, trace, job.grad.ids))
        for job, update, state, old, new, seed in zip(
            jobs, updates, states, tables, new_tables, seeds, strict=True
        )
    ]


def step_or_fuse(
    two_passes: Callable[..., Tree], one_pass: Callable[..., Tree], *operands: Tree
) -> Tree:
    """Traces two programs for one step, and leaves the choice between them to `_drop_dead_code`.

    Args:
        two_passes: Returns a list of updates as summed entries, a list of the new tables, and then
            anything else.
        one_pass: Returns the same leaves, without those of the updates.
        *operands: The arguments of both functions, which must close over no tracer.

    Returns:
        The results of `two_passes`.
    """
    # The primitive holds a jaxpr without constants, and jit keeps any constants in an inner one. jit
    # gets new function objects, or it would reuse a trace after JAXSPARSE_CPU_BACKEND has changed.
    two_passes, one_pass = (jax.jit(functools.partial(f)) for f in (two_passes, one_pass))
    unfused, shapes = jax.make_jaxpr(two_passes, return_shape=True)(*operands)
    fused = jax.make_jaxpr(one_pass)(*operands)
    leaves = _step_or_fuse.bind(
        *jax.tree.leaves(operands), jaxpr=_jaxprs.opened(unfused), fused=_Hidden(fused)
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def requested_seeds(tables: Sequence[Array]) -> list[Array | None]:
    """Returns the seed that `request_fusing` has given for each table in this trace, or else None."""
    request = _current_request()
    return [request.seeds.get(id(table)) if request else None for table in tables]


def _current_request() -> _Request | None:
    request = _request.get()
    return request if request and request.trace == get_opaque_trace_state() else None


def _seeds_if_fusing(jobs: Sequence[Job], tables: list[Array]) -> list[Array | None] | None:
    """Returns each table's rounding seed if fusing is requested or worthwhile, and otherwise None."""
    if _current_request():
        return requested_seeds(tables)
    if not all(map(is_traced, tables)) or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    size = sum(j.grad.capacity * math.prod(j.grad.row_shape) * j.dtype.itemsize for j in jobs)
    return [None] * len(jobs) if size >= LARGE_BYTES or mesh_of(tables) else None


def _two_passes(jobs: list[Job], tables: list[Array], seeds: list[Array | None]) -> Tree:
    """Returns the updates, the new tables and the new state, computing the updates first."""
    results = operations.step(jobs)
    # A job without a rule adds its input to the table.
    new_tables, _ = _one_pass([Job(result.update) for result in results], tables, seeds)
    return [result.update for result in results], new_tables, [result.state for result in results]


def _one_pass(jobs: list[Job], tables: list[Array], seeds: list[Array | None]) -> Tree:
    """Returns the new tables and the new state, without materializing the updates."""
    results = operations.step(
        [
            dataclasses.replace(job, param=table, output="add", seed=seed)
            for job, table, seed in zip(jobs, tables, seeds, strict=True)
        ]
    )
    return [result.param for result in results], [result.state for result in results]


@dataclasses.dataclass(frozen=True, eq=False)
class _Hidden:
    """Hides the one-pass program from code that walks the jaxprs among an equation's parameters.

    Such code would take the two programs for two steps that both run.
    """

    program: Program


def _run(*leaves: Array, jaxpr: Program, fused: _Hidden | None) -> list[Array]:
    return _jaxprs.interpret(jaxpr, leaves)


def _drop_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Chooses between the two programs, given which results are used. The choice is final."""
    eqn: JaxprEqn = rest[-1]  # JAX 0.12 passes the liveness of refs first. A step has no refs.
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, wanted = eqn.params["jaxpr"], used
    if eqn.params["fused"]:
        fused = _jaxprs.opened(eqn.params["fused"].program)
        # The results are the ids and values of each update, then the new tables, then all else.
        update_leaves = len(used) - len(fused.outvars)
        updates_used, rest_used = used[:update_leaves], used[update_leaves:]
        table_count = update_leaves // 2
        if not any(updates_used) and all(rest_used[:table_count]):
            jaxpr, wanted = fused, rest_used
    live, inputs = partial_eval.dce_jaxpr(jaxpr, wanted)
    return inputs, eqn.replace(
        invars=[x for x, kept in zip(eqn.invars, inputs, strict=True) if kept],
        outvars=[x for x, kept in zip(eqn.outvars, used, strict=True) if kept],
        params={"jaxpr": live, "fused": None},
    )


def _derivative(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Tree:
    dense_tangents = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_run, **params), list(primals), dense_tangents)


def _batch(_: object, leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Tree:
    if all(axis is None for axis in axes):
        results = _step_or_fuse.bind(*leaves, **params)
        return results, [None] * len(results)
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*leaves)
    return results, [0] * len(results)


# `jaxpr` is the program that runs. `fused` is the one-pass program, or None once the choice is made.
_step_or_fuse = holder_of_jaxprs(_jaxprs.STEP_OR_FUSE)
_step_or_fuse.def_impl(_run)
_step_or_fuse.def_abstract_eval(lambda *_, jaxpr, fused: [x.aval for x in jaxpr.outvars])
mlir.register_lowering(_step_or_fuse, mlir.lower_fun(_run))
partial_eval.dce_rules[_step_or_fuse] = _drop_dead_code
ad.primitive_jvps[_step_or_fuse] = _derivative
batching.fancy_primitive_batchers[_step_or_fuse] = _batch

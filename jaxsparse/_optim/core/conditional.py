"""Runs an optimizer only if a traced condition holds, at no cost when it does not.

Under a plain `lax.cond`, both branches must return updates of one shape. The branch that skips the
step would fill a buffer of rows with zeros, and the other could not be fused with `apply_updates`,
which comes after the `cond`. So the step is traced once, and two programs are built from it, between
which `_backend/fusing.py` chooses. In one the `cond` returns the updates. In the other it returns
the tables, which it has either stepped in place or left alone.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import ad, partial_eval

from ... import _backend, _jaxprs
from ..._backend import Entries, FusedResult, Job
from ..._compat import is_traced
from ..._rows import SparseRows, is_sparse
from ..._rows.bcoo import stored
from ..._types import Params, State, Tree, TreeDef, Updates
from .trees import Gradients, is_leaf, shape_of


class _Results(NamedTuple):
    """Holds what a step returns, in the order that `_backend.step_or_fuse` expects.

    Attributes:
        rows: The sparse updates, as summed entries.
        tables: Each table with its update added. The list is empty if fusing is not prepared.
        written: For each of `tables`, the ids of the rows that changed, which may repeat.
        others: The leaves of the dense updates.
        state: The new state.
    """

    rows: list[Entries]
    tables: list[Array]
    written: list[Array]
    others: list[Array]
    state: State


def update_if(
    condition: Array,
    update: Callable[[], tuple[Updates, State]],
    state: State,
    params: Params,
    wrapper: str,
) -> tuple[Updates, State]:
    """Returns `update()` if `condition` is true, and otherwise empty updates and `state`.

    Args:
        condition: A boolean scalar.
        update: Calls an optimizer's `update`.
        state: The state that `update` starts from.
        params: The parameters that `update` is given, or `None`.
        wrapper: The caller's public name, for errors.

    Returns:
        The updates and the state. Empty updates touch no row of a table, and are zero elsewhere.

    Raises:
        ValueError: If `update` changes the state's tree or shapes.
    """
    step = _TracedStep(update, params)
    state = _typed_like(step.shapes.state, state, wrapper)
    seeds = _backend.requested_seeds(step.tables)
    operands = condition, step.program.consts, state, step.tables, seeds
    # The primitive that holds the two programs declares no effects, such as those of a debug print.
    if not step.tables or step.program.effects:
        results = step.updates_if(*operands[:3])
        return step.as_updates(results, [None] * len(results.rows)), results.state
    results = _backend.step_or_fuse(step.two_passes, step.one_pass, *operands)
    parts = zip(step.tables, results.tables, seeds, results.written, strict=True)
    trace = get_opaque_trace_state()
    fused = [FusedResult(old, new, seed, trace, ids) for old, new, seed, ids in parts]
    return step.as_updates(results, fused), results.state


class _TracedStep:
    """Traces an optimizer's step, and builds the programs that take the step under a condition.

    Attributes:
        program: The step, which has no arguments. All that it reads is among its constants.
        shapes: The shapes of the program's results.
        tables: The parameter of each sparse update. The list is empty if fusing is not prepared.
    """

    def __init__(self, update: Callable[[], tuple[Updates, State]], params: Params) -> None:
        self.tables: list[Array] = []
        self._structure: TreeDef
        weights = list(map(stored, jax.tree.leaves(params, is_leaf=is_leaf)))
        seeds, fuses = _backend.requested_seeds(weights), is_traced(weights)

        def step() -> _Results:
            with _backend.request_fusing(weights, seeds) if fuses else contextlib.nullcontext():
                updates, state = update()
            leaves, self._structure = jax.tree.flatten(updates, is_leaf=is_sparse)
            self._kinds = [(x.shape, x._finished_by) if is_sparse(x) else None for x in leaves]
            sparse, others = (
                list(filter(is_sparse, leaves)),
                [x for x in leaves if not is_sparse(x)],
            )
            if not (fuses and sparse):
                return _Results([x._entries() for x in sparse], [], [], others, state)
            changes = Gradients(updates)
            pairs = zip(changes.leaves, changes.align(params, "parameter"), strict=True)
            self.tables = [table for change, table in pairs if is_sparse(change)]
            seed_of = dict(zip(map(id, weights), seeds, strict=True))
            added = [_added(x, t, seed_of[id(t)]) for x, t in zip(sparse, self.tables, strict=True)]
            written = [(x._fused or x._cheapest_entries()).ids for x in sparse]
            return _Results(list(map(_summed, sparse)), added, written, others, state)

        self.program, self.shapes = jax.make_jaxpr(step, return_shape=True)()

    def updates_if(self, condition: Array, consts: list[Array], state: State) -> _Results:
        """Returns the updates and the state, without the tables."""

        return lax.cond(
            condition,
            lambda: self._run(consts, self.shapes._replace(tables=[])),
            lambda: self._skipped(state),
        )

    def two_passes(
        self, condition: Array, consts: list[Array], state: State, tables: list[Array], seeds: Tree
    ) -> _Results:
        """Returns all the results, computing the updates first."""
        results = self.updates_if(condition, consts, state)
        jobs = [
            Job(rows, param=table, output="add", seed=seed)
            for rows, table, seed in zip(results.rows, tables, seeds, strict=True)
        ]
        return results._replace(tables=[result.param for result in _backend.step(jobs)])

    def one_pass(
        self, condition: Array, consts: list[Array], state: State, tables: list[Array], _: Tree
    ) -> _Results:
        """Returns all the results but the sparse updates, which are never materialized."""
        # XLA works in place only if the branch that writes is the one for a true condition.
        return lax.cond(
            condition,
            lambda: self._run(consts, self.shapes._replace(rows=[])),
            lambda: self._skipped(state)._replace(rows=[], tables=tables),
        )

    def as_updates(self, results: _Results, fused: Sequence[FusedResult | None]) -> Updates:
        """Builds the tree of updates that the optimizer returned."""
        sparse, dense = zip(results.rows, fused, strict=True), iter(results.others)

        def rebuilt(shape: tuple[int, ...], finished_by: str | None) -> SparseRows:
            update = SparseRows._from_step(*next(sparse), shape)
            update._finished_by = finished_by
            return update

        return self._structure.unflatten(rebuilt(*x) if x else next(dense) for x in self._kinds)

    def _run(self, consts: list[Array], wanted: _Results) -> _Results:
        """Evaluates the part of the program that computes the fields which `wanted` has kept."""
        fields = zip(wanted, self.shapes, strict=True)
        used = [kept is field for kept, field in fields for _ in jax.tree.leaves(field)]
        live, _ = partial_eval.dce_jaxpr(_jaxprs.opened(self.program), used, instantiate=True)
        return jax.tree.unflatten(jax.tree.structure(wanted), jax.core.eval_jaxpr(live, consts))

    def _skipped(self, state: State) -> _Results:
        """Returns the results of a skipped step but for the tables, typed and sharded as the step's."""
        avals = jax.tree.unflatten(jax.tree.structure(self.shapes), self.program.out_avals)
        avals = avals._replace(tables=[], state=None)
        zeros = jax.tree.map(lambda aval: ad.instantiate_zeros(ad.Zero(aval)), avals)
        rows = [dataclasses.replace(x, ids=x.ids + x.table_rows) for x in zeros.rows]
        return _Results(rows, [], [ids - 1 for ids in zeros.written], zeros.others, state)


def _added(update: SparseRows, table: Array, seed: Array | None) -> Array:
    """Returns `table + update`, in one pass with the step if the optimizer has prepared that."""
    if (fused := update._already_added_to(table, seed)) is not None:
        return fused
    job = Job(update._cheapest_entries(), param=jnp.asarray(table), output="add", seed=seed)
    return _backend.step([job])[0].param


def _summed(update: SparseRows) -> Entries:
    """Returns summed entries, without the pass that clears their padding if that can be avoided."""
    entries = update._cheapest_entries()
    return entries if entries.summed else update._entries()


def _typed_like(new: State, old: State, wrapper: str) -> State:
    """Casts `old` to the dtypes of `new`, since a step widens state that was saved in half precision."""
    before, after = (
        {path: shape_of(x) for path, x in jax.tree.leaves_with_path(tree)} for tree in (old, new)
    )
    if changed := sorted(jax.tree_util.keystr(path) for path, _ in before.items() ^ after.items()):
        raise ValueError(
            f"The optimizer inside {wrapper} changes the layout of its state at {changed[0]}, which a "
            "skipped step cannot do. If that is freeze_rows with other frozen rows, put freeze_rows "
            f"outside {wrapper}. Otherwise start from a state that already has the new layout."
        )
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), old, new)

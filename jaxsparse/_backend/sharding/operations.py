"""Runs the operations on rows, whether a table is on one device or sharded over a mesh.

A table on a mesh is worked on shard by shard, through `shard.py`, by each device's own back end.
Left to itself, XLA's partitioner would gather the whole table for a kernel call.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import AbstractMesh

from ..._compat import is_traced
from ..._types import Tree
from .. import dispatch
from ..dispatch.fallback import with_fallback_rules
from ..dispatch.lowering import read_as
from ..entries import Entries
from ..job import Bags, Job, Overwrite, Result
from ..kernels import cpu_choice
from ..mesh import mesh_of, replicated, use_mesh_of
from ..xla import reference
from . import shard
from .bags import sum_sharded_bags
from .partition import map_shards


def step(jobs: Sequence[Job]) -> list[Result]:
    """Runs jobs, with one call to the back end for all those that are not on a mesh.

    Args:
        jobs: At most one job for each table.

    Returns:
        The result of each job, in order.
    """
    if not is_traced(jobs):  # Outside jit, jax.debug_nans would inspect the padding of an update.
        jobs = [
            dataclasses.replace(j, output="cleared") if j.output == "update" else j for j in jobs
        ]
    on_mesh = list(map(_needs_shards, jobs))
    local = [
        dataclasses.replace(job, grad=jax.tree.map(replicated, job.grad))
        for job, sharded in zip(jobs, on_mesh, strict=True)
        if not sharded
    ]
    results = iter(dispatch.run_all(local))
    return [
        _jitted(_step, reference.step, (), cpu_choice())(job) if sharded else next(results)
        for job, sharded in zip(jobs, on_mesh, strict=True)
    ]


def coalesce(entries: Entries) -> Entries:
    """Sums entries by row.

    Args:
        entries: Any entries. Values in half precision are summed in float32.

    Returns:
        Summed entries whose padding holds zeros, replicated on every device.
    """
    return step([Job(entries, output="cleared")])[0].update


def write_rows(table: Array, entries: Entries) -> Array:
    """Replaces the rows of a table that some entries name.

    Args:
        table: The array to write.
        entries: Summed entries, whose values are cast to the table's dtype.

    Returns:
        The new table.
    """
    assert entries.summed
    return overwrite(Overwrite(table, entries.ids, entries.values.astype(table.dtype), True))


def add_rows(table: Array, entries: Entries) -> Array:
    """Adds entries to a table.

    Args:
        table: An array of floats.
        entries: Any entries. Those of one row are summed first, so that the row is rounded once.

    Returns:
        The new table, in its own dtype.
    """
    return step([Job(entries, param=table, output="add")])[0].param


def overwrite(task: Overwrite) -> Array:
    """Runs an `Overwrite`, and returns the new table, which is sharded as the old one is."""
    if not mesh_of(task) or not task.is_worth_a_call:
        return dispatch.run(task)
    return _jitted(_overwrite, reference.overwrite, (), cpu_choice())(task)


def read_rows(table: Array, rows: Array, table_rows: int, row_shape: tuple[int, ...]) -> Array:
    """Gathers the rows that summed entries name.

    Args:
        table: The array to read, which is viewed in the shape `(table_rows, *row_shape)`.
        rows: The ids of summed entries.
        table_rows: The number of rows in the table.
        row_shape: The shape of one row.

    Returns:
        A row for each id, replicated on every device. The rows for padding may hold anything.
    """
    if not mesh_of(table) or table.size == 0 or len(rows) == 0:
        return reference.read_rows(table, rows, table_rows, row_shape)
    return _jitted(_read, _portable_read, (table_rows, row_shape), cpu_choice())((table, rows))


def sum_bags(bags: Bags) -> Array:
    """Runs a pooled lookup, and returns the sum of each bag."""
    if not mesh_of(bags):
        return dispatch.run(bags)
    if 0 in (bags.table.size, *bags.shape) or not bags.is_worth_a_call:
        with use_mesh_of(bags):
            return reference.sum_bags(bags)
    on_shards = _jitted(sum_sharded_bags, reference.sum_bags, (), cpu_choice())
    with use_mesh_of(bags):
        return bags.with_nans(on_shards(dataclasses.replace(bags, invalid=None)))


def _needs_shards(job: Job) -> bool:
    has_tables = job.param is not None or bool(job.state)
    return has_tables and not job.grad.is_empty and mesh_of(job) is not None


@functools.cache
def _jitted(
    sharded: Callable[..., Tree], portable: Callable[..., Tree], static: tuple[object, ...], _: str
) -> Callable[[Tree], Tree]:
    """Builds the jitted function that runs an operation on a mesh.

    Args:
        sharded: The operation, as a function of the mesh, the static arguments and the operands.
        portable: The same in plain XLA and without the mesh. It supplies derivatives and batching.
        static: The static arguments.
        _: The CPU's back end, which keys the cache so that forcing another one traces again.
    """

    def call(operands: Tree) -> Tree:
        mesh = mesh_of(operands)
        assert mesh is not None
        on_shards: Callable[[Tree], Tree] = functools.partial(sharded, mesh, *static)
        plain = functools.partial(portable, *static)
        if getattr(operands, "is_lookup", False):
            # `grad`, `rows_read` and `check_step` read the jaxpr, and must find a gather there.
            opaque = functools.partial(read_as, on_shards, plain)
            on_shards = with_fallback_rules(opaque, plain, fast_primal=True)
        elif mesh.auto_axes:  # shard_map has rules of its own, but a custom partitioning has none.
            on_shards = with_fallback_rules(on_shards, plain)
        with use_mesh_of(operands):
            return on_shards(operands)

    return dispatch.jit_as_backend_call(call)


def _portable_read(count: int, row_shape: tuple[int, ...], operands: tuple[Array, Array]) -> Array:
    return reference.read_rows(*operands, count, row_shape)


def _read(
    mesh: AbstractMesh, _: int, row_shape: tuple[int, ...], operands: tuple[Array, Array]
) -> Array:
    table, rows = operands
    local = functools.partial(shard.read_rows, table.ndim - len(row_shape))
    return map_shards(local, mesh, [table], [table.ndim], [], rows)[0]


def _overwrite(mesh: AbstractMesh, task: Overwrite) -> Array:
    table, operands = task.table, (task.ids, task.values)
    local = functools.partial(shard.overwrite, table.ndim - task.values.ndim + 1, task.distinct)
    return map_shards(local, mesh, [table], [table.ndim], [0], operands)[1][0]


def _step(mesh: AbstractMesh, job: Job) -> Result:
    job, table = dataclasses.replace(job, grad=jax.tree.map(replicated, job.grad)), job.param
    if table is not None and job.output == "add":
        tables, k = [*job.state, table], table.ndim - len(job.grad.row_shape)
        sharded_dims = _shardable_dims(job, tables)
        local, operands = (
            functools.partial(shard.step_and_add, k, sharded_dims),
            (job.step, job.grad, job.seed),
        )
        written = range(len(tables))
        _, (*state, param) = map_shards(local, mesh, tables, sharded_dims, written, operands)
        return Result(param, tuple(state))
    result = Result(job.grad, ()) if job.step.changes_nothing else _apply_rule(mesh, job)
    update = jax.tree.map(replicated, result.update).expanded()
    if job.output != "update" or not update.summed:
        update = dispatch.run(Job(update, output=job.output)).update
    return Result(update, result.state)


def _shardable_dims(job: Job, tables: Sequence[Array]) -> list[int]:
    """Counts the leading axes of each array that may be sharded, which are all but a record's own."""
    slots = job.step.rule.slots
    return [table.ndim - (i < len(slots) and slots[i].width > 0) for i, table in enumerate(tables)]


def _apply_rule(mesh: AbstractMesh, job: Job) -> Result:
    """Runs the rule on each shard, and returns the whole update on every device, with the state."""
    slots = job.step.rule.slots
    tables = [*job.state, *([job.param] if job.param is not None and job.step.reads_param else [])]
    if not tables:
        return step([Job(job.grad, job.step)])[0]
    summed = job.grad if job.grad.summed else coalesce(job.grad)
    k = tables[0].ndim - len(slots[0].row_shape(summed.row_shape) if slots else summed.row_shape)
    sharded_dims = _shardable_dims(job, tables)
    local = functools.partial(shard.step_rows, k, sharded_dims)
    update, state = map_shards(
        local, mesh, tables, sharded_dims, range(len(slots)), (job.step, summed)
    )
    return Result(Entries(summed.ids, update, summed.table_rows, summed=True), tuple(state))

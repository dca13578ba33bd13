"""The operations on rows, for tables on one device or on many.

What is on a mesh runs shard by shard, through shard.py, on whichever back end each device has.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import AbstractMesh

from .._types import Tree
from . import protocol, shard, xla
from .entries import Entries
from .fallback import with_fallback_rules
from .job import Bags, Job, Result
from .kernels import cpu_backend
from .mesh import map_shards, mesh_of, replicated, use_mesh_of


def step(jobs: Sequence[Job]) -> list[Result]:
    """Runs the jobs, and all those that are not on a mesh in one call to their back end."""
    on_mesh = list(map(_needs_shards, jobs))
    local = [
        dataclasses.replace(job, grad=jax.tree.map(replicated, job.grad))
        for job, sharded in zip(jobs, on_mesh, strict=True)
        if not sharded
    ]
    results = iter(protocol.step(local))
    return [
        _compiled(_step, _portable_step, (), cpu_backend())(job) if sharded else next(results)
        for job, sharded in zip(jobs, on_mesh, strict=True)
    ]


def coalesce(entries: Entries) -> Entries:
    """Summed entries whose padding holds zeros, on every device. Half precision becomes float32."""
    return step([Job(entries, output="cleared")])[0].update


def write_rows(table: Array, entries: Entries) -> Array:
    """The table with the rows of summed entries replaced."""
    return step([Job(entries, param=table, output="assign")])[0].param


def add_rows(table: Array, entries: Entries) -> Array:
    """The table plus the entries, rounded once."""
    return step([Job(entries, param=table, output="add")])[0].param


def read_rows(table: Array, rows: Array, table_rows: int, row_shape: tuple[int, ...]) -> Array:
    """The rows that summed entries name. Padding may read as anything."""
    if not mesh_of(table) or table.size == 0 or len(rows) == 0:
        return xla.read_rows(table, rows, table_rows, row_shape)
    return _compiled(_read, _portable_read, (table_rows, row_shape), cpu_backend())((table, rows))


def sum_bags(bags: Bags) -> Array:
    """On a mesh, XLA's own partitioner divides the lookup."""
    with use_mesh_of(bags):
        return xla.sum_bags(bags) if mesh_of(bags) else protocol.sum_bags(bags)


def _needs_shards(job: Job) -> bool:
    has_tables = job.param is not None or bool(job.state)
    return has_tables and not job.grad.is_empty and mesh_of(job) is not None


@functools.cache
def _compiled(
    sharded: Callable[..., Tree], portable: Callable[..., Tree], static: tuple[object, ...], _: str
) -> Callable[[Tree], Tree]:
    """The last argument is the CPU's back end, so that forcing another traces again."""

    def run(operands: Tree) -> Tree:
        mesh = mesh_of(operands)
        assert mesh is not None
        on_shards = functools.partial(sharded, mesh, *static)
        if mesh.auto_axes:  # shard_map has rules of its own, but a custom partitioning has none.
            on_shards = with_fallback_rules(on_shards, functools.partial(portable, *static))  # type: ignore[assignment]
        with use_mesh_of(operands):
            return on_shards(operands)

    return jax.jit(run)


def _portable_read(count: int, row_shape: tuple[int, ...], operands: tuple[Array, Array]) -> Array:
    return xla.read_rows(*operands, count, row_shape)


def _read(
    mesh: AbstractMesh, _: int, row_shape: tuple[int, ...], operands: tuple[Array, Array]
) -> Array:
    table, rows = operands
    local = functools.partial(shard.read_rows, table.ndim - len(row_shape))
    return map_shards(local, mesh, [table], [table.ndim], [], rows)[0]


def _portable_step(job: Job) -> Result:
    return xla.step([job])[0]


def _step(mesh: AbstractMesh, job: Job) -> Result:
    """The rule and the write to the parameter are two passes, which exchange the update."""
    result = Result(job.grad, ()) if job.step.changes_nothing else _apply_rule(mesh, job)
    update, table = jax.tree.map(replicated, result.update).expanded(), job.param
    if table is None or not job.writes_param:
        if job.output != "update" or not update.summed:
            update = protocol.step([Job(update, output=job.output)])[0].update
        return Result(update, result.state)
    k = table.ndim - len(update.row_shape)
    if job.output == "add":
        local, operands = functools.partial(shard.add_rows, k), (update, job.seed)
    else:
        local, operands = functools.partial(shard.write_rows, k), update
    return Result(map_shards(local, mesh, [table], [table.ndim], [0], operands)[1][0], result.state)


def _apply_rule(mesh: AbstractMesh, job: Job) -> Result:
    slots = job.step.rule.slots
    tables = [*job.state, *([job.param] if job.param is not None and job.step.reads_param else [])]
    if not tables:
        return step([Job(job.grad, job.step)])[0]
    summed = job.grad if job.grad.summed else coalesce(job.grad)
    k = tables[0].ndim - len(slots[0].row_shape(summed.row_shape) if slots else summed.row_shape)
    # A record's own axis is never sharded.
    cut = [table.ndim - (i < len(slots) and slots[i].width > 0) for i, table in enumerate(tables)]
    local = functools.partial(shard.step_rows, k, cut)
    update, state = map_shards(local, mesh, tables, cut, range(len(slots)), (job.step, summed))
    return Result(Entries(summed.ids, update, summed.table_rows, summed=True), tuple(state))

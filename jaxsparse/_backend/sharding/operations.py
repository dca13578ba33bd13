"""The operations on rows, for tables on one device or on many.

What is on a mesh runs shard by shard, through shard.py, on whichever back end each device has.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import AbstractMesh

from ..._types import Tree
from .. import dispatch as protocol
from ..dispatch.fallback import with_fallback_rules
from ..dispatch.lowering import read_as
from ..entries import Entries
from ..job import Bags, Job, Overwrite, Result
from ..kernels import cpu_choice
from ..mesh import mesh_of, replicated, use_mesh_of
from ..xla import reference as xla
from . import bags as sharded_bags
from . import shard
from .partition import map_shards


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
        _compiled(_step, _portable_step, (), cpu_choice())(job) if sharded else next(results)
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


def overwrite(task: Overwrite) -> Array:
    if not mesh_of(task) or 0 in (task.table.size, task.ids.size):
        return protocol.overwrite(task)
    return _compiled(_overwrite, xla.overwrite, (), cpu_choice())(task)


def read_rows(table: Array, rows: Array, table_rows: int, row_shape: tuple[int, ...]) -> Array:
    """The rows that summed entries name. Padding may read as anything."""
    if not mesh_of(table) or table.size == 0 or len(rows) == 0:
        return xla.read_rows(table, rows, table_rows, row_shape)
    return _compiled(_read, _portable_read, (table_rows, row_shape), cpu_choice())((table, rows))


def sum_bags(bags: Bags) -> Array:
    if not mesh_of(bags):
        return protocol.sum_bags(bags)
    if 0 in (bags.table.size, bags.ids.size, *bags.shape) or not protocol.suits_a_call(
        bags.table, bags.ids
    ):
        with use_mesh_of(bags):
            return xla.sum_bags(bags)
    return _compiled(sharded_bags.sum_bags, xla.sum_bags, (), cpu_choice())(bags)


def _needs_shards(job: Job) -> bool:
    has_tables = job.param is not None or bool(job.state)
    return has_tables and not job.grad.is_empty and mesh_of(job) is not None


@functools.cache
def _compiled(
    sharded: Callable[..., Tree], portable: Callable[..., Tree], static: tuple[object, ...], _: str
) -> Callable[[Tree], Tree]:
    """The last argument is the CPU's back end, so that forcing another traces again."""

    def on_rows(operands: Tree) -> Tree:
        mesh = mesh_of(operands)
        assert mesh is not None
        on_shards: Callable[[Tree], Tree] = functools.partial(sharded, mesh, *static)
        plain = functools.partial(portable, *static)
        if isinstance(operands, Bags):  # `grad`, `rows_read` and `check_step` must see a gather.
            opaque = functools.partial(read_as, on_shards, plain)
            on_shards = with_fallback_rules(opaque, plain, fast_primal=True)
        elif mesh.auto_axes:  # shard_map has rules of its own, but a custom partitioning has none.
            on_shards = with_fallback_rules(on_shards, plain)
        with use_mesh_of(operands):
            return on_shards(operands)

    return jax.jit(on_rows)


def _portable_read(count: int, row_shape: tuple[int, ...], operands: tuple[Array, Array]) -> Array:
    return xla.read_rows(*operands, count, row_shape)


def _read(
    mesh: AbstractMesh, _: int, row_shape: tuple[int, ...], operands: tuple[Array, Array]
) -> Array:
    table, rows = operands
    local = functools.partial(shard.read_rows, table.ndim - len(row_shape))
    return map_shards(local, mesh, [table], [table.ndim], [], rows)[0]


def _overwrite(mesh: AbstractMesh, task: Overwrite) -> Array:
    table, operands = task.table, (task.ids, task.values)
    local = functools.partial(shard.overwrite, table.ndim - task.values.ndim + 1)
    return map_shards(local, mesh, [table], [table.ndim], [0], operands)[1][0]


def _portable_step(job: Job) -> Result:
    return xla.step([job])[0]


def _step(mesh: AbstractMesh, job: Job) -> Result:
    job, table = dataclasses.replace(job, grad=jax.tree.map(replicated, job.grad)), job.param
    if table is not None and job.output == "add":
        tables, k = [*job.state, table], table.ndim - len(job.grad.row_shape)
        cut = _cut(job, tables)
        local, operands = (
            functools.partial(shard.step_and_add, k, cut),
            (job.step, job.grad, job.seed),
        )
        *state, param = map_shards(local, mesh, tables, cut, range(len(tables)), operands)[1]
        return Result(param, tuple(state))
    result = Result(job.grad, ()) if job.step.changes_nothing else _apply_rule(mesh, job)
    update = jax.tree.map(replicated, result.update).expanded()
    if table is None or not job.writes_param:
        if job.output != "update" or not update.summed:
            update = protocol.step([Job(update, output=job.output)])[0].update
        return Result(update, result.state)
    write = functools.partial(shard.write_rows, table.ndim - len(update.row_shape))
    return Result(map_shards(write, mesh, [table], [table.ndim], [0], update)[1][0], result.state)


def _cut(job: Job, tables: Sequence[Array]) -> list[int]:
    """How many axes of each may be sharded. A record's own axis never is."""
    slots = job.step.rule.slots
    return [table.ndim - (i < len(slots) and slots[i].width > 0) for i, table in enumerate(tables)]


def _apply_rule(mesh: AbstractMesh, job: Job) -> Result:
    slots = job.step.rule.slots
    tables = [*job.state, *([job.param] if job.param is not None and job.step.reads_param else [])]
    if not tables:
        return step([Job(job.grad, job.step)])[0]
    summed = job.grad if job.grad.summed else coalesce(job.grad)
    k = tables[0].ndim - len(slots[0].row_shape(summed.row_shape) if slots else summed.row_shape)
    cut = _cut(job, tables)
    local = functools.partial(shard.step_rows, k, cut)
    update, state = map_shards(local, mesh, tables, cut, range(len(slots)), (job.step, summed))
    return Result(Entries(summed.ids, update, summed.table_rows, summed=True), tuple(state))

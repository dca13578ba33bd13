"""The operations on rows, for tables on one device or on many."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from . import device, shards, xla
from .entries import Entries
from .kernels import cpu_backend
from .mesh import Layout, mesh_of, on_each_part, replicated, within
from .pages import on_huge_pages
from .rule import Step


def sum_duplicates(entries: Entries) -> Entries:
    """Summed entries whose padding holds zeros, on every device. Half precision becomes float32."""
    return device.sum_duplicates(jax.tree.map(replicated, entries))


def read_rows(table: Array, rows: Array, table_rows: int, row_shape: tuple[int, ...]) -> Array:
    """The rows that summed entries name. Padding may read as anything."""
    if not mesh_of(table) or table.size == 0 or len(rows) == 0:
        return device.read_rows(table, rows, table_rows, row_shape)
    return _across(_read, xla.read_rows, (table_rows, row_shape))(table, rows)


def write_rows(table: Array, entries: Entries) -> Array:
    """The table with the rows of summed entries replaced."""
    if not mesh_of(table) or entries.values.size == 0:
        return device.write_rows(table, entries)
    return _across(_write, xla.write_rows)(table, entries)


def add_rows(table: Array, entries: Entries, seed: Array | None = None) -> Array:
    """The table plus the entries, rounded once, and stochastically if there is a seed."""
    if not mesh_of(table, entries) or entries.values.size == 0:
        return device.add_rows(table, entries, seed)
    return _across(_add, xla.add_rows)(table, entries, seed)


def step_rows(
    step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]
) -> tuple[Entries, tuple[Array, ...]]:
    """The update, as summed entries, and the state after a step on the touched rows."""
    if (
        not mesh_of(entries, param, state)
        or entries.values.size == 0
        or (param is None and not state)
    ):
        return device.step_rows(step, jax.tree.map(replicated, entries), param, state)
    return _across(_step, xla.step_rows)(step, entries, param, state)


def full_like(
    table: Array, value: ArrayLike, dtype: DTypeLike, dims: int, last: tuple[int, ...] = ()
) -> Array:
    """An array of `value`, with the table's first `dims` dimensions, cut as they are, then `last`."""
    shape = (*jnp.shape(table)[:dims], *last)
    if mesh_of(table):
        return on_huge_pages(_full_like(table, jnp.asarray(value, dtype), shape, dims))
    return on_huge_pages(jnp.full_like(table, jnp.asarray(value, dtype), dtype, shape))


def cut_like(table: Array, x: Array, dims: int) -> Array:
    """`x`, with its first `dims` dimensions cut as the table's are. Only needed while tracing."""
    mesh = mesh_of(table)
    if not mesh or not dims:
        return x
    table = jax.lax.stop_gradient(table)
    with within(table):
        placed = on_each_part(_second, mesh, [table, x], [table.ndim, dims], [1], ())[1][0]
        # Using the table is what tells jit, outside jax.set_mesh, which devices are meant.
        return placed if mesh.auto_axes else jax.lax.optimization_barrier((table, placed))[1]


@functools.partial(jax.jit, static_argnums=(2, 3), keep_unused=True)
def _full_like(table: Array, value: Array, shape: tuple[int, ...], dims: int) -> Array:
    with within(table):
        return cut_like(table, jnp.broadcast_to(value, shape), dims)


def _second(_: Layout, tables: list[Array], __: Any) -> tuple[None, list[Array]]:
    return None, tables[1:]


def _across(
    sharded: Callable[..., Any], portable: Callable[..., Any], static: tuple[Any, ...] = ()
) -> Callable[..., Any]:
    return _compiled(sharded, portable, static, cpu_backend())


@functools.cache
def _compiled(
    sharded: Callable[..., Any],
    portable: Callable[..., Any],
    static: tuple[Any, ...],
    _backend: str,
) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with within(args):
            if not mesh_of(args).auto_axes:
                return sharded(*args, *static)
            return device.twin(lambda *x: sharded(*x, *static), lambda *x: portable(*x, *static))(
                *args
            )

    return jax.jit(run)


def _sparse_ndim(table: Array, entries: Entries) -> int:
    return table.ndim - entries.values.ndim + 1


def _read(table: Array, rows: Array, _: int, row_shape: tuple[int, ...]) -> Array:
    local = functools.partial(shards.read_rows, table.ndim - len(row_shape))
    return on_each_part(local, mesh_of(table), [table], [table.ndim], [], rows)[0]


def _write(table: Array, entries: Entries) -> Array:
    local = functools.partial(shards.write_rows, _sparse_ndim(table, entries))
    return on_each_part(local, mesh_of(table), [table], [table.ndim], [0], entries)[1][0]


def _add(table: Array, entries: Entries, seed: Array | None) -> Array:
    local = functools.partial(shards.add_rows, _sparse_ndim(table, entries))
    return on_each_part(
        local, mesh_of(table, entries), [table], [table.ndim], [0], (entries, seed)
    )[1][0]


def _step(
    step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]
) -> tuple[Entries, tuple[Array, ...]]:
    mesh, tables = mesh_of(entries, param, state), [*state, *([] if param is None else [param])]
    summed = entries if entries.summed else sum_duplicates(entries)
    k = tables[0].ndim - len(step.rule.row_shape(0, tables[0], entries.values.shape[1:]))
    cut = [table.ndim - (i in step.rule.records) for i, table in enumerate(tables)]
    local = functools.partial(shards.step_rows, k, cut)
    update, new = on_each_part(local, mesh, tables, cut, range(len(state)), (step, summed))
    return Entries(summed.ids, update, entries.table_rows, summed=True), tuple(new)

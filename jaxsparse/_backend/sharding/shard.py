"""Runs the operations on rows for one device's shard of a table.

Every device holds all the entries and picks out those that fall in its shard, so devices exchange
touched rows at most, and never a table. A step that writes the parameter exchanges nothing, unless its
rule needs whole rows and the table's columns are sharded.

Throughout, `k` is the number of a table's sparse dimensions, and `sharded_dims` is the number of an
array's leading dimensions that are sharded as the table's are. The functions at module level are the
`local` functions of `partition.map_shards`.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from .. import dispatch
from ..entries import Entries
from ..job import Job, Overwrite
from ..rule import Step
from ..xla import reference
from .partition import Layout


@dataclasses.dataclass(frozen=True)
class Shard:
    """Describes this device's shard of a table, and where some ids fall in that shard."""

    layout: Layout
    shape: tuple[int, ...]
    k: int
    ids: Array  # Each id's row within the shard, or -1 if another shard holds it.

    @classmethod
    def of(cls, layout: Layout, table: Array, k: int, ids: Array) -> "Shard":
        sizes = [table.shape[dim] * layout.parts(dim) for dim in range(k)]
        row, is_local = jnp.zeros_like(ids), (ids >= 0) & (ids < math.prod(sizes))
        for dim, size in enumerate(table.shape[:k]):
            index = ids // math.prod(sizes[dim + 1 :]) % sizes[dim] - layout.part(dim) * size
            row, is_local = row * size + index, is_local & (index >= 0) & (index < size)
        return cls(layout, table.shape, k, jnp.where(is_local, row, -1))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self.k])

    def columns_of(self, values: Array, sharded_dims: int) -> Array:
        """Slices this shard's columns out of whole rows."""
        for dim in range(self.k, sharded_dims):
            axis = dim - self.k + 1
            size = values.shape[axis] // self.layout.parts(dim)
            values = lax.dynamic_slice_in_dim(values, self.layout.part(dim) * size, size, axis)
        return values

    def entries(self, values: Array, sharded_dims: int) -> Entries:
        """Returns entries for this shard, given a whole row for each id."""
        return Entries(self.ids, self.columns_of(values, sharded_dims), self.rows, summed=False)

    def share_of(self, grad: Entries, sharded_dims: int) -> Entries:
        """Returns this shard's part of the gradient whose ids it was made with, still factored."""
        return dataclasses.replace(
            self.entries(grad.values, sharded_dims), source=grad.source, weights=grad.weights
        )

    def joined(self, values: Array, sharded_dims: int) -> Array:
        """Assembles whole rows on every device, from the part that each device has for each id."""
        is_local = lax.expand_dims(self.ids >= 0, range(1, values.ndim))
        values = jnp.where(is_local, values, jnp.zeros((), values.dtype))
        if axes := sum(map(self.layout.along, range(self.k)), ()):
            values = lax.psum(values, axes).astype(values.dtype)  # Booleans are summed as integers.
        for dim in range(self.k, sharded_dims):
            if axes := self.layout.along(dim):
                values = lax.all_gather(values, axes, axis=dim - self.k + 1, tiled=True)
        return values

    def read(self, table: Array, sharded_dims: int) -> Array:
        """Gathers the whole row of each id. The ids must be those of summed entries."""
        rising = lax.cummax(jnp.maximum(self.ids, 0))
        return self.joined(
            reference.read_rows(table, rising, self.rows, table.shape[self.k :]), sharded_dims
        )

    def write(self, table: Array, values: Array, sharded_dims: int, distinct: bool = True) -> Array:
        """Writes this shard's part of `values`, which has a whole row for each id.

        `distinct` says that the ids are those of summed entries, as in `Overwrite`.
        """
        ids, values = self.ids, self.columns_of(values, sharded_dims)
        if (
            distinct
        ):  # The shard's own ids still ascend, but other shards' lie before and among them.
            order = jnp.argsort(ids < 0, stable=True)
            ids, values = jnp.where(ids < 0, self.rows, ids)[order], values[order]
        return dispatch.run(Overwrite(table, ids, values, distinct))


def read_rows(
    k: int, layout: Layout, tables: list[Array], rows: Array
) -> tuple[Array, list[Array]]:
    """Gathers the rows that summed entries name, onto every device."""
    (table,) = tables
    return Shard.of(layout, table, k, rows).read(table, table.ndim), []


def overwrite(
    k: int, distinct: bool, layout: Layout, tables: list[Array], operands: tuple[Array, Array]
) -> tuple[None, list[Array]]:
    """Runs an `Overwrite`, whose ids and values are the operands."""
    (table,), (ids, values) = tables, operands
    return None, [Shard.of(layout, table, k, ids).write(table, values, table.ndim, distinct)]


def step_and_add(
    k: int,
    sharded_dims: Sequence[int],
    layout: Layout,
    tables: list[Array],
    operands: tuple[Step, Entries, Array | None],
) -> tuple[None, list[Array]]:
    """Runs a job whose output is "add". `tables` are the state arrays, then the parameter."""
    (*state, param), (step, grad, seed) = tables, operands
    if seed is not None:  # Each shard needs random bits of its own, and each replica the same.
        for dim in range(param.ndim):
            part = jnp.uint32(layout.part(dim))
            seed = seed * jnp.uint32(0x9E3779B9) + jnp.uint32(0x85EBCA6B) * part
    shard = Shard.of(layout, param, k, grad.ids)
    stepped: Sequence[Array] = ()
    if not _rows_are_split(step, layout, k, param.ndim):
        job = Job(shard.share_of(grad, param.ndim), step, state=tuple(state))
    elif not step.reads_param and all(dims <= k for dims in sharded_dims[:-1]):
        # The gradient's rows are whole, and the rule reads nothing else that has columns.
        update, stepped = dispatch.run(Job(shard.share_of(grad, k), step, state=tuple(state)))
        assert isinstance(update, Entries)
        job = Job(dataclasses.replace(update, values=shard.columns_of(update.values, param.ndim)))
    else:
        summed = dispatch.run(Job(grad, output="cleared")).update
        read = tables[: len(state) + step.reads_param]
        values, stepped = step_rows(k, sharded_dims[: len(read)], layout, read, (step, summed))
        job = Job(Shard.of(layout, param, k, summed.ids).entries(values, param.ndim))
    result = dispatch.run(dataclasses.replace(job, param=param, output="add", seed=seed))
    return None, [*stepped, *result.state, result.param]


def _rows_are_split(step: Step, layout: Layout, k: int, ndim: int) -> bool:
    return step.rule.needs_whole_rows and ndim > k and bool(layout.along(ndim - 1))


def step_rows(
    k: int,
    sharded_dims: Sequence[int],
    layout: Layout,
    tables: list[Array],
    operands: tuple[Step, Entries],
) -> tuple[Array, list[Array]]:
    """Runs a rule on summed entries, and returns the update's values and the new state arrays.

    `tables` are the state arrays, then the parameter if the step reads it.
    """
    step, entries = operands
    states, ndim = len(tables) - step.reads_param, k + entries.values.ndim - 1
    shard = Shard.of(layout, tables[0], k, entries.ids)

    if _rows_are_split(step, layout, k, ndim):
        old = [shard.read(table, dims) for table, dims in zip(tables, sharded_dims, strict=True)]
        update, new = step(entries.values, old[-1] if step.reads_param else None, old[:states])
        return update, list(map(shard.write, tables, new, sharded_dims))

    param = tables[-1] if step.reads_param else None
    local = dispatch.run(
        Job(shard.entries(entries.values, ndim), step, param, tuple(tables[:states]))
    )
    places = jnp.cumsum(shard.ids >= 0, dtype=jnp.int32) - 1
    return shard.joined(local.update.values.at[places].get(mode="clip"), ndim), list(local.state)

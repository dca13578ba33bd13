"""The operations on rows, for one device's shard of a table.

Entries are the same on every device. Each picks out its own, and only rows are exchanged. A step that
writes the parameter exchanges nothing, unless its rule needs whole rows of a table with split columns.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from .. import dispatch as protocol
from ..entries import Entries
from ..job import Job, Overwrite
from ..rule import Step
from ..xla import reference as xla
from .partition import Layout


@dataclasses.dataclass(frozen=True)
class Shard:
    """This device's shard of a table with k sparse dimensions, and where some ids fall in it."""

    layout: Layout
    shape: tuple[int, ...]
    k: int
    ids: Array  # Counted within the shard, and -1 if they lie elsewhere.

    @classmethod
    def of(cls, layout: Layout, table: Array, k: int, ids: Array) -> "Shard":
        sizes = [table.shape[dim] * layout.parts(dim) for dim in range(k)]
        own, mine = jnp.zeros_like(ids), (ids >= 0) & (ids < math.prod(sizes))
        for dim, size in enumerate(table.shape[:k]):
            index = ids // math.prod(sizes[dim + 1 :]) % sizes[dim] - layout.part(dim) * size
            own, mine = own * size + index, mine & (index >= 0) & (index < size)
        return cls(layout, table.shape, k, jnp.where(mine, own, -1))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self.k])

    def entries(self, values: Array, cut: int) -> Entries:
        for dim in range(self.k, cut):
            axis = dim - self.k + 1
            size = values.shape[axis] // self.layout.parts(dim)
            values = lax.dynamic_slice_in_dim(values, self.layout.part(dim) * size, size, axis)
        return Entries(self.ids, values, self.rows, summed=False)

    def share_of(self, grad: Entries, cut: int) -> Entries:
        """Of the entries whose ids these are. They stay factored."""
        return dataclasses.replace(
            self.entries(grad.values, cut), source=grad.source, weights=grad.weights
        )

    def joined(self, values: Array, cut: int) -> Array:
        """Whole rows on every device, from what each has for each id."""
        mine = lax.expand_dims(self.ids >= 0, range(1, values.ndim))
        values = jnp.where(mine, values, jnp.zeros((), values.dtype))
        if axes := sum(map(self.layout.along, range(self.k)), ()):
            values = lax.psum(values, axes).astype(values.dtype)  # Booleans are summed as integers.
        for dim in range(self.k, cut):
            if axes := self.layout.along(dim):
                values = lax.all_gather(values, axes, axis=dim - self.k + 1, tiled=True)
        return values

    def read(self, table: Array, cut: int) -> Array:
        rising = lax.cummax(jnp.maximum(self.ids, 0))
        return self.joined(xla.read_rows(table, rising, self.rows, table.shape[self.k :]), cut)

    def write(self, table: Array, values: Array, cut: int) -> Array:
        own = self.entries(values, cut)
        if table.dtype != bool:
            return protocol.step([Job(own, param=table, output="assign")])[0].param
        # A job would sum these rows first, which booleans do not allow and distinct ids do not need.
        rows = table.reshape(self.rows, *own.row_shape).at[own.ids]
        return rows.set(own.values, mode="drop", wrap_negative_indices=False).reshape(table.shape)


def read_rows(
    k: int, layout: Layout, tables: list[Array], rows: Array
) -> tuple[Array, list[Array]]:
    (table,) = tables
    return Shard.of(layout, table, k, rows).read(table, table.ndim), []


def write_rows(
    k: int, layout: Layout, tables: list[Array], entries: Entries
) -> tuple[None, list[Array]]:
    (table,) = tables
    return None, [Shard.of(layout, table, k, entries.ids).write(table, entries.values, table.ndim)]


def overwrite(
    k: int, layout: Layout, tables: list[Array], operands: tuple[Array, Array]
) -> tuple[None, list[Array]]:
    (table,), (ids, values) = tables, operands
    own = Shard.of(layout, table, k, ids).entries(values, table.ndim)
    return None, [protocol.overwrite(Overwrite(table, own.ids, own.values))]


def step_and_add(
    k: int,
    cut: Sequence[int],
    layout: Layout,
    tables: list[Array],
    operands: tuple[Step, Entries, Array | None],
) -> tuple[None, list[Array]]:
    """Runs a job whose output is "add". `tables` are the state, then the parameter."""
    (*state, param), (step, grad, seed) = tables, operands
    if seed is not None:  # Each shard needs random bits of its own, and each replica the same.
        for dim in range(param.ndim):
            part = jnp.uint32(layout.part(dim))
            seed = seed * jnp.uint32(0x9E3779B9) + jnp.uint32(0x85EBCA6B) * part
    shard = Shard.of(layout, param, k, grad.ids)
    stepped: Sequence[Array] = ()
    if not _rows_are_split(step, layout, k, param.ndim):
        job = Job(shard.share_of(grad, param.ndim), step, state=tuple(state))
    elif not step.reads_param and all(dims <= k for dims in cut[:-1]):
        # The gradient's rows are whole, and the rule reads nothing else that has columns.
        update, stepped = protocol.step([Job(shard.share_of(grad, k), step, state=tuple(state))])[0]
        assert isinstance(update, Entries)
        job = Job(
            dataclasses.replace(update, values=shard.entries(update.values, param.ndim).values)
        )
    else:
        summed = protocol.step([Job(grad, output="cleared")])[0].update
        read = tables[: len(state) + step.reads_param]
        values, stepped = step_rows(k, cut[: len(read)], layout, read, (step, summed))
        job = Job(Shard.of(layout, param, k, summed.ids).entries(values, param.ndim))
    (result,) = protocol.step([dataclasses.replace(job, param=param, output="add", seed=seed)])
    return None, [*stepped, *result.state, result.param]


def _rows_are_split(step: Step, layout: Layout, k: int, ndim: int) -> bool:
    return step.rule.needs_whole_rows and ndim > k and bool(layout.along(ndim - 1))


def step_rows(
    k: int, cut: Sequence[int], layout: Layout, tables: list[Array], operands: tuple[Step, Entries]
) -> tuple[Array, list[Array]]:
    """The update's values for summed entries. `tables` are the state, then any parameter."""
    step, entries = operands
    states, ndim = len(tables) - step.reads_param, k + entries.values.ndim - 1
    shard = Shard.of(layout, tables[0], k, entries.ids)

    if _rows_are_split(step, layout, k, ndim):
        old = [shard.read(table, dims) for table, dims in zip(tables, cut, strict=True)]
        update, new = step(entries.values, old[-1] if step.reads_param else None, old[:states])
        return update, list(map(shard.write, tables, new, cut))

    param = tables[-1] if step.reads_param else None
    (own,) = protocol.step(
        [Job(shard.entries(entries.values, ndim), step, param, tuple(tables[:states]))]
    )
    places = jnp.cumsum(shard.ids >= 0, dtype=jnp.int32) - 1
    return shard.joined(own.update.values.at[places].get(mode="clip"), ndim), list(own.state)

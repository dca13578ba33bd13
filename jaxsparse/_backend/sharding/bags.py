"""Runs a pooled lookup in a table that is on a mesh.

Each device pools the rows that it holds, and the partial sums are added up, so the devices exchange only
ids and pooled rows. XLA's own partitioner would exchange a row for each id. The batch stays sharded
along the mesh axes that do not shard the table, so a replicated table needs no exchange at all.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..._types import Tree
from .. import dispatch
from ..job import Bags
from .partition import Layout, per_device, sharding_rule
from .shard import Shard


def sum_sharded_bags(mesh: AbstractMesh, bags: Bags) -> Array:
    """Returns the sum of each bag, on a mesh with explicit axes, automatic axes or both."""
    if not mesh.explicit_axes:
        return _on_automatic_axes(bags)
    wanted = PartitionSpec(*tuple(jax.typeof(bags.ids).sharding.spec)[: _batch_dims(bags)])
    if mesh.auto_axes:
        return jax.sharding.auto_axes(_on_automatic_axes, out_sharding=wanted)(bags)
    layout, inputs, output = _placed(jax.tree.map(jax.typeof, bags))
    local = functools.partial(_on_shard, layout)
    pooled = jax.shard_map(local, mesh=mesh, in_specs=(inputs,), out_specs=output, check_vma=False)
    return jax.sharding.reshard(pooled(jax.sharding.reshard(bags, inputs)), wanted)


def _on_shard(layout: Layout, bags: Bags) -> Array:
    shard = Shard.of(layout, bags.table, 1, bags.ids)
    sums = dispatch.run(dataclasses.replace(bags, ids=shard.ids))
    if axes := layout.along(0):
        sums = lax.psum(sums, axes)
    for dim in range(1, bags.table.ndim):
        if axes := layout.along(dim):
            sums = lax.all_gather(sums, axes, axis=sums.ndim - bags.table.ndim + dim, tiled=True)
    return sums


def _placed(types: Any) -> tuple[Layout, Tree, PartitionSpec]:
    """Returns the table's layout and the partition specs of the operands and of the result.

    `types` is a `Bags` whose leaves are shapes with shardings.
    """
    table, ids = (Layout.of(getattr(x.sharding, "spec", ())) for x in (types.table, types.ids))
    taken, dims = sum(table.axes, ()), _batch_dims(types)
    free = tuple(tuple(axis for axis in ids.along(dim) if axis not in taken) for dim in range(dims))
    batch = Layout(free).spec(dims)
    inputs = jax.tree.map(lambda _: batch, types)
    return table, dataclasses.replace(inputs, table=table.spec(len(types.table.shape))), batch


def _batch_dims(bags: Bags) -> int:
    """Counts the axes of the ids that may be sharded. The last may not, as that would split a bag."""
    return len(bags.ids.shape) - 1


def _on_automatic_axes(bags: Bags) -> Array:
    def partition(mesh: Mesh, arguments: Tree, _: Tree) -> tuple[Any, ...]:
        layout, *specs = _placed(arguments[0])
        inputs, output = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
        return mesh, per_device(_on_shard, layout), output, (inputs,)

    batch = [f"bag{dim}" for dim in range(_batch_dims(bags))]
    table = [f"table{dim}" for dim in range(bags.table.ndim)]
    others = [batch] * (len(jax.tree.leaves(bags)) - 1)
    call = custom_partitioning(lambda bags: _on_shard(Layout(), bags))
    call.def_partition(partition, sharding_rule=sharding_rule([table, *others], [batch]))
    return call(bags)

"""Runs a function on each device's shard of some tables, on any kind of mesh."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..._types import Tree
from ..mesh import replicated, without_mesh


@dataclasses.dataclass(frozen=True)
class Layout:
    """Lists the mesh axes along which each dimension of a table is sharded.

    `parts` and `part` work only inside a function that runs on each device.
    """

    axes: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, spec: Iterable[str | tuple[str, ...] | None]) -> "Layout":
        return cls(tuple((x,) if isinstance(x, str) else tuple(x or ()) for x in spec))

    def along(self, dim: int) -> tuple[str, ...]:
        """Returns the mesh axes that shard a dimension."""
        return self.axes[dim] if dim < len(self.axes) else ()

    def parts(self, dim: int) -> int:
        """Returns the number of shards along a dimension."""
        return math.prod(map(lax.axis_size, self.along(dim)))

    def part(self, dim: int) -> Array | int:
        """Returns the position of this device's shard along a dimension."""
        return lax.axis_index(self.along(dim)) if self.along(dim) else 0

    def spec(self, dims: int) -> PartitionSpec:
        return PartitionSpec(*(self.along(dim) or None for dim in range(dims)))


# (layout, tables, operands) -> (results, tables). Operands and results are the same on every device.
Local = Callable[[Layout, list[Array], Tree], tuple[Tree, list[Array]]]


def map_shards(
    local: Local,
    mesh: AbstractMesh,
    tables: Sequence[Array],
    sharded_dims: Sequence[int],
    written: Sequence[int],
    operands: Tree,
) -> tuple[Tree, list[Array]]:
    """Runs a function on each device's shard of some tables.

    Args:
        local: The function. It takes the layout, the shards and the operands, and returns its
            results and the new shards of the tables that it writes.
        mesh: The tables' mesh.
        tables: Arrays that belong together, such as a parameter and its state.
        sharded_dims: For each table, the number of leading dimensions that may be sharded. These are
            sharded alike in all tables, as they are in the most finely sharded one.
        written: The positions in `tables` of those that `local` writes.
        operands: Further arguments, which every device gets whole.

    Returns:
        The results of `local`, which must be the same on every device, and the written tables.
    """
    tables = list(tables)
    automatic = functools.partial(_on_automatic_axes, local, sharded_dims, written)
    if not mesh.explicit_axes:
        return automatic(tables, operands)

    layout = _finest(mesh, [jax.typeof(table).sharding.spec for table in tables], sharded_dims)
    inputs = [layout.spec(dims) for dims in sharded_dims]
    outputs = PartitionSpec(), [inputs[i] for i in written]
    if mesh.auto_axes:
        return jax.sharding.auto_axes(automatic, out_sharding=outputs)(tables, operands)
    tables = [
        jax.sharding.reshard(x, NamedSharding(mesh, s)) for x, s in zip(tables, inputs, strict=True)
    ]
    return jax.shard_map(
        functools.partial(local, layout),
        mesh=mesh,
        in_specs=(inputs, PartitionSpec()),
        out_specs=outputs,
        check_vma=False,
    )(tables, jax.tree.map(replicated, operands))


def _on_automatic_axes(
    local: Local,
    sharded_dims: Sequence[int],
    written: Sequence[int],
    tables: list[Array],
    operands: Tree,
) -> tuple[Tree, list[Array]]:
    """Runs `map_shards` as a custom partitioning, since only XLA knows the shardings, as it compiles."""
    operands = jax.tree.map(jnp.asarray, operands)

    def partition(mesh: Mesh, arguments: Tree, results: Tree) -> tuple[Any, ...]:
        layout = _finest(
            mesh, [getattr(x.sharding, "spec", ()) for x in arguments[0]], sharded_dims
        )
        inputs = [NamedSharding(mesh, layout.spec(dims)) for dims in sharded_dims]
        whole = NamedSharding(mesh, PartitionSpec())
        shared, returned = (jax.tree.map(lambda _: whole, x) for x in (arguments[1], results[0]))
        outputs = returned, [inputs[i] for i in written]
        return mesh, per_device(local, layout), outputs, (inputs, shared)

    factors = [[f"table{dim}" for dim in range(dims)] for dims in sharded_dims]

    def rule(mesh: Any, inputs: list[Any], outputs: list[Any]) -> SdyShardingRule:
        results: list[list[str]] = [[]] * (len(outputs) - len(written))
        leading = sharding_rule(factors, [*results, *(factors[i] for i in written)])
        return leading(mesh, inputs, outputs)

    call = custom_partitioning(lambda tables, operands: local(Layout(), tables, operands))
    call.def_partition(partition, sharding_rule=rule)
    return call(tables, operands)


def per_device(function: Callable[..., Tree], *first: object) -> Callable[..., Tree]:
    """Binds the first arguments of a custom partitioning's function, and hides the mesh from it.

    JAX traces that function during compilation, under the user's mesh. If the mesh has explicit axes,
    JAX 0.12 would give each operation a sharding annotation, too late for XLA to remove it.
    """

    def run(*args: Tree) -> Tree:
        with without_mesh():
            return function(*first, *args)

    return run


def sharding_rule(
    of_inputs: Sequence[Sequence[str]], of_outputs: Sequence[Sequence[str]]
) -> Callable[[Any, list[Any], list[Any]], SdyShardingRule]:
    """Builds the sharding rule of a custom partitioning.

    Args:
        of_inputs: For the first inputs, names for their leading dimensions. Dimensions of one name
            are sharded alike. All other dimensions, and all further inputs, are replicated.
        of_outputs: The same for the outputs.

    Returns:
        A function to pass as `sharding_rule` to `def_partition`.
    """

    def rule(_: Any, inputs: list[Any], outputs: list[Any]) -> SdyShardingRule:
        whole: list[str] = []

        def mapping(array: Any, named: Sequence[str]) -> ArrayMapping:
            unnamed = [f"whole{len(whole) + i}" for i in range(len(array.shape) - len(named))]
            whole.extend(unnamed)
            return ArrayMapping(*named, *unnamed)

        operands, results = (
            tuple(map(mapping, arrays, itertools.chain(names, itertools.repeat(()))))
            for arrays, names in ((inputs, of_inputs), (outputs, of_outputs))
        )
        return SdyShardingRule(operands, results, need_replication_factors=tuple(whole))

    return rule


def _finest(mesh: AbstractMesh | Mesh, specs: Sequence[Any], sharded_dims: Sequence[int]) -> Layout:
    layouts = [
        Layout.of(tuple(spec)[:dims]) for spec, dims in zip(specs, sharded_dims, strict=True)
    ]
    return max(layouts, key=lambda x: math.prod(mesh.shape[axis] for axis in sum(x.axes, ())))

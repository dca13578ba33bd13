"""Running a function on each device's part of some tables, on any kind of mesh."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes along which each dimension of a table is cut. Used inside a per-device function."""

    axes: tuple[tuple[str, ...], ...] = ()

    def along(self, dim: int) -> tuple[str, ...]:
        return self.axes[dim] if dim < len(self.axes) else ()

    def parts(self, dim: int) -> int:
        return math.prod(map(lax.axis_size, self.along(dim)))

    def part(self, dim: int) -> Any:
        return lax.axis_index(self.along(dim)) if self.along(dim) else 0

    def spec(self, dims: int) -> PartitionSpec:
        return PartitionSpec(*(self.along(dim) or None for dim in range(dims)))


# (layout, tables, operands) -> (results, tables). Operands and results are the same on every device.
Local = Callable[[Layout, list[Array], Any], tuple[Any, list[Array]]]


def mesh_of(*trees: Any) -> Any:
    """The mesh that the arrays live on, or None if they have none or are inside a shard_map."""
    meshes = [
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)
    ]
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    return next((mesh for mesh in meshes if not mesh.empty), None)


def within(*trees: Any) -> contextlib.AbstractContextManager[Any]:
    """While tracing, makes the arrays' mesh the current one, so that new arrays are typed with it."""
    traced = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.core.Tracer)]
    mesh = mesh_of(traced) if jax.sharding.get_abstract_mesh().empty else None
    return jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()


def varying_alike(tree: Any) -> Any:
    """Inside shard_map, types every array as differing between devices wherever any of them does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def varying(x: Any) -> frozenset[str]:
        return jax.typeof(x).mat.varying

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree)


def replicated(x: Any) -> Any:
    """The whole of `x` on every device."""
    mesh = mesh_of(x)
    if mesh is None:
        return x
    if not isinstance(x, jax.core.Tracer):
        whole = x.sharding.is_fully_replicated
        return x if whole else jax.device_put(x, x.sharding.update(spec=PartitionSpec()))
    # A lookup on explicit axes is traced with automatic ones, so `x` may be typed with those.
    current = jax.sharding.get_abstract_mesh()
    mesh = mesh if current.empty else current
    whole = NamedSharding(mesh, PartitionSpec())
    x = jax.sharding.reshard(x, whole) if mesh.explicit_axes else x
    return lax.with_sharding_constraint(x, whole) if mesh.auto_axes else x


def take(table: Any, indices: tuple[Any, ...]) -> Array:
    """`table[indices]`, clipped, on every device."""
    mesh = mesh_of(table)
    whole = NamedSharding(mesh, PartitionSpec()) if mesh and mesh.explicit_axes else None
    with within(table):
        return jnp.asarray(table).at[indices].get(mode="clip", out_sharding=whole)


def on_each_part(
    local: Local,
    mesh: Any,
    tables: Sequence[Array],
    cut: Sequence[int],
    written: Sequence[int],
    operands: Any,
) -> tuple[Any, list[Array]]:
    """Runs `local`, which returns new versions of the tables at the positions `written`.

    The first `cut[i]` dimensions of table i are cut alike, as they are in the most finely cut table.
    """
    tables = list(tables)
    automatic = functools.partial(_on_automatic_axes, local, cut, written)
    if not mesh.explicit_axes:
        return automatic(tables, operands)

    layout = _finest(mesh, [jax.typeof(table).sharding.spec for table in tables], cut)
    inputs = [layout.spec(dims) for dims in cut]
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
    local: Local, cut: Sequence[int], written: Sequence[int], tables: list[Array], operands: Any
) -> tuple[Any, list[Array]]:
    """Here only XLA knows how the tables are cut, and it says so while it compiles."""
    operands = jax.tree.map(jnp.asarray, operands)

    def partition(mesh: Any, arguments: Any, results: Any) -> tuple[Any, ...]:
        layout = _finest(mesh, [getattr(x.sharding, "spec", ()) for x in arguments[0]], cut)
        inputs = [NamedSharding(mesh, layout.spec(dims)) for dims in cut]
        whole = NamedSharding(mesh, PartitionSpec())
        shared, returned = (jax.tree.map(lambda _: whole, x) for x in (arguments[1], results[0]))
        outputs = returned, [inputs[i] for i in written]
        return mesh, functools.partial(local, layout), outputs, (inputs, shared)

    def rule(_: Any, inputs: list[Any], outputs: list[Any]) -> SdyShardingRule:
        whole: list[str] = []

        def factors(array: Any, dims: int = 0) -> ArrayMapping:
            own = [f"whole{len(whole) + i}" for i in range(len(array.shape) - dims)]
            whole.extend(own)
            return ArrayMapping(*(f"cut{dim}" for dim in range(dims)), *own)

        input_dims = [*cut, *[0] * (len(inputs) - len(cut))]
        output_dims = [*[0] * (len(outputs) - len(written)), *(cut[i] for i in written)]
        mappings = (
            tuple(map(factors, inputs, input_dims)),
            tuple(map(factors, outputs, output_dims)),
        )
        return SdyShardingRule(*mappings, need_replication_factors=tuple(whole))

    call = custom_partitioning(lambda tables, operands: local(Layout(), tables, operands))
    call.def_partition(partition, sharding_rule=rule)
    return call(tables, operands)


def _finest(mesh: Any, specs: Sequence[Any], cut: Sequence[int]) -> Layout:
    def names(entry: Any) -> tuple[str, ...]:
        return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)

    layouts = [tuple(map(names, tuple(spec)[:dims])) for spec, dims in zip(specs, cut, strict=True)]
    return Layout(max(layouts, key=lambda axes: math.prod(mesh.shape[a] for a in sum(axes, ()))))

"""Running a function on each device's shard of some tables, on any kind of mesh."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from .._compat import is_traced, varying_axes
from .._types import Tree
from .pages import on_huge_pages


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes along which each dimension of a table is cut. Used inside a per-device function."""

    axes: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, spec: Iterable[str | tuple[str, ...] | None]) -> "Layout":
        return cls(tuple((x,) if isinstance(x, str) else tuple(x or ()) for x in spec))

    def along(self, dim: int) -> tuple[str, ...]:
        return self.axes[dim] if dim < len(self.axes) else ()

    def parts(self, dim: int) -> int:
        return math.prod(map(lax.axis_size, self.along(dim)))

    def part(self, dim: int) -> Array | int:
        return lax.axis_index(self.along(dim)) if self.along(dim) else 0

    def spec(self, dims: int) -> PartitionSpec:
        return PartitionSpec(*(self.along(dim) or None for dim in range(dims)))


# (layout, tables, operands) -> (results, tables). Operands and results are the same on every device.
Local = Callable[[Layout, list[Array], Tree], tuple[Tree, list[Array]]]


def mesh_of(*trees: Tree) -> AbstractMesh | None:
    """The mesh that the arrays live on, or None if they have none or are inside a shard_map."""
    meshes = [
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)
    ]
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    return next((mesh for mesh in meshes if not mesh.empty), None)


def sharding_of(x: Array) -> NamedSharding:
    """Of an array on a mesh. While it is traced, only its explicit axes show."""
    return cast(NamedSharding, (jax.typeof(x) if is_traced(x) else x).sharding)


def use_mesh_of(*trees: Tree) -> contextlib.AbstractContextManager[object]:
    """While tracing, makes the arrays' mesh the current one, so that new arrays are typed with it."""
    traced = [x for x in jax.tree.leaves(trees) if is_traced(x)]
    mesh = mesh_of(traced) if jax.sharding.get_abstract_mesh().empty else None
    return jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """For tracing a function as if there were one device, whatever mesh is current."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def varying_alike(tree: Tree) -> Tree:
    """Inside shard_map, types every array as differing between devices wherever any of them does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    axes = frozenset[str]().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree)


def replicated(x: Any) -> Any:
    """The whole of `x` on every device."""
    mesh = mesh_of(x)
    if mesh is None:
        return x
    if not is_traced(x):
        whole = x.sharding.is_fully_replicated
        return x if whole else jax.device_put(x, x.sharding.update(spec=PartitionSpec()))
    # A lookup on explicit axes is traced with automatic ones, so `x` may be typed with those.
    current = jax.sharding.get_abstract_mesh()
    mesh = mesh if current.empty else current
    whole = NamedSharding(mesh, PartitionSpec())
    x = jax.sharding.reshard(x, whole) if mesh.explicit_axes else x
    return lax.with_sharding_constraint(x, whole) if mesh.auto_axes else x


def untyped(x: Any) -> Any:
    """`x`, on every device if its type says how it is sharded, so that it may be reshaped freely."""
    is_typed = isinstance(x, jax.Array) and mesh_of(x)
    return replicated(x) if is_typed and any(jax.typeof(x).sharding.spec) else x


def take(table: ArrayLike, indices: tuple[Array, ...]) -> Array:
    """`table[indices]`, clipped, on every device."""
    mesh = mesh_of(table)
    whole = NamedSharding(mesh, PartitionSpec()) if mesh and mesh.explicit_axes else None
    with use_mesh_of(table):
        return jnp.asarray(table).at[indices].get(mode="clip", out_sharding=whole)


@jax.jit
def where(flags: ArrayLike, x: ArrayLike, table: Array) -> Array:
    """`jnp.where`, which on explicit axes wants its operands sharded alike: here, as the table is."""
    with use_mesh_of(table):
        flags, x = (jnp.broadcast_to(y, table.shape) for y in (flags, x))
        if (sharding := sharding_of(table)).mesh.explicit_axes:
            flags, x = jax.sharding.reshard((flags, x), sharding)
        return jnp.where(flags, x, table)


def full_like(
    table: Array, value: ArrayLike, dtype: DTypeLike, dims: int, last: tuple[int, ...] = ()
) -> Array:
    """An array of `value`, with the table's first `dims` dimensions, sharded alike, then `last`."""
    shape = (*jnp.shape(table)[:dims], *last)
    if mesh_of(table):
        return on_huge_pages(_full_like(table, jnp.asarray(value, dtype), shape, dims))
    return on_huge_pages(jnp.full_like(table, jnp.asarray(value, dtype), dtype, shape))


@functools.partial(jax.jit, static_argnums=(2, 3), keep_unused=True)
def _full_like(table: Array, value: Array, shape: tuple[int, ...], dims: int) -> Array:
    with use_mesh_of(table):
        return shard_like(table, jnp.broadcast_to(value, shape), dims)


def appended(table: Array, rows: Array, count: int) -> Array:
    """The table with `count` more rows, to which `rows` broadcast. It is sharded as before."""
    table, mesh = jnp.asarray(table), mesh_of(table)

    def join(table: Array, rows: Array) -> Array:
        added = jnp.broadcast_to(rows.astype(table.dtype), (count, *table.shape[1:]))
        return jnp.concatenate([table, added])

    if not mesh:
        return on_huge_pages(join(table, rows))
    sharding = sharding_of(table)
    parts = math.prod(mesh.shape[axis] for axis in Layout.of(sharding.spec).along(0))
    if count % parts:
        raise ValueError(
            f"A table whose rows are cut into {parts} shards cannot grow by {count}. "
            f"Add a multiple of {parts} rows."
        )
    typed = jax.typeof(table).sharding
    on_shards = jax.sharding.auto_axes(join, out_sharding=typed) if mesh.explicit_axes else join
    placed = None if is_traced(table) else sharding
    return on_huge_pages(jax.jit(on_shards, out_shardings=placed)(table, rows))


def shard_like(table: Array, x: Array, dims: int) -> Array:
    """`x`, with its first `dims` dimensions sharded as the table's are. Only needed while tracing."""
    mesh = mesh_of(table)
    if not mesh or not dims:
        return x
    table = lax.stop_gradient(table)
    with use_mesh_of(table):
        placed = map_shards(_second, mesh, [table, x], [table.ndim, dims], [1], ())[1][0]
        # Using the table is what tells jit, outside jax.set_mesh, which devices are meant.
        return placed if mesh.auto_axes else lax.optimization_barrier((table, placed))[1]


def _second(_: Layout, tables: list[Array], __: Tree) -> tuple[None, list[Array]]:
    return None, tables[1:]


def map_shards(
    local: Local,
    mesh: AbstractMesh,
    tables: Sequence[Array],
    cut: Sequence[int],
    written: Sequence[int],
    operands: Tree,
) -> tuple[Tree, list[Array]]:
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
    local: Local, cut: Sequence[int], written: Sequence[int], tables: list[Array], operands: Tree
) -> tuple[Tree, list[Array]]:
    """Here only XLA knows how the tables are cut, and it says so while it compiles."""
    operands = jax.tree.map(jnp.asarray, operands)

    def partition(mesh: Mesh, arguments: Tree, results: Tree) -> tuple[Any, ...]:
        layout = _finest(mesh, [getattr(x.sharding, "spec", ()) for x in arguments[0]], cut)
        inputs = [NamedSharding(mesh, layout.spec(dims)) for dims in cut]
        whole = NamedSharding(mesh, PartitionSpec())
        shared, returned = (jax.tree.map(lambda _: whole, x) for x in (arguments[1], results[0]))
        outputs = returned, [inputs[i] for i in written]
        return mesh, per_device(local, layout), outputs, (inputs, shared)

    factors = [[f"cut{dim}" for dim in range(dims)] for dims in cut]

    def rule(mesh: Any, inputs: list[Any], outputs: list[Any]) -> SdyShardingRule:
        results: list[list[str]] = [[]] * (len(outputs) - len(written))
        leading = sharding_rule(factors, [*results, *(factors[i] for i in written)])
        return leading(mesh, inputs, outputs)

    call = custom_partitioning(lambda tables, operands: local(Layout(), tables, operands))
    call.def_partition(partition, sharding_rule=rule)
    return call(tables, operands)


def per_device(function: Callable[..., Tree], *first: object) -> Callable[..., Tree]:
    """For a custom partitioning, whose function JAX traces as it compiles, under the user's mesh.

    With explicit axes there, JAX 0.12 would annotate each operation, too late for XLA to remove that.
    """

    def run(*args: Tree) -> Tree:
        with without_mesh():
            return function(*first, *args)

    return run


def sharding_rule(
    of_inputs: Sequence[Sequence[str]], of_outputs: Sequence[Sequence[str]]
) -> Callable[[Any, list[Any], list[Any]], SdyShardingRule]:
    """A rule from names for the first dimensions of the first arrays. All the rest are replicated."""

    def rule(_: Any, inputs: list[Any], outputs: list[Any]) -> SdyShardingRule:
        whole: list[str] = []

        def mapping(array: Any, named: Sequence[str]) -> ArrayMapping:
            own = [f"whole{len(whole) + i}" for i in range(len(array.shape) - len(named))]
            whole.extend(own)
            return ArrayMapping(*named, *own)

        operands, results = (
            tuple(map(mapping, arrays, itertools.chain(names, itertools.repeat(()))))
            for arrays, names in ((inputs, of_inputs), (outputs, of_outputs))
        )
        return SdyShardingRule(operands, results, need_replication_factors=tuple(whole))

    return rule


def _finest(mesh: AbstractMesh | Mesh, specs: Sequence[Any], cut: Sequence[int]) -> Layout:
    layouts = [Layout.of(tuple(spec)[:dims]) for spec, dims in zip(specs, cut, strict=True)]
    return max(layouts, key=lambda x: math.prod(mesh.shape[axis] for axis in sum(x.axes, ())))

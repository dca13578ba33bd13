"""Finds the mesh that arrays live on, and traces code with or without that mesh."""

import contextlib
from typing import Any, cast

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .._compat import is_traced, varying_axes
from .._types import Tree


def mesh_of(*trees: Tree) -> AbstractMesh | None:
    """Returns the arrays' mesh, or None if they have none or are inside a shard_map."""
    meshes = [
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)
    ]
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    return next((mesh for mesh in meshes if not mesh.empty), None)


def sharding_of(x: Array) -> NamedSharding:
    """Returns the sharding of an array on a mesh. A traced array shows only its explicit axes."""
    return cast(NamedSharding, (jax.typeof(x) if is_traced(x) else x).sharding)


def use_mesh_of(*trees: Tree) -> contextlib.AbstractContextManager[object]:
    """Makes the mesh of traced arrays the current one, so that new arrays are typed with it."""
    traced = [x for x in jax.tree.leaves(trees) if is_traced(x)]
    mesh = mesh_of(traced) if jax.sharding.get_abstract_mesh().empty else None
    return jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which code is traced as for one device, whatever mesh is current."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def varying_alike(tree: Tree) -> Tree:
    """Types every array, inside shard_map, as varying over each mesh axis over which any does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    axes = frozenset[str]().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree)


def replicated(x: Any) -> Any:
    """Returns `x` with a whole copy on every device of its mesh."""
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
    """Replicates `x` if its type has sharded axes, since JAX restricts reshaping such an array."""
    is_typed = isinstance(x, jax.Array) and mesh_of(x)
    return replicated(x) if is_typed and any(jax.typeof(x).sharding.spec) else x

"""Lets rows be computed on a mesh whose explicit axes put shardings in the arrays' types.

The shardings that a program names for a table do not fit its rows. So rows are computed with all axes
automatic, as JAX computes a lookup itself, and XLA's partitioner places them.
"""

import contextlib
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def automatic(aval: Any) -> contextlib.AbstractContextManager[object]:
    """Returns a context whose mesh is that of the type `aval`, but with no explicit axes."""
    mesh = aval.sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    kinds = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(kinds))


def without_explicit_axes(x: Any) -> Any:
    """Retypes an array for use inside `automatic`. This moves no data."""
    if not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    with automatic(jax.typeof(x)):
        mesh = jax.sharding.get_abstract_mesh()
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def typed_as(x: Any, aval: Any) -> Any:
    """Gives an array from inside `automatic` the explicit sharding of `aval`, if that has one."""
    if not aval.sharding.mesh.explicit_axes:
        return x
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return jax.sharding.reshard(x, aval.sharding)

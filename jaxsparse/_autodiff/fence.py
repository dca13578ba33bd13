"""Making a table's write wait for every read of it.

XLA copies a donated table unless each read provably comes before the write, and only a data
dependence is proof. It also repeats a cheap read inside each of its consumers, so depending on the
loss is not enough: everything that leaves `value_and_grad` has to exist before the ids do.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def fence(loss: Array, tree: Any) -> tuple[Array, Any]:
    """A flag that is always false but known only once all of `tree` exists, and the same tree."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    kinds = (jnp.number, jnp.bool_)
    places = [
        i
        for i, x in enumerate(leaves)
        if any(jnp.issubdtype(jax.typeof(x).dtype, k) for k in kinds)
    ]
    never, arrays = _fence(loss, [leaves[i] for i in places])
    for i, x in zip(places, arrays, strict=True):
        leaves[i] = x
    return never, structure.unflatten(leaves)


@jax.custom_jvp
def _fence(loss: Array, arrays: list[Array]) -> tuple[Array, list[Array]]:
    never = (loss < 0) & (loss > 1)
    # Inside shard_map, the flag must not make a gradient that is the same everywhere vary.
    common = frozenset.intersection(*(jax.typeof(x).mat.varying for x in arrays))
    if extra := jax.typeof(never).mat.varying - common:
        never = lax.psum(never.astype(jnp.int32), tuple(sorted(extra))) > 0
    return lax.platform_dependent((never, arrays), cpu=_empty_loop, default=_barrier)


@_fence.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    return _fence(*primals), (np.zeros((), jax.dtypes.float0), tangents[1])


def _barrier(operands: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
    # Inside shard_map, a barrier types all its operands as varying wherever one of them does.
    alike = len({jax.typeof(x).mat.varying for x in jax.tree.leaves(operands)}) == 1
    return lax.optimization_barrier(operands) if alike else operands


def _empty_loop(operands: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
    # On the CPU, XLA drops barriers before it fuses. It cannot drop a loop that changes its carry.
    def flip(x: Array) -> Array:
        return -x if jnp.issubdtype(x.dtype, jnp.inexact) else ~x

    return lax.while_loop(lambda carry: carry[0], lambda carry: jax.tree.map(flip, carry), operands)

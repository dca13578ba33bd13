"""Makes the write of a table wait for every read of that table.

XLA updates a donated table in place only if each read provably comes before the write, and only a data
dependence is proof. Usually the gradient is such a dependence. But a loss that is linear in the rows,
or an auxiliary output, reads rows that the gradient does not need, and XLA then copies the whole table.

Making the gradient depend on the loss is not enough, since XLA repeats a cheap read inside each of its
consumers. Everything that leaves `value_and_grad` has to be materialized before the gradient's ids
exist.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compat import varying_axes
from .._types import Tree

_Operands = tuple[Array, list[Array]]


def order_reads_before_writes(
    sampled: Tree, rest: Tree, ids: Sequence[Array]
) -> tuple[Array, tuple[Tree, Tree]]:
    """Materializes arrays, and returns a token that depends on all of them.

    Mixing the token into the gradient's ids gives XLA the proof that it needs.

    Args:
        sampled: A tree of arrays to materialize. The token is computed from one element of each, so XLA
            cannot fold it to a constant unless they are all constants.
        rest: A tree of further arrays to materialize.
        ids: Those arrays of `sampled` that only the gradients' sort reads. The write waits for that
            sort anyway, so an accelerator does not spend a launch on materializing them.

    Returns:
        `(token, (sampled, rest))`, with the trees' values unchanged. The token is always `False`.
    """
    leaves, structure = jax.tree.flatten((sampled, rest))
    # Tables may share an array. It passes the barrier once, or XLA would copy it for each.
    distinct = {id(x): x for x in leaves if _is_number(x)}
    first = {id(x): x for x in jax.tree.leaves(sampled) if _is_number(x)}
    samples = [
        lax.slice(x, [0] * x.ndim, [1] * x.ndim).reshape(())
        for x in map(jnp.asarray, first.values())
        if x.size and not any(jax.typeof(x).sharding.spec)  # An explicit shard cannot be sliced.
    ]
    exempt = set(map(id, ids))
    token, arrays = _order(tuple(key in exempt for key in distinct), samples, [*distinct.values()])
    ordered = dict(zip(distinct, arrays, strict=True))
    return token, jax.tree.unflatten(structure, [ordered.get(id(x), x) for x in leaves])


def _is_number(x: Array) -> bool:
    return any(jnp.issubdtype(jax.typeof(x).dtype, kind) for kind in (jnp.number, jnp.bool_))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _order(exempt: tuple[bool, ...], samples: list[Array], arrays: list[Array]) -> _Operands:
    """Returns a `False` that XLA cannot fold, and `arrays`, all from behind one barrier."""
    floats = (jnp.real(x).astype(jnp.float32) for x in samples)
    token = functools.reduce(operator.or_, ((x < 0) & (x > 1) for x in floats), jnp.bool_(False))
    # Inside shard_map, the token must not make a gradient that is the same everywhere vary.
    common = frozenset.intersection(*map(varying_axes, arrays))
    if extra := varying_axes(token) - common:
        token = lax.psum(token.astype(jnp.int32), tuple(sorted(extra))) > 0
    barrier = functools.partial(_barrier, exempt)
    return lax.platform_dependent((token, arrays), cpu=_empty_loop, default=barrier)


@_order.defjvp
def _(exempt: tuple[bool, ...], primals: tuple, tangents: tuple) -> tuple:
    return _order(exempt, *primals), (np.zeros((), jax.dtypes.float0), tangents[1])


def _barrier(exempt: tuple[bool, ...], operands: _Operands) -> _Operands:
    # Inside shard_map, a barrier types all its operands as varying wherever one of them does.
    # That would change their types, so operands that differ go without a barrier.
    if len(set(map(varying_axes, jax.tree.leaves(operands)))) > 1:
        return operands
    token, arrays = operands
    token, held = lax.optimization_barrier(
        (token, {i: x for i, x in enumerate(arrays) if not exempt[i]})
    )
    return token, [held.get(i, x) for i, x in enumerate(arrays)]


def _empty_loop(operands: _Operands) -> _Operands:
    """Passes the operands through a loop that never runs, as a barrier for the CPU.

    On the CPU, XLA drops optimization barriers before it fuses. It cannot drop a loop whose body
    changes its carry, and it does not know that the token, the loop's condition, is false.
    """

    def flip(x: Array) -> Array:
        return -x if jnp.issubdtype(x.dtype, jnp.inexact) else ~x

    return lax.while_loop(lambda carry: carry[0], lambda carry: jax.tree.map(flip, carry), operands)

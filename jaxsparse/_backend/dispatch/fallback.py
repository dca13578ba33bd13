"""Lets jax.vmap and jax.grad through code that has no rules for them."""

from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero

from ..._types import Tree


def with_fallback_rules(
    fast: Callable[[Tree], Tree], portable: Callable[[Tree], Tree], *, fast_primal: bool = False
) -> Callable[[Tree], Tree]:
    """Gives a function the batching rule and the derivative of another that computes the same.

    Args:
        fast: A function that has neither rule, such as a kernel call or a custom partitioning.
        portable: The same function in plain JAX.
        fast_primal: Whether to take the value from `fast` even while differentiating. That suits a
            lookup, which is differentiated in every step.

    Returns:
        A function that runs `fast`, and falls back on `portable` under `vmap` and `grad`.
    """
    batchable = jax.custom_batching.custom_vmap(lambda operands: fast(operands))

    @batchable.def_vmap
    def batch(_: int, batched: list[Tree], operands: Tree) -> tuple[Tree, Tree]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        results = jax.vmap(portable, axes)(operands)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda operands: batchable(operands))

    def derivative(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[Tree, Tree]:
        leaves, structure = jax.tree.flatten(primals[0])
        # A zero tangent for a lookup's weights would make the derivative gather all the rows.
        moving = {
            i: x for i, x in enumerate(jax.tree.leaves(tangents)) if not isinstance(x, SymbolicZero)
        }

        def of_moving(values: dict[int, jax.Array]) -> Tree:
            return portable(
                jax.tree.unflatten(structure, [values.get(i, x) for i, x in enumerate(leaves)])
            )

        value, tangent = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
        return differentiable(*primals) if fast_primal else value, tangent

    differentiable.defjvp(derivative, symbolic_zeros=True)
    return differentiable

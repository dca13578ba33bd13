"""Leaving the kernels out of a program that jax.export serializes.

An exported program may run where the library is not loaded, so JAX refuses its custom calls. Only
lowering knows whether a program is being exported, and only a primitive has a say in lowering.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from .._types import Tree

_unless_exported = Primitive("jaxsparse_unless_exported")
_unless_exported.multiple_results = True
_unless_exported.def_impl(lambda *leaves, jaxpr, portable: jaxpr_as_fun(jaxpr)(*leaves))
_unless_exported.def_abstract_eval(lambda *_, jaxpr, portable: jaxpr.out_avals)


def unless_exported(
    fast: Callable[[Tree], Tree], portable: Callable[[Tree], Tree], operands: Tree
) -> Tree:
    """`fast(operands)`, or in an exported program `portable(operands)`. It has no transformations."""
    leaves, structure = jax.tree.flatten(operands)
    jaxpr, shapes = jax.make_jaxpr(fast, return_shape=True)(operands)

    def flat_portable(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(portable(jax.tree.unflatten(structure, leaves)))

    results = _unless_exported.bind(*leaves, jaxpr=jaxpr, portable=flat_portable)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@functools.partial(mlir.register_lowering, _unless_exported)
def _lower(
    ctx: mlir.LoweringRuleContext, *leaves: Any, jaxpr: ClosedJaxpr, portable: Callable[..., Tree]
) -> Any:
    exported = ctx.module_context.lowering_parameters.for_export
    return mlir.lower_fun(portable if exported else jaxpr_as_fun(jaxpr))(ctx, *leaves)

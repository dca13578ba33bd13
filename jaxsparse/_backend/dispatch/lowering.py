"""Choices that wait until a program is lowered, in which only a primitive has a say.

None of these has transformations, so each goes inside `with_fallback_rules`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import mlir

from ..._compat import holder_of_jaxprs
from ..._types import Tree, TreeDef

Function = Callable[[Tree], Tree]

_either = holder_of_jaxprs("jaxsparse_either")
_either.def_impl(lambda *leaves, jaxpr, **_: jaxpr_as_fun(jaxpr)(*leaves))
_either.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)


def unless_exported(fast: Function, portable: Function, operands: Tree) -> Tree:
    """`fast(operands)`, or in an exported program `portable(operands)`.

    An exported program may run where the kernels are not loaded, so JAX refuses their calls.
    """
    return _bind(fast, operands, other=_flat(portable, operands), only_for_export=True)


def traced_late(function: Function, like: Function, operands: Tree) -> Tree:
    """`function(operands)`, typed as `like(operands)` and traced only if it is lowered.

    So one platform's users do not pay for tracing another's form.
    """
    return _bind(like, operands, other=_flat(function, operands), only_for_export=False)


def read_as(function: Function, like: Function, operands: Tree) -> Tree:
    """`function(operands)`, in which code that reads the jaxpr finds the simpler `like`."""
    return _bind(like, operands, other=jax.make_jaxpr(function)(operands), only_for_export=False)


def _flat(function: Function, operands: Tree) -> Callable[..., list[jax.Array]]:
    structure: TreeDef = jax.tree.structure(operands)
    return lambda *leaves: jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))


def _bind(visible: Function, operands: Tree, **params: object) -> Tree:
    jaxpr, shapes = jax.make_jaxpr(visible, return_shape=True)(operands)
    results = _either.bind(*jax.tree.leaves(operands), jaxpr=jaxpr, **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@functools.partial(mlir.register_lowering, _either)
def _lower(
    ctx: mlir.LoweringRuleContext,
    *leaves: Any,
    jaxpr: ClosedJaxpr,
    other: ClosedJaxpr | Callable[..., Tree],
    only_for_export: bool,
) -> Any:
    exported = ctx.module_context.lowering_parameters.for_export
    chosen = jaxpr if only_for_export and not exported else other
    return mlir.lower_fun(chosen if callable(chosen) else jaxpr_as_fun(chosen))(ctx, *leaves)

"""Puts off the choice between two forms of a function until the program is lowered.

Only a primitive's lowering rule runs at that time, so each function here binds one primitive that
holds both forms. The primitive has no batching rule or derivative, so every call of these functions
must be wrapped by `with_fallback_rules`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import mlir

from ..._compat import holder_of_jaxprs
from ..._jaxprs import EITHER
from ..._types import Tree, TreeDef

Function = Callable[[Tree], Tree]

_either = holder_of_jaxprs(EITHER)
_either.def_impl(lambda *leaves, jaxpr, **_: jaxpr_as_fun(jaxpr)(*leaves))
_either.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)


def unless_exported(fast: Function, portable: Function, operands: Tree) -> Tree:
    """Returns `fast(operands)`, or `portable(operands)` in a program that `jax.export` lowers.

    An exported program may run where the kernels are not loaded, so JAX refuses to export them.
    """
    return _bind(fast, operands, other=_flat(portable, operands), only_for_export=True)


def traced_late(function: Function, like: Function, operands: Tree) -> Tree:
    """Returns `function(operands)`, but traces `function` only if this call is lowered.

    Until then, `like(operands)` supplies the result's types. The users of one platform thus never pay
    for tracing the form that is meant for another.
    """
    return _bind(like, operands, other=_flat(function, operands), only_for_export=False)


def read_as(function: Function, like: Function, operands: Tree) -> Tree:
    """Returns `function(operands)`, but shows the simpler `like` to code that reads the jaxpr."""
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

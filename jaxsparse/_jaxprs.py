"""What the package's jaxpr interpreters share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from ._types import Tree

Program: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal

# These run the jaxpr that they hold, and have no shardings or custom rules to preserve.
PLAIN_CALLS = frozenset({"closed_call", "core_call", "call", "eval_jaxpr"})
# These compute what the jaxpr that they hold computes. `body_of` returns that jaxpr.
CALLS = PLAIN_CALLS.union(
    {"jit", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "jaxsparse_either"}
)
REMAT = frozenset({"remat2", "checkpoint"})
CONTROL_FLOW = frozenset({"scan", "while", "cond"})

# These return their one operand's values, and change only its sharding or, inside shard_map, the
# mesh axes over which it is typed as varying.
PLACEMENTS = frozenset({"sharding_constraint", "reshard", "mesh_cast", "pvary"})
RESHAPES = frozenset({"reshape", "squeeze"})
JOINS = frozenset({"concatenate", "stack"})
SPLITS = frozenset({"split", "unstack"})
# These return their operand's memory, so XLA spends nothing on them. `copy` is left out on purpose:
# `grad` uses a copy to mark an argument that is not materialized.
ALIASES = PLACEMENTS | RESHAPES | {"stop_gradient", "name"}

_ENTRYWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor fmuladd ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul name ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
ENTRYWISE = frozenset(_ENTRYWISE.split())


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation as JAX would."""
    params = eqn.primitive.get_bind_params(eqn.params)
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*inputs, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def body_of(eqn: JaxprEqn) -> Program:
    """The jaxpr that one of CALLS or REMAT runs."""
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


def portable_branch(cond: JaxprEqn) -> Program | None:
    """If this `cond` is a `lax.platform_dependent`, its default branch, which holds no kernel."""
    platforms = cond.params.get("branches_platforms") or ()
    return cond.params["branches"][platforms.index(None)] if None in platforms else None


def opened(jaxpr: Program) -> Jaxpr:
    """The equations of a jaxpr that may be closed over constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)  # type: ignore[arg-type]


def interpret(
    jaxpr: Program, args: Sequence[Any], run: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind
) -> list[Any]:
    """Evaluates a jaxpr, calling `run(eqn, inputs)` for each equation."""
    inner = opened(jaxpr)
    values = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(inner.invars, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in inner.eqns:
        values.update(zip(eqn.outvars, run(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in inner.outvars]


def ancestors(jaxpr: Program, outputs: Sequence[Atom], effects: bool = False) -> list[JaxprEqn]:
    """The equations that `outputs` depend on, and with `effects` those that side effects do."""
    needed, found = set(map(id, outputs)), []
    for eqn in reversed(opened(jaxpr).eqns):
        if (effects and eqn.effects) or any(id(var) in needed for var in eqn.outvars):
            found.append(eqn)
            needed.update(map(id, eqn.invars))
    return found


def run_live(closed: ClosedJaxpr, outputs: int) -> list[jax.Array]:
    """The first outputs of a jaxpr without arguments. What they do not need is not built."""
    inner = opened(closed)
    wanted = [i < outputs for i in range(len(inner.outvars))]
    live, _ = partial_eval.dce_jaxpr(inner, wanted, instantiate=True)
    traced = any(isinstance(x, jax.core.Tracer) for x in closed.consts)
    if traced or not any(eqn.primitive.name in CONTROL_FLOW for eqn in live.eqns):
        return jax.core.eval_jaxpr(live, closed.consts)
    # These loops and branches are new at every call, and JAX would keep each one's executable. That
    # of a function which is dropped at once goes with it.
    return jax.jit(lambda consts: jax.core.eval_jaxpr(live, consts))(closed.consts)


def without_dead_code(compute: Callable[[], Tree]) -> Tree:
    """The result of `compute`, whose unused values are not built, even outside jit."""
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), run_live(closed, len(closed.out_avals)))


def source_line(eqn: JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return tuple(atom.aval.shape)  # type: ignore[attr-defined]


def dtype_of(atom: Atom) -> jax.numpy.dtype:
    return atom.aval.dtype  # type: ignore[attr-defined]

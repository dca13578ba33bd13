"""What the package's jaxpr interpreters share, including what differs between JAX releases."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import partial_eval

# Primitives that only run the jaxpr that they hold.
CALLS = frozenset(
    {"jit", "closed_call", "core_call", "call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
)
REMAT = frozenset({"remat2", "checkpoint"})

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


def body_of(eqn: JaxprEqn) -> Any:
    return eqn.params["jaxpr"] if "jaxpr" in eqn.params else eqn.params["call_jaxpr"]


def opened(jaxpr: Any) -> Any:
    """The equations of a jaxpr that may be closed over constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def interpret(
    jaxpr: Any, args: Sequence[Any], run: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind
) -> list[Any]:
    """Evaluates a jaxpr, calling `run(eqn, inputs)` for each equation."""
    inner = opened(jaxpr)
    values = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(inner.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in inner.eqns:
        values.update(zip(eqn.outvars, run(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in inner.outvars]


def without_dead_code(compute: Callable[[], Any]) -> Any:
    """The result of `compute`, whose unused values are not built, even outside jit."""
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    inner = opened(closed)
    live, _ = partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars), instantiate=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(live, closed.consts))


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def source_line(eqn: JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)

"""Defines the classes of primitives and the helpers that the package's jaxpr interpreters share.

Each class of primitive is listed here and nowhere else, so that all interpreters treat its members
alike. Primitives are identified by name, because JAX does not export all of them and the set differs
between its releases.
"""

import contextlib
import itertools
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from ._types import Tree

Program: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal

# The package's own primitives, of `_backend/dispatch/lowering.py` and `_backend/fusing.py`.
EITHER, STEP_OR_FUSE = "jaxsparse_either", "jaxsparse_step_or_fuse"

# These run the jaxpr that they hold, and have no shardings or custom rules to preserve.
PLAIN_CALLS = frozenset({"closed_call", "core_call", "call", "eval_jaxpr"})
# These compute what the jaxpr that they hold computes. `body_of` returns that jaxpr.
CALLS = PLAIN_CALLS.union({"jit", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", EITHER})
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

# Each entry of the result depends only on the operands' entries at the same position.
_ENTRYWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor fmuladd ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul name ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
ENTRYWISE = frozenset(_ENTRYWISE.split())
# These remove the axes that their parameter `axes` lists.
REDUCTIONS = frozenset(
    {
        "argmax",
        "argmin",
        *(f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or", "xor")),
    }
)
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})

# The folders whose code is not the user's: this package, JAX, and whatever else is installed.
LIBRARIES = (
    *(os.path.dirname(file) + os.sep for file in (__file__, jax.__file__)),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
_INSTALLED = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Gives whatever is traced in the block the source line, name scope and context of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs one equation on new operands, keeping its source line, name scope and context.

    Args:
        eqn: The equation.
        inputs: A value for each of `eqn.invars`.

    Returns:
        The results, as a list even if the primitive has only one.
    """
    params = eqn.primitive.get_bind_params(eqn.params)
    with context_of(eqn):
        results = eqn.primitive.bind(*inputs, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def body_of(eqn: JaxprEqn) -> Program:
    """Returns the jaxpr that a call runs.

    Args:
        eqn: An equation whose primitive is in `CALLS` or `REMAT`.

    Returns:
        The jaxpr, whose arguments and results match those of `eqn`.
    """
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


def portable_branch(cond: JaxprEqn) -> Program | None:
    """Returns the default branch of a `lax.platform_dependent`.

    All branches of such a `cond` compute the same values. The default one holds no kernel call, so it
    is the branch that an interpreter can understand.

    Args:
        cond: A `cond` equation.

    Returns:
        The default branch, or `None` for an ordinary `cond` and for one without a default.
    """
    platforms = cond.params.get("branches_platforms") or ()
    return cond.params["branches"][platforms.index(None)] if None in platforms else None


def opened(jaxpr: Program) -> Jaxpr:
    """Returns a jaxpr without its constants' values.

    Args:
        jaxpr: A `Jaxpr` or a `ClosedJaxpr`.

    Returns:
        The `Jaxpr`, which has the equations and variables.
    """
    return getattr(jaxpr, "jaxpr", jaxpr)  # type: ignore[arg-type]


def interpret(
    jaxpr: Program, args: Sequence[Any], run: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind
) -> list[Any]:
    """Evaluates a jaxpr with a custom rule for its equations.

    Args:
        jaxpr: The program.
        args: A value for each argument, of whatever type `run` understands.
        run: Called as `run(eqn, inputs)` for each equation in order, and returns that equation's
            results. Literals and constants reach it as plain arrays or numbers.

    Returns:
        The value of each output.
    """
    inner = opened(jaxpr)
    values = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(inner.invars, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in inner.eqns:
        values.update(zip(eqn.outvars, run(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in inner.outvars]


def ancestors(jaxpr: Program, outputs: Sequence[Atom]) -> list[JaxprEqn]:
    """Finds the equations that some outputs depend on.

    Args:
        jaxpr: The program. Its inner jaxprs are not searched.
        outputs: Variables of the program.

    Returns:
        The equations, last first.
    """
    needed, found = set(map(id, outputs)), []
    for eqn in reversed(opened(jaxpr).eqns):
        if any(id(var) in needed for var in eqn.outvars):
            found.append(eqn)
            needed.update(map(id, eqn.invars))
    return found


def without_dead_code(
    compute: Callable[[], Tree],
    evaluate: Callable[[Jaxpr, Sequence[Any]], list[Any]] = jax.core.eval_jaxpr,
) -> Tree:
    """Calls a function without computing the values that its result does not need.

    The interpreters trace a table-sized dense form of an array beside its sparse form. Under jit XLA
    drops whichever goes unused, but an eager call would compute both. Tracing the function first and
    removing its dead code gives eager calls the same saving.

    Args:
        compute: A traceable function of no arguments.
        evaluate: Runs the remaining jaxpr on its constants, unless the call is eager.

    Returns:
        The result of `compute()`.
    """
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    live, _ = partial_eval.dce_jaxpr(
        opened(closed), [True] * len(closed.out_avals), instantiate=True
    )
    traced = any(isinstance(x, jax.core.Tracer) for x in closed.consts)
    if traced:
        results = evaluate(live, closed.consts)
    elif not any(eqn.primitive.name in CONTROL_FLOW for eqn in live.eqns):
        results = jax.core.eval_jaxpr(live, closed.consts)
    else:
        # Every eager call traces new loops and branches. Run one by one, each would leave an executable
        # in JAX's cache for good. The executable of a temporary jitted function is freed with it.
        results = jax.jit(lambda consts: jax.core.eval_jaxpr(live, consts))(closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def user_line(eqn: JaxprEqn) -> str:
    """Returns the innermost line outside libraries that made `eqn`, or an empty string if none did."""
    frames: Sequence[Any] = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    # JAX caches inner jaxprs, so the frames outside the one that traced `eqn` may be another caller's.
    for frame in itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, frames):
        file = frame.file_name
        if not file.startswith(LIBRARIES) and not any(folder in file for folder in _INSTALLED):
            return f"{file}:{frame.line_num} ({frame.function_name})"
    return ""


def source_line(eqn: JaxprEqn) -> str:
    """Returns the user's line that made `eqn`, or failing that the innermost line outside JAX."""
    return user_line(eqn) or source_info_util.summarize(eqn.source_info)


def shape_of(atom: Atom) -> tuple[int, ...]:
    """Returns the shape of a variable or literal."""
    return tuple(atom.aval.shape)  # type: ignore[attr-defined]


def dtype_of(atom: Atom) -> jax.numpy.dtype:
    """Returns the dtype of a variable or literal."""
    return atom.aval.dtype  # type: ignore[attr-defined]

"""Answers the question: which arrays of a gradient's jaxpr are sums of a few scattered rows?

JAX differentiates `table[ids]` into a scatter-add into a table of zeros. This interpreter replays the
gradient's jaxpr, and gives each array up to three equivalent forms: the array itself, a `ScatterSum`
and a `Product`. All are traced, and whichever goes unused is dead code. A primitive without a rule has
only the first form, so a missing rule makes a gradient dense and never wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ... import _jaxprs
from ..._backend import mesh_of
from .parts import with_parts
from .product_rules import may_pool, with_product
from .values import Dense, ScatterSum, Sparsity, Value

# Computes an equation's results and their sparsity, or returns None to have them treated as dense.
PrimitiveRule = Callable[[JaxprEqn, list[Value]], Sequence[Value] | None]
# Takes an equation and its operands, and returns only the sparsity of the result or results.
SparsityRule = TypeVar("SparsityRule", bound=Callable[..., Sparsity | list[Sparsity]])

_RULES: dict[str, PrimitiveRule] = {}


def rule(*names: str) -> Callable[[PrimitiveRule], PrimitiveRule]:
    """Returns a decorator that registers a `PrimitiveRule` for the named primitives."""

    def register(function: PrimitiveRule) -> PrimitiveRule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def sparsity_rule(*names: str) -> Callable[[SparsityRule], SparsityRule]:
    """Returns a decorator that registers a `SparsityRule` for primitives that run unchanged."""

    def register(function: SparsityRule) -> SparsityRule:
        @rule(*names)
        def run(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
            arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
            sparsities = function(eqn, *inputs)
            return list(
                map(Value, arrays, sparsities if isinstance(sparsities, list) else [sparsities])
            )

        return function

    return register


def evaluate(jaxpr: _jaxprs.Program, args: Sequence[Any]) -> list[Value]:
    """Runs a jaxpr that is part of the backward pass.

    Args:
        jaxpr: The program.
        args: Its arguments, as arrays or `Value`s.

    Returns:
        Each output with its sparsity.
    """
    return [_as_value(x) for x in _jaxprs.interpret(jaxpr, args, _step)]


def evaluate_gradient(
    jaxpr: _jaxprs.Program, args: Sequence[Any], forward_outputs: int
) -> list[Value]:
    """Runs the jaxpr of `jax.value_and_grad`, looking for sparsity in its backward pass only.

    Args:
        jaxpr: The program.
        args: Its arguments, as arrays or `Value`s.
        forward_outputs: How many leading outputs are the loss and its auxiliary output. The equations
            that those depend on form the forward pass, in which only pooling is looked for.

    Returns:
        Each output with its sparsity.
    """
    outputs = _jaxprs.opened(jaxpr).outvars[:forward_outputs]
    forward = set(map(id, _jaxprs.ancestors(jaxpr, outputs)))

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
        return (_forward_step if id(eqn) in forward else _step)(eqn, operands)

    return [_as_value(x) for x in _jaxprs.interpret(jaxpr, args, step)]


def _forward_step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
    """Runs an equation of the forward pass, inlining a jit that may be part of pooling."""
    inputs = [_as_value(x) for x in operands]
    if eqn.primitive.name == "jit" and not _is_placed(eqn, inputs) and may_pool(eqn, inputs):
        results = _jaxprs.interpret(eqn.params["jaxpr"], inputs, _forward_step)
        return [_as_value(x)._replace(sparsity=Dense(eqn)) for x in results]
    arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
    return [_factored(eqn, inputs, Value(x, Dense(eqn))) for x in arrays]


def _is_placed(jit: JaxprEqn, inputs: list[Value]) -> bool:
    """Returns whether a jit is on a mesh or has shardings, which inlining it could lose."""
    shardings = *jit.params["in_shardings"], *jit.params["out_shardings"]
    on_mesh = mesh_of([x.array for x in inputs]) is not None
    return on_mesh or any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def _step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
    """Runs an equation of the backward pass by its rule, or as dense if there is none."""
    inputs = [_as_value(x) for x in operands]
    known = _RULES.get(eqn.primitive.name)
    results = known(eqn, inputs) if known else None
    if results is None:
        arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
        results = [Value(x, Dense(eqn, _hides_lookup(eqn, inputs, x))) for x in arrays]
    return with_parts(eqn, inputs, [_factored(eqn, inputs, x) for x in results])


def _factored(eqn: JaxprEqn, inputs: list[Value], result: Value) -> Value:
    """Applies the equation's product rule, unless the factors' types would not fit the current mesh.

    On explicit axes a lookup is traced with automatic ones. Factors may be passed into such a part of
    the program, but none can be made there.
    """
    current = jax.sharding.get_abstract_mesh()
    if current.explicit_axes and eqn.primitive.name not in _jaxprs.PLACEMENTS:
        mesh = mesh_of(result.array)
        if mesh is not None and not mesh.explicit_axes:
            return result
    return with_product(eqn, inputs, result)


def _as_value(x: Any) -> Value:
    """Wraps a literal or constant. A scalar floating-point zero is a sum of no scatters."""
    if isinstance(x, Value):
        return x
    zero = not isinstance(x, jax.Array) and np.shape(x) == () and _is_zero_number(x)
    return Value(x, ScatterSum() if zero else Dense())


def _is_zero_number(x: Any) -> bool:
    x = np.asarray(x)
    return jax.dtypes.issubdtype(x.dtype, np.inexact) and bool(x == 0)


def _hides_lookup(eqn: JaxprEqn, inputs: list[Value], result: Any) -> bool:
    """Returns whether a dense result may hold the gradient of a lookup, which earns a warning."""
    shape = getattr(result, "shape", None)
    if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
        return False
    return any(x.sparsity.looked_up and x.array.shape == shape for x in inputs) or _scatters(
        eqn, shape
    )


def _scatters(eqn: JaxprEqn, shape: Any) -> bool:
    """Returns whether `eqn` is or holds a scatter-add into `shape`, where `...` is any shape."""
    if eqn.primitive.name == "scatter-add":
        return shape is ... or _jaxprs.shape_of(eqn.outvars[0]) == shape
    if eqn.primitive.name == "shard_map" and shape is not ... and len(shape) > 1:
        shape = ...  # Inside shard_map a table has the shape of one shard, so any shape may match.
    return any(_scatters(e, shape) for inner in jaxprs_in_params(eqn.params) for e in inner.eqns)

"""Running a gradient's program while working out the sparsity of each array."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ... import _jaxprs
from ..._backend import mesh_of
from .product_rules import may_pool, with_product
from .values import Dense, ScatterSum, Sparsity, Value

# A rule runs its equation. It may return None, for one that it does not understand after all.
PrimitiveRule = Callable[[JaxprEqn, list[Value]], Sequence[Value] | None]
# Most primitives run as they are, and their rule only gives the sparsity of the result.
SparsityRule = TypeVar("SparsityRule", bound=Callable[..., Sparsity | list[Sparsity]])

_RULES: dict[str, PrimitiveRule] = {}


def rule(*names: str) -> Callable[[PrimitiveRule], PrimitiveRule]:
    def register(function: PrimitiveRule) -> PrimitiveRule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def sparsity_rule(*names: str) -> Callable[[SparsityRule], SparsityRule]:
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
    return [_as_value(x) for x in _jaxprs.interpret(jaxpr, args, _step)]


def evaluate_gradient(
    jaxpr: _jaxprs.Program, args: Sequence[Any], forward_outputs: int
) -> list[Value]:
    """As `evaluate`, but what the first outputs depend on is the forward pass, and is not sparse."""
    outputs = _jaxprs.opened(jaxpr).outvars[:forward_outputs]
    forward = set(map(id, _jaxprs.ancestors(jaxpr, outputs)))

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
        return (_forward_step if id(eqn) in forward else _step)(eqn, operands)

    return [_as_value(x) for x in _jaxprs.interpret(jaxpr, args, step)]


def _forward_step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
    inputs = [_as_value(x) for x in operands]
    if eqn.primitive.name == "jit" and not _is_placed(eqn, inputs) and may_pool(eqn, inputs):
        results = _jaxprs.interpret(eqn.params["jaxpr"], inputs, _forward_step)
        return [_as_value(x)._replace(sparsity=Dense(eqn)) for x in results]
    arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
    return [with_product(eqn, inputs, Value(x, Dense(eqn))) for x in arrays]


def _is_placed(jit: JaxprEqn, inputs: list[Value]) -> bool:
    shardings = *jit.params["in_shardings"], *jit.params["out_shardings"]
    on_mesh = mesh_of([x.array for x in inputs]) is not None
    return on_mesh or any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def _step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
    inputs = [_as_value(x) for x in operands]
    known = _RULES.get(eqn.primitive.name)
    results = known(eqn, inputs) if known else None
    if results is None:
        arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
        results = [Value(x, Dense(eqn, _hides_lookup(eqn, inputs, x))) for x in arrays]
    return [with_product(eqn, inputs, x) for x in results]


def _as_value(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    zero = not isinstance(x, jax.Array) and np.shape(x) == () and _is_zero_number(x)
    return Value(x, ScatterSum() if zero else Dense())


def _is_zero_number(x: Any) -> bool:
    x = np.asarray(x)
    return jax.dtypes.issubdtype(x.dtype, np.inexact) and bool(x == 0)


def _hides_lookup(eqn: JaxprEqn, inputs: list[Value], result: Any) -> bool:
    """Whether this may be the gradient of a table that is looked up, which earns a warning."""
    shape = getattr(result, "shape", None)
    if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
        return False
    return any(x.sparsity.looked_up and x.array.shape == shape for x in inputs) or _scatters(
        eqn, shape
    )


def _scatters(eqn: JaxprEqn, shape: Any) -> bool:
    if eqn.primitive.name == "scatter-add":
        return shape is ... or _jaxprs.shape_of(eqn.outvars[0]) == shape
    if eqn.primitive.name == "shard_map" and shape is not ... and len(shape) > 1:
        shape = ...  # Inside it, a table has the shape of one part.
    return any(_scatters(e, shape) for inner in jaxprs_in_params(eqn.params) for e in inner.eqns)

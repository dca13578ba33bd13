"""Running a gradient's program while working out the form of each array."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from .. import _jaxprs
from .forms import Dense, Form, Sum, Value

# A rule runs its equation. It may return None, for one that it does not understand after all.
Rule = Callable[[JaxprEqn, list[Value]], Sequence[Value] | None]
# Most primitives run as they are, and their rule only gives the form of the result.
FormRule = TypeVar("FormRule", bound=Callable[..., Form | list[Form]])

_RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def form_rule(*names: str) -> Callable[[FormRule], FormRule]:
    def register(function: FormRule) -> FormRule:
        @rule(*names)
        def run(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
            arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
            forms = function(eqn, *inputs)
            return list(map(Value, arrays, forms if isinstance(forms, list) else [forms]))

        return function

    return register


def evaluate(jaxpr: Any, args: Sequence[Any]) -> list[Value]:
    return [_as_value(x) for x in _jaxprs.interpret(jaxpr, args, _step)]


def evaluate_gradient(jaxpr: Any, args: Sequence[Any], forward_outputs: int) -> list[Value]:
    """As `evaluate`, but whatever the first outputs depend on runs exactly as it was traced."""
    inner = _jaxprs.opened(jaxpr)
    needed, forward = {id(atom) for atom in inner.outvars[:forward_outputs]}, set()
    for eqn in reversed(inner.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            forward.add(id(eqn))
            needed.update(map(id, eqn.invars))

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
        if id(eqn) not in forward:
            return _step(eqn, operands)
        arrays = _jaxprs.bind(eqn, [_as_value(x).array for x in operands])
        return [Value(x, Dense(eqn)) for x in arrays]

    return [_as_value(x) for x in _jaxprs.interpret(jaxpr, args, step)]


def _step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
    inputs = [_as_value(x) for x in operands]
    known = _RULES.get(eqn.primitive.name)
    results = known(eqn, inputs) if known else None
    if results is not None:
        return results
    arrays = _jaxprs.bind(eqn, [x.array for x in inputs])
    return [Value(x, Dense(eqn, _hides_lookup(eqn, inputs, x))) for x in arrays]


def _as_value(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    zero = not isinstance(x, jax.Array) and np.shape(x) == () and _is_zero_number(x)
    return Value(x, Sum() if zero else Dense())


def _is_zero_number(x: Any) -> bool:
    x = np.asarray(x)
    return jax.dtypes.issubdtype(x.dtype, np.inexact) and bool(x == 0)


def _hides_lookup(eqn: JaxprEqn, inputs: list[Value], result: Any) -> bool:
    """Whether this may be the gradient of a table that is looked up, which earns a warning."""
    shape = getattr(result, "shape", None)
    if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
        return False
    return any(x.form.looked_up and x.array.shape == shape for x in inputs) or _scatters(eqn, shape)


def _scatters(eqn: JaxprEqn, shape: Any) -> bool:
    if eqn.primitive.name == "scatter-add":
        return shape is ... or _jaxprs.shape_of(eqn.outvars[0]) == shape
    if eqn.primitive.name == "shard_map" and shape is not ... and len(shape) > 1:
        shape = ...  # Inside it, a table has the shape of one part.
    return any(_scatters(e, shape) for inner in jaxprs_in_params(eqn.params) for e in inner.eqns)

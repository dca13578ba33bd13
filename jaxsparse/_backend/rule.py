"""An optimizer's arithmetic, described so that it can run on a dense array or on touched rows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .precision import widen


@dataclasses.dataclass(frozen=True)
class Rule:
    """`function(grad, *state, **hyper)` gives `(direction, *state)`, as if all were dense.

    `per_row` lists the positions of state with one number a row, which the function sees with a last
    axis of length one. `records` lists those with a few numbers a row, along a last axis of their own.
    With `reads_param` it also gets `param=`.
    """

    name: str
    function: Callable[..., tuple[Array, ...]]
    per_row: tuple[int, ...] = ()
    records: tuple[int, ...] = ()
    reads_param: bool = False
    reads_grad: bool = True

    @property
    def needs_whole_rows(self) -> bool:
        return bool(self.per_row or self.records)

    def row_shape(
        self, position: int | None, table: Array, grad_row: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The shape of one touched row of the state at `position`, or of the parameter."""
        if position in self.records:
            return (*grad_row[:-1], table.shape[-1])
        return grad_row[:-1] if position in self.per_row else grad_row


IDENTITY = Rule("identity", lambda grad: (grad,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """A rule, its hyperparameters, and the arithmetic around it that saves a pass by being fused.

    update = scale * (rule(±grad + l2 * param) + decay * param), leaving out what is `None`.
    """

    rule: Rule = dataclasses.field(default=IDENTITY, metadata={"static": True})
    hyper: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scale: ArrayLike | None = None
    decay: ArrayLike | None = None
    l2: ArrayLike | None = None
    negate: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def reads_param(self) -> bool:
        return self.rule.reads_param or self.decay is not None or self.l2 is not None

    def __call__(
        self, grad: Array, param: Array | None, state: Sequence[Array]
    ) -> tuple[Array, tuple[Array, ...]]:
        """The update and the new state for dense operands. State keeps its dtypes."""
        dtype = arithmetic_dtype(grad, param, *state)
        real = jnp.finfo(dtype).dtype
        step = jax.tree.map(lambda x: jnp.asarray(x, real), self)
        grad = jnp.asarray(grad, dtype)
        weights = 0.0 if param is None else jnp.asarray(param, dtype)
        if step.negate:
            grad = -grad
        if step.l2 is not None:
            grad = grad + step.l2 * weights
        update, *new = step._direction(grad, weights, [_floats_as(dtype, s) for s in state])
        if step.decay is not None:
            update = update + step.decay * weights
        if step.scale is not None:
            update = step.scale * update
        return update, tuple(n.astype(s.dtype) for n, s in zip(new, state, strict=True))

    def _direction(self, grad: Array, param: ArrayLike, state: list[Array]) -> Sequence[Array]:
        rule = self.rule
        hyper = {**self.hyper, "param": param} if rule.reads_param else self.hyper
        # In a vector, every entry is a row.
        widened = set(rule.per_row)
        if rule.needs_whole_rows and grad.ndim < 2:
            widened = set(range(-1, len(state))) - set(rule.records)
        operands = [x[..., None] if i in widened else x for i, x in enumerate([grad, *state], -1)]
        results = rule.function(*operands, **hyper)
        return [x.squeeze(-1) if i in widened else x for i, x in enumerate(results, -1)]


def arithmetic_dtype(grad: Array, *others: Array | None) -> jnp.dtype:
    """The widest float type among the operands, and at least float32."""
    dtypes = [jnp.result_type(x) for x in (grad, *others) if x is not None]
    return jnp.result_type(*(widen(d) for d in dtypes if jnp.issubdtype(d, jnp.inexact)))


def _floats_as(dtype: jnp.dtype, x: Array) -> Array:
    return jnp.asarray(x, dtype if jnp.issubdtype(x.dtype, jnp.inexact) else None)

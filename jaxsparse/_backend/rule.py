"""An optimizer's arithmetic, described so that it can run on a dense array or on touched rows."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._types import Hyper
from .precision import widen


class Slot(NamedTuple):
    """One array of a rule's state, for each parameter.

    Attributes:
        name: Its field in the optimizer's state.
        per: "entry" for the parameter's shape. "row" for that shape without its last axis, or the
            whole of it for a vector; the rule then sees it with a last axis of length one.
        init: What a fresh row holds.
        dtype: By default the parameter's, but at least float32.
        width: If not 0, each row has a record of this many numbers, along a last axis of its own.
    """

    name: str
    per: Literal["entry", "row"] = "entry"
    init: ArrayLike = 0.0
    dtype: DTypeLike | None = None
    width: int = 0

    def shape_for(self, param: tuple[int, ...]) -> tuple[int, ...]:
        rows = param[:-1] if self.per == "row" and len(param) > 1 else param
        return (*rows, self.width) if self.width else rows

    def row_shape(self, grad_row: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of what goes with one sparse row of the gradient."""
        rows = grad_row[:-1] if self.per == "row" else grad_row
        return (*rows, self.width) if self.width else rows


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer's arithmetic, and what it needs.

    Attributes:
        update: `update(grad, *state, **hyper)` gives `(direction, *state)`, as if all were dense.
            It may work entry by entry and reduce along the last axis, but must not mix rows.
        slots: Its state, in that order.
        hyper: How many numbers each hyperparameter has, or None for a matrix, in the kernel's order.
        kernel: The `kName` of the C++ struct that computes the same. The library is checked against
            this declaration when it is loaded. Without one the rule runs in XLA.
        reads_param: Whether `update` also takes `param=`.
        reads_grad: Whether it needs the gradient's values, or only which rows are touched.
    """

    update: Callable[..., tuple[Array, ...]]
    slots: tuple[Slot, ...] = ()
    hyper: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    kernel: str | None = None
    reads_param: bool = False
    reads_grad: bool = True

    def __post_init__(self) -> None:
        if self.kernel is not None:
            RULES_WITH_KERNELS.append(self)

    @property
    def needs_whole_rows(self) -> bool:
        return any(slot.per == "row" for slot in self.slots)


RULES_WITH_KERNELS: list[Rule] = []
IDENTITY = Rule(lambda grad: (grad,), kernel="identity")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """A rule, its hyperparameters, and the arithmetic around it that saves a pass by being fused.

    update = scale * (rule(±grad + l2 * param) + decay * param), leaving out what is `None`.
    """

    rule: Rule = dataclasses.field(default=IDENTITY, metadata={"static": True})
    hyper: Hyper = dataclasses.field(default_factory=dict)
    scale: ArrayLike | None = None
    decay: ArrayLike | None = None
    l2: ArrayLike | None = None
    negate: bool = dataclasses.field(default=False, metadata={"static": True})
    # For each leaf of `hyper`, its value if that is a constant, which jit would otherwise hide.
    constants: tuple[float | None, ...] = dataclasses.field(default=(), metadata={"static": True})

    def noting_constants(self) -> "Step":
        known = (x if isinstance(x, int | float) else None for x in jax.tree.leaves(self.hyper))
        return dataclasses.replace(self, constants=tuple(known))

    def with_constants(self) -> "Step":
        """With the constants that were noted back in `hyper`."""
        leaves, structure = jax.tree.flatten(self.hyper)
        pairs = itertools.zip_longest(leaves, self.constants)
        hyper = jax.tree.unflatten(structure, [x if known is None else known for x, known in pairs])
        return dataclasses.replace(self, hyper=hyper)

    @property
    def reads_param(self) -> bool:
        return self.rule.reads_param or self.decay is not None or self.l2 is not None

    @property
    def changes_nothing(self) -> bool:
        """Whether the update is the gradient itself."""
        return (
            self.rule is IDENTITY and self.scale is None and not (self.reads_param or self.negate)
        )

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
        # In a vector every entry is a row, so all but the records need a last axis.
        vector = rule.needs_whole_rows and grad.ndim < 2
        gains_axis = [vector, *(not s.width and (vector or s.per == "row") for s in rule.slots)]
        operands = zip([grad, *state], gains_axis, strict=True)
        results = rule.update(*(x[..., None] if gains else x for x, gains in operands), **hyper)
        return [x.squeeze(-1) if gains else x for x, gains in zip(results, gains_axis, strict=True)]


def arithmetic_dtype(grad: Array, *others: Array | None) -> jnp.dtype:
    """The widest float type among the operands, and at least float32."""
    dtypes = [jnp.result_type(x) for x in (grad, *others) if x is not None]
    return jnp.result_type(
        jnp.float32, *(widen(d) for d in dtypes if jnp.issubdtype(d, jnp.inexact))
    )


def _floats_as(dtype: jnp.dtype, x: Array) -> Array:
    return jnp.asarray(x, dtype if jnp.issubdtype(x.dtype, jnp.inexact) else None)

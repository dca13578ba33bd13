"""Evaluates a jaxpr that was traced on whole tables, using only their touched rows.

Each value in the jaxpr is represented in one of three ways:

- `GatheredRows` stands for an array as long as a table, and holds only the touched rows.
- `Uniform` stands for a scalar that was broadcast, so that a table-sized constant is never built.
- Any other value is an ordinary array, and is computed as usual.

Each equation either gives the touched rows exactly what the dense program would, or raises an error
that says why the transformation cannot be lazy.

Gathered rows end with one extra row, which stands for all the untouched rows. In a gradient that
row is zero, and it stays correct through any arithmetic on gradients and scalars. So a reduction
such as a gradient's norm can account for the untouched rows without visiting them. Once parameters
or state enter a value, its untouched rows differ from each other, and reducing over them is
refused.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ... import _backend, _jaxprs
from ..._backend import Entries
from ..._rows import SparseRows
from ..._rows.indices import unravel


class Touched:
    """Holds the rows that one sparse gradient touches, and gathers those rows from other arrays.

    Attributes:
        name: The gradient's path, for errors.
        shape: The table's shape.
        entries: The gradient, with repeated rows summed.
        sparse_shape: The leading axes of the table, which the ids index.
        count: The number of rows in the table.
        rows: The flat ids of the touched rows, then padding, which equals `count`. There is always
            at least one id of padding, for the extra row.
    """

    def __init__(self, grad: SparseRows, name: str) -> None:
        self.name, self.shape, self.entries = name, grad.shape, grad._entries()
        self.sparse_shape = grad.shape[: grad._sparse_ndim]
        self.count = self.entries.table_rows
        self.rows = jnp.append(self.entries.ids, jnp.int32(self.count))

    def gradient(self) -> "GatheredRows":
        """Returns the gradient's rows in the compute dtype, with zeros for the untouched rows."""
        values = _backend.widened(self.entries.values)
        padding = jnp.zeros((1, *values.shape[1:]), values.dtype)
        return GatheredRows(self, jnp.concatenate([values, padding]), absent_known=True)

    def read(self, table: Array) -> "GatheredRows":
        """Gathers the touched rows of a parameter or a state array, in the compute dtype."""
        values = _backend.read_rows(table, self.rows, self.count, self.row_shape(table.shape))
        return GatheredRows(self, _backend.widened(values), absent_known=False)

    def extract(self, value: Any, shape: tuple[int, ...]) -> Entries:
        """Returns the touched rows of a result of the jaxpr, whose dense shape is `shape`."""
        rows = self.restrict(value).values
        rows = jnp.broadcast_to(rows, (len(self.rows), *self.row_shape(shape)))
        return Entries(self.entries.ids, rows[:-1], self.count, summed=True)

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of one row of a table-sized array of the given shape."""
        return tuple(shape[len(self.sparse_shape) :])

    def restrict(self, value: Any) -> "GatheredRows":
        """Converts an entrywise operand to this table's rows, or to what broadcasts to them."""
        if isinstance(value, GatheredRows):
            if value.touched is not self:
                refuse(self, f"combines its rows with those of {value.touched.name}")
            return value
        if isinstance(value, Uniform):
            shape = (len(self.rows), *self.row_shape(value.shape))
            return GatheredRows(self, jnp.broadcast_to(value.scalar, shape), absent_known=True)
        if jnp.ndim(value) == 0:
            return GatheredRows(self, value, absent_known=True)
        row_shape = self.row_shape(value.shape)
        if value.size == math.prod(row_shape):
            return GatheredRows(self, value.reshape(1, *row_shape), absent_known=True)
        indices = tuple(unravel(self.rows, self.sparse_shape).T)
        return GatheredRows(self, _backend.take(value, indices), absent_known=False)


@dataclasses.dataclass(frozen=True, eq=False)
class GatheredRows:
    """Stands for an array as long as a table, of which only the touched rows are computed.

    Attributes:
        touched: The rows that are held.
        values: One row for each of `touched.rows`, or an array that broadcasts to that.
        absent_known: Whether every untouched row is known to equal the last row of `values`.
    """

    touched: Touched
    values: Any
    absent_known: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Uniform:
    """Stands for `scalar` broadcast to `shape`, which may be as large as a table."""

    scalar: Any
    shape: tuple[int, ...]


def refuse(touched: Touched, reason: str) -> NoReturn:
    """Raises the error for a transformation that cannot be lazy. `reason` continues "it ..."."""
    raise ValueError(
        f"This transformation cannot be made lazy: for the sparse gradient at {touched.name}, it "
        f"{reason}. Give tables a row-wise optimizer and the rest this one, with optax.partition; "
        "or, if it is an optax.chain, try jaxsparse.chain, which lifts each member by itself; "
        "or pay for a dense step with grad.to_dense()."
    )


def plain(value: Any) -> Any:
    """Returns `value` as an ordinary array, and refuses gathered rows, whose table is not computed."""
    if isinstance(value, GatheredRows):
        refuse(value.touched, "keeps a table-sized value that is not that table's own state")
    return jnp.broadcast_to(value.scalar, value.shape) if isinstance(value, Uniform) else value


def run(jaxpr: _jaxprs.Program, args: Sequence[Any], tables: Sequence[Touched]) -> list[Any]:
    """Evaluates a jaxpr on touched rows.

    Args:
        jaxpr: A program that was traced on whole tables.
        args: Its operands, with a `GatheredRows` in place of each table-sized array.
        tables: The touched rows of every sparse gradient.

    Returns:
        The results, each a `GatheredRows`, a `Uniform` or an array.

    Raises:
        ValueError: If the result for a touched row could depend on values that were not gathered.
    """

    def step(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        rows = next((x for x in inputs if isinstance(x, GatheredRows)), None)
        if name == "jit" or (rows and name in _jaxprs.CALLS | _jaxprs.REMAT):
            return run(_jaxprs.body_of(eqn), inputs, tables)
        if name == "cond" and rows and not eqn.effects:
            # Branches may represent a result differently, so run them all and select afterwards.
            branches = [run(branch, inputs[1:], tables) for branch in eqn.params["branches"]]
            return [
                _entrywise(lax.select_n, [inputs[0], *xs]) for xs in zip(*branches, strict=True)
            ]
        if name in _jaxprs.ENTRYWISE:
            return [_entrywise(lambda *xs: _jaxprs.bind(eqn, xs)[0], inputs)]
        if rows:
            if name not in _RULES:
                refuse(rows.touched, f"uses `{name}` on the whole table, which may mix its rows")
            return [_RULES[name](eqn, rows)]
        if name == "broadcast_in_dim" and _is_uniform(inputs[0]):
            return [Uniform(_scalar(inputs[0]), eqn.params["shape"])]
        for table in tables:
            if name == "random_bits" and eqn.params["shape"] == table.shape:
                refuse(table, "draws noise for every row, touched or not")
        return _jaxprs.bind(eqn, [plain(x) for x in inputs])

    return _jaxprs.interpret(jaxpr, args, step)


def _is_uniform(value: Any) -> bool:
    return isinstance(value, Uniform) or (
        not isinstance(value, GatheredRows) and jnp.ndim(value) == 0
    )


def _scalar(value: Any) -> Any:
    return value.scalar if isinstance(value, Uniform) else value


def _entrywise(f: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Applies an entrywise function, keeping the result as small as its operands allow."""
    touched = next((x.touched for x in inputs if isinstance(x, GatheredRows)), None)
    if touched:
        operands = [touched.restrict(x) for x in inputs]
        shape = jnp.broadcast_shapes(*(jnp.shape(x.values) for x in operands))
        values = [
            x.values if jnp.ndim(x.values) == 0 else jnp.broadcast_to(x.values, shape)
            for x in operands
        ]
        return GatheredRows(touched, f(*values), all(x.absent_known for x in operands))
    shapes = [x.shape for x in inputs if isinstance(x, Uniform)]
    if shapes and all(map(_is_uniform, inputs)):
        return Uniform(f(*map(_scalar, inputs)), jnp.broadcast_shapes(*shapes))
    return f(*map(plain, inputs))


def _reshape(eqn: JaxprEqn, x: GatheredRows) -> GatheredRows:
    """Reshapes or squeezes within each row. The axes that number the rows must not change."""
    shape, sparse_shape = _jaxprs.shape_of(eqn.outvars[0]), x.touched.sparse_shape
    if shape[: len(sparse_shape)] != sparse_shape or (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    ):
        refuse(x.touched, "reshapes the table across its rows")
    values = x.values.reshape(len(x.values), *x.touched.row_shape(shape))
    return dataclasses.replace(x, values=values)


def _broadcast(eqn: JaxprEqn, x: GatheredRows) -> GatheredRows:
    """Broadcasts within each row. The axes that number the rows must stay first."""
    shape, axes, sparse_shape = (
        eqn.params["shape"],
        eqn.params["broadcast_dimensions"],
        x.touched.sparse_shape,
    )
    k = len(sparse_shape)
    if tuple(axes[:k]) != tuple(range(k)) or shape[:k] != sparse_shape:
        refuse(x.touched, "puts another axis before the table's rows")
    axes = (0, *(axis - k + 1 for axis in axes[k:]))
    return dataclasses.replace(
        x, values=lax.broadcast_in_dim(x.values, (len(x.values), *shape[k:]), axes)
    )


def _reduce(eqn: JaxprEqn, x: GatheredRows) -> Any:
    """Reduces within each row, or over all rows if the value of the untouched rows is known."""
    touched, reduce = x.touched, _REDUCTIONS[eqn.primitive.name]
    k, axes = len(touched.sparse_shape), eqn.params["axes"]
    within = tuple(int(axis) - k + 1 for axis in axes if axis >= k)
    values = reduce(x.values, within)
    if len(within) == len(axes):
        return dataclasses.replace(x, values=values)
    if len(axes) - len(within) < k or not x.absent_known:
        refuse(
            touched, "reduces over rows a value that depends on rows which the step did not touch"
        )
    # The last row stands for the `absent` untouched rows. A sum counts it that many times. For the
    # other reductions repeats do not matter, so padding is replaced only if no row is untouched.
    real = (touched.rows < touched.count).reshape(-1, *[1] * (values.ndim - 1))
    absent = touched.count - jnp.sum(real, dtype=jnp.int32)
    if reduce is lax.reduce_sum:
        rest = jnp.where(absent > 0, absent.astype(values.dtype) * values[-1], 0)
        return reduce(jnp.where(real, values, 0), (0,)) + rest
    return reduce(jnp.where(real | (absent > 0), values, values[:1]), (0,))


_REDUCTIONS = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}
_RULES: dict[str, Callable[[JaxprEqn, GatheredRows], Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}

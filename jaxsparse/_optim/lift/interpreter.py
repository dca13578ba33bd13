"""Running a program that was traced on whole tables on their touched rows alone.

Every step either gives the touched rows exactly what the dense program would, or refuses.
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
    """The rows that one gradient touches, and one more slot of padding for all that it does not."""

    def __init__(self, grad: SparseRows, name: str) -> None:
        self.name, self.shape, self.entries = name, grad.shape, grad._entries()
        self.sparse_shape = grad.shape[: grad._sparse_ndim]
        self.count = self.entries.table_rows
        self.rows = jnp.append(self.entries.ids, jnp.int32(self.count))

    def gradient(self) -> "GatheredRows":
        values = _backend.widened(self.entries.values)
        padding = jnp.zeros((1, *values.shape[1:]), values.dtype)
        return GatheredRows(self, jnp.concatenate([values, padding]), absent_known=True)

    def read(self, table: Array) -> "GatheredRows":
        values = _backend.read_rows(table, self.rows, self.count, self.row_shape(table.shape))
        return GatheredRows(self, _backend.widened(values), absent_known=False)

    def extract(self, value: Any, shape: tuple[int, ...]) -> Entries:
        """The touched rows of a result of the program."""
        rows = self.restrict(value).values
        rows = jnp.broadcast_to(rows, (len(self.rows), *self.row_shape(shape)))
        return Entries(self.entries.ids, rows[:-1], self.count, summed=True)

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[len(self.sparse_shape) :])

    def restrict(self, value: Any) -> "GatheredRows":
        """Any operand of an entrywise operation on this table, as rows or as what broadcasts to them."""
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
    """An array as long as a table. With `absent_known`, all absent rows equal the last slot."""

    touched: Touched
    values: Any
    absent_known: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Uniform:
    """One number, broadcast to a shape that may be a table's."""

    scalar: Any
    shape: tuple[int, ...]


def refuse(touched: Touched, reason: str) -> NoReturn:
    raise ValueError(
        f"This transformation cannot be made lazy: for the sparse gradient at {touched.name}, it "
        f"{reason}. Give tables a row-wise optimizer and the rest this one, with optax.partition; "
        "or, if it is an optax.chain, try jaxsparse.chain, which lifts each member by itself; "
        "or pay for a dense step with grad.to_dense()."
    )


def plain(value: Any) -> Any:
    if isinstance(value, GatheredRows):
        refuse(value.touched, "keeps a table-sized value that is not that table's own state")
    return jnp.broadcast_to(value.scalar, value.shape) if isinstance(value, Uniform) else value


def run(jaxpr: _jaxprs.Program, args: Sequence[Any], tables: Sequence[Touched]) -> list[Any]:
    def step(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        rows = next((x for x in inputs if isinstance(x, GatheredRows)), None)
        if name == "jit" or (rows and name in _jaxprs.CALLS | _jaxprs.REMAT):
            return run(_jaxprs.body_of(eqn), inputs, tables)
        if name == "cond" and rows and not eqn.effects:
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
    shape, sparse_shape = _jaxprs.shape_of(eqn.outvars[0]), x.touched.sparse_shape
    if shape[: len(sparse_shape)] != sparse_shape or (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    ):
        refuse(x.touched, "reshapes the table across its rows")
    values = x.values.reshape(len(x.values), *x.touched.row_shape(shape))
    return dataclasses.replace(x, values=values)


def _broadcast(eqn: JaxprEqn, x: GatheredRows) -> GatheredRows:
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

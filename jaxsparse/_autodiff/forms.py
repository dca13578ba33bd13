"""What is known about each array of a gradient's program: that it is a sum of rows, or why not."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from .._backend import Entries
from .._rows import SparseRows
from .._rows.indices import count_rows, ravel
from .._rows.regroup import regroup


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Piece:
    """`values[i]`, added into zeros at `indices[i]`. An index outside the array adds nothing."""

    indices: Array  # int32, [n, k]
    values: Array  # [n, *shape[k:]]
    # False for the rows of a static slice.
    looked_up: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def k(self) -> int:
        return self.indices.shape[-1]

    def having(self, indices: Array | None = None, values: Array | None = None) -> "Piece":
        indices = self.indices if indices is None else indices
        return Piece(indices, self.values if values is None else values, self.looked_up)

    def inside(self, shape: tuple[int, ...]) -> Array:
        sizes = jnp.array(shape[: self.k], jnp.int32)[None, :]
        return jnp.all((self.indices >= 0) & (self.indices < sizes), axis=1)

    def finer(self, k: int) -> "Piece":
        """The same entries with at least k sparse dimensions."""
        piece = self
        while piece.k < k:
            count, size, *rest = piece.values.shape
            column = jnp.tile(jnp.arange(size, dtype=jnp.int32), count)[:, None]
            indices = jnp.concatenate([jnp.repeat(piece.indices, size, axis=0), column], axis=1)
            piece = piece.having(indices, piece.values.reshape(count * size, *rest))
        return piece


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """The array is the sum of `pieces`, and of the running totals of the scans in `carries`."""

    pieces: tuple[Piece, ...] = ()
    carries: tuple[Any, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def looked_up(self) -> bool:
        return any(piece.looked_up for piece in self.pieces)

    @property
    def is_zero(self) -> bool:
        return not self.pieces and not self.carries


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """The array is not known to be sparse, because of `cause`, though lookups may be part of it."""

    cause: JaxprEqn | None = None
    looked_up: bool = False


Form = Sum | Dense


class Value(NamedTuple):
    """An array and its form. Both are always traced; whichever goes unused is dead code."""

    array: Any
    form: Form


def is_zero(form: Form) -> bool:
    return isinstance(form, Sum) and form.is_zero


def blocked(eqn: JaxprEqn, forms: Iterable[Form]) -> Dense:
    """The form of a result that is dense, blamed on a dense operand's cause or else on `eqn`."""
    forms = list(forms)
    causes = (form.cause for form in forms if isinstance(form, Dense) and form.cause)
    return Dense(next(causes, eqn), any(form.looked_up for form in forms))


def add(eqn: JaxprEqn, *forms: Form) -> Form:
    sums = [form for form in forms if isinstance(form, Sum)]
    if len(sums) < len(forms):
        return blocked(eqn, forms)
    return Sum(sum((s.pieces for s in sums), ()), sum((s.carries for s in sums), ()))


def each(eqn: JaxprEqn, form: Form, f: Callable[[Piece], Piece]) -> Form:
    """The form of a linear function of an array, given what that does to a piece."""
    if isinstance(form, Dense) or form.carries:
        return blocked(eqn, [form])
    return Sum(tuple(map(f, form.pieces)))


def to_sparse_rows(form: Sum, shape: tuple[int, ...], dtype: Any, wait: Array) -> SparseRows:
    """The gradient. `wait` is always false, and is there to be depended on."""
    if not form.pieces:
        return SparseRows(jnp.zeros(0, jnp.int32), jnp.zeros((0, *shape[1:]), dtype), shape)
    depths = {piece.k for piece in form.pieces}
    # Where rows and single entries are both looked up, an entry touches its row.
    k = max(depths) if len(depths) == 1 else min(max(depths), len(shape) - 1)
    parts = [regroup(_entries(piece.finer(k), shape), shape, k) for piece in form.pieces]
    ids = jnp.where(wait, -1, jnp.concatenate([part.ids for part in parts]))
    values = jnp.concatenate([part.values for part in parts])
    return SparseRows._from_entries(Entries(ids, values, parts[0].table_rows, False), shape)


def _entries(piece: Piece, shape: tuple[int, ...]) -> Entries:
    count = count_rows(shape[: piece.k])
    return Entries(ravel(piece.indices, shape[: piece.k]), piece.values, count, summed=False)


def indices_under(corners: Array, window: Sequence[int], fits: Array) -> Array:
    """The indices that a window covers at each of `corners` [n, k]: -1 where it does not fit."""
    k = len(window)
    offsets = jnp.indices(window, jnp.int32).reshape(k, -1).T
    indices = corners[:, None, :] + offsets[None, :, :]
    return jnp.where(fits[:, None, None], indices, -1).reshape(-1, k)

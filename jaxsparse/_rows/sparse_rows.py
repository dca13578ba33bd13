"""Defines SparseRows, the type of every sparse gradient and update."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .. import _backend
from .._backend import Entries, FusedResult
from .._compat import is_traced
from . import algebra, bcoo, finite, guard
from .indices import as_integers, count_rows, ravel, unravel
from .moved import summed_again
from .regroup import regroup

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO


class _Advising(type):
    # JAX prints a node's class when two trees differ. That is the only way to add advice to the error.
    def __repr__(cls) -> str:
        return (
            "SparseRows (wrap a stock optax transformation in jaxsparse.lift; "
            "give tree.map is_leaf=jaxsparse.is_sparse; "
            "give optax.partition and optax.masked a tree of labels, not a function)"
        )


@jax.tree_util.register_pytree_with_keys_class
class SparseRows(metaclass=_Advising):
    """Represents a mostly zero array of `shape` by a list of its other rows.

    Repeated indices are summed, so each row is listed once. The entries that this frees are padding
    and hold zeros. A listed row counts as touched even if its values are zero. A SparseRows is a
    pytree, but its indices refuse arithmetic, so code that mistakes them for gradients raises.

    `-x`, `c * x`, `x / c`, `x + y`, `x - y`, `x * y` and `x * dense` are sparse. `dense + x`, `dense - x`
    and `x @ dense` are dense, and a sum has the dense operand's dtype. `x + c`, `x + dense` and `x / y`
    raise, and say what to write instead.

    Args:
        indices: Integers, `[nnz]`, or `[nnz, k]` for k leading sparse dimensions. One outside the
            table (use -1) is padding, whatever its values hold. In a list or a NumPy array, one
            below -1 or above the row count raises `IndexError`.
        values: `[nnz, *shape[k:]]`. Half precision is summed and kept in float32.
        shape: The shape of the dense equivalent, with at most 2^31 - 1 rows.

    >>> x = jaxsparse.SparseRows([2, 0, 2, -1], jnp.ones((4, 2)), (3, 2))
    >>> (2 * x).to_dense().tolist()
    [[2.0, 2.0], [0.0, 0.0], [4.0, 4.0]]
    """

    __slots__ = (
        "_coalesced",
        "_finished_by",
        "_fused",
        "_layout",
        "_leaves",
        "_shape",
        "_slots",
        "_sparse_ndim",
        "_uncoalesced",
    )
    __array_ufunc__ = None  # Makes NumPy defer to the reflected operators.

    # The pytree holds only `_leaves`. The five attributes after it are lost in flattening, so no
    # deferred work ever leaves a trace.
    _leaves: tuple[Any, Any]
    _coalesced: Entries | None  # The leaves as summed entries, with the indices unsealed.
    # The same array as it was given: perhaps unsummed or factored, and with anything in its padding.
    # A step that reads this form sums as it goes, so under jit the passes that made `_coalesced` are
    # dead code. Outside a trace the form would only hold memory, so it is not kept.
    _uncoalesced: Entries | None
    _fused: FusedResult | None  # The table with this update added. See `_backend/fusing.py`.
    _finished_by: str | None  # See `_optim/core/must_be_last.py`.
    _layout: finite.Layout | None  # See `finite.py`.
    _shape: tuple[int, ...]
    _sparse_ndim: int
    _slots: int

    def __init__(self, indices: Any, values: Any, shape: Sequence[int]) -> None:
        shape = tuple(map(operator.index, shape))
        indices, values = as_integers(indices, "indices"), jnp.asarray(values)
        indices, values = _backend.replicated(indices), _backend.replicated(values)
        sparse_ndim = _check_shapes(indices.shape, values.shape, shape)
        count = count_rows(shape[:sparse_ndim])
        if not jnp.issubdtype(values.dtype, jnp.inexact):
            values = values.astype(float)
        ids = ravel(indices.reshape(len(indices), sparse_ndim), shape[:sparse_ndim])
        self._fill(Entries(ids, values, count, summed=False), shape)

    def _fill(self, given: Entries, shape: tuple[int, ...]) -> None:
        if given.summed:
            summed = Entries(given.ids, given.cleared(), given.table_rows, summed=True)
        else:
            summed = _backend.coalesce(given)
        self._leaves = (guard.seal(summed.ids, summed.table_rows), summed.values)
        self._coalesced = summed
        self._uncoalesced = given if is_traced(summed.values) else None
        self._fused = self._finished_by = self._layout = None
        self._shape, self._slots = shape, summed.capacity
        self._sparse_ndim = len(shape) - given.values.ndim + 1

    @classmethod
    def _from_entries(cls, entries: Entries, shape: tuple[int, ...]) -> SparseRows:
        new = object.__new__(cls)
        new._fill(entries, shape)
        return new

    @classmethod
    def _from_step(
        cls, update: Entries, fused: FusedResult | None, shape: tuple[int, ...]
    ) -> SparseRows:
        new = cls._from_entries(update, shape)
        new._fused = fused
        return new

    def _already_added_to(self, param: Array, seed: Array | None = None) -> Array | None:
        """Returns `param + self` if the step that made this update has prepared that sum."""
        return self._fused.new if self._fused and self._fused.stands_for(param, seed) else None

    def _note_update(self, update: SparseRows) -> None:
        """Notes that a transformation inside `optax.apply_if_finite` has made `update` of this."""
        layout, new = self._own_layout(), update._own_layout()
        layout.becomes = None if new is layout else new

    def _own_layout(self) -> finite.Layout:
        self._layout = self._layout or finite.Layout(self._sparse_ndim, self._slots, self.dtype)
        return self._layout

    def _with_values(self, values: Array) -> SparseRows:
        summed = self._entries()
        return self._from_entries(Entries(summed.ids, values, summed.table_rows, True), self._shape)

    def _entries(self) -> Entries:
        """Returns summed entries whose padding holds zeros."""
        if self._coalesced is not None:
            return self._coalesced
        # Code that skips the indices may have mapped the values, and their padding with them.
        entries = self._unsealed()
        return Entries(entries.ids, entries.cleared(), entries.table_rows, summed=True)

    def _unsealed(self) -> Entries:
        """Returns summed entries that are rebuilt from the pytree's leaves, after checking those."""
        sealed, values = self._leaves
        if not guard.is_sealed(sealed):
            raise TypeError(f"The indices of this SparseRows were overwritten. {guard.ADVICE}.")
        row_shape = self._shape[self._sparse_ndim :]
        if sealed.ndim != 1 or values.shape != (*sealed.shape, *row_shape):
            raise ValueError(
                f"This SparseRows of shape {self._shape} has indices of shape {sealed.shape} and "
                f"values of shape {values.shape}. If it is a stack from vmap or scan, use it under "
                "jax.vmap, or pick one with jax.tree.map(lambda leaf: leaf[i], stack)."
            )
        count = math.prod(self._shape[: self._sparse_ndim])
        entries = Entries(guard.unseal(sealed, count), jnp.asarray(values), count, summed=False)
        # Concatenating leaves, as all_gather does, brings duplicates back and changes their length.
        return summed_again(entries) if len(sealed) == self._slots else _backend.coalesce(entries)

    def _cheapest_entries(self, sparse_ndim: int | None = None) -> Entries:
        """Returns entries that may be unsummed and factored, with `sparse_ndim` sparse dimensions."""
        entries = self._uncoalesced or self._coalesced or self._unsealed()
        return entries if sparse_ndim is None else regroup(entries, self._shape, sparse_ndim)

    @property
    def indices(self) -> Array:
        """Returns int32 indices: `[n]`, or `[n, k]` if k > 1. Padding reads as the row count."""
        rows = self._entries().ids
        return rows if self._sparse_ndim == 1 else unravel(rows, self._shape[: self._sparse_ndim])

    @property
    def values(self) -> Array:
        """Returns the listed rows, `[n, *shape[k:]]`, with zeros for padding."""
        return self._entries().values

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._leaves[1].dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def to_dense(self) -> Array:
        """Returns the dense equivalent, which costs as much memory as the table."""
        return _backend.write_rows(jnp.zeros(self._shape, self.dtype), self._entries())

    def astype(self, dtype: DTypeLike) -> SparseRows:
        """Returns the same rows, with their values cast to a float type."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"SparseRows holds floats, not {jnp.dtype(dtype)}. Cast x.values.")
        return self._with_values(self.values.astype(dtype))

    def map(self, f: Callable[..., Array], *others: ArrayLike | SparseRows) -> SparseRows:
        """Applies `f` to the stored values and to the same entries of each other operand.

        An operand is dense and broadcasts to `shape`, or sparse and zero where it lists no row.
        Absent rows stay zero, whatever `f` makes of zero.

        >>> g = jaxsparse.SparseRows([1], [[6.0]], (2, 1))
        >>> g.map(lambda g, a: g / jnp.sqrt(a), jnp.full((2, 1), 9.0)).to_dense().tolist()
        [[0.0], [2.0]]
        """
        values = self.values
        result = jnp.asarray(f(values, *(algebra.values_at(other, self) for other in others)))
        if result.shape != values.shape:
            raise ValueError(
                f"The function turned values of shape {values.shape} into {result.shape}, but map "
                "keeps the shape. To reduce, work on x.values."
            )
        return self._with_values(
            result if jnp.issubdtype(result.dtype, jnp.inexact) else result.astype(values.dtype)
        )

    def to_bcoo(self) -> BCOO:
        """Returns the same array as a `jax.experimental.sparse.BCOO`, padded out of bounds."""
        return bcoo.from_entries(self._entries(), self._shape)

    @classmethod
    def from_bcoo(cls, matrix: BCOO) -> SparseRows:
        """Returns the same array as `matrix`, whose batch dimensions become sparse ones."""
        return cls(*bcoo.indices_and_values(matrix), matrix.shape)

    def __neg__(self) -> SparseRows:
        return self.map(operator.neg)

    def __add__(self, other: SparseRows) -> SparseRows:
        if not is_sparse(other):
            algebra.refuse_dense_result("+", other)
        return algebra.add(self, other)

    def __sub__(self, other: SparseRows) -> SparseRows:
        if not is_sparse(other):
            algebra.refuse_dense_result("-", other)
        return algebra.add(self, -other)

    def __radd__(self, dense: Any) -> Array:
        return algebra.add_to_dense(dense, self)

    def __rsub__(self, dense: Any) -> Array:
        return algebra.add_to_dense(dense, -self)

    def __mul__(self, other: ArrayLike | SparseRows) -> SparseRows:
        if is_sparse(other):
            return algebra.multiply(self, other)
        return self.map(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> SparseRows:
        if is_sparse(scalar) or jnp.ndim(scalar) != 0:
            raise TypeError(
                "SparseRows divides by a scalar only, since absent rows could be 0 / 0. "
                "To divide the stored values, write x.map(jnp.divide, y)."
            )
        return self.map(operator.truediv, scalar)

    def __rtruediv__(self, _: Any) -> NoReturn:
        raise TypeError(
            "Dividing by SparseRows would divide by its absent rows, which are zero. "
            "To divide by the stored values, write x.map(lambda x, y: y / x, y)."
        )

    def __matmul__(self, dense: ArrayLike) -> Array:
        return algebra.matmul(self, dense)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("SparseRows does not become dense unasked. Call x.to_dense().")

    def __reduce__(self) -> tuple[Any, ...]:
        # The sealed dtype holds functions, so a copy of it would not compare equal.
        return _restore, (self._entries(), self._shape)

    def __repr__(self) -> str:
        dtype = getattr(self._leaves[1], "dtype", None)
        return f"SparseRows(shape={self._shape}, slots={self._slots}, dtype={dtype})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = map(jax.tree_util.GetAttrKey, ("indices", "values"))
        leaves, sparse_ndim, slots = self._leaves, self._sparse_ndim, self._slots
        if self._uncoalesced and finite.is_flattened_for_the_test():
            leaves = leaves[0], jnp.where(finite.is_finite(self._uncoalesced), 0.0, jnp.nan)
        elif self._layout and finite.is_in_branch("reject_update"):
            layout = self._layout.last()
            sparse_ndim, slots = layout.sparse_ndim, layout.slots
            ids, values = self._entries().ids, self._leaves[1]
            leaves = (
                guard.seal(jnp.zeros_like(ids, shape=(slots,)), 0),
                jnp.zeros_like(values, layout.dtype, (slots, *self._shape[sparse_ndim:])),
            )
        return tuple(zip(keys, leaves, strict=True)), (self._shape, sparse_ndim, slots)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> SparseRows:
        new = object.__new__(cls)
        new._shape, new._sparse_ndim, new._slots = static
        new._leaves, new._coalesced, new._uncoalesced = tuple(leaves), None, None
        new._fused = new._finished_by = new._layout = None
        return new


def is_sparse(x: Any) -> TypeGuard[SparseRows]:
    """Says whether `x` is a `SparseRows`. Pass this as `is_leaf` to keep `jax.tree.map` out of one.

    >>> jaxsparse.is_sparse(jnp.zeros(3))
    False
    """
    return isinstance(x, SparseRows)


def sparse_mask(dense: ArrayLike, like: SparseRows) -> SparseRows:
    """Returns the entries of `dense` at the indices of `like`.

    >>> like = jaxsparse.SparseRows([2], [0.0], (3,))
    >>> jaxsparse.sparse_mask(jnp.array([5.0, 6.0, 7.0]), like).to_dense().tolist()
    [0.0, 0.0, 7.0]
    """
    if not is_sparse(like):
        raise TypeError(f"like is a {type(like).__name__}. Call sparse_mask(dense, sparse_rows).")
    return like.map(lambda old, new: jnp.broadcast_to(_backend.widened(new), old.shape), dense)


def _restore(entries: Entries, shape: tuple[int, ...]) -> SparseRows:
    return SparseRows._from_entries(entries, shape)


def _check_shapes(indices: tuple[int, ...], values: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Checks that indices and values fit a table, and returns the number of sparse dimensions."""
    if not shape or min(shape) < 0:
        raise ValueError(f"shape is {shape}, but must be that of a table, such as (1000, 64).")
    sparse_ndim = indices[1] if len(indices) == 2 else 1
    flatten = f"values.reshape({', '.join(map(str, (-1, *shape[1:])))})"
    if len(indices) not in (1, 2) or not 1 <= sparse_ndim <= len(shape):
        raise ValueError(
            f"indices has shape {indices}, but a {shape} table takes [nnz], or [nnz, k] with k at "
            f"most {len(shape)}. Flatten the batch axes: indices.reshape(-1) and {flatten}."
        )
    expected = (indices[0], *shape[sparse_ndim:])
    if values == expected:
        return sparse_ndim
    if values == (*indices, *shape[1:]):
        fix = f"Flatten the batch axes: indices.reshape(-1) and {flatten}."
    elif math.prod(values) == math.prod(expected) and len(values) > len(expected):
        fix = f"Flatten the batch axes: values.reshape({', '.join(map(str, (-1, *expected[1:])))})."
    else:
        fix = "Give one row of values for each index, and the whole table's shape."
    raise ValueError(
        f"values has shape {values}, but {indices[0]} indices into a {shape} table need "
        f"{expected}. {fix}"
    )

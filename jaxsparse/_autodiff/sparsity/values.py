"""What is known about each array of a gradient's program: that it is a sum of rows, or why not."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from ..._backend import Entries
from ..._backend.entries import concatenate, expand
from ..._rows.indices import count_rows, ravel
from ..._rows.regroup import regroup
from .products import Product

LARGE = 2**18  # Work on fewer entries than this is worth no warning.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scatter:
    """`values[i]`, added into zeros at `indices[i]`. An index outside the array adds nothing.

    It may be factored, as Entries may. A function that is linear in each row and the same for all
    can be applied to `values` even so. Any other needs `expanded()`.
    """

    indices: Array  # int32, [n, k]
    values: Array  # [n, *shape[k:]]
    # False for the rows of a static slice.
    looked_up: bool = dataclasses.field(default=True, metadata={"static": True})
    source: Array | None = None
    weights: Array | None = None
    # A lookup that reads much of the table, only for a few of those rows to be looked up again.
    costly: JaxprEqn | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def k(self) -> int:
        return self.indices.shape[-1]

    def having(self, indices: Array | None = None, values: Array | None = None) -> "Scatter":
        indices = self.indices if indices is None else indices
        values = self.values if values is None else values
        return dataclasses.replace(self, indices=indices, values=values)

    def expanded(self) -> "Scatter":
        values = expand(self.values, self.source, self.weights).astype(self.values.dtype)
        return dataclasses.replace(self, values=values, source=None, weights=None)

    def inside(self, shape: tuple[int, ...]) -> Array:
        sizes = jnp.array(shape[: self.k], jnp.int32)[None, :]
        return jnp.all((self.indices >= 0) & (self.indices < sizes), axis=1)

    def finer(self, k: int) -> "Scatter":
        """The same entries with at least k sparse dimensions."""
        scatter = self.expanded() if self.k < k else self
        while scatter.k < k:
            count, size, *rest = scatter.values.shape
            column = jnp.tile(jnp.arange(size, dtype=jnp.int32), count)[:, None]
            indices = jnp.concatenate([jnp.repeat(scatter.indices, size, axis=0), column], axis=1)
            scatter = scatter.having(indices, scatter.values.reshape(count * size, *rest))
        return scatter


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScatterSum:
    """The array is the sum of `scatters`, and of the running totals of the scans in `carries`."""

    scatters: tuple[Scatter, ...] = ()
    carries: tuple[object, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def looked_up(self) -> bool:
        return any(scatter.looked_up for scatter in self.scatters)

    @property
    def is_zero(self) -> bool:
        return not self.scatters and not self.carries


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """The array is not known to be sparse, because of `cause`, though lookups may be part of it."""

    cause: JaxprEqn | None = None
    looked_up: bool = False


Sparsity = ScatterSum | Dense


class Value(NamedTuple):
    """An array, its sparsity and maybe its factors. All are traced; what goes unused is dead code."""

    array: Any
    sparsity: Sparsity
    product: Product | None = None


def is_zero(sparsity: Sparsity) -> bool:
    return isinstance(sparsity, ScatterSum) and sparsity.is_zero


def blocked(eqn: JaxprEqn, sparsities: Iterable[Sparsity]) -> Dense:
    """The sparsity of a result that is dense, blamed on a dense operand's cause or else on `eqn`."""
    sparsities = list(sparsities)
    causes = (
        sparsity.cause for sparsity in sparsities if isinstance(sparsity, Dense) and sparsity.cause
    )
    return Dense(next(causes, eqn), any(sparsity.looked_up for sparsity in sparsities))


def add(eqn: JaxprEqn, *sparsities: Sparsity) -> Sparsity:
    sums = [sparsity for sparsity in sparsities if isinstance(sparsity, ScatterSum)]
    if len(sums) < len(sparsities):
        return blocked(eqn, sparsities)
    return ScatterSum(sum((s.scatters for s in sums), ()), sum((s.carries for s in sums), ()))


def each(eqn: JaxprEqn, sparsity: Sparsity, f: Callable[[Scatter], Scatter]) -> Sparsity:
    """The sparsity of a linear function of an array, given what that does to a scatter."""
    if isinstance(sparsity, Dense) or sparsity.carries:
        return blocked(eqn, [sparsity])
    return ScatterSum(tuple(map(f, sparsity.scatters)))


def to_entries(sparsity: ScatterSum, shape: tuple[int, ...], dtype: DTypeLike) -> Entries:
    if not sparsity.scatters:
        values = jnp.zeros((0, *shape[1:]), dtype)
        return Entries(jnp.zeros(0, jnp.int32), values, count_rows(shape[:1]), summed=False)
    depths = {scatter.k for scatter in sparsity.scatters}
    # Where rows and single entries are both looked up, an entry touches its row.
    k = max(depths) if len(depths) == 1 else min(max(depths), len(shape) - 1)
    return concatenate([regroup(_entries(s.finer(k), shape), shape, k) for s in sparsity.scatters])


def _entries(scatter: Scatter, shape: tuple[int, ...]) -> Entries:
    count = count_rows(shape[: scatter.k])
    ids = ravel(scatter.indices, shape[: scatter.k])
    return Entries(ids, scatter.values, count, False, scatter.source, scatter.weights)


def indices_under(corners: Array, window: Sequence[int], fits: Array) -> Array:
    """The indices that a window covers at each of `corners` [n, k]: -1 where it does not fit."""
    k = len(window)
    offsets = jnp.indices(window, jnp.int32).reshape(k, -1).T
    indices = corners[:, None, :] + offsets[None, :, :]
    return jnp.where(fits[:, None, None], indices, -1).reshape(-1, k)

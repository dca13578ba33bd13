"""Describes each array of a gradient's jaxpr: as a sum of scattered rows, or why it is not one."""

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

LARGE = 2**18  # A pass over a table with fewer entries than this is too cheap to warn about.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scatter:
    """Describes an array of zeros to which `values[i]` is added at `indices[i]`, for each i.

    A scatter may be factored through `source` and `weights`, as `Entries` may. A function that is
    linear and the same for every row can be applied to `values` even then. Any other function needs
    `expanded()` first.

    Attributes:
        indices: int32 `[n, k]`, into the array's first k axes. An index outside the array is padding,
            and adds nothing.
        values: `[n, *shape[k:]]`, or any number of such rows if there is a `source`.
        looked_up: Whether the rows come from a lookup, and not from a static slice.
        source: For each index, its row of `values`.
        weights: For each index, a factor for its row.
        costly: The equation of a lookup that reads much of the table, only for a second lookup to take
            a few of those rows.
    """

    indices: Array
    values: Array
    looked_up: bool = dataclasses.field(default=True, metadata={"static": True})
    source: Array | None = None
    weights: Array | None = None
    costly: JaxprEqn | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def k(self) -> int:
        """Returns the number of sparse dimensions, which are the leading axes that are indexed."""
        return self.indices.shape[-1]

    def having(self, indices: Array | None = None, values: Array | None = None) -> "Scatter":
        """Returns a copy with other indices, other values or both."""
        indices = self.indices if indices is None else indices
        values = self.values if values is None else values
        return dataclasses.replace(self, indices=indices, values=values)

    def expanded(self) -> "Scatter":
        """Returns the same scatter unfactored, with one row of values for each index."""
        values = expand(self.values, self.source, self.weights).astype(self.values.dtype)
        return dataclasses.replace(self, values=values, source=None, weights=None)

    def inside(self, shape: tuple[int, ...]) -> Array:
        """Returns, for each index, whether it lies inside an array of `shape`."""
        sizes = jnp.array(shape[: self.k], jnp.int32)[None, :]
        return jnp.all((self.indices >= 0) & (self.indices < sizes), axis=1)

    def finer(self, k: int) -> "Scatter":
        """Returns the same entries with at least `k` sparse dimensions, by splitting up its rows."""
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
    """Describes an array as a sum of scatters. With no terms, the array is zero.

    Attributes:
        scatters: The terms.
        carries: Further terms, inside the body of a scan. Each is a token for the value that one carry
            had when the iteration began, which the rule for `scan` looks for in the body's results.
    """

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
    """Describes an array that is not known to be sparse.

    Attributes:
        cause: The equation that made the array dense, for messages.
        looked_up: Whether the gradient of a lookup may be part of the array.
    """

    cause: JaxprEqn | None = None
    looked_up: bool = False


Sparsity = ScatterSum | Dense


class Part(NamedTuple):
    """Describes an array as `matrix[numbers]`, in which the number -1 stands for a row of zeros."""

    matrix: Array
    numbers: Array


class Value(NamedTuple):
    """Holds the equivalent forms of one array. All are traced, and unused ones are dead code.

    Attributes:
        array: The array as JAX would compute it.
        sparsity: The array as a sum of scatters, or the reason why it is not one.
        product: The array as a product of lookups and broadcasts, if it is one.
        part: The array as some rows of a larger array, if it is that.
        in_place: The same sum as `sparsity`, with values that are read from such a larger array.
    """

    array: Any
    sparsity: Sparsity
    product: Product | None = None
    part: Part | None = None
    in_place: ScatterSum | None = None


def is_zero(sparsity: Sparsity) -> bool:
    """Returns whether the array is known to be all zeros."""
    return isinstance(sparsity, ScatterSum) and sparsity.is_zero


def blocked(eqn: JaxprEqn, sparsities: Iterable[Sparsity]) -> Dense:
    """Describes a result that cannot stay sparse.

    Args:
        eqn: The equation that makes the result.
        sparsities: The sparsity of each operand.

    Returns:
        A `Dense` whose cause is that of the first dense operand with a cause, or else `eqn`.
    """
    sparsities = list(sparsities)
    causes = (
        sparsity.cause for sparsity in sparsities if isinstance(sparsity, Dense) and sparsity.cause
    )
    return Dense(next(causes, eqn), any(sparsity.looked_up for sparsity in sparsities))


def add(eqn: JaxprEqn, *sparsities: Sparsity) -> Sparsity:
    """Describes a sum of arrays.

    Args:
        eqn: The equation that makes the sum.
        *sparsities: The sparsity of each term.

    Returns:
        The scatters of all the terms, or dense if any term is dense.
    """
    sums = [sparsity for sparsity in sparsities if isinstance(sparsity, ScatterSum)]
    if len(sums) < len(sparsities):
        return blocked(eqn, sparsities)
    return ScatterSum(sum((s.scatters for s in sums), ()), sum((s.carries for s in sums), ()))


def each(eqn: JaxprEqn, sparsity: Sparsity, f: Callable[[Scatter], Scatter]) -> Sparsity:
    """Describes a linear function of an array.

    Args:
        eqn: The equation that applies the function.
        sparsity: The array's sparsity.
        f: The function's effect on one scatter.

    Returns:
        The changed scatters, or dense if the array is dense or includes a scan's carry.
    """
    if isinstance(sparsity, Dense) or sparsity.carries:
        return blocked(eqn, [sparsity])
    return ScatterSum(tuple(map(f, sparsity.scatters)))


def to_entries(sparsity: ScatterSum, shape: tuple[int, ...], dtype: DTypeLike) -> Entries:
    """Converts a sum of scatters to the back end's `Entries`.

    Args:
        sparsity: The sum, which includes no carry.
        shape: The shape of the array that the sum describes.
        dtype: The array's dtype.

    Returns:
        The entries, in which repeated ids are not yet summed.
    """
    if not sparsity.scatters:
        values = jnp.zeros((0, *shape[1:]), dtype)
        return Entries(jnp.zeros(0, jnp.int32), values, count_rows(shape[:1]), summed=False)
    depths = {scatter.k for scatter in sparsity.scatters}
    # If both rows and single entries are looked up, each entry counts as touching its whole row.
    k = max(depths) if len(depths) == 1 else min(max(depths), len(shape) - 1)
    return concatenate([regroup(_entries(s.finer(k), shape), shape, k) for s in sparsity.scatters])


def _entries(scatter: Scatter, shape: tuple[int, ...]) -> Entries:
    count = count_rows(shape[: scatter.k])
    ids = ravel(scatter.indices, shape[: scatter.k])
    return Entries(ids, scatter.values, count, False, scatter.source, scatter.weights)


def indices_under(corners: Array, window: Sequence[int], fits: Array) -> Array:
    """Lists the indices that a window covers at each of `corners`.

    Args:
        corners: `[n, k]` starts.
        window: The window's length on each of the k axes.
        fits: `[n]` booleans. All indices of a window that does not fit are -1.

    Returns:
        The indices, `[n * prod(window), k]`.
    """
    k = len(window)
    offsets = jnp.indices(window, jnp.int32).reshape(k, -1).T
    indices = corners[:, None, :] + offsets[None, :, :]
    return jnp.where(fits[:, None, None], indices, -1).reshape(-1, k)

"""Arrays that are described, and not stored: products of looked-up rows and of broadcasts.

Pooling makes such arrays. Forward, `(table[ids] * weights[..., None]).sum(1)` has a row for each id
just before the sum. Backward, the bags' gradient is broadcast to a row for each id just before the
scatter-add. XLA would store both. Given their factors, a sum can be a pooled lookup instead, and a
scatter-add can take one row a bag. pooling.py finds the factors.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ... import _backend
from ..._backend import Bags, RowDots
from ..._rows.indices import narrow

Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """An array whose dimension i lies along `axes[i]` of a product, and which repeats along the rest.

    Moving it about only renames axes, so that describing an array adds nothing to the trace.
    """

    array: ArrayLike
    axes: Axes

    @classmethod
    def of(cls, array: ArrayLike) -> "Factor":
        return cls(array, tuple(range(jnp.ndim(array))))

    @property
    def sizes(self) -> dict[int, int]:
        """Its length along each axis on which it varies."""
        return {a: n for a, n in zip(self.axes, jnp.shape(self.array), strict=True) if n != 1}

    def moved(self, places: Sequence[int]) -> "Factor":
        return Factor(self.array, tuple(places[axis] for axis in self.axes))

    def over(self, axes: Axes) -> Array:
        """The array with a dimension for each of `axes`, which include all that it varies on."""
        sizes = self.sizes
        order = [list(sizes).index(axis) for axis in axes if axis in sizes]
        squeezed = jnp.reshape(_backend.untyped(self.array), tuple(sizes.values()))
        return squeezed.transpose(order).reshape([sizes.get(axis, 1) for axis in axes])


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """Rows of a matrix, which lie along `axis`. An id outside it is clipped, or else reads `fill`."""

    table: Array
    ids: Factor
    axis: int
    fill: float | None  # Zero or NaN.

    def moved(self, places: Sequence[int]) -> "Lookup":
        return Lookup(self.table, self.ids.moved(places), places[self.axis], self.fill)


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """The product of `factors` and `lookups`, or zero where a mask differs from its flag."""

    shape: tuple[int, ...]
    factors: tuple[Factor, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    masks: tuple[tuple[Factor, bool], ...] = ()
    # Whether the array was cast to a narrower type. A gradient may skip that, but a model may not.
    rounded: bool = False

    @property
    def only_factor(self) -> Factor | None:
        """If the product is just a broadcast, of what."""
        plain = len(self.factors) == 1 and not (self.lookups or self.masks or self.rounded)
        return self.factors[0] if plain else None

    def moved(self, places: Sequence[int], shape: tuple[int, ...]) -> "Product":
        """Axis i becomes axis `places[i]` of a product of `shape`."""
        return Product(
            shape,
            tuple(factor.moved(places) for factor in self.factors),
            tuple(lookup.moved(places) for lookup in self.lookups),
            tuple((mask.moved(places), flag) for mask, flag in self.masks),
            self.rounded,
        )

    def times(self, other: "Product") -> "Product":
        return Product(
            self.shape,
            self.factors + other.factors,
            self.lookups + other.lookups,
            self.masks + other.masks,
            self.rounded or other.rounded,
        )


class Rows(NamedTuple):
    """`weights[i] * values[source[i]]` for each i, as in Entries."""

    values: Array
    source: Array
    weights: Array | None


def rows_of(product: Product, dtype: DTypeLike) -> Rows | None:
    """The rows along the last axis, if they are made of fewer rows than there are."""
    *others, axis = range(len(product.shape))
    view = _View(product, axis, tuple(others), _backend.widen(dtype))
    if not view.masks_whole_rows or 0 in product.shape or not jnp.issubdtype(dtype, jnp.floating):
        return None
    if not product.lookups:
        rows = view.broadcast_rows()
    elif len(product.lookups) == 1 and product.lookups[0].axis == axis and not view.wide_factors:
        rows = (
            view.looked_up_rows(product.lookups[0]) if view.is_small(product.lookups[0]) else None
        )
    else:
        return None
    if rows is None:
        return None
    values = rows.values.astype(dtype if rows.weights is None else view.dtype)
    weights = None if rows.weights is None else rows.weights.reshape(-1)
    return Rows(values, rows.source.reshape(-1), weights)


def summed(product: Product, axes: Axes, dtype: DTypeLike) -> Array | None:
    """The sum over `axes`, if it is a pooled lookup or the dot products of looked-up rows."""
    if not product.lookups or product.rounded or not axes or 0 in product.shape:
        return None
    lookup = max(product.lookups, key=lambda lookup: len(lookup.table))
    axis, wide = lookup.axis, _backend.widen(lookup.table.dtype)
    kept = tuple(a for a in range(len(product.shape)) if a not in axes and a != axis)
    view = _View(product, axis, (*kept, *(a for a in axes if a != axis)), wide)
    if (
        _backend.widen(dtype) != wide
        or not view.masks_whole_rows
        or any(other.axis != axis for other in product.lookups)
        or math.prod(lookup.ids.sizes.values()) < view.count  # As in a product with a matrix.
    ):
        return None
    if axis not in axes:
        total = _pooled(view, lookup, len(kept))
        place = sum(a < axis for a in kept)
        return None if total is None else jnp.moveaxis(total, -1, place).astype(dtype)
    total = _dots(view, lookup) if len(axes) == 1 else None
    return None if total is None else total.astype(dtype)


def reshaped(product: Product, shape: tuple[int, ...]) -> Product | None:
    """The product with other leading axes, or None if it changes its last axis too."""
    *others, axis = range(len(product.shape))
    if shape[-1] != product.shape[-1] or any(lookup.axis != axis for lookup in product.lookups):
        return None
    view = _View(product, axis, tuple(others), jnp.dtype(bool))

    def flat(factor: Factor) -> Factor:
        return Factor.of(view.spread(factor).reshape(shape[:-1]))

    lookups = [Lookup(x.table, flat(x.ids), len(shape) - 1, x.fill) for x in product.lookups]
    if view.wide_factors:  # A broadcast does not survive, but it can be written as a lookup.
        dtype = jnp.result_type(*(factor.array for factor in view.wide_factors))
        rows = dataclasses.replace(view, dtype=dtype).broadcast_rows(view.wide_factors)
        if rows is None:
            return None
        ids = Factor.of(rows.source.reshape(shape[:-1]))
        lookups.append(Lookup(rows.values, ids, len(shape) - 1, 0.0))
    if not lookups or not view.masks_whole_rows:
        return None
    masks = tuple((flat(mask), flag) for mask, flag in product.masks)
    factors = tuple(map(flat, view.narrow_factors))
    return Product(shape, factors, tuple(lookups), masks, product.rounded)


@dataclasses.dataclass(frozen=True)
class _View:
    """A product as rows along `axis`, with a dimension for each of its `others`."""

    product: Product
    axis: int
    others: Axes
    dtype: jnp.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.product.shape[axis] for axis in self.others)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def masks_whole_rows(self) -> bool:
        return all(self.axis not in mask.sizes for mask, _ in self.product.masks)

    @property
    def wide_factors(self) -> list[Factor]:
        return [factor for factor in self.product.factors if self.axis in factor.sizes]

    @property
    def narrow_factors(self) -> list[Factor]:
        return [factor for factor in self.product.factors if self.axis not in factor.sizes]

    def is_small(self, lookup: Lookup) -> bool:
        """Whether its table may stand for the rows. A large one may be a parameter, to be copied."""
        return len(lookup.table) < self.count and lookup.fill in (None, 0)

    def spread(self, factor: Factor) -> Array:
        return jnp.broadcast_to(factor.over(self.others), self.shape)

    def weights(self, factors: Iterable[Factor]) -> Array | None:
        arrays = [self.spread(factor).astype(self.dtype) for factor in factors]
        return functools.reduce(operator.mul, arrays) if arrays else None

    def masked(self, x: Array, otherwise: ArrayLike) -> Array:
        for mask, flag in self.product.masks:
            x = jnp.where(self.spread(mask) == flag, x, otherwise)
        return x

    def ids(self, lookup: Lookup) -> Array:
        ids, count = self.spread(lookup.ids), len(lookup.table)
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        return narrow(jnp.clip(ids, 0, count - 1) if lookup.fill is None else ids, count)

    def reads_nan(self, lookup: Lookup) -> Array | None:
        if lookup.fill in (None, 0):
            return None
        ids = self.ids(lookup)
        return self.masked((ids < 0) | (ids >= len(lookup.table)), False)

    def looked_up_rows(self, lookup: Lookup) -> Rows:
        source = self.masked(self.ids(lookup), -1)
        return Rows(lookup.table, source, self.weights(self.narrow_factors))

    def broadcast_rows(self, factors: Sequence[Factor] | None = None) -> Rows | None:
        """The product of the factors, by default all, or None if that has a row for each."""
        factors = self.product.factors if factors is None else factors
        used = tuple(a for a in self.others if any(a in f.sizes for f in self.wide_factors))
        sizes = [self.product.shape[axis] for axis in used]
        if math.prod(sizes) >= self.count:
            return None
        # Whatever varies no more than the rows do, such as a mean's divisor, goes into them.
        inside = [f for f in factors if set(f.sizes) <= {*used, self.axis}]
        values = jnp.ones((*sizes, self.product.shape[self.axis]), self.dtype)
        for factor in inside:
            values *= factor.over((*used, self.axis)).astype(self.dtype)
        source = Factor(lax.iota(jnp.int32, math.prod(sizes)).reshape(sizes), used)
        return Rows(
            values.reshape(math.prod(sizes), values.shape[-1]),
            self.masked(self.spread(source), -1),
            self.weights(f for f in factors if f not in inside),
        )


def _pooled(view: _View, lookup: Lookup, bag_dims: int) -> Array | None:
    if len(view.product.lookups) > 1 or view.wide_factors:
        return None
    shape = *view.shape[:bag_dims], math.prod(view.shape[bag_dims:])
    table, ids, weights = view.looked_up_rows(lookup)
    weights = None if weights is None else weights.reshape(shape)
    total = _backend.sum_bags(Bags(table, ids.reshape(shape), weights))
    if (nan := view.reads_nan(lookup)) is not None:
        total = jnp.where(nan.reshape(shape).any(-1, keepdims=True), jnp.nan, total)
    return total


def _dots(view: _View, lookup: Lookup) -> Array | None:
    rest = [other for other in view.product.lookups if other is not lookup]
    if not rest and view.wide_factors:
        rows = view.broadcast_rows()
    elif len(rest) == 1 and not view.wide_factors and view.is_small(rest[0]):
        rows = view.looked_up_rows(rest[0])
    else:
        return None
    if rows is None or _backend.mesh_of(lookup.table):
        return None
    ids, other = view.ids(lookup).reshape(-1), rows.values.astype(view.dtype)
    dots = _backend.run(RowDots(lookup.table, ids, other, rows.source.reshape(-1)))
    dots = dots.reshape(view.shape)
    if rows.weights is not None:
        dots = view.masked(dots * rows.weights, 0)
    nan = view.reads_nan(lookup)
    return dots if nan is None else jnp.where(nan, jnp.nan, dots)

"""Runs pooled lookups and their gradients on the kernels. Each tensor must pass `suits_kernels`."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jaxsparse import cpu_backend
from jaxsparse._interop import (
    MAX_ROWS,
    NO_INTEGERS,
    Shares,
    pack_integers,
    pack_lookup,
    pack_placement,
    pack_sum,
)

from .._tensors import runtime
from .._tensors.checks import FLOATS, is_ordinary, is_understood, outside_error
from .._tensors.gradients import CooGrad, arithmetic_dtype

INTEGERS = frozenset({torch.int32, torch.int64})
# The placement of a feature that has a lookup to itself and sums its bags.
ALONE = pack_placement(0, 0, mean=False)


class Features(NamedTuple):
    """Holds the features that one kernel call looks up, as joined results of `pack_feature`."""

    packed: bytes
    size: int


class Bags(NamedTuple):
    """Holds a checked copy of a batch, since the caller may refill the batch before it is used.

    Attributes:
        ids: A flat int32 tensor, with -1 for padding.
        offsets: The `bag_count + 1` bounds of the bags, as int32 rising from 0, or None if all bags
            have the same size.
        weights: A contiguous factor for each id, in the compute dtype, or None.
        bag_count: The number of bags, of all features together.
    """

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    bag_count: int

    def with_rows(self, rows: Tensor, size: int = 0) -> bytes:
        """Describes these bags to the kernels, together with a row for each bag of one feature.

        Args:
            rows: The result of `readable_rows`. The description is valid while it and the bags live.
            size: The number of rows, if that is not the length of the first axis.
        """
        ids, offsets, weights, bag_count = self
        size = size or rows.shape[0]
        width = rows.numel() // size
        stride = rows.stride(0) if rows.ndim == 2 and size > 1 else width
        return pack_lookup(
            ids.data_ptr(),
            0 if offsets is None else offsets.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            ids.numel(),
            bag_count,
            rows.data_ptr(),
            runtime.TYPE_NUMBERS[rows.dtype],
            size,
            width,
            stride * rows.itemsize,
        )


def suits_kernels(tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    """Tests whether the kernels can read a tensor, once it is contiguous.

    Args:
        tensor: The tensor to test.
        dtypes: `FLOATS` for a table or weights, or `INTEGERS` for ids.

    Returns:
        Whether it is a plain, non-empty CPU tensor whose ids or rows can be counted in int32.
    """
    if not (is_ordinary(tensor, dtypes) or (is_understood(tensor, dtypes) and tensor.is_cpu)):
        return False
    size = tensor.numel()
    if not (size and tensor.ndim):
        return False
    return size <= MAX_ROWS or (dtypes is not INTEGERS and tensor.shape[0] <= MAX_ROWS)


def has_kernels() -> bool:
    """Returns whether the native kernels are loaded and selected."""
    return cpu_backend() == "native"


def narrowed(ids: Tensor, rows: int) -> Tensor:
    """Checks ids of any shape, and returns a flat int32 copy.

    Raises:
        IndexError: If an id is outside a table of `rows` rows.
    """
    out = runtime.empty((ids.numel(),), torch.int32)
    try:
        runtime.host().narrow(ids.contiguous(), out, rows, -1)
    except IndexError:
        raise outside_error(ids, rows) from None
    return out


def _integers(contiguous: Tensor) -> bytes:
    """Describes ids or offsets to the kernels, for as long as the tensor lives."""
    return pack_integers(contiguous.data_ptr(), contiguous.numel(), contiguous.itemsize)


def pool(
    features: Features,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    bag_count: int,
    out: Tensor,
) -> Bags:
    """Pools the bags of several features into their columns of `out`.

    Args:
        features: The features.
        ids: The ids of all inputs, input by input.
        offsets: Where each bag starts, with or without the last one's end, or None for bags of one
            size.
        weights: A factor for each id, in the dtype of `out` and in memory of its own, or None.
        bag_count: The number of bags of all inputs.
        out: A row for each bag of one input, in the compute dtype.

    Returns:
        The checked batch.

    Raises:
        IndexError, ValueError: For a bad id or bad offsets. The message does not say which.
    """
    ids, bounds, given = ids.contiguous(), None, NO_INTEGERS
    if offsets is not None:
        offsets, bounds = offsets.contiguous(), runtime.empty((bag_count + 1,), torch.int32)
        given = _integers(offsets)
    bags = Bags(runtime.empty((ids.numel(),), torch.int32), bounds, weights, bag_count)
    runtime.host().pool(*features, bags.with_rows(out), _integers(ids), given)
    return bags


def pool_again(feature: bytes, bags: Bags, out: Tensor) -> None:
    """Pools checked bags of one size, which have no padding, into `out`."""
    runtime.host().pool(feature, 1, bags.with_rows(out), _integers(bags.ids), NO_INTEGERS)


def gather(feature: bytes, ids: Tensor, out: Tensor) -> Bags:
    """Copies one feature's row for each id to `out`, and returns the checked ids as bags of one id.

    Raises:
        IndexError: For a bad id. The message does not say which.
    """
    ids, count = ids.contiguous(), ids.numel()
    bags = Bags(runtime.empty((count,), torch.int32), None, None, count)
    runtime.host().gather(feature, bags.with_rows(out, count), _integers(ids))
    return bags


def scores(feature: bytes, ids: Tensor, queries: Tensor, out: Tensor) -> Tensor:
    """Writes to `out` the dot product of each id's row with its query, and returns the checked ids.

    Args:
        feature: A feature without padding.
        ids: Equally many ids for each query, in any shape.
        queries: The result of `readable_rows` for a matrix in the compute dtype.
        out: Room for a number for each id, in that dtype.

    Raises:
        IndexError: For a bad id. The message does not say which.
    """
    ids = ids.contiguous()
    bags = Bags(runtime.empty((ids.numel(),), torch.int32), None, None, queries.shape[0])
    runtime.host().dots(feature, 1, bags.with_rows(queries), _integers(ids), out.data_ptr())
    return bags.ids


def dots(features: Features, bags: Bags, rows: Tensor) -> Tensor:
    """Returns each id's row's dot product with its bag's row of `rows`, or 0 if no feature reads it."""
    out = runtime.empty(bags.ids.shape, rows.dtype).zero_()
    runtime.host().dots(*features, bags.with_rows(rows), NO_INTEGERS, out.data_ptr())
    return out


def readable_rows(rows: Tensor) -> Tensor:
    """Returns `rows`, or a copy if the kernels cannot follow its strides.

    The kernels read spaced rows of a matrix in place, which the gradient of a concatenation has.
    """
    return rows if rows.dim() == 2 and rows.stride(1) == 1 else rows.contiguous()


def table_gradients(
    tables: Sequence[tuple[Shares, torch.Size]], dtype: torch.dtype, rooms: Sequence[int]
) -> list[CooGrad]:
    """Sums the factored gradients of several tables by row, in one kernel call.

    Args:
        tables: Each table's gradient and shape.
        dtype: The compute dtype.
        rooms: For each table, the number of distinct rows to allocate for, at least 1. If any table
            has more, the ids are sorted a second time.

    Returns:
        For each table, every touched row once, in rising order, in memory of its own.
    """
    empty, sums, outputs = runtime.empty, [], []
    for (shares, (rows, *row)), room in zip(tables, rooms, strict=True):
        ids, values = empty((1, room), torch.int64), empty((room, *row), dtype)
        sums.append(CooGrad(ids, values))
        outputs.append(
            pack_sum(ids.data_ptr(), values.data_ptr(), room, rows, math.prod(row), len(shares))
        )
    all_shares = [shares for shares, _ in tables]
    counts = runtime.host().table_gradients(outputs, all_shares, runtime.TYPE_NUMBERS[dtype])
    if any(map(int.__gt__, counts, rooms)):
        return table_gradients(tables, dtype, [max(count, 1) for count in counts])
    for (ids, values), (_, (_, *row)), count, room in zip(sums, tables, counts, rooms, strict=True):
        if count < room:
            ids.resize_(1, count), values.resize_(count, *row)
    return sums


def next_room(room: int, rows: CooGrad, shape: torch.Size) -> int:
    """Returns the number of rows to allocate for a table's next gradient, given its last one.

    The room is kept while it roughly fits, so that the allocator can reuse its memory.
    """
    count = rows.values.shape[0]
    return room if room // 2 - 16 <= count <= room else min(count + count // 8 + 16, shape[0])


def can_coalesce(grad: CooGrad, shape: torch.Size) -> bool:
    """Returns whether `coalesce` can take `grad`, the gradient of a table of `shape`."""
    return (
        suits_kernels(grad.values)
        and suits_kernels(grad.indices, INTEGERS)
        and grad.indices.shape == (1, len(grad.values))
        and shape[0] <= MAX_ROWS
        and has_kernels()
    )


def coalesce(grad: CooGrad, rows: int) -> CooGrad:
    """Sums a gradient's repeated rows, by treating each entry as a bag of one id.

    Args:
        grad: A gradient that passes `can_coalesce`.
        rows: The number of rows in its table.

    Returns:
        Each row once, in at least float32, in new memory.
    """
    values, count = readable_rows(grad.values), len(grad.values)
    bags = Bags(narrowed(grad.indices, rows), None, None, count)
    table = bags.with_rows(values) + ALONE, torch.Size((rows, *values.shape[1:]))
    return table_gradients([table], arithmetic_dtype(values.dtype), [min(count, rows)])[0]

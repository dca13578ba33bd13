"""Runs pooled lookups and their gradients on the kernels. Each tensor must pass `suits_kernels`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jaxsparse import cpu_backend
from jaxsparse._interop import MAX_ROWS, Lookup, Shares, pack_placement

from .._tensors import runtime
from .._tensors.checks import FLOATS, is_understood, outside_error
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
        weights: A factor for each id, in the compute dtype, or None.
        bag_count: The number of bags, of all features together.
    """

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    bag_count: int

    def with_rows(self, rows: Tensor) -> Lookup:
        """Describes these bags to the kernels, together with a row for each bag of one feature."""
        return runtime.host().lookup(*self, rows)


def suits_kernels(tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    """Tests whether the kernels can read a tensor, once it is contiguous.

    Args:
        tensor: The tensor to test.
        dtypes: `FLOATS` for a table or weights, or `INTEGERS` for ids.

    Returns:
        Whether it is a plain, non-empty CPU tensor whose ids or rows can be counted in int32.
    """
    if not (is_understood(tensor, dtypes) and tensor.is_cpu and tensor.dim()):
        return False
    size = tensor.numel()
    return size > 0 and (size if dtypes is INTEGERS else tensor.shape[0]) <= MAX_ROWS


def has_kernels() -> bool:
    """Returns whether the native kernels are loaded and selected."""
    return cpu_backend() == "native"


def narrowed(ids: Tensor, rows: int, padding: int | None = None) -> Tensor:
    """Checks ids of any shape, and returns a flat int32 copy with -1 in place of `padding`.

    Raises:
        IndexError: If an id is outside a table of `rows` rows.
    """
    out = runtime.empty((ids.numel(),), torch.int32)
    try:
        runtime.host().narrow(ids.contiguous(), out, rows, -1 if padding is None else padding)
    except IndexError:
        raise outside_error(ids, rows) from None
    return out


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
    bounds = None
    if offsets is not None:
        offsets, bounds = offsets.contiguous(), runtime.empty((bag_count + 1,), torch.int32)
    bags = Bags(runtime.empty((ids.numel(),), torch.int32), bounds, weights, bag_count)
    runtime.host().pool(*features, ids.contiguous(), offsets, bags.with_rows(out))
    return bags


def dots(features: Features, bags: Bags, rows: Tensor) -> Tensor:
    """Returns each id's row's dot product with its bag's row of `rows`, or 0 if no feature reads it."""
    out = runtime.empty(bags.ids.shape, rows.dtype).zero_()
    runtime.host().dots(*features, bags.with_rows(rows), out)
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
    empty = runtime.empty
    outputs = [
        (shares, shape[0], empty((1, room), torch.int64), empty((room, *shape[1:]), dtype))
        for (shares, shape), room in zip(tables, rooms, strict=True)
    ]
    counts = runtime.host().table_gradients(outputs)
    if any(map(int.__gt__, counts, rooms)):
        return table_gradients(tables, dtype, [max(count, 1) for count in counts])
    return [
        CooGrad(ids.resize_(1, count), sums.resize_(count, *shape[1:]))
        for (_, _, ids, sums), (_, shape), count in zip(outputs, tables, counts, strict=True)
    ]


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
    lookup = Bags(narrowed(grad.indices, rows), None, None, count).with_rows(values)
    table = lookup.packed + ALONE, torch.Size((rows, *values.shape[1:]))
    return table_gradients([table], arithmetic_dtype(values.dtype), [min(count, rows)])[0]

"""Runs pooled lookups and their gradients on the kernels. Each tensor must pass `suits_kernels`."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from jaxsparse import cpu_backend
from jaxsparse._interop import MAX_ROWS

from .._tensors import runtime
from .._tensors.checks import FLOATS, is_understood
from .._tensors.gradients import CooGrad, arithmetic_dtype

INTEGERS = frozenset({torch.int32, torch.int64})


class Bags(NamedTuple):
    """Holds a checked copy of a batch's ids, since the caller may refill the batch before `backward`.

    Attributes:
        ids: A flat int32 tensor, with -1 for padding.
        offsets: The `count + 1` bounds of the bags, as int32 rising from 0, or None if all bags
            have the same size.
        count: The number of bags.
    """

    ids: Tensor
    offsets: Tensor | None
    count: int  # type: ignore[assignment]

    @classmethod
    def of(
        cls, ids: Tensor, offsets: Tensor | None, count: int, rows: int, padding: int | None = None
    ) -> "Bags":
        """Checks a batch's ids, and copies them to int32.

        Args:
            ids: The ids, in any shape.
            offsets: The bounds of the bags, already checked, or None for bags of one size.
            count: The number of bags.
            rows: The number of rows in the table.
            padding: An id to treat as padding, or None.

        Returns:
            The bags.

        Raises:
            IndexError: If an id is outside the table.
        """
        narrowed = ids.new_empty(ids.numel(), dtype=torch.int32)
        try:
            runtime.host().narrow(
                ids.contiguous(), narrowed, rows, -1 if padding is None else padding
            )
        except IndexError:
            outside = ids[(ids < 0) | (ids >= rows)][0]
            raise IndexError(
                f"There is an id {int(outside)}, but the table has {rows} rows. Use ids from 0 to "
                f"{rows - 1}, and padding_idx for padding."
            ) from None
        return cls(narrowed, offsets, count)

    def bounds(self) -> Tensor:
        """Returns `offsets`, or the equivalent for bags of one size."""
        if self.offsets is not None:
            return self.offsets
        size = len(self.ids) // self.count
        return torch.arange(0, len(self.ids) + 1, size, dtype=torch.int32, device="cpu")

    def sizes(self) -> Tensor:
        """Returns a column with the number of ids in each bag, not counting padding."""
        return sum_bags(
            self.ids.new_ones((1, 1), dtype=torch.float32), self._replace(ids=self.ids.clamp(max=0))
        )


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
    return size > 0 and (size if dtypes is INTEGERS else len(tensor)) <= MAX_ROWS


def has_kernels() -> bool:
    """Returns whether the native kernels are loaded and selected."""
    return cpu_backend() == "native"


def sum_bags(table: Tensor, bags: Bags, weights: Tensor | None = None) -> Tensor:
    """Sums the rows of each bag.

    Args:
        table: A contiguous table.
        bags: The ids to look up.
        weights: An optional factor for each id, in the table's compute dtype.

    Returns:
        One row for each bag, in the table's compute dtype.
    """
    sums = table.new_empty((bags.count, *table.shape[1:]), dtype=arithmetic_dtype(table.dtype))
    runtime.host().sum_bags(table, bags.ids, bags.offsets, weights, sums)
    return sums


def table_gradient(
    grad: Tensor, bags: Bags, weights: Tensor | None, rows: int, guess: int
) -> CooGrad:
    """Computes the gradient of `sum_bags` with respect to the table.

    Args:
        grad: The gradient of the sums, with one row for each bag.
        bags: The ids that were looked up.
        weights: The factor for each id, or None.
        rows: The number of rows in the table.
        guess: The number of distinct rows to allocate for. If there are more, the ids are sorted a
            second time.

    Returns:
        Each touched row once, in rising order, in at least float32.
    """
    # The kernel reads spaced rows in place, which the gradient of a concatenation produces.
    if not (grad.dim() == 2 and grad.stride(1) == 1):
        grad = grad.contiguous()
    room, row = min(guess + 1, len(bags.ids), rows), grad.shape[1:]
    found = bags.ids.new_empty((1, room), dtype=torch.int64)
    sums = grad.new_empty((room, *row), dtype=arithmetic_dtype(grad.dtype))
    count = runtime.host().table_gradient(
        grad, (bags.ids, bags.offsets, weights), found, sums, rows
    )
    if count > room:
        return table_gradient(grad, bags, weights, rows, count)
    return CooGrad(found.resize_(1, count), sums.resize_(count, *row))


def weights_gradient(grad: Tensor, bags: Bags, table: Tensor) -> Tensor:
    """Computes the gradient of `sum_bags` with respect to its weights.

    Args:
        grad: The gradient of the sums, with one row for each bag.
        bags: The ids that were looked up.
        table: The contiguous table.

    Returns:
        For each id, the dot product of its row with its bag's gradient.
    """
    places = torch.arange(len(bags.ids), dtype=torch.int32, device="cpu")
    source = torch.searchsorted(bags.bounds()[1:], places, right=True, out_int32=True)
    dots = grad.new_empty(len(places))
    runtime.host().dot_rows(table, bags.ids, grad.contiguous(), source, dots)
    return dots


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
    bags = Bags.of(grad.indices, None, len(grad.values), rows)
    return table_gradient(grad.values, bags, None, rows, guess=rows)

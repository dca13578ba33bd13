"""Pooled lookups and their gradients on the kernels, for tensors that `suits_kernels`."""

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
    """Checked ids, in a copy of their own, since the caller may refill a batch before `backward`."""

    ids: Tensor  # int32, flat, with -1 for padding.
    offsets: (
        Tensor | None
    )  # int32, ascending from 0, one more than `count`. None if bags are equal.
    count: int  # type: ignore[assignment]

    @classmethod
    def of(
        cls, ids: Tensor, offsets: Tensor | None, count: int, rows: int, padding: int | None = None
    ) -> "Bags":
        own = ids.new_empty(ids.numel(), dtype=torch.int32)
        try:
            runtime.host().narrow(ids.contiguous(), own, rows, -1 if padding is None else padding)
        except IndexError:
            wild = ids[(ids < 0) | (ids >= rows)][0]
            raise IndexError(
                f"There is an id {int(wild)}, but the table has {rows} rows. Use ids from 0 to "
                f"{rows - 1}, and padding_idx for padding."
            ) from None
        return cls(own, offsets, count)

    def bounds(self) -> Tensor:
        if self.offsets is not None:
            return self.offsets
        size = len(self.ids) // self.count
        return torch.arange(0, len(self.ids) + 1, size, dtype=torch.int32, device="cpu")

    def sizes(self) -> Tensor:
        """The number of ids in each bag, without padding."""
        return sum_bags(
            self.ids.new_ones((1, 1), dtype=torch.float32), self._replace(ids=self.ids.clamp(max=0))
        )


def suits_kernels(tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    """Ids, and the rows of a matrix, must also be few enough to count in int32."""
    if not (is_understood(tensor, dtypes) and tensor.is_cpu and tensor.dim()):
        return False
    size = tensor.numel()
    return size > 0 and (size if dtypes is INTEGERS else len(tensor)) <= MAX_ROWS


def has_kernels() -> bool:
    return cpu_backend() == "native"


def sum_bags(table: Tensor, bags: Bags, weights: Tensor | None = None) -> Tensor:
    """A row for each bag, in at least float32, which is the type of `weights` too."""
    sums = table.new_empty((bags.count, *table.shape[1:]), dtype=arithmetic_dtype(table.dtype))
    runtime.host().sum_bags(table, bags.ids, bags.offsets, weights, sums)
    return sums


def table_gradient(
    grad: Tensor, bags: Bags, weights: Tensor | None, rows: int, guess: int
) -> CooGrad:
    """The gradient of `sum_bags` for a table of `rows`, with each row once, in rising order.

    There is room for `guess` rows at first. If that is too few, the ids are sorted a second time.
    """
    if not (grad.dim() == 2 and grad.stride(1) == 1):  # As the slices of a concatenation are.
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
    places = torch.arange(len(bags.ids), dtype=torch.int32, device="cpu")
    source = torch.searchsorted(bags.bounds()[1:], places, right=True, out_int32=True)
    dots = grad.new_empty(len(places))
    runtime.host().dot_rows(table, bags.ids, grad.contiguous(), source, dots)
    return dots


def can_coalesce(grad: CooGrad, shape: torch.Size) -> bool:
    return (
        suits_kernels(grad.values)
        and suits_kernels(grad.indices, INTEGERS)
        and grad.indices.shape == (1, len(grad.values))
        and shape[0] <= MAX_ROWS
        and has_kernels()
    )


def coalesce(grad: CooGrad, rows: int) -> CooGrad:
    """Each row once, in at least float32."""
    bags = Bags.of(grad.indices, None, len(grad.values), rows)
    return table_gradient(grad.values, bags, None, rows, guess=rows)

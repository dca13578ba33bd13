"""Hands a lookup's gradient to its tables: factored to the fused ones, and as COO to the others."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _compat
from .._engine import lookup
from .._engine.pending import OutputGrad, Readers
from .._optimizer.fusion import ACCUMULATING, FusedTable
from .._tensors.checks import FLOATS, check_tensor
from .._tensors.gradients import CooGrad, as_gradient


def must_be_differentiable(*operands: Tensor | None) -> bool:
    """Says whether `create_graph=True` needs a backward pass's graph, given what the pass multiplies."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def checked_rows(grad: Tensor) -> Tensor:
    """Returns the gradient of a lookup's output in memory that the kernels can read, or raises."""
    if grad.layout is not torch.strided or grad.is_neg():
        grad = grad.to_dense().resolve_neg()
    check_tensor(grad, "The gradient of a lookup", FLOATS)
    return lookup.readable_rows(grad)


def listed(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Returns a COO gradient with an entry for each id, which is differentiable in `values`."""
    return CooGrad(ids[None], values).to_coo(shape)


def usable(fused: Sequence[FusedTable | None]) -> Sequence[FusedTable | None]:
    """Returns `fused` if this backward pass may leave pending gradients, and otherwise nothing.

    `torch.autograd.grad` and `backward(inputs=...)` must leave `.grad` alone, or some of it.
    `create_graph=True` turns autograd on, and needs a gradient that it can differentiate.
    """
    allowed = any(fused) and _compat.accumulates_everywhere() and not torch.is_grad_enabled()
    return fused if allowed else ()


def table_gradients(
    grad: OutputGrad,
    tables: Iterable[tuple[bool, torch.Size, torch.dtype, Readers]],
    fused: Sequence[FusedTable | None],
    rooms: list[int],
) -> list[Tensor | None]:
    """Gives each table its share of a lookup's gradient.

    Args:
        grad: The lookup's gradient.
        tables: For each table: whether it needs a gradient, its shape and dtype, and its features.
        fused: The result of `usable`.
        rooms: For each table, the number of rows to allocate for. This updates the list for the
            next call.

    Returns:
        The gradient that autograd is to accumulate for each table, or None if there is none.
    """
    results: list[Tensor | None] = [None] * len(rooms)
    dtypes, summands = {}, []  # Of the tables that get an ordinary gradient.
    with ACCUMULATING:
        for i, (wanted, shape, dtype, readers) in enumerate(tables):
            if not wanted or (fused and (table := fused[i]) and table.take(grad, readers, shape)):
                continue
            shares = grad.lookup.packed.join(readers.placements)
            dtypes[i] = dtype
            summands.append((shares, shape))
    if not summands:
        return results
    sums = lookup.table_gradients(summands, grad.rows.dtype, [rooms[i] for i in dtypes])
    for (i, dtype), (_, shape), rows in zip(dtypes.items(), summands, sums, strict=True):
        rooms[i] = lookup.next_room(rooms[i], rows, shape)
        results[i] = as_gradient(rows, shape, dtype, cast=False)
    return results

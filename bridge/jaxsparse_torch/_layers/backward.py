"""Hands a lookup's gradient to its tables: factored to the fused ones, and as COO to the others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._engine import lookup
from .._engine.pending import OutputGrad, Readers
from .._optimizer.accumulation import ACCUMULATING, accumulate, fits, may_bypass_autograd
from .._optimizer.fusion import FusedTable
from .._tensors.checks import check_tensor, is_ordinary
from .._tensors.gradients import CooGrad, as_gradient


class Target(NamedTuple):
    """Describes a table that a lookup has read, as it was at that time.

    Attributes:
        shape, dtype: The table's.
        readers: The lookup's features that read the table.
        fused: The table's record if it is fused.
    """

    shape: torch.Size
    dtype: torch.dtype
    readers: Readers
    fused: FusedTable | None


def must_be_differentiable(*operands: Tensor | None) -> bool:
    """Says whether `create_graph=True` needs a backward pass's graph, given what the pass multiplies."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def checked_rows(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Returns the gradient of an output of `shape` and `dtype`, as the kernels can read it, or raises."""
    if not is_ordinary(grad, (dtype,)):
        if grad.layout is not torch.strided or grad.is_neg():
            grad = grad.to_dense().resolve_neg()
        check_tensor(grad, "The gradient of a lookup", (dtype,))
    if grad.shape != shape or not grad.is_cpu:  # autograd checks these before it runs any hook.
        raise RuntimeError(
            f"The gradient of a lookup has shape {tuple(grad.shape)} on {grad.device}, but the output "
            f"had shape {tuple(shape)} on the CPU. A hook must not resize or move a gradient."
        )
    return lookup.readable_rows(grad)


def listed(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Returns a COO gradient with an entry for each id, which is differentiable in `values`."""
    return CooGrad(ids[None], values).to_coo(shape)


def may_write_grad() -> bool:
    """Says whether this backward pass may write to `.grad` itself, and return nothing to autograd.

    `torch.autograd.grad` and `backward(inputs=...)` must leave `.grad` alone, or some of it.
    `create_graph=True` turns autograd on, and needs a gradient that it can differentiate.
    """
    return _compat.accumulates_everywhere() and not torch.is_grad_enabled()


def table_gradients(
    grad: OutputGrad,
    targets: Sequence[Target],
    wanted: Sequence[bool],
    rooms: list[int],
    params: Sequence[Tensor | None] = (),
) -> list[Tensor | None]:
    """Gives each table its share of a lookup's gradient.

    Args:
        grad: The lookup's gradient.
        targets: The tables.
        wanted: For each table, whether it needs a gradient.
        rooms: For each table, the number of rows to allocate for. This updates the list for the
            next call.
        params: For each table, the parameter if it is one. Its COO gradient may then go straight to
            `.grad`, where autograd would first take the gradient apart and build it again.

    Returns:
        The gradient that autograd is to accumulate for each table, or None if there is none.
    """
    results: list[Tensor | None] = [None] * len(targets)
    writes = may_write_grad()
    with ACCUMULATING:
        unfused = [
            i
            for i, (shape, _, readers, fused) in enumerate(targets)
            if wanted[i] and not (writes and fused and fused.take(grad, readers, shape))
        ]
    if not unfused:
        return results
    join = grad.lookup.join
    summands = [(join(targets[i].readers.placements), targets[i].shape) for i in unfused]
    sums = lookup.table_gradients(summands, grad.rows.dtype, [rooms[i] for i in unfused])
    with ACCUMULATING:
        for i, rows in zip(unfused, sums, strict=True):
            shape, dtype, _, _ = targets[i]
            rooms[i] = lookup.next_room(rooms[i], rows, shape)
            coo = as_gradient(rows, shape, dtype, cast=False)
            param = params[i] if writes and params else None
            if param is not None and may_bypass_autograd(param) and fits(coo, param):
                accumulate(param, coo)
            else:
                results[i] = coo
    return results

"""Pools the bags of any number of tables in one autograd node, with one kernel call each way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from .. import _compat
from .._engine import lookup
from .._engine.lookup import Bags
from .._engine.pending import OutputGrad, Readers
from .._tensors import runtime
from .._tensors.checks import FLOATS, check_tensor
from .._tensors.gradients import arithmetic_dtype
from .._tensors.ownership import holders, holders_of_a_temporary
from . import backward
from .plan import Plan


class Batch(NamedTuple):
    """Holds the caller's batch, which lists its bags input by input and has not been checked.

    Attributes:
        ids: int32 or int64 ids, in any shape.
        offsets: Where each bag starts, with or without the last one's end, or None if all bags have
            one size.
        weights: A factor for each id, or None.
        size: The number of bags of each input.
        bag_count: The number of bags of all inputs.
        bag_sizes: For flat ids, the one size of each input's bags, if that is known. A trace can then
            divide the ids without offsets.
    """

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    size: int
    bag_count: int
    bag_sizes: tuple[int, ...] = ()

    def suits_kernels(self) -> bool:
        """Says whether the kernels are selected and can read this batch."""
        ids, offsets, weights = self.ids, self.offsets, self.weights
        return (
            self.size > 0
            and lookup.suits_kernels(ids, lookup.INTEGERS)
            and (offsets is None or lookup.suits_kernels(offsets, lookup.INTEGERS))
            and (weights is None or (lookup.suits_kernels(weights) and weights.shape == ids.shape))
            and not torch.overrides.has_torch_function((ids, offsets, weights))
            and lookup.has_kernels()
        )


def pool(plan: Plan, batch: Batch, tables: Sequence[Tensor]) -> Tensor:
    """Pools the features that a plan covers.

    Args:
        plan: The plan.
        batch: A batch that suits the kernels.
        tables: The plan's covered tables.

    Returns:
        The output in the compute dtype. The columns of the other features are left unwritten.

    Raises:
        IndexError, ValueError: For a bad id or bad offsets. The message does not say which.
    """
    return _apply((plan, batch), batch.weights, *tables)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Batch], weights: Any, *tables: Tensor) -> Tensor:
        plan, batch = call
        dtype, factors = plan.compute_dtype, None
        if weights is not None:
            factors = runtime.empty((weights.numel(),), dtype)
            factors.view(weights.shape).copy_(weights)
            if weights.requires_grad:
                ctx.save_for_backward(weights, *tables)
        out = runtime.empty((batch.size, plan.columns[-1]), dtype)
        features = plan.kernel_features
        ctx.bags = lookup.pool(features, batch.ids, batch.offsets, factors, batch.bag_count, out)
        ctx.plan, ctx.shape = plan, out.shape
        ctx.params = [table if type(table) is Parameter else None for table in tables]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, bags = ctx.plan, ctx.bags
        weights, *tables = ctx.saved_tensors or [None]
        for table, target in zip(tables, plan.targets, strict=False):
            check_tensor(table, "A table", FLOATS)
            found = table.shape, arithmetic_dtype(table.dtype), table.is_cpu
            if found != (target.shape, plan.compute_dtype, True):
                raise RuntimeError(
                    "A table was changed or moved before backward. Run forward again."
                )
        if backward.must_be_differentiable(grad, weights):
            return None, *_differentiable_gradients(plan, bags, grad, weights, tables)
        fused = plan.has_fused and backward.may_write_grad()
        is_private = fused and holders(grad) == holders_of_a_temporary()
        rows = backward.checked_rows(grad, ctx.shape, plan.compute_dtype)
        for_weights = None
        if weights is not None:
            contiguous = [table.contiguous() for table in tables]
            features = plan.features_for(contiguous)
            for_weights = lookup.dots(features, bags, rows).view(weights.shape)
        if fused and not is_private and rows is grad:
            # The step reads the rows later, when they might have been refilled.
            rows = rows.clone()
        output, wanted = OutputGrad.of(bags, rows), ctx.needs_input_grad[2:]
        for_tables = backward.table_gradients(output, plan.targets, wanted, plan.rooms, ctx.params)
        return None, for_weights, *for_tables


_apply = _compat.plain_apply(_Pool)


def _differentiable_gradients(
    plan: Plan, bags: Bags, grad: Tensor, weights: Tensor | None, tables: Sequence[Tensor]
) -> list[Tensor | None]:
    """Returns the gradients for the weights and each table through torch's differentiable operators.

    This serves `create_graph=True`, and stores a row for each id.
    """
    factors = bags.weights if weights is None else weights.flatten().to(grad.dtype)
    for_weights = grad.new_zeros(len(bags.ids))
    for_tables = []
    starts = {feature.input: c for feature, c in zip(plan.features, plan.columns, strict=False)}
    for i, (shape, _, readers, _) in enumerate(plan.targets):
        all_ids, all_values = [], []
        for input, (places, sources) in _positions(bags, readers, len(grad)).items():
            ids = bags.ids[places].long()
            values = grad[sources, starts[input] : starts[input] + shape[1]]
            if weights is not None:
                rows = functional.embedding(ids, tables[i], sparse=True)
                for_weights = for_weights.index_put((places,), (rows * values).sum(1))
            if plan.means[i]:
                values = values / sources.bincount()[sources, None]
            all_ids.append(ids)
            all_values.append(values if factors is None else values * factors[places, None])
        for_tables.append(backward.listed(torch.cat(all_ids), torch.cat(all_values), shape))
    return [None if weights is None else for_weights.view(weights.shape), *for_tables]


def _positions(bags: Bags, readers: Readers, size: int) -> dict[int, tuple[Tensor, Tensor]]:
    """Returns, for each input, the positions of its ids that are not padding, and the bag of each."""
    bounds = bags.offsets
    if bounds is None:
        bounds = torch.arange(bags.bag_count + 1, device="cpu") * (len(bags.ids) // bags.bag_count)
    found = {}
    for input in readers.inputs:
        edges = bounds[input * size : (input + 1) * size + 1].long()
        places = torch.arange(int(edges[0]), int(edges[-1]), device="cpu")
        real = bags.ids[places] >= 0
        found[input] = places[real], torch.repeat_interleave(edges.diff())[real]
    return found

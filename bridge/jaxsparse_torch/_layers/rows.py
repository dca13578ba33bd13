"""Defines the autograd nodes of `Embedding`: a fused lookup of rows, and the scores of rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from jaxsparse._interop import pack_feature

from .._engine import lookup
from .._engine.lookup import Bags, Features
from .._engine.pending import SOLE_READER, OutputGrad
from .._optimizer.fusion import FusedTable
from .._tensors import runtime
from .._tensors.checks import FLOATS, check_tensor
from .._tensors.gradients import arithmetic_dtype
from .._tensors.ownership import holders, holders_of_a_temporary
from . import backward


class Call(NamedTuple):
    """Holds the arguments of a lookup that are not differentiated.

    Attributes:
        ids: The ids, which suit the kernels but have not been checked.
        padding: The id whose row is read but not trained, or None.
        fused: The table's record if it is fused.
        rooms: A list of one number: the rows to allocate for the next gradient.
    """

    ids: Tensor
    padding: int | None
    fused: FusedTable | None
    rooms: list[int]


class Rows(torch.autograd.Function):
    """Looks rows up as torch does, and gives the table its gradient as bags of one id."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, call: Call) -> Tensor:
        ctx.ids = lookup.narrowed(call.ids, len(table), call.padding)
        ctx.call, ctx.table = call._replace(ids=ctx.ids), (table.shape, table.dtype)
        return functional.embedding(call.ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        (shape, dtype), ids = ctx.table, ctx.ids
        if backward.must_be_differentiable(grad):
            values = grad.reshape(len(ids), -1)
            return backward.listed(ids[ids >= 0].long(), values[ids >= 0], shape), None
        is_private = holders(grad) == holders_of_a_temporary()
        rows = backward.checked_rows(grad).reshape(len(ids), -1)
        rows = lookup.readable_rows(rows.to(arithmetic_dtype(dtype), copy=not is_private))
        return _table_gradient(ctx, Bags(ids, None, None, len(ids)), rows), None


class Scores(torch.autograd.Function):
    """Computes `einsum("bd,bkd->bk", query, table[ids])`, with no row stored for an id in either pass.

    The scores are flat, since torch forbids changing in place a view that a Function has made. The
    backward pass is two pooled sums, in which each score's gradient is its id's weight. The query's
    gradient pools the table's rows, and the table's gradient pools the query's.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, query: Tensor, call: Call) -> Tensor:
        ids = lookup.narrowed(call.ids, len(table))
        ctx.call, ctx.table = call._replace(ids=ids), (table.shape, table.dtype)
        ctx.save_for_backward(query, table if query.requires_grad else None)
        ctx.queries = len(query)
        bags = Bags(ids, None, None, len(query))
        return lookup.dots(_sole_feature(table), bags, query)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        query, table = ctx.saved_tensors
        (shape, dtype), ids, padding = ctx.table, ctx.call.ids, ctx.call.padding
        trained = ids if padding is None else ids.masked_fill(ids == padding, -1)
        check_tensor(query, "The query", (arithmetic_dtype(dtype),))
        if query.shape != (ctx.queries, shape[1]) or not query.is_cpu:
            raise RuntimeError("The query was changed or moved before backward. Run score again.")
        grad = grad.to_dense().reshape(ctx.queries, -1)
        if table is not None:
            check_tensor(table, "The table", FLOATS)
            if (table.shape, table.dtype) != ctx.table or not table.is_cpu:
                raise RuntimeError(
                    "The table was changed or moved before backward. Run score again."
                )
        for_table = for_query = None
        if backward.must_be_differentiable(grad, query):
            values = (grad[:, :, None] * query[:, None]).flatten(0, 1)[trained >= 0]
            if table is not None:
                rows = functional.embedding(ids.view(grad.shape), table, padding, sparse=True)
                for_query = torch.einsum("bk,bkd->bd", grad, rows.to(grad.dtype))
            return backward.listed(trained[trained >= 0].long(), values, shape), for_query, None
        weights = runtime.empty(ids.shape, query.dtype)
        weights.view(grad.shape).copy_(backward.checked_rows(grad))
        if table is not None:
            for_query, table = runtime.empty(query.shape, query.dtype), table.contiguous()
            lookup.pool(_sole_feature(table), ids, None, weights, len(query), for_query)
        if ctx.needs_input_grad[0]:
            # The step reads a fused table's queries later, when they might have been refilled.
            rows = query.detach().clone() if ctx.call.fused else query
            bags = Bags(trained, None, weights, len(query))
            for_table = _table_gradient(ctx, bags, lookup.readable_rows(rows))
        return for_table, for_query, None


def _sole_feature(table: Tensor) -> Features:
    return Features(pack_feature(runtime.host().matrix(table), lookup.ALONE, None), 1)


def _table_gradient(ctx: Any, bags: Bags, rows: Tensor) -> Tensor | None:
    """Gives the table of a node its gradient, and returns what autograd is to accumulate."""
    call, (shape, dtype) = ctx.call, ctx.table
    target = backward.Target(shape, dtype, SOLE_READER, call.fused)
    grad = OutputGrad.of(bags, rows.detach())
    return backward.table_gradients(grad, [target], [True], call.rooms)[0]

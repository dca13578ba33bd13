"""Defines the autograd nodes of `Embedding`: a fused lookup of rows, and the scores of rows."""

import dataclasses
import operator
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxsparse._interop import pack_feature

from .. import _compat
from .._engine import lookup
from .._engine.lookup import Bags
from .._engine.pending import SOLE_READER, OutputGrad
from .._optimizer.fusion import fused_tables, tables_for_lookup
from .._tensors import runtime
from .._tensors.checks import FLOATS, check_tensor, memory_of, outside_error
from .._tensors.gradients import arithmetic_dtype
from .._tensors.ownership import holders, holders_of_a_temporary
from . import backward
from .base import is_covered, must_be_called, padding_of, watch_for_dense_gradient

_OPTIONS = operator.itemgetter("padding_idx", "sparse", "max_norm", "scale_grad_by_freq")
_HOOKS = operator.itemgetter(*_compat.MODULE_HOOKS)


@dataclasses.dataclass(slots=True)
class TablePlan:
    """Describes an `Embedding` whose table the kernels cover.

    Attributes:
        memory: The table's `memory_of`.
        target: What the table's gradient needs.
        padding: The id whose row is read but not trained, or None.
        padded: The table as a packed feature with that padding.
        whole: The table as a packed feature without padding.
        compute_dtype: The dtype in which the kernels multiply and sum.
        must_be_called: Whether `score` has to call the layer, for its hooks or its own `forward`.
        rooms: A list of one number: the rows to allocate for the next gradient.
    """

    memory: object
    target: backward.Target
    padding: int | None
    padded: bytes
    whole: bytes
    compute_dtype: torch.dtype
    must_be_called: bool
    rooms: list[int]


_plans: weakref.WeakKeyDictionary[nn.Module, tuple[object, TablePlan | None]] = (
    weakref.WeakKeyDictionary()
)


def table_plan(layer: Any, table: Tensor) -> TablePlan | None:
    """Returns the plan for a lookup whose ids suit the kernels, or None if they do not cover `table`.

    As in plan.py, the answer is kept for as long as a few facts about the layer stay the same.

    Raises:
        RuntimeError: If the table is fused and has changed.
    """
    attributes, memory = vars(layer), memory_of((table,))
    facts = (
        fused_tables(layer),
        id(table),
        memory,
        _OPTIONS(attributes),
        [*map(tuple, _HOOKS(attributes))],
        type(layer),
        "forward" in attributes,
    )
    known, plan = _plans.get(layer, (None, None))
    if known == facts:
        return plan
    fused, rooms = tables_for_lookup(layer).get(""), plan.rooms if plan else [1]
    watch_for_dense_gradient(layer, layer)
    plan = None
    if is_covered(layer, table):
        matrix, padding = runtime.matrix(table), padding_of(layer, table.shape[0])
        plan = TablePlan(
            memory,
            backward.Target(table.shape, table.dtype, SOLE_READER, fused),
            padding,
            pack_feature(matrix, lookup.ALONE, padding),
            pack_feature(matrix, lookup.ALONE, None),
            arithmetic_dtype(table.dtype),
            must_be_called(layer),
            rooms,
        )
    _plans[layer] = facts, plan
    return plan


class _Rows(torch.autograd.Function):
    """Looks rows up as torch does, and gives the table its gradient as bags of one id."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, call: tuple[TablePlan, Tensor]) -> Tensor:
        plan, ids = call
        (rows, width), dtype, _, _ = plan.target
        out = runtime.empty((*ids.shape, width), dtype)
        try:
            ctx.call = plan, lookup.gather(plan.padded, ids, out), out.shape
        except IndexError:
            raise outside_error(ids, rows) from None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        plan, bags, shape = ctx.call
        if backward.must_be_differentiable(grad):
            ids, values = bags.ids, grad.reshape(bags.bag_count, -1)
            return backward.listed(ids[ids >= 0].long(), values[ids >= 0], plan.target.shape), None
        is_private = holders(grad) == holders_of_a_temporary()
        rows = backward.checked_rows(grad, shape, plan.target.dtype)
        # The step reads the rows later, when they might have been refilled.
        if rows.dtype is not plan.compute_dtype or (rows is grad and not is_private):
            rows = rows.to(plan.compute_dtype, memory_format=torch.contiguous_format, copy=True)
        return _table_gradient(plan, bags, rows if rows.ndim == 2 else rows.flatten(0, -2)), None


class _Scores(torch.autograd.Function):
    """Computes `einsum("bd,bkd->bk", query, table[ids])`, with no row stored for an id in either pass.

    The scores have the shape of the ids, whose leading axes together are `b`. The backward pass is two
    pooled sums, in which each score's gradient is its id's weight. The query's gradient pools the
    table's rows, and the table's gradient pools the query's.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, query: Tensor, call: tuple[TablePlan, Tensor]) -> Tensor:
        plan, ids = call
        out = runtime.empty(ids.shape, plan.compute_dtype)
        try:
            ctx.call = plan, lookup.scores(plan.whole, ids, query, out), query.shape, out.shape
        except IndexError:
            raise outside_error(ids, plan.target.shape[0]) from None
        ctx.save_for_backward(query, table if query.requires_grad else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (query, table), (plan, ids, query_shape, out_shape) = ctx.saved_tensors, ctx.call
        shape, dtype, _, fused = plan.target
        trained = ids if plan.padding is None else ids.masked_fill(ids == plan.padding, -1)
        check_tensor(query, "The query", (plan.compute_dtype,))
        if query.shape != query_shape or not query.is_cpu:
            raise RuntimeError("The query was changed or moved before backward. Run score again.")
        # A checkpoint or a hook on saved tensors may hand back a copy of the table.
        has_moved = table is not None and memory_of((table,)) != plan.memory
        if has_moved:
            check_tensor(table, "The table", FLOATS)
            if (table.shape, table.dtype, table.is_cpu) != (shape, dtype, True):
                raise RuntimeError(
                    "The table was changed or moved before backward. Run score again."
                )
        for_table = for_query = None
        if backward.must_be_differentiable(grad, query):
            grad = grad.to_dense().reshape(query_shape[0], -1)
            values = (grad[:, :, None] * query[:, None]).flatten(0, 1)[trained >= 0]
            if table is not None:
                rows = functional.embedding(ids.view(grad.shape), table, plan.padding, sparse=True)
                for_query = torch.einsum("bk,bkd->bd", grad, rows.to(grad.dtype))
            return backward.listed(trained[trained >= 0].long(), values, shape), for_query, None
        is_private = holders(grad) == holders_of_a_temporary()
        weights = backward.checked_rows(grad, out_shape, plan.compute_dtype).contiguous()
        if fused and weights is grad and not is_private:
            weights = weights.clone()
        bags = Bags(
            ids, None, weights.detach() if weights.requires_grad else weights, query_shape[0]
        )
        if table is not None:
            feature, for_query = plan.whole, runtime.empty(query_shape, plan.compute_dtype)
            if has_moved:
                table = table.contiguous()
                feature = pack_feature(runtime.matrix(table), lookup.ALONE, None)
            lookup.pool_again(feature, bags, for_query)
        if ctx.needs_input_grad[0]:
            # The step reads a fused table's queries later, when they might have been refilled.
            rows = lookup.readable_rows(query.clone() if fused else query)
            for_table = _table_gradient(
                plan, bags if trained is ids else bags._replace(ids=trained), rows
            )
        return for_table, for_query, None


look_up_rows, score_rows = _compat.plain_apply(_Rows), _compat.plain_apply(_Scores)


def _table_gradient(plan: TablePlan, bags: Bags, rows: Tensor) -> Tensor | None:
    """Gives a plan's table its gradient, and returns what autograd is to accumulate."""
    return backward.table_gradients(OutputGrad.of(bags, rows), (plan.target,), (True,), plan.rooms)[
        0
    ]

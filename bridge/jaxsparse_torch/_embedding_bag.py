"""Defines a version of torch's `EmbeddingBag` that pools on jaxsparse's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ._compat import is_in_func_transform
from ._engine import lookup
from ._engine.lookup import INTEGERS, Bags, suits_kernels
from ._tensors.checks import FLOATS, check_tensor
from ._tensors.gradients import arithmetic_dtype


class EmbeddingBag(nn.EmbeddingBag):
    """Replaces `torch.nn.EmbeddingBag`, with a gradient that lists each touched row once.

    The arguments, `state_dict` and `from_pretrained` are torch's, but `sparse` is `True` by
    default. Neither the forward nor the backward pass materializes a row for each id. The gradient
    is an ordinary COO tensor, so clipping, `GradScaler`, DDP and any optimizer work. Half precision
    is summed in float32 and rounded once. An id outside the table raises `IndexError`, and offsets
    that are out of order raise `ValueError`.

    The kernels cover the modes `sum` and `mean` with `sparse=True`, for a contiguous table on the
    CPU. torch's own code runs the rest: `max`, `max_norm`, `scale_grad_by_freq`, nested input,
    other devices, and `torch.compile`.

    >>> bag = jaxsparse_torch.EmbeddingBag.from_pretrained(torch.ones(9, 1), freeze=False, mode="sum")
    >>> bag(torch.tensor([[3, 3], [3, 5]])).sum().backward()
    >>> bag.weight.grad._indices().tolist(), bag.weight.grad._values().tolist()
    ([[3, 5]], [[3.0], [1.0]])
    """

    _rows_expected = 0  # The number of rows to allocate for the next gradient.

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        super().__init__(num_embeddings, embedding_dim, *options, *args, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> nn.EmbeddingBag:
        """Builds a layer around an existing table, as torch does, but with `sparse=True` by default.

        Args:
            embeddings: The table, of shape `[num_embeddings, embedding_dim]`.
            freeze: Whether the table gets no gradient.
            max_norm: If given, rows with a larger norm are scaled down to it when they are read.
            norm_type: The order of that norm.
            scale_grad_by_freq: Whether a row's gradient is divided by its frequency in the batch.
            mode: `"sum"`, `"mean"` or `"max"`.
            sparse: Whether the gradient is a sparse tensor.
            include_last_offset: Whether `offsets` also gives the end of the last bag.
            padding_idx: An id to leave out of every bag, or None.

        Returns:
            A layer of this class, which uses the memory of `embeddings`.
        """
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        return super().from_pretrained(
            embeddings, freeze, *options, include_last_offset, padding_idx
        )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pools the table's rows for each bag of ids.

        Args:
            input: The ids, either of shape `[bags, size]`, or flat and divided by `offsets`.
            offsets: The position in a flat `input` at which each bag begins.
            per_sample_weights: An optional factor for each id, with the shape of `input`.

        Returns:
            A tensor of shape `[bags, embedding_dim]`, with the table's dtype.
        """
        table, weights = self.weight, per_sample_weights
        if _is_transformed() or torch.overrides.has_torch_function(
            (input, table, offsets, weights)
        ):
            return super().forward(input, offsets, weights)
        bounds = None
        if (
            offsets is not None
            and suits_kernels(offsets, INTEGERS)
            and input.dim() == offsets.dim() == 1
        ):
            bounds = _bounds(offsets, len(input), self.include_last_offset)
        shaped = input.dim() == 2 if offsets is None else bounds is not None and len(bounds) > 1
        if not (shaped and self._is_covered(table, input, weights)):
            return super().forward(input, offsets, weights)
        count = len(input) if bounds is None else len(bounds) - 1
        bags = Bags.of(input, bounds, count, len(table), self.padding_idx)
        pooled = _SumBags.apply(table, weights, bags, self)
        if self.mode == "mean":
            equal = bounds is None and self.padding_idx is None
            pooled = pooled / (input.shape[1] if equal else bags.sizes().clamp_(min=1))
        return pooled.to(table.dtype)

    def _is_covered(self, table: Tensor, ids: Tensor, weights: Tensor | None) -> bool:
        """Returns whether the kernels can run this call. Invalid calls go to torch, for its errors."""
        return (
            self.sparse
            and self.max_norm is None
            and not self.scale_grad_by_freq
            and (self.mode == "sum" or (self.mode == "mean" and weights is None))
            and suits_kernels(table)
            and table.dim() == 2
            and table.is_contiguous()
            and suits_kernels(ids, INTEGERS)
            and (
                weights is None
                or (
                    suits_kernels(weights)
                    and (weights.shape, weights.dtype) == (ids.shape, table.dtype)
                )
            )
            and lookup.has_kernels()
        )


def _is_transformed() -> bool:
    """Returns whether torch is tracing or transforming the model, and so must see its operators."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_func_transform()


def _bounds(offsets: Tensor, size: int, has_last: bool) -> Tensor:
    """Returns an int32 copy of the positions at which the bags begin, and at which the last ends.

    The offsets are checked here, because torch does not always check them and then reads out of
    bounds.
    """
    bounds = offsets if has_last else torch.cat([offsets, offsets.new_full((1,), size)])
    first, last = bounds[0].item(), bounds[-1].item()
    if first != 0 or last > size or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(
            f"offsets must start at 0, never decrease, and not pass the {size} ids, but is {offsets}. "
            "If these are the bags' lengths, pass lengths.cumsum(0) - lengths."
        )
    return bounds.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _flat(weights: Tensor | None, bags: Bags, dtype: torch.dtype) -> Tensor | None:
    """Returns per-sample weights as a contiguous vector, in the compute dtype for `dtype`."""
    if weights is None:
        return None
    check_tensor(weights, "per_sample_weights", FLOATS)
    return weights.to(arithmetic_dtype(dtype)).contiguous().view(len(bags.ids))


class _SumBags(torch.autograd.Function):
    """Sums bags of rows on the kernels, and gives the table a coalesced sparse gradient.

    The sums and the gradients are in at least float32. Autograd casts each gradient to its input's
    dtype.
    """

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, weights: Tensor | None, bags: Bags, layer: EmbeddingBag
    ) -> Tensor:
        ctx.bags, ctx.shape, ctx.layer = bags, table.shape, layer
        if weights is not None:
            ctx.save_for_backward(weights, table if weights.requires_grad else None)
        return lookup.sum_bags(table, bags, _flat(weights, bags, table.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        weights, table = ctx.saved_tensors or (None, None)
        grad = grad.to_dense().resolve_neg()
        check_tensor(grad, "The bags' gradient", FLOATS)
        for_table = for_weights = None
        if ctx.needs_input_grad[0]:
            factors, guess = _flat(weights, ctx.bags, grad.dtype), ctx.layer._rows_expected
            rows = lookup.table_gradient(grad, ctx.bags, factors, ctx.shape[0], guess)
            # The guess is kept while it roughly fits, so that the allocator can reuse its memory.
            if not guess // 2 <= (count := len(rows.values)) <= guess:
                ctx.layer._rows_expected = count + count // 8
            for_table = rows.to_coo(ctx.shape, coalesced=True)
        if weights is not None and table is not None:
            check_tensor(table, "The table", FLOATS)
            if table.shape != ctx.shape or arithmetic_dtype(table.dtype) != grad.dtype:
                raise RuntimeError("The table was replaced before backward. Run forward again.")
            for_weights = lookup.weights_gradient(grad, ctx.bags, table.contiguous()).view(
                weights.shape
            )
        return for_table, for_weights, None, None

"""Defines a version of torch's `Embedding` that can be fused, and that scores rows in place."""

from typing import Any

import torch
from torch import Tensor, nn

from jaxsparse._interop import MAX_ROWS

from ._compat import forward_pre_hooks, parameters_of
from ._engine import lookup
from ._layers import portable
from ._layers.base import (
    Layer,
    catch_up,
    is_transformed,
    prefer_sparse,
    watch_for_dense_gradient,
)
from ._layers.rows import look_up_rows, score_rows, table_plan
from ._optimizer.fusion import fused_tables, tables_for_lookup
from ._tensors.gradients import arithmetic_dtype


class Embedding(Layer, nn.Embedding):
    """Replaces `torch.nn.Embedding`, with a sparse gradient by default, and adds `score`.

    The arguments, `state_dict` and `from_pretrained` are torch's. So is the lookup, until an
    optimizer's `fuse` moves it to the kernels, and makes the step read the output's gradient in place.

    >>> layer = jaxsparse_torch.Embedding(9, 4)
    >>> layer(torch.tensor([3, 5])).sum().backward()
    >>> layer.weight.grad.is_sparse
    True
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool | None = None,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, bool(sparse)
        super().__init__(num_embeddings, embedding_dim, *options, _weight, _freeze, device, dtype)
        if sparse is None:
            prefer_sparse(self)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool | None = None,
    ) -> nn.Embedding:
        """Builds a layer around an existing table, as torch does, but sparse by default.

        Args:
            embeddings: The table, of shape `[num_embeddings, embedding_dim]`.
            freeze: Whether the table gets no gradient.
            padding_idx: An id whose row is never trained, or None.
            max_norm: If given, rows with a larger norm are scaled down to it when they are read.
            norm_type: The order of that norm.
            scale_grad_by_freq: Whether a row's gradient is divided by its frequency in the batch.
            sparse: Whether the gradient is a sparse tensor. None means wherever it can be.

        Returns:
            A layer of this class, which uses the memory of `embeddings`.
        """
        options: Any = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return super().from_pretrained(embeddings, freeze, *options)

    def forward(self, input: Tensor) -> Tensor:
        """Returns the table's row for each id, in shape `[*input.shape, embedding_dim]`."""
        if torch.jit.is_scripting():
            options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
            return nn.functional.embedding(input, self.weight, self.padding_idx, *options)
        return self._look_up(input)

    @torch.jit.unused
    def _look_up(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() == 0:
            # torch's sparse backward pass fails on a lone id.
            return self._look_up(input[None])[0]
        if is_transformed():
            return super().forward(input)
        table = parameters_of(self).get("weight")
        if table is not None and fused_tables(self) and torch.is_grad_enabled() and _suits(input):
            plan = table_plan(self, table)
            if plan is not None and plan.target.fused:
                return look_up_rows(table, (plan, input))
        tables_for_lookup(self)
        watch_for_dense_gradient(self, self)
        return super().forward(input)

    def score(self, query: Tensor, ids: Tensor) -> Tensor:
        """Computes `einsum("...d,...kd->...k", query, self(ids))`, without storing a row for each id.

        This is the inner loop of word2vec, node2vec, BPR and sampled softmax. The table's gradient
        lists each touched row once.

        Args:
            query: Vectors of shape `[..., embedding_dim]`.
            ids: The rows to score against each vector, of shape `[..., k]`. The leading axes of the
                two arguments broadcast.

        Returns:
            The dot products, of shape `[..., k]`, in the wider of the query's and the table's dtypes.

        >>> layer = jaxsparse_torch.Embedding.from_pretrained(torch.tensor([[1.0, 0], [1, 2]]))
        >>> layer.score(torch.tensor([[3.0, 4]]), torch.tensor([[0, 1]]))
        tensor([[ 3., 11.]])
        """
        if torch.jit.is_scripting():
            dtype = torch.promote_types(query.dtype, self.weight.dtype)
            return torch.einsum("...d,...kd->...k", query.to(dtype), self.forward(ids).to(dtype))
        return self._score(query, ids)

    @torch.jit.unused
    def _score(self, query: Tensor, ids: Tensor) -> Tensor:
        table = self.weight
        width = table.shape[-1]
        leading = _leading_shape(query, ids, width)
        dtype = table.dtype
        if query.dtype is not dtype:
            dtype = torch.promote_types(query.dtype, dtype)
        compute_dtype = arithmetic_dtype(dtype)
        if not (
            not is_transformed()
            and leading.numel() * ids.shape[-1] <= MAX_ROWS
            and _suits(ids)
            and lookup.suits_kernels(query)
            and not torch.overrides.has_torch_function_unary(query)
            and (plan := table_plan(self, table))
            and not plan.must_be_called
            and compute_dtype is plan.compute_dtype
        ):
            portable.check_ids(ids, table.shape[0])
            rows = self(ids).to(compute_dtype)
            return torch.einsum("...d,...kd->...k", query.to(compute_dtype), rows).to(dtype)
        if forward_pre_hooks(self):
            catch_up(self, ids)
        if len(leading) != 1 or query.shape[:-1] != ids.shape[:-1]:
            query, ids = query.expand(*leading, width).reshape(-1, width), ids.expand(*leading, -1)
        if query.dtype is not compute_dtype:
            query = query.to(compute_dtype)
        scores = score_rows(table, lookup.readable_rows(query), (plan, ids))
        return scores if dtype is compute_dtype else scores.to(dtype)


def _suits(ids: Tensor) -> bool:
    """Says whether the kernels are selected and can read `ids`. torch raises the errors for bad ones."""
    return (
        lookup.suits_kernels(ids, lookup.INTEGERS)
        and not torch.overrides.has_torch_function_unary(ids)
        and lookup.has_kernels()
    )


def _leading_shape(query: Tensor, ids: Tensor, width: int) -> torch.Size:
    """Checks the arguments of `score`, and returns the shape to which their leading axes broadcast."""
    if not query.is_floating_point() or ids.dtype not in lookup.INTEGERS:
        raise TypeError(
            f"score got a query of {query.dtype} and ids of {ids.dtype}. The order is "
            "score(query, ids), with float vectors and int32 or int64 ids."
        )
    if query.dim() and ids.dim() and query.shape[-1] == width:
        first, second = query.shape[:-1], ids.shape[:-1]
        if first == second:
            return first
        if all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False)):
            return torch.broadcast_shapes(first, second)
    raise ValueError(
        f"score got a query of shape {tuple(query.shape)} and ids of shape {tuple(ids.shape)}, but "
        f"needs [..., {width}] and [..., k], whose leading axes broadcast. For one id a query, pass "
        "ids[..., None]."
    )

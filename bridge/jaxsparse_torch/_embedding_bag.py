"""Defines a version of torch's `EmbeddingBag` that pools on jaxsparse's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ._layers import portable
from ._layers.base import Layer, is_transformed, prefer_sparse, watch_for_dense_gradient
from ._layers.plan import Feature, plan_for
from ._layers.pooling import Batch, pool
from ._optimizer.fusion import tables_for_lookup

_ONE_FEATURE = (Feature(table=0, input=0),)


class EmbeddingBag(Layer, nn.EmbeddingBag):
    """Replaces `torch.nn.EmbeddingBag`, with a gradient that lists each touched row once.

    The arguments, `state_dict` and `from_pretrained` are torch's, but the gradient is sparse by
    default, unless `mode="max"` or `scale_grad_by_freq` needs a dense one. Neither pass materializes
    a row for each id. The gradient is an ordinary COO tensor, so clipping, `GradScaler`, DDP and any
    optimizer work. Half precision is summed in float32 and rounded once. An id outside the table
    raises `IndexError`, and offsets that are out of order raise `ValueError`. Both errors are also a
    `RuntimeError`, which torch raises.

    The kernels cover the modes `sum` and `mean` with `sparse=True`, for a contiguous table on the
    CPU. torch's own code runs the rest: `max`, `max_norm`, `scale_grad_by_freq`, nested input,
    other devices, and `torch.compile`.

    >>> bag = jaxsparse_torch.EmbeddingBag.from_pretrained(torch.ones(9, 1), freeze=False, mode="sum")
    >>> bag(torch.tensor([[3, 3], [3, 5]])).sum().backward()
    >>> bag.weight.grad._indices().tolist(), bag.weight.grad._values().tolist()
    ([[3, 5]], [[3.0], [1.0]])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool | None = None,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = max_norm, norm_type, scale_grad_by_freq, mode, bool(sparse), _weight
        super().__init__(
            num_embeddings, embedding_dim, *options, include_last_offset, padding_idx, device, dtype
        )
        if sparse is None:
            prefer_sparse(self)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> nn.EmbeddingBag:
        """Builds a layer around an existing table, as torch does, but sparse by default.

        Args:
            embeddings: The table, of shape `[num_embeddings, embedding_dim]`.
            freeze: Whether the table gets no gradient.
            max_norm: If given, rows with a larger norm are scaled down to it when they are read.
            norm_type: The order of that norm.
            scale_grad_by_freq: Whether a row's gradient is divided by its frequency in the batch.
            mode: `"sum"`, `"mean"` or `"max"`.
            sparse: Whether the gradient is a sparse tensor. None means wherever it can be.
            include_last_offset: Whether `offsets` also gives the end of the last bag.
            padding_idx: An id to leave out of every bag, or None.

        Returns:
            A layer of this class, which uses the memory of `embeddings`.
        """
        options: Any = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        options += include_last_offset, padding_idx
        return super().from_pretrained(embeddings, freeze, *options)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pools the table's rows for each bag of ids.

        Args:
            input: The ids, either of shape `[bags, size]`, or flat and divided by `offsets`.
            offsets: The position in a flat `input` at which each bag begins.
            per_sample_weights: An optional factor for each id, with the shape of `input`.

        Returns:
            A tensor of shape `[bags, embedding_dim]`. It has the table's dtype, but is at least
                float32 if the weights have another dtype, as they may under autocast.
        """
        if torch.jit.is_scripting():
            return self._pool_in_script(input, offsets, per_sample_weights)
        return self._pool(input, offsets, per_sample_weights)

    def _pool_in_script(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        """Pools as torch's layer does, in the subset of Python that TorchScript compiles."""
        if self.include_last_offset and offsets is not None:
            ids = ids[: int(offsets[-1])]
            weights = None if weights is None else weights[: int(offsets[-1])]
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return nn.functional.embedding_bag(
            ids, self.weight, offsets, *options, weights, self.include_last_offset, self.padding_idx
        )

    @torch.jit.unused
    def _pool(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        has_last = self.include_last_offset
        if isinstance(input, Proxy) or isinstance(offsets, Proxy) or isinstance(weights, Proxy):
            # A proxy allows no branch on its shape.
            return super().forward(input, offsets, weights)
        if is_transformed() or torch.overrides.has_torch_function((input, offsets, weights)):
            return portable.embedding_bag(self, input, offsets, weights, has_last)
        batch = self._batch(input, offsets, weights)
        if batch is not None and batch.suits_kernels():
            plan, tables = plan_for(self, _ONE_FEATURE, is_layer=True)
            if tables:
                try:
                    pooled = pool(plan, batch, tables)
                except (IndexError, ValueError):
                    self._check(batch)
                    raise
                return portable.rounded(pooled, plan.dtype, weights)
        tables_for_lookup(self)
        watch_for_dense_gradient(self, self)
        if batch is not None:
            self._check(batch)
        return portable.embedding_bag(self, input, offsets, weights, has_last)

    def _batch(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Batch | None:
        """Returns the arguments as a batch, or None if torch has to run or refuse the call."""
        if ids.is_nested or (weights is not None and self.mode != "sum"):
            return None
        if offsets is None:
            return Batch(ids, None, weights, ids.shape[0], ids.shape[0]) if ids.dim() == 2 else None
        if ids.dim() != 1 or offsets.dim() != 1:
            return None
        count = offsets.shape[0] - bool(self.include_last_offset)
        return Batch(ids, offsets, weights, count, count)

    def _check(self, batch: Batch) -> None:
        """Raises the error that names a bad offset or id, if the batch has one."""
        ids = batch.ids
        if batch.offsets is not None:
            portable.check_offsets(batch.offsets, len(ids))
            if self.include_last_offset and portable.can_read(batch.offsets):
                ids = ids[: int(batch.offsets[-1])]
        portable.check_ids(ids, len(self.weight))

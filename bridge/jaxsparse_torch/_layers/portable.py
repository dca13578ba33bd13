"""Pools bags through torch's operators, where the kernels cannot, and names what is wrong in a batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._tensors.checks import OffsetsError, is_understood, outside_error
from .._tensors.gradients import arithmetic_dtype
from .base import is_transformed, padding_of


def can_read(tensor: Tensor) -> bool:
    """Says whether a check can read ids or offsets, without breaking a trace or waiting for a GPU."""
    return not is_transformed() and is_understood(tensor) and tensor.is_cpu and tensor.numel() > 0


def check_ids(ids: Tensor, rows: int, where: str = "") -> None:
    """Raises `IndexError` if an id is outside a table of `rows` rows. `where` names the feature."""
    if can_read(ids):
        low, high = ids.aminmax()
        if low < 0 or high >= rows:
            raise outside_error(ids, rows, where) from None


def check_offsets(offsets: Tensor | None, size: int, features: Sequence[str] = ()) -> None:
    """Raises `ValueError` unless offsets rise from 0 to at most `size`.

    torch does not always check this, and then reads out of bounds.

    Args:
        offsets: The bounds of the bags, or None.
        size: The number of ids.
        features: For a collection's offsets, the names of the features that share the bags equally.
    """
    if offsets is None or not can_read(offsets):
        return
    faults = torch.cat([offsets[:1] != 0, offsets[1:] < offsets[:-1]]) | (offsets > size)
    if faults.any():
        place, where = int(faults.nonzero()[0]), ""
        if features:
            feature = features[max(place - 1, 0) * len(features) // max(len(offsets) - 1, 1)]
            where = f", in the bags of feature {feature!r}"
        raise OffsetsError(
            f"offsets[{place}] is {offsets[place].item()}{where}. The offsets must start at 0, never "
            f"decrease, and not pass the {size} ids. If these are the bags' lengths, pass their "
            "running sum, starting from 0."
        ) from None


def pooled_dtype(table: torch.dtype, weights: Tensor | None) -> torch.dtype:
    """Returns the dtype of pooled bags: the table's, or its compute dtype if the weights' differs."""
    return table if weights is None or weights.dtype is table else arithmetic_dtype(table)


def rounded(pooled: Tensor, table: torch.dtype, weights: Tensor | None) -> Tensor:
    """Casts the kernels' result, which is in the compute dtype of `table`, to `pooled_dtype`."""
    return pooled if pooled.dtype is table else pooled.to(pooled_dtype(table, weights))


def embedding_bag(
    layer: Any, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, has_last: bool
) -> Tensor:
    """Pools bags as `torch.nn.EmbeddingBag` does, with the options of `layer`.

    Args:
        layer: An `EmbeddingBag`, torch's or ours.
        ids: `[bags, size]`, nested, or flat with `offsets`.
        offsets: Where each bag begins, or None.
        weights: A factor for each id, in any float dtype, or None.
        has_last: Whether `offsets` also gives the end of the last bag.

    Returns:
        One row for each bag, in `pooled_dtype`.
    """
    table = layer.weight
    # torch lets the ids after the last offset leak into the last bag. They are cut off, or, where a
    # trace cannot know their number, put in a bag of their own that is dropped.
    extra_bag = False
    if has_last and offsets is not None and ids.dim() == 1 and not ids.is_nested:
        if can_read(offsets) and offsets.dim() == 1:
            end = int(offsets[-1])
            if weights is None or weights.shape == ids.shape:
                ids, weights = ids[:end], None if weights is None else weights[:end]
        else:
            has_last, extra_bag = False, True
    options = layer.max_norm, layer.norm_type, layer.scale_grad_by_freq
    sparse, padding = layer.sparse, layer.padding_idx
    if weights is not None and weights.is_floating_point() and weights.dtype is not table.dtype:
        dtype = pooled_dtype(table.dtype, weights)
        weights = weights.to(dtype)
        if dtype is not table.dtype and weights.shape == ids.shape:
            # torch wants the table in the weights' dtype, so only the batch's rows are widened.
            if (padding_id := padding_of(layer, len(table))) is not None:
                weights = weights.masked_fill(ids == padding_id, 0)
            table = functional.embedding(ids.flatten(), table, padding, *options, sparse).to(dtype)
            ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view(ids.shape)
            options, sparse, padding = (None, 2.0, False), False, None
    pooled = functional.embedding_bag(
        ids, table, offsets, *options, layer.mode, sparse, weights, has_last, padding
    )
    return pooled[:-1] if extra_bag else pooled

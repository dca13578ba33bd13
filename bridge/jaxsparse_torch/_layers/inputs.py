"""Reduces each form of input that a collection takes to one `Batch`, or names what is wrong with it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import DataDependentOutputException
from .._engine.lookup import INTEGERS
from .._tensors import runtime
from .._tensors.checks import OffsetsError, check_storage
from .base import is_transformed
from .pooling import Batch
from .portable import can_read, check_offsets


def is_keyed_jagged(input: object) -> bool:
    """Recognises TorchRec's `KeyedJaggedTensor`, without importing TorchRec."""
    return hasattr(input, "weights_or_none") and hasattr(input, "stride_per_key")


def from_tensor(
    ids: Tensor, offsets: Tensor | None, weights: Tensor | None, features: Sequence[str]
) -> Batch:
    """Takes flat ids with offsets, or ids of shape `[features, batch, size]`."""
    count = len(features)
    _check_ids_and_weights(ids, weights, "input")
    if offsets is None:
        if ids.dim() != 3 or ids.shape[0] != count:
            raise ValueError(
                f"input has shape {tuple(ids.shape)}, but the {count} features {list(features)} need "
                f"[{count}, batch, size], or flat ids with offsets, or a dict from feature to ids."
            )
        return Batch(ids, None, weights, ids.shape[1], count * ids.shape[1])
    if not isinstance(offsets, Tensor) or offsets.dtype not in INTEGERS:
        raise TypeError(f"offsets is {_kind(offsets)}. Pass a tensor of int32 or int64.")
    if ids.dim() != 1 or offsets.dim() != 1:
        raise ValueError(
            f"With offsets, input and offsets must be flat, but their shapes are {tuple(ids.shape)} "
            f"and {tuple(offsets.shape)}. List the ids feature by feature."
        )
    bag_count = offsets.shape[0] - 1
    if bag_count < 0 or bag_count % count:
        raise OffsetsError(
            f"There are {bag_count + 1} offsets, but the {count} features {list(features)} need "
            f"{count} × batch + 1: the start of each bag, feature by feature, and the end of the last."
        )
    if can_read(offsets) and _last(offsets) != ids.shape[0]:
        check_offsets(offsets, len(ids), features)
        raise OffsetsError(
            f"The last bag of feature {features[-1]!r} ends at {int(offsets[-1])}, but there are "
            f"{len(ids)} ids. The last of the {count} × batch + 1 offsets must be the number of ids."
        )
    return Batch(ids, offsets, weights, bag_count // count, bag_count)


def from_dict(
    ids: Mapping[str, Tensor], weights: Mapping[str, Tensor] | None, features: Sequence[str]
) -> Batch:
    """Takes a `[batch, size]` tensor for each feature, and optional weights for some features."""
    _check_present(features, ids, "input")
    if weights is not None and not isinstance(weights, Mapping):
        raise TypeError(
            "With a dict of ids, per_sample_weights must be a dict from feature to weights."
        )
    if unknown := [name for name in weights or () if name not in features]:
        raise ValueError(
            f"per_sample_weights has {unknown}, but the features are {list(features)}."
        )
    parts = [ids[name] for name in features]
    for name, part in zip(features, parts, strict=True):
        _check_ids_and_weights(part, weights.get(name) if weights else None, f"Feature {name!r}")
        if part.dim() != 2 or part.shape[0] != parts[0].shape[0]:
            raise ValueError(
                f"Feature {name!r} has shape {tuple(part.shape)}. Give every feature ids of shape "
                "[batch, size], with the same batch. For one id a bag, pass ids[:, None]."
            )
    size, sizes = parts[0].shape[0], tuple(part.shape[1] for part in parts)
    flat_weights = None
    if weights:
        some = next(iter(weights.values()))
        given = [
            weights[name] if name in weights else some.new_ones(part.shape)
            for name, part in zip(features, parts, strict=True)
        ]
        flat_weights = torch.cat([part.flatten() for part in given])
    flat = torch.cat([part.flatten() for part in parts])
    offsets = None if is_transformed() else _bounds(size, sizes, flat.device)
    return Batch(flat, offsets, flat_weights, size, size * len(parts), sizes)


def from_keyed_jagged(jagged: Any, features: Sequence[str]) -> Batch:
    """Takes a `KeyedJaggedTensor`, whose keys may be in any order and include others."""
    keys = jagged.keys()
    _check_present(features, keys, "The KeyedJaggedTensor")
    if jagged.variable_stride_per_key():
        raise ValueError(
            "The KeyedJaggedTensor has a batch size for each key, which is not supported. Give every "
            "key one bag for each sample."
        )
    ids, offsets = jagged.values(), jagged.offsets()
    # TorchRec allows spare room after the last bag.
    if can_read(offsets) and 0 <= (end := int(offsets[-1])) < len(ids):
        weights = jagged.weights_or_none()
        return from_tensor(ids[:end], offsets, None if weights is None else weights[:end], keys)
    return from_tensor(ids, offsets, jagged.weights_or_none(), keys)


def split(batch: Batch, input: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns one input's ids, its `size + 1` offsets or None, and its weights or None."""
    ids, offsets, weights = batch.ids, batch.offsets, batch.weights
    if batch.bag_sizes:
        first, shape = (
            batch.size * sum(batch.bag_sizes[:input]),
            (batch.size, batch.bag_sizes[input]),
        )
        span = slice(first, first + shape[0] * shape[1])
        return ids[span].view(shape), None, None if weights is None else weights[span].view(shape)
    if offsets is None:
        return ids[input], None, None if weights is None else weights[input]
    bounds = offsets[input * batch.size : (input + 1) * batch.size + 1]
    try:
        start, end = bounds[0].item(), bounds[-1].item()
    except DataDependentOutputException as error:
        raise RuntimeError(
            "An EmbeddingBagCollection cannot divide flat ids among its features when the offsets are "
            "fake. Pass a dict of ids, or ids of shape [features, batch, size], or give "
            "FakeTensorMode a ShapeEnv."
        ) from error

    def part(flat: Tensor) -> Tensor:
        if is_transformed():  # A trace cannot check the bounds of a slice, but can gather.
            return flat[torch.arange(start, end, device=flat.device)]
        return flat.narrow(0, int(start), int(end - start))

    return part(ids), (bounds - bounds[0]).to(ids.dtype), None if weights is None else part(weights)


def _last(offsets: Tensor) -> int:
    """Returns the last of flat int32 or int64 offsets that pass `can_read`."""
    return runtime.scalar_at(offsets, (offsets.shape[0] - 1) * offsets.stride(0)).value


@functools.lru_cache(16)
def _bounds(batch: int, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns the offsets for features that each have `batch` bags of one of `sizes`."""
    lengths = torch.tensor(sizes, device=device).repeat_interleave(batch)
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _check_present(features: Sequence[str], keys: Any, what: str) -> None:
    if missing := [name for name in features if name not in keys]:
        raise MissingFeatureError(
            f"{what} lacks the features {missing}, and has {list(keys)}. Give ids for every feature, "
            "with empty bags where a sample has none."
        )


class MissingFeatureError(ValueError, KeyError):
    """Reports a feature that the input lacks. TorchRec raises `KeyError` for one."""

    __str__ = ValueError.__str__


def _check_ids_and_weights(ids: object, weights: object, what: str) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in INTEGERS:
        raise TypeError(f"{what} is {_kind(ids)}. Pass ids as a tensor of int32 or int64.")
    if not is_transformed():
        check_storage(ids, what)
    if weights is None:
        return
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise TypeError(f"{what} has weights that are {_kind(weights)}. Pass a float tensor.")
    if weights.shape != ids.shape:
        raise ValueError(
            f"{what} has shape {tuple(ids.shape)}, but its weights have shape {tuple(weights.shape)}. "
            "Give one weight for each id."
        )
    if not is_transformed():
        check_storage(weights, "per_sample_weights")


def _kind(x: object) -> str:
    return f"a tensor of {x.dtype}" if isinstance(x, Tensor) else f"a {type(x).__name__}"

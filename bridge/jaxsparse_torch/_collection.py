"""Defines a module that pools the bags of many tables at once."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import _compat
from ._embedding_bag import EmbeddingBag
from ._layers import inputs, portable
from ._layers.base import (
    catch_up,
    is_transformed,
    must_be_called,
    prefer_sparse,
    watch_for_dense_gradient,
)
from ._layers.plan import Feature, plan_for
from ._layers.pooling import Batch, pool
from ._optimizer.fusion import tables_for_lookup
from ._tensors.checks import check_storage
from ._tensors.gradients import arithmetic_dtype


class EmbeddingBagCollection(nn.Module):
    """Pools the bags of many features, with one autograd node and one kernel call in each direction.

    The output has each feature's columns side by side. Each table's gradient is a COO tensor that
    lists every touched row once, and an optimizer's `fuse` saves storing even that. Half precision is
    summed in float32 and rounded once.

    The kernels cover what they cover in `EmbeddingBag`. Any other table, such as one with
    `mode="max"`, goes through torch's operators. A layer with hooks or a `forward` of its own is
    called as a module.

    Args:
        tables: `EmbeddingBag` layers by name, torch's or ours. Their weights, modes and padding are
            used, and their widths may differ. torch's layers are switched to sparse gradients.
        features: The name of each feature's table, in the order of the output's columns. By default
            each table has one feature, of its own name.

    Attributes:
        embedding_bags: The layers. The keys of `state_dict` are therefore TorchRec's.
        features: The name of each feature's table.

    >>> tables = {"item": jaxsparse_torch.EmbeddingBag(100, 4), "tag": jaxsparse_torch.EmbeddingBag(9, 2)}
    >>> features = {"clicked": "item", "bought": "item", "tag": "tag"}
    >>> bags = jaxsparse_torch.EmbeddingBagCollection(tables, features)
    >>> bags(torch.randint(9, (3, 32, 5))).shape
    torch.Size([32, 10])
    """

    def __init__(
        self, tables: Mapping[str, nn.EmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        _check_arguments(tables, features)
        self.embedding_bags = nn.ModuleDict(dict(tables.items()))
        self.features = {name: name for name in tables} if features is None else dict(features)
        for layer in tables.values():
            # torch's default is a dense gradient, whereas ours is dense only on request.
            if not isinstance(layer, EmbeddingBag):
                prefer_sparse(layer)

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Any = None
    ) -> Any:
        """Pools every feature's bags.

        Args:
            input: The ids, in one of four forms: flat, feature by feature, with `offsets`; a tensor
                of shape `[features, batch, size]`; a dict from feature to a tensor of shape
                `[batch, size]`, whose sizes may differ; or TorchRec's `KeyedJaggedTensor`.
            offsets: For flat ids, the `features × batch + 1` bounds of the bags, as FBGEMM takes them.
            per_sample_weights: A factor for each id, in the shape of `input`. With a dict of ids it is
                a dict, which may leave features out. Only tables with `mode="sum"` take weights.

        Returns:
            A tensor of shape `[batch, sum of the features' widths]`, in the widest of the tables'
                dtypes. A `KeyedJaggedTensor` gives a `KeyedTensor`, which is at least float32.

        Raises:
            IndexError: If an id is outside its feature's table.
        """
        names = list(self.features)
        if isinstance(input, Tensor):
            batch = inputs.from_tensor(input, offsets, per_sample_weights, names)
            return self._pool(batch, names, names)
        if isinstance(input, Mapping) and offsets is None:
            batch = inputs.from_dict(input, per_sample_weights, names)
            return self._pool(batch, names, list(per_sample_weights or ()))
        if inputs.is_keyed_jagged(input) and offsets is None and per_sample_weights is None:
            batch = inputs.from_keyed_jagged(input, names)
            values = self._pool(batch, input.keys(), names, at_least_float32=True)
            widths = [self.embedding_bags[table].embedding_dim for table in self.features.values()]
            keyed = importlib.import_module("torchrec.sparse.jagged_tensor").KeyedTensor
            return keyed(names, widths, values)
        raise TypeError(
            f"input is a {type(input).__name__}. Pass a tensor of ids with optional offsets, a dict "
            "from feature to ids without offsets, or a KeyedJaggedTensor alone."
        )

    def extra_repr(self) -> str:
        """Lists the features, for `repr`."""
        return f"features={self.features}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile an EmbeddingBagCollection. Use torch.export.export, or "
            "script the layers in its embedding_bags."
        )

    def _layers(self) -> Mapping[str, Any]:
        return _compat.children_of(_compat.children_of(self)["embedding_bags"])

    def _label(self, table: str) -> str:
        readers = [name for name, read in self.features.items() if read == table]
        return f"The table {table!r}, of the features {readers},"

    def _pool(
        self,
        batch: Batch,
        keys: Sequence[str],
        weighted: Sequence[str],
        at_least_float32: bool = False,
    ) -> Tensor:
        """Pools a batch whose inputs are named `keys`. Only the features `weighted` have real weights."""
        by_name = self._layers()
        if batch.weights is not None:
            self._check_modes(weighted)
        if is_transformed() or not batch.suits_kernels():
            self._check(batch, keys)
            parts = [self._pool_in_torch(batch, keys, name) for name in self.features]
            pooled = torch.cat(parts, 1)
            return pooled.to(arithmetic_dtype(pooled.dtype)) if at_least_float32 else pooled

        features = _features(tuple(by_name), tuple(self.features.items()), tuple(keys))
        plan, tables = plan_for(self, features)
        partial = plan.kernel_features.size < len(features)
        if partial or plan.is_attached:
            self._check(batch, keys)
            layers = list(by_name.values())
            for table, input in features if plan.is_attached else ():
                if table in plan.covered:
                    catch_up(layers[table], inputs.split(batch, input)[0])
        try:
            pooled = pool(plan, batch, tables)
        except (IndexError, ValueError):
            self._check(batch, keys)
            raise
        if partial:
            for i, (name, feature) in enumerate(zip(self.features, features, strict=True)):
                if feature.table not in plan.covered:
                    columns = slice(*plan.columns[i : i + 2])
                    pooled[:, columns] = self._pool_in_torch(batch, keys, name)
        return pooled if at_least_float32 else portable.rounded(pooled, plan.dtype, batch.weights)

    def _pool_in_torch(self, batch: Batch, keys: Sequence[str], feature: str) -> Tensor:
        """Pools one feature through torch's operators, or by calling its layer."""
        layer = self._layers()[self.features[feature]]
        ids, offsets, weights = inputs.split(batch, list(keys).index(feature))
        if getattr(layer, "mode", "sum") != "sum":
            weights = None  # A dict gave such a feature none, and `inputs` filled in ones.
        if offsets is None:
            size = ids.shape[1]
            offsets = torch.arange(batch.size + 1, dtype=ids.dtype, device=ids.device) * size
            ids, weights = ids.flatten(), None if weights is None else weights.flatten()
        # As on the kernels, the caller may refill the batch before the backward pass.
        ids, weights = ids.clone(), None if weights is None else weights.clone()
        if _compat.forward_pre_hooks(layer) or must_be_called(layer):
            return layer(ids, offsets if layer.include_last_offset else offsets[:-1], weights)
        return portable.embedding_bag(layer, ids, offsets[:-1], weights, has_last=False)

    def _check_modes(self, weighted: Sequence[str]) -> None:
        """Raises if a feature has weights that its table's mode cannot take."""
        layers = self._layers()
        for name in weighted:
            if (mode := getattr(layers[self.features[name]], "mode", "sum")) != "sum":
                raise ValueError(
                    f"Feature {name!r} has weights, but its table has mode={mode!r}, and only 'sum' "
                    "takes weights. Use that mode, or pass dicts of ids and of weights, and leave "
                    "this feature out of the second."
                )

    def _check(self, batch: Batch, keys: Sequence[str]) -> None:
        """Raises the error that names a bad offset, id or table, if there is one."""
        if is_transformed():
            return
        tables_for_lookup(self)
        portable.check_offsets(batch.offsets, batch.ids.numel(), keys)
        for name, table in self.features.items():
            layer = self._layers()[table]
            watch_for_dense_gradient(layer, self, table)
            if (weight := _compat.parameters_of(layer).get("weight")) is not None:
                check_storage(weight, self._label(table))
            if portable.can_read(batch.ids):
                ids = inputs.split(batch, list(keys).index(name))[0]
                rows = layer.num_embeddings if weight is None else len(weight)
                portable.check_ids(ids, rows, f" in feature {name!r}")


@functools.lru_cache(64)
def _features(
    tables: tuple[str, ...], features: tuple[tuple[str, str], ...], keys: tuple[str, ...]
) -> tuple[Feature, ...]:
    """Returns the position of each feature's table among `tables`, and of its bags among `keys`."""
    for name, table in features:
        if table not in tables:
            raise ValueError(
                f"Feature {name!r} reads the table {table!r}, but the tables are {list(tables)}. Map "
                "each feature to the name of a table."
            )
    return tuple(Feature(tables.index(table), keys.index(name)) for name, table in features)


def _check_arguments(tables: object, features: object) -> None:
    if not isinstance(tables, Mapping | nn.ModuleDict) or not isinstance(features, Mapping | None):
        raise TypeError(
            "tables must be a dict from name to EmbeddingBag, and features a dict from feature to the "
            f"name of its table, but they are a {type(tables).__name__} and a "
            f"{type(features).__name__}. For TorchRec's module, pass its embedding_bags."
        )
    if not len(tables) or (features is not None and not features):
        raise ValueError("A collection needs at least one table and one feature.")
    for name, layer in tables.items():
        if not isinstance(layer, nn.EmbeddingBag):
            raise TypeError(
                f"The table {name!r} is a {type(layer).__name__}. Make it an EmbeddingBag, torch's or "
                "jaxsparse_torch's."
            )
    if features is not None:
        _features(tuple(tables), tuple(features.items()), tuple(features))

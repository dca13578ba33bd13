"""Decides which features of a pooled lookup the kernels run, and describes those to the kernels.

Checking and describing a table costs more than looking up a small batch in it. So a module's plan is
kept, and each call only compares a few facts about each layer with those that the plan was made for.
"""

import dataclasses
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jaxsparse._interop import pack_feature, pack_placement

from .. import _compat
from .._engine.lookup import Features
from .._engine.pending import Readers
from .._optimizer.accumulation import guard
from .._optimizer.fusion import FusedTable, fused_tables, tables_for_lookup
from .._tensors import runtime
from .._tensors.checks import memory_of
from .._tensors.gradients import arithmetic_dtype
from .backward import Target
from .base import is_covered, must_be_called, padding_of, watch_for_dense_gradient

_OPTIONS = operator.itemgetter("mode", "padding_idx", "sparse", "max_norm", "scale_grad_by_freq")
_HOOKS = operator.itemgetter(*_compat.MODULE_HOOKS)
_HAS_FORWARD = operator.methodcaller("__contains__", "forward")


class Feature(NamedTuple):
    """Describes one feature of a lookup.

    Attributes:
        table: The position of its table among the lookup's.
        input: The position of its bags in the batch.
    """

    table: int
    input: int


@dataclasses.dataclass
class Plan:
    """Describes one module's lookup, for as long as its layers match `facts`.

    Attributes:
        facts: Everything about the layers and features that the plan depends on.
        features: All the features, in the order of the output's columns.
        columns: Each feature's first column, and then the output's width.
        dtype: The dtype to which all the tables' dtypes promote.
        compute_dtype: The dtype in which the kernels pool.
        covered: The positions of the tables that the kernels read.
        kernel_features: The features of those tables, as the kernels read them.
        targets: For each covered table, what its gradient needs.
        has_fused: Whether a covered table is fused.
        is_attached: Whether a covered table has hooks of `ExactAdamW.attach`.
        means: For each covered table, whether its mode is "mean".
        paddings: For each covered table, its padding id or None.
        rooms: For each covered table, the number of rows to allocate for its next gradient.
    """

    facts: object
    features: Sequence[Feature]
    columns: list[int]
    dtype: torch.dtype
    compute_dtype: torch.dtype
    covered: list[int]
    kernel_features: Features
    targets: list[Target]
    has_fused: bool
    is_attached: bool
    means: list[bool]
    paddings: list[int | None]
    rooms: list[int]

    def features_for(self, tables: Sequence[Tensor]) -> Features:
        """Describes the features again, for the covered `tables` wherever those now are."""
        packed = [
            pack_feature(matrix, placement, padding)
            for matrix, target, padding in zip(
                map(runtime.matrix, tables), self.targets, self.paddings, strict=True
            )
            for placement in target.readers.placements[1:]
        ]
        return Features(b"".join(packed), len(packed))


_plans: weakref.WeakKeyDictionary[nn.Module, Plan] = weakref.WeakKeyDictionary()


def plan_for(
    module: Any, features: Sequence[Feature], is_layer: bool = False
) -> tuple[Plan, list[Tensor]]:
    """Returns the plan for one call of a module, and the tables that the plan covers.

    Args:
        module: A `Fusable` module with `EmbeddingBag` layers, under which the plan is kept.
        features: The features, in the order of the output's columns.
        is_layer: Whether the module is its one layer, whose hooks and `forward` are already running.

    Raises:
        RuntimeError: If a fused table has changed.
    """
    by_name = module._layers()
    layers = list(by_name.values())
    if is_layer:
        tables = [module.weight]  # A parametrization computes this.
    else:
        tables = [parameters.get("weight") for parameters in map(_compat.parameters_of, layers)]
    facts = (
        features,
        fused_tables(module),
        _options_of(layers),
        [*map(id, tables)],
        memory_of(tables),
    )
    plan = _plans.get(module)
    if plan is None or plan.facts != facts:
        fused = tables_for_lookup(module)
        for name, layer in by_name.items():
            watch_for_dense_gradient(layer, module, name)
        if not is_layer:
            tables = [None if must_be_called(x) else t for x, t in zip(layers, tables, strict=True)]
        plan = _plans[module] = _new_plan(
            facts, layers, tables, features, [*map(fused.get, by_name)]
        )
    return plan, [tables[i] for i in plan.covered]


def _options_of(layers: Sequence[nn.Module]) -> object:
    """Returns all that a plan reads from the layers themselves, with one pass in C for each part."""
    attributes = list(map(vars, layers))
    try:
        options = list(map(_OPTIONS, attributes))
    except KeyError:  # A layer has been quantized.
        return object()
    hooks = [*itertools.chain.from_iterable(map(_HOOKS, attributes))]
    hook_ids = list(map(tuple, hooks)) if any(hooks) else None
    return options, list(map(type, layers)), list(map(_HAS_FORWARD, attributes)), hook_ids


def _new_plan(
    facts: object,
    layers: Sequence[Any],
    tables: Sequence[Tensor | None],
    features: Sequence[Feature],
    fused: Sequence[FusedTable | None],
) -> Plan:
    columns = [0]
    for feature in features:
        table = tables[feature.table]
        width = layers[feature.table].embedding_dim if table is None else table.shape[-1]
        columns.append(columns[-1] + width)
    read = {feature.table: tables[feature.table] for feature in features}
    dtype, *others = [_dtype_of(layers[i], table) for i, table in read.items()]
    for other in others:
        dtype = torch.promote_types(dtype, other)
    compute_dtype = arithmetic_dtype(dtype)
    covered = {
        i: table
        for i, table in read.items()
        if table is not None
        and is_covered(layers[i], table)
        and layers[i].mode in ("sum", "mean")
        and arithmetic_dtype(table.dtype) is compute_dtype
    }
    means = [layers[i].mode == "mean" for i in covered]
    targets = []
    for (i, table), mean in zip(covered.items(), means, strict=True):
        places = [(f.input, c) for f, c in zip(features, columns, strict=False) if f.table == i]
        placements = [pack_placement(input, column, mean) for input, column in places]
        readers = Readers(tuple(input for input, _ in places), (b"", *placements))
        targets.append(Target(table.shape, table.dtype, readers, fused[i]))
        if type(table) is nn.Parameter:  # The backward pass may write its `.grad` directly.
            guard(table, protects=False).takes_over = True
    plan = Plan(
        facts,
        features,
        columns,
        dtype,
        compute_dtype,
        covered=list(covered),
        kernel_features=Features(b"", 0),
        targets=targets,
        has_fused=any(target.fused for target in targets),
        is_attached=any(_compat.forward_pre_hooks(layers[i]) for i in covered),
        means=means,
        paddings=[padding_of(layers[i], len(table)) for i, table in covered.items()],
        rooms=[1] * len(covered),
    )
    plan.kernel_features = plan.features_for(list(covered.values()))
    return plan


def _dtype_of(layer: nn.Module, table: Tensor | None) -> torch.dtype:
    """Returns the dtype of a layer's output. A quantized layer has no float parameter."""
    table = next(iter(_compat.parameters_of(layer).values()), None) if table is None else table
    return table.dtype if table is not None and table.is_floating_point() else torch.float32

"""Records which tables are fused, and leaves their factored gradients in `.grad`.

The record is kept beside the modules and not in them, so a copy or a pickle of a model is not fused.
`_engine/pending.py` explains the gradient's form.
"""

import dataclasses
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from jaxsparse._interop import share_huge_pages

from .. import _compat
from .._engine.pending import FactoredGrad, OutputGrad, PendingGrad, Readers, store_gradients
from .._tensors.checks import FLOATS, is_ordinary
from .._tensors.ownership import holders_of_a_temporary
from .accumulation import guard, may_bypass_autograd


@runtime_checkable
class Fusable(Protocol):
    """Describes a module whose lookups can leave factored gradients."""

    def _layers(self) -> Mapping[str, Any]:
        """Returns the layers whose `weight` the module reads, by the names of their tables."""

    def _label(self, table: str) -> str:
        """Returns the words that start a message about one of the tables."""


class FusedTable:
    """Holds what is known of one fused table.

    Attributes:
        param: The table.
        kind: Its shape, dtype and device when it was fused.
    """

    def __init__(self, param: Tensor) -> None:
        self.param, self.kind = param, _kind_of(param)
        self._grad: PendingGrad | None = None
        self._references = 0
        guard(param).takes_over = True

    def take(self, grad: OutputGrad, readers: Readers, shape: torch.Size) -> bool:
        """Adds a lookup's gradient to the table's pending one. The caller holds `ACCUMULATING`.

        Args:
            grad: The lookup's gradient.
            readers: The lookup's features that read this table.
            shape: The table's shape when it was read.

        Returns:
            False if the table has to get an ordinary gradient instead: because a hook expects
            one, because `.grad` already holds one, or because the table has changed or been frozen.
        """
        param = self.param
        if not may_bypass_autograd(param):
            return False
        pending = param.grad
        if type(pending) is PendingGrad:
            if not pending.accepts(grad, shape):
                return False
            pending.coo = None
            pending.factored.parts.append((grad, readers))
            return True
        if pending is not None and not (pending.is_sparse and not _compat.coo_entry_count(pending)):
            return False
        # Making a PendingGrad costs as much as a small table's whole step. So the last one is used
        # again, unless someone has kept a reference to it and could see it change.
        if self._grad is None or sys.getrefcount(self._grad) > self._references:
            dtype = param.grad_dtype or self.kind[1]
            self._grad = PendingGrad.empty(shape, dtype, FactoredGrad(shape, grad.rows.dtype))
            self._references = sys.getrefcount(self._grad)
        pending = self._grad
        try:
            param.grad = pending
        except RuntimeError:  # torch has found that the table's shape or `grad_dtype` has changed.
            self._grad = None
            return False
        pending.factored.parts, pending.coo = [(grad, readers)], None
        return True


_tables: weakref.WeakKeyDictionary[nn.Module, dict[str, FusedTable]] = weakref.WeakKeyDictionary()
_NONE: dict[str, FusedTable] = {}


def fused_tables(module: nn.Module) -> Mapping[str, FusedTable]:
    """Returns the fused tables of a `Fusable` module by name. The mapping is replaced, never changed."""
    return _tables.get(module, _NONE)


def tables_for_lookup(module: Any) -> Mapping[str, FusedTable]:
    """Returns the fused tables that a `Fusable` module is about to read, after `check_tables`.

    `torch.func.functional_call` puts other tensors in place of the tables for one call. Such a lookup
    is simply not fused. If the tables have really been replaced, the step still raises.
    """
    tables = fused_tables(module)
    if not tables:
        return tables
    layers = module._layers()
    weights = [
        _compat.parameters_of(layers[name]).get("weight") for name in tables if name in layers
    ]
    if not torch.is_grad_enabled() or any(type(weight) is Tensor for weight in weights):
        pairs = zip(tables.items(), weights, strict=False)
        return {name: table for (name, table), weight in pairs if weight is table.param}
    check_tables(module)
    return tables


def unfuse(module: nn.Module) -> None:
    """Returns a module's own tables to ordinary gradients, whichever call of `fuse` fused them."""
    store_gradients(table.param for table in _tables.pop(module, _NONE).values())


def check_tables(module: Any, only_identity: bool = False) -> None:
    """Checks that none of a module's fused tables has changed.

    Args:
        module: A `Fusable` module.
        only_identity: Whether the caller knows that the tables' shapes, dtypes and devices are as they
            were at the last check.

    Raises:
        RuntimeError: If a table was replaced, resized, cast or moved since it was fused.
    """
    tables = fused_tables(module)
    layers = module._layers() if tables else {}
    for name, table in tables.items():
        layer, param = layers.get(name), table.param
        if layer is None or _compat.parameters_of(layer).get("weight") is not param:
            raise RuntimeError(
                f"{module._label(name)} was replaced after optimizer.fuse, so the optimizer would "
                "train the old one. Build an optimizer for the new parameters, and call its fuse."
            )
        if not only_identity and _kind_of(param) != table.kind:
            raise RuntimeError(
                f"{module._label(name)} was {_describe(*table.kind)} when it was fused, and is now "
                f"{_describe(*_kind_of(param))}. After resizing or moving a table, call "
                "optimizer.zero_grad() and optimizer.fuse(model) again."
            )


@dataclasses.dataclass
class Fusion:
    """Holds the tables that one call of `fuse` fused, until `remove()` or the end of a `with` block."""

    tables: list[tuple[nn.Module, str, FusedTable]]

    def remove(self) -> None:
        """Returns the tables to ordinary gradients. A gradient that is pending becomes ordinary too."""
        store_gradients(table.param for _, _, table in self.tables)
        while self.tables:
            module, _, table = self.tables.pop()
            _tables[module] = {n: t for n, t in fused_tables(module).items() if t is not table}

    def __enter__(self) -> "Fusion":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def fuse(model: nn.Module, params: Iterable[Tensor]) -> Fusion:
    """Fuses those tables of the jaxsparse layers in `model` that are among `params`.

    Returns:
        The handle, which has no tables if there are none to fuse.
    """
    holders_of_a_temporary()  # This runs a backward pass, so it should not wait for the first one.
    trained, fused = set(map(id, params)), []
    for module, weights in _tables_in(model):
        # Another optimizer's tables stay fused, unless they have been replaced.
        tables = _tables[module] = {
            name: table
            for name, table in _tables.get(module, {}).items()
            if table.param is weights.get(name)
        }
        for name, param in weights.items():
            if id(param) in trained:
                tables[name] = FusedTable(param)
                fused.append((module, name, tables[name]))
    tensors = {id(table.param): table.param for _, _, table in fused}.values()
    share_huge_pages([(x.data_ptr(), x.nbytes) for x in tensors if is_ordinary(x, FLOATS)])
    return Fusion(fused)


def fusable_parameters(model: nn.Module) -> list[Tensor]:
    """Returns the tables of the jaxsparse layers in `model`."""
    return [param for _, weights in _tables_in(model) for param in weights.values()]


def _tables_in(model: nn.Module) -> Iterator[tuple[nn.Module, dict[str, Tensor]]]:
    """Yields each `Fusable` module of `model`, with those of its tables that are parameters."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"fuse takes the model, but got a {type(model).__name__}. Pass an nn.Module."
        )
    covered: set[int] = set()  # A collection reads its layers' tables without calling the layers.
    for module in model.modules():
        if isinstance(module, Fusable) and id(module) not in covered:
            layers = module._layers().items()
            covered.update(id(layer) for _, layer in layers)
            weights = {name: _compat.parameters_of(layer).get("weight") for name, layer in layers}
            yield module, {name: param for name, param in weights.items() if param is not None}


def require_tables(handle: Fusion) -> Fusion:
    """Returns `handle`, or raises if it has no table, since the user expects a faster step."""
    if handle.tables:
        return handle
    raise ValueError(
        "The model has no Embedding, EmbeddingBag or EmbeddingBagCollection of jaxsparse_torch whose "
        "table this optimizer can fuse. Call jaxsparse_torch.convert(model) first, and give the "
        "tables to one of jaxsparse_torch's optimizers."
    )


def _kind_of(param: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return param.shape, param.dtype, param.device


def _describe(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str:
    return f"{tuple(shape)}, {dtype} on {device}"

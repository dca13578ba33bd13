"""Finds the rows that a step is about to write, and the state arrays that belong to rows.

A row is an index along a parameter's first axis, and a scalar has one. Lists of rows are NumPy arrays,
since each of torch's operators costs more than marking a small batch does.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .._convert import to_torch
from .._engine.pending import FactoredGrad, PendingGrad
from .._optimizer.state import on_huge_pages
from .._tensors.checks import ID_DTYPES, readable
from .._tensors.gradients import CooGrad, plain

# Rows of one table: ids that may repeat, or the rows that a fused gradient touches, or None for all.
Rows = np.ndarray | FactoredGrad | None


class RowArray(NamedTuple):
    """Locates `optimizer.state[holder][key]`, whose first axis runs along the rows of `table`."""

    holder: Tensor
    key: str
    table: Tensor


@runtime_checkable
class BridgeOptimizer(Protocol):
    """Describes what this package's optimizers know about their state. See `_optimizer/base.py`."""

    def _row_arrays(self, tables: Collection[Tensor]) -> list[RowArray]: ...
    def _loaded(self, param: Tensor, key: str, tensor: Tensor) -> Any: ...
    def _check_saved(
        self, group: dict[str, Any], saved: dict[str, Any], states: list[dict[str, Any]]
    ) -> None: ...


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Returns each of an optimizer's parameters once, in the order of its groups."""
    return list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))


def as_rows(param: Tensor) -> Tensor:
    """Returns a view of `param` outside autograd, in which a scalar has one row."""
    return param.detach() if param.dim() else param.detach()[None]


def gradient_rows(param: Tensor) -> Rows:
    """Returns the rows that the gradient of `param` touches, which is all if it is dense.

    Raises:
        IndexError: If an id lies outside the table.
    """
    grad = param.grad
    assert grad is not None
    if type(grad) is PendingGrad and grad.factored.parts and grad.factored.shape == param.shape:
        return grad.factored  # The lookup has checked its ids.
    if not isinstance(entries := plain(grad), CooGrad) or not param.dim():
        return None
    ids = on_host(readable(entries.indices, "A sparse gradient's list of ids", ID_DTYPES))[0]
    if len(ids) and (ids.min() < 0 or ids.max() >= param.shape[0]):
        entries.check(param.shape)
    return ids


def on_host(ids: Tensor) -> np.ndarray:
    """Returns a copy of `ids`. A view would stop their owner from ever resizing them."""
    return ids.to("cpu", copy=True).numpy()


def rows_stepped_by_torch(optimizer: Optimizer) -> Iterator[tuple[Tensor, Rows]]:
    """Yields `(param, rows)` for all that the next step of another package's optimizer may write.

    Only the classes that are known to leave other rows alone are taken to do so. A class from outside
    torch may even move a parameter that has no gradient.
    """
    kind = type(optimizer)
    is_torchs = kind.__module__.startswith("torch.optim.")
    for group in optimizer.param_groups:
        is_lazy = kind in (torch.optim.SparseAdam, torch.optim.Adagrad) or (
            kind is torch.optim.SGD and not (group["momentum"] or group["weight_decay"])
        )
        for param in group["params"]:
            if param.grad is not None:
                yield param, gradient_rows(param) if is_lazy else None
            elif param.requires_grad and not is_torchs:
                yield param, None


def own_row_arrays(optimizer: Optimizer, tables: Collection[Tensor]) -> list[RowArray]:
    """Lists the arrays in each table's own state that have as many rows as the table."""
    return [
        RowArray(table, key, table)
        for table in tables
        for key, value in optimizer.state.get(table, {}).items()
        if isinstance(value, Tensor)
        and value.layout is torch.strided
        and value.shape[:1] == as_rows(table).shape[:1]
    ]


def as_tensor(value: Any) -> Any:
    """Returns a JAX array as a tensor on the same memory, and any other value as it is."""
    return to_torch(value) if isinstance(value, jax.Array) else value


@torch.inference_mode(False)
def with_length(array: Tensor, length: int, fill: Tensor | float) -> Tensor:
    """Returns a new array of `length` rows: those of `array`, and then rows of `fill`."""
    longer = on_huge_pages(array.new_empty((length, *array.shape[1:])))
    longer[: len(array)] = array
    longer[len(array) :] = fill
    return longer


@torch.inference_mode(False)
def copied(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Returns a copy on `device` that a later step may write, even if it is made in inference mode."""
    return tensor.detach().to(device, copy=True)

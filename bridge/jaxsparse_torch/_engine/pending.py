"""Holds a fused table's gradient between `backward` and the step, without summing it by row.

A lookup's gradient for its table is *factored*: it is the batch's ids, and one row of the output's
gradient for each bag. The step's kernel reads that form directly. `PendingGrad` stands in `.grad`
meanwhile. Any other code that touches it first turns it into the ordinary sparse gradient, so
clipping, loss scaling and logging stay right, and only lose the gain.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxsparse._interop import MAX_ROWS, Shares

from .. import _compat
from .._tensors.gradients import CooGrad, as_gradient
from . import lookup
from .lookup import Bags

_ZEROING = torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default


class OutputGrad(NamedTuple):
    """Holds what one lookup contributes to the gradients of all its tables.

    Attributes:
        bags: The checked batch.
        rows: A row for each bag of one feature, in the compute dtype, which nothing else may write.
        lookup: The two, as the kernels read them.
    """

    bags: Bags
    rows: Tensor
    lookup: bytes

    @classmethod
    def of(cls, bags: Bags, rows: Tensor) -> "OutputGrad":
        """Describes `bags` and `rows`, which must be readable by the kernels."""
        return cls(bags, rows.detach() if rows.requires_grad else rows, bags.with_rows(rows))


class Readers(NamedTuple):
    """Lists the features of one lookup that read the same table.

    Attributes:
        inputs: The position of each feature's bags in the batch.
        placements: An empty string, and then each feature's packed placement. Joining these with a
            packed lookup puts the lookup before each placement, as `Shares` needs.
    """

    inputs: tuple[int, ...]
    placements: tuple[bytes, ...]


SOLE_READER = Readers((0,), (b"", lookup.ALONE))


class FactoredGrad:
    """Holds one table's gradient as a sum over lookups.

    Attributes:
        shape: The table's shape when it was read.
        dtype: The compute dtype.
        parts: For each lookup, its gradient and the features that read this table.
        described: A cache for `_engine/step.py`, which outlives the parts.
        room: The number of rows to allocate when the gradient is next summed.
    """

    __slots__ = "described", "dtype", "parts", "room", "shape"

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.room = shape, dtype, 1
        self.parts: list[tuple[OutputGrad, Readers]] = []
        self.described: tuple[object, bytes] | None = None

    def shares(self, held: list[object]) -> Shares:
        """Returns the gradient as the kernels read it, which is valid for as long as `held` lives.

        The kernels run without the GIL, so another thread may drop the parts while they are read.
        """
        held.append(parts := self.parts)
        if len(parts) == 1:  # The usual case, for which a comprehension would double the cost.
            grad, readers = parts[0]
            return grad.lookup.join(readers.placements)
        return b"".join([grad.lookup.join(readers.placements) for grad, readers in parts])

    def most_entries(self) -> int:
        """Returns a bound on both the ids and the bags of all the parts."""
        return sum(max(grad.bags.ids.shape[0], grad.bags.bag_count) for grad, _ in self.parts)

    @property
    def indices(self) -> Tensor:
        """Returns the touched rows, with repeats, in the form of `CooGrad.indices`."""
        ids = self.listed_ids()
        return torch.from_numpy(ids[ids >= 0]).long()[None]

    def listed_ids(self) -> np.ndarray:
        """Returns the ids of all the parts, with repeats and with -1 for padding. Do not write them."""
        pieces = []
        for (bags, rows, _), readers in self.parts:
            ids, batch = bags.ids.numpy(), rows.shape[0]
            for first in (i * batch for i in readers.inputs):
                if bags.offsets is None:
                    size = len(ids) // max(1, bags.bag_count)
                    start, stop = first * size, (first + batch) * size
                else:
                    offsets = bags.offsets.numpy()
                    start, stop = offsets[first], offsets[first + batch]
                pieces.append(ids[start:stop])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def summed(self) -> CooGrad:
        """Returns each touched row once, in the compute dtype."""
        return summed([self])[0]


def summed(grads: Sequence[FactoredGrad]) -> list[CooGrad]:
    """Sums factored gradients of one compute dtype by row, in one kernel call."""
    held: list[object] = []
    tables = [(grad.shares(held), grad.shape) for grad in grads]
    if not all(shares for shares, _ in tables):
        raise RuntimeError(
            "Another thread cleared a gradient while it was read. Guard both with a lock."
        )
    sums = lookup.table_gradients(tables, grads[0].dtype, [grad.room for grad in grads])
    for grad, rows in zip(grads, sums, strict=True):
        grad.room = lookup.next_room(grad.room, rows, grad.shape)
    return sums


class PendingGrad(Tensor):
    """Stands in `.grad` for a factored gradient, and acts as the sparse tensor that it would become.

    The object is a real COO tensor without rows, so its shape, dtype and layout cost nothing to read.
    Every operator on it, from Python or from C++, is redirected to `stored()`. Zeroing is the one
    exception, and simply drops the gradient.

    Attributes:
        factored: The gradient, unless it has been stored.
        coo: The stored gradient, or None.
    """

    factored: FactoredGrad
    coo: Tensor | None

    __torch_function__ = _compat.no_torch_function

    @classmethod
    def empty(cls, shape: torch.Size, dtype: torch.dtype, factored: FactoredGrad) -> "PendingGrad":
        """Returns a gradient of `shape` and `dtype` that is the sum of the parts of `factored`."""
        pending = _compat.as_subclass(_no_rows(shape, dtype), cls)
        pending.factored, pending.coo = factored, None
        return pending

    def clear(self) -> None:
        """Makes the gradient zero."""
        self.factored.parts, self.coo = [], None

    def accepts(self, grad: OutputGrad, shape: torch.Size) -> bool:
        """Says whether another lookup's gradient for a table of `shape` can join the parts."""
        factored = self.factored
        return (
            (self.coo is None or not _compat.coo_entry_count(self.coo))
            and (factored.shape, factored.dtype) == (shape, grad.rows.dtype)
            and factored.most_entries() + max(len(grad.bags.ids), grad.bags.bag_count) <= MAX_ROWS
        )

    def stored(self) -> Tensor:
        """Returns the ordinary sparse gradient, which from then on is the only form."""
        if self.coo is None:
            store([self])
        assert self.coo is not None
        return self.coo

    # Assigning to `.data` is not an operator, so it would replace the empty tensor and go unnoticed.
    @property
    def data(self) -> Tensor:
        """Returns the `data` of the stored gradient."""
        return self.stored().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.stored().data = value.stored() if isinstance(value, PendingGrad) else value

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _ZEROING:
            for tensor in args[0] if isinstance(args[0], list) else args[:1]:
                tensor.clear() if isinstance(tensor, cls) else tensor.zero_()
            return None if isinstance(args[0], list) else args[0]
        plain_args, plain_kwargs = _compat.map_only(cls, cls.stored, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.stored())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.stored(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stored().__reduce_ex__(protocol)


def store(pending: Iterable[PendingGrad]) -> None:
    """Turns pending gradients into ordinary ones, with one kernel call for each compute dtype."""
    by_dtype: dict[torch.dtype, list[PendingGrad]] = {}
    for grad in pending:
        if grad.coo is None and grad.factored.parts:
            by_dtype.setdefault(grad.factored.dtype, []).append(grad)
        elif grad.coo is None:
            grad.coo = _no_rows(grad.factored.shape, grad.dtype)
    for grads in by_dtype.values():
        for grad, rows in zip(grads, summed([grad.factored for grad in grads]), strict=True):
            grad.coo = as_gradient(rows, grad.factored.shape, grad.dtype)
            grad.factored.parts = []


def store_gradients(params: Iterable[Tensor]) -> None:
    """Replaces the pending `.grad` of any of `params` with the ordinary sparse gradient."""
    found = [(param, grad) for param in params if type(grad := param.grad) is PendingGrad]
    store(grad for _, grad in found)
    for param, grad in found:
        if (stored := grad.stored()).shape == param.shape and stored.dtype is (
            param.grad_dtype or stored.dtype
        ):
            param.grad = stored


def _no_rows(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    ids = torch.empty((1, 0), dtype=torch.int64, device="cpu")
    return CooGrad(ids, ids.new_empty((0, *shape[1:]), dtype=dtype)).to_coo(shape, coalesced=True)

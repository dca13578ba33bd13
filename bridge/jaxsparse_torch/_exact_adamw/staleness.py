"""Detects the two ways in which a user can make `ExactAdamW` differ from dense AdamW.

A row with pending steps holds an old value. If the model reads that value, the gradient is wrong.
If the user overwrites it, the pending steps later act on the new value. Neither can be repaired
afterwards, so both give a warning. Edits are found by comparing a small sample of rows, since a
copy of the table would cost as much as a dense step. An edit to other rows alone goes unnoticed.
"""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._optimizer.base import State
from .._optimizer.named import Gradient
from .._tensors.checks import FLOATS, check_tensor
from .._tensors.gradients import CooGrad
from .records import ROWS_AT_ONCE, any_pending

# A sample holds at most this many evenly spaced rows, and this many rows from the last step.
_SPREAD, _RECENT = 32, 8
_STALE_READ = (
    "ExactAdamW got a gradient for rows that had pending steps, so the model read old values "
    "and the result differs from dense AdamW's. Call attach(model), also after loading or copying "
    "the model, or catch_up() before reading the table in any other way."
)
EDITED = (
    "A table was changed or resized while its rows had pending steps of ExactAdamW, so those steps "
    "will act on the new values. Call catch_up() before changing a table."
)


class Sample(NamedTuple):
    """Holds a few rows of a table, as the optimizer left them.

    torch's version counter cannot take the place of a sample. It misses writes through `.data`, and
    it counts harmless writes to rows that are up to date, such as those of
    `Embedding(max_norm=...)`.
    """

    shape: torch.Size
    rows: Tensor
    values: Tensor

    @classmethod
    def of(cls, weights: Tensor, rows: Tensor) -> "Sample":
        """Copies the given rows of `weights`."""
        return cls(weights.shape, rows, _rows_of(weights, rows))

    @classmethod
    def after_step(cls, weights: Tensor, touched: Tensor) -> "Sample":
        """Samples rows from across the table, and the first few of the ids `touched`.

        Rows that were just stepped differ in any older checkpoint, so loading one is noticed.
        """
        count = weights.shape[0] if weights.dim() else 1
        return cls.of(weights, torch.cat([_spread(count, weights.device), touched[:_RECENT]]))

    def changed_rows(self, weights: Tensor) -> Tensor | None:
        """Returns the ids of the sampled rows that differ in `weights`, or None if none does.

        `weights` must still have the sample's shape.
        """
        check_tensor(weights, "A parameter", FLOATS)
        current, sampled = _rows_of(weights, self.rows), self.values
        if sampled.dtype is not current.dtype or sampled.device != current.device:
            sampled = sampled.to(current)
        if torch.equal(current, sampled):
            return None
        changed = ~torch.isclose(current, sampled, rtol=0, atol=0, equal_nan=True)
        rows = self.rows.to(weights.device)[changed.reshape(len(current), -1).any(1)]
        return rows if len(rows) else None


class Snapshot(NamedTuple):
    """Describes a table with pending steps, as it was when the optimizer last wrote to it."""

    history: Tensor  # Held so that its `id`, the snapshot's key, cannot be reused.
    sample: Sample
    version: int


class Monitor:
    """Watches one optimizer's tables, and gives each of the two warnings at most once.

    Attributes:
        snapshots: One for each table that the optimizer has stepped since all its rows were up to
            date. The key is the `id` of the state's history, and not of the parameter, so that a
            snapshot follows the state when a user moves it to a grown table's new parameter.
        looked_up: The `id` of each parameter that a hooked layer has read since its last step.
    """

    def __init__(self) -> None:
        self.snapshots: dict[int, Snapshot] = {}
        self.looked_up: set[int] = set()
        self._warned: set[str] = set()

    def snapshot(self, state: State) -> Snapshot | None:
        """Returns the snapshot of the table to which `state` belongs, if there is one."""
        return self.snapshots.get(id(state.get("history")))

    def forget(self, state: State) -> None:
        """Drops the snapshot of the table to which `state` belongs."""
        self.snapshots.pop(id(state.get("history")), None)

    def remember(self, param: Tensor, old: State, new: State, sample: Sample) -> None:
        """Takes a snapshot of `param`. Call this before state `new` replaces state `old`."""
        self.forget(old)
        self.snapshots[id(new["history"])] = Snapshot(new["history"], sample, version_of(param))

    def warn_if_edited(self, weights: Tensor, old: State, new: State) -> None:
        """Warns if the table was resized, or if a sampled row with pending steps was changed.

        `old` is the state that the optimizer holds, and `new` is the copy that `_complete_state` checked.
        """
        if EDITED in self._warned or (snapshot := self.snapshot(old)) is None:
            return
        if weights.shape != snapshot.sample.shape or (
            (rows := snapshot.sample.changed_rows(weights)) is not None and any_pending(new, rows)
        ):
            self.warn(EDITED)

    def warn_if_stale(self, weights: Tensor, grad: Gradient, state: State) -> None:
        """Warns if `grad` touches a row with pending steps, whose old value the model has used."""
        if _STALE_READ not in self._warned:
            rows = _touched(grad, weights)
            if any(any_pending(state, part) for part in rows.split(ROWS_AT_ONCE)):
                self.warn(_STALE_READ)

    def warn(self, message: str) -> None:
        """Warns with `message`, unless this optimizer has done so before."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


def version_of(param: Tensor) -> int:
    """Returns the count of in-place writes to `param`, or 0 for an inference tensor, which has none."""
    return 0 if param.is_inference() else _compat.version(param)


def _touched(grad: Gradient, weights: Tensor) -> Tensor:
    """Returns a sparse gradient's ids along the first axis, or a dense gradient's nonzero rows."""
    if isinstance(grad, CooGrad):
        grad.check(weights.shape or torch.Size([1]))
    if not isinstance(grad, Tensor):
        return grad.indices[0]
    return grad.reshape(grad.shape[0] if grad.dim() else 1, -1).any(1).nonzero().flatten()


@functools.lru_cache(256)
def _spread(count: int, device: torch.device) -> Tensor:
    return torch.arange(0, count, count // _SPREAD + 1, device=device)


def _rows_of(weights: Tensor, rows: Tensor) -> Tensor:
    ids = rows if weights.is_cpu and rows.is_cpu else rows.to(weights.device)
    return (weights if weights.dim() else weights[None]).index_select(0, ids)

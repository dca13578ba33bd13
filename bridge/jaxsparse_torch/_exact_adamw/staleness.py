"""Noticing that a table was read or changed while ExactAdamW still owed steps to its rows."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from jaxsparse._interop import skipped_steps

from .._optimizer.base import State
from .._tensors.checks import FLOATS, check_tensor

_SPREAD, _RECENT = 32, 8


def any_behind(state: State, rows: Tensor) -> bool:
    """Whether catching up would move any of these rows, which are ids along the first axis."""
    if not len(rows):
        return False
    runs, records = skipped_steps.SkippedSteps, torch.atleast_2d(state["owed"])[rows]
    owed = runs.of_columns(records).then(runs.of_columns(state["history"][records[..., -1].long()]))
    momentum = torch.atleast_1d(state["exp_avg"])[rows].reshape(*records.shape[:-1], -1)
    return bool(((owed.shrink != 0) | ((owed.pull != 0) & (momentum != 0))).any())


class Sample(NamedTuple):
    """A few rows of a table, as the optimizer left them.

    The version counter could not tell an edit that matters: it misses writes through `.data`, and
    counts harmless ones to current rows, such as those of `Embedding(max_norm=...)`.
    """

    shape: torch.Size
    rows: Tensor
    values: Tensor

    @classmethod
    def of(cls, weights: Tensor, rows: Tensor) -> "Sample":
        return cls(weights.shape, rows, _rows_of(weights, rows))

    @classmethod
    def after_step(cls, weights: Tensor, touched: Tensor) -> "Sample":
        """Rows from all over the table, and some just stepped, which any older checkpoint changes."""
        count = weights.shape[0] if weights.dim() else 1
        return cls.of(weights, torch.cat([_spread(count, weights.device), touched[:_RECENT]]))

    def changed_rows(self, weights: Tensor) -> Tensor | None:
        """None if there are none. The table must still have the sample's shape."""
        check_tensor(weights, "A parameter", FLOATS)
        now, then = _rows_of(weights, self.rows), self.values
        if then.dtype is not now.dtype or then.device != now.device:
            then = then.to(now)
        if torch.equal(now, then):
            return None
        changed = ~torch.isclose(now, then, rtol=0, atol=0, equal_nan=True)
        rows = self.rows.to(weights.device)[changed.reshape(len(now), -1).any(1)]
        return rows if len(rows) else None


@functools.lru_cache(256)
def _spread(count: int, device: torch.device) -> Tensor:
    return torch.arange(0, count, count // _SPREAD + 1, device=device)


def _rows_of(weights: Tensor, rows: Tensor) -> Tensor:
    own = rows if weights.is_cpu and rows.is_cpu else rows.to(weights.device)
    return (weights if weights.dim() else weights[None]).index_select(0, own)

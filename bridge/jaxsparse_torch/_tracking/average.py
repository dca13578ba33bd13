"""Keeps the exact moving average of the weights, while visiting only the rows that a step writes.

A row's weights w are constant between the steps that touch it, so k steps of the average come to
e ← w + decay^k·(e − w). Each row therefore stores e with the number of the step at which e was right.
It is *caught up* to the present just before w changes, and whenever the average is read.
"""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._tensors.gradients import arithmetic_dtype
from .rows import Rows, as_rows, copied, with_length

# The step of a row whose average is still its weights, whatever they are. With this mark, a row may
# be written before or after `reset_rows`, and a model may be loaded after `track_average`.
UNSTARTED = -1
_NUMBERS_AT_ONCE = 1 << 20  # Bounds the temporaries of a pass over a whole table.


class RowAverages(NamedTuple):
    """Holds one parameter's average as of each row's own step.

    Attributes:
        values: An array of the parameter's shape, in its compute dtype.
        steps: For each row, in int32, the number of steps that `values` has taken in, or `UNSTARTED`.
    """

    values: Tensor
    steps: Tensor

    @classmethod
    def empty(cls, weights: Tensor) -> "RowAverages":
        """Returns arrays without rows, of the width, dtype and device that `weights` needs."""
        values = weights.new_empty((0, *weights.shape[1:]), dtype=arithmetic_dtype(weights.dtype))
        return cls(values, weights.new_empty(0, dtype=torch.int32))

    def with_length(self, length: int) -> "RowAverages":
        """Returns the arrays with unstarted rows added, or the same ones if they have `length` rows."""
        if len(self.steps) == length:
            return self
        values, steps = self
        return RowAverages(with_length(values, length, 0), with_length(steps, length, UNSTARTED))


def checked_decay(decay: Any) -> float:
    """Returns `decay` as a float, or raises unless it is one number in `[0, 1)`."""
    if not isinstance(decay, numbers.Real | Tensor):
        raise TypeError(
            f"decay is a {type(decay).__name__}. Pass a constant number, such as 0.999."
        )
    if not 0 <= float(decay) < 1:
        raise ValueError(f"Invalid decay: {decay}. It must be at least 0 and below 1.")
    return float(decay)


class Average:
    """Holds the moving average of one optimizer's parameters.

    Attributes:
        decay: The share of the average that a step keeps.
        count: The number of steps so far.
        arrays: The arrays of each parameter that has been stepped. Any other is its own average.
    """

    def __init__(self, decay: float, count: int = 0) -> None:
        self.decay, self.count = decay, count
        self.arrays: dict[Tensor, RowAverages] = {}

    def catch_up(self, param: Tensor, touched: Rows) -> None:
        """Brings the rows `touched` up to the present."""
        weights, (values, steps) = as_rows(param), self.arrays_of(param)
        if touched is None:
            values.lerp_(weights.to(values.dtype), self._rates(steps, values))
            steps.fill_(self.count)
            return
        rising = np.sort(touched)
        distinct = rising[np.diff(rising, prepend=-1) > 0]  # This drops the padding too.
        ids = torch.from_numpy(distinct).to(weights.device, torch.int64)
        rows, rates = values.index_select(0, ids), self._rates(steps.index_select(0, ids), values)
        values.index_copy_(0, ids, rows.lerp_(weights.index_select(0, ids).to(rows.dtype), rates))
        steps.index_fill_(0, ids, self.count)

    def restart(self, param: Tensor, ids: Tensor) -> None:
        """Makes the average of the rows `ids` start again at their weights."""
        if param in self.arrays:
            values, steps = self.arrays_of(param)
            values.index_fill_(0, ids, 0)
            steps.index_fill_(0, ids, UNSTARTED)

    def write(self, param: Tensor, weights: Tensor) -> None:
        """Overwrites `param` with its present average. `weights` is a copy of `param`."""
        out, arrays = as_rows(param), self.arrays_of(param)
        size = max(1, _NUMBERS_AT_ONCE // max(1, out[:1].numel()))
        parts = (x.split(size) for x in (out, as_rows(weights), *arrays))
        for part, own, values, steps in zip(*parts, strict=True):
            part.copy_(values.lerp(own.to(values.dtype), self._rates(steps, values)))

    def arrays_of(self, param: Tensor) -> RowAverages:
        """Returns a parameter's arrays, which are created if need be, and follow its growth and moves."""
        arrays, weights = self.arrays.get(param), as_rows(param)
        if arrays is not None and (
            arrays.values.shape[1:] != weights.shape[1:] or len(arrays.values) > len(weights)
        ):
            warnings.warn(
                f"A parameter of shape {tuple(arrays.values.shape)} now has shape "
                f"{tuple(weights.shape)}, so its average starts again at its weights. Only added "
                "rows can be followed.",
                stacklevel=2,
            )
            arrays = None
        values, steps = arrays or RowAverages.empty(weights)
        dtype = arithmetic_dtype(weights.dtype)
        if values.dtype is not dtype or values.device != weights.device:
            values, steps = copied(values.to(dtype), weights.device), copied(steps, weights.device)
        arrays = self.arrays[param] = RowAverages(values, steps).with_length(len(weights))
        return arrays

    def _rates(self, steps: Tensor, values: Tensor) -> Tensor:
        """Returns 1 − decay^(steps missed) for each row, in a form that broadcasts against `values`."""
        # `expm1` keeps the digits that 1 − 0.9999^k would lose in float32.
        log_decay = math.log(self.decay) if self.decay else -1e4
        missed = (self.count - steps).to(values.dtype.to_real())
        rates = missed.mul_(log_decay).expm1_().neg_().masked_fill_(steps == UNSTARTED, 1)
        return rates.to(values.dtype).view(-1, *[1] * (values.dim() - 1))

    def state_dict(self, params: Sequence[Tensor]) -> dict[str, Any]:
        """Returns the stored form, in which each parameter is named by its position in `params`."""
        arrays = {i: self.arrays_of(p)._asdict() for i, p in enumerate(params) if p in self.arrays}
        return {"decay": self.decay, "count": self.count, "params": arrays}

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any], params: Sequence[Tensor]) -> "Average":
        """Returns a copy of the average that `state_dict` stored for parameters like `params`."""
        average = cls(checked_decay(saved["decay"]), int(saved["count"]))
        for number, arrays in saved["params"].items():
            values, steps = arrays["values"], arrays["steps"]
            if steps.dtype is not torch.int32 or steps.shape != values.shape[:1]:
                raise ValueError(
                    f"The saved average of parameter {number} has shape {tuple(values.shape)}, but "
                    f"its steps are {steps.dtype} of shape {tuple(steps.shape)}. Load the state_dict "
                    "as it was saved."
                )
            device = params[number].device
            average.arrays[params[number]] = RowAverages(
                copied(values, device), copied(steps, device)
            )
        return average

"""Keeps the exact moving average of an optimizer's parameters, at the cost of the touched rows.

The core's `_tables/tracking/average.py` explains the method, and defines the rule that *catches up* a
row's average just before the row changes. As in the optimizers, a sparse gradient's rows go to the
engine, and whole parameters are left to torch's operators, which work on any device.
"""

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxsparse._interop import CATCH_UP_AVERAGE, average_step, log_of_decay

from .._engine.step import make_job, run
from .._tensors.checks import check_storage
from .._tensors.gradients import CooGrad, arithmetic_dtype
from .rows import Rows, as_rows, copied, with_length

_STEPS = CATCH_UP_AVERAGE.slots[1]
# The step of a row whose average is still its weights, whatever they are. With this mark, a row may
# be written before or after `reset_rows`, and a model may be loaded after `track_average`.
_UNSTARTED: Any = _STEPS.init
_NUMBERS_AT_ONCE = 1 << 20  # Bounds the temporaries of a pass over a whole table.


class RowAverages(NamedTuple):
    """Holds one parameter's average as of each row's own step.

    Attributes:
        values: An array of the parameter's shape, in its compute dtype. A complex number is a pair.
        steps: For each row, in int32, the number of steps that `values` has taken in, or -1.
    """

    values: Tensor
    steps: Tensor

    @classmethod
    def empty(cls, param: Tensor) -> "RowAverages":
        """Returns arrays without rows, of the width, dtype and device that `param` needs."""
        weights = _real_rows(param)
        values = weights.new_empty((0, *weights.shape[1:]), dtype=arithmetic_dtype(weights.dtype))
        return cls(values, weights.new_empty(_STEPS.shape_for(values.shape), dtype=torch.int32))

    def with_length(self, length: int) -> "RowAverages":
        """Returns the arrays with unstarted rows added, or the same ones if they have `length` rows."""
        if len(self.steps) == length:
            return self
        values, steps = self
        return RowAverages(with_length(values, length, 0), with_length(steps, length, _UNSTARTED))


def checked_decay(decay: Any) -> float:
    """Returns `decay` as a float, or raises unless it is one number in `[0, 1)`."""
    if not isinstance(decay, numbers.Real | Tensor):
        raise TypeError(
            f"decay is a {type(decay).__name__}. Pass a constant number, such as 0.999."
        )
    log_of_decay(float(decay))
    return float(decay)


class Average:
    """Holds the moving average of one optimizer's parameters.

    Attributes:
        decay: The share of the average that a step keeps.
        count: The number of steps so far.
        arrays: The arrays of each parameter that has been stepped. Any other is its own average.
    """

    def __init__(self, decay: float, count: int = 0) -> None:
        self.decay, self.count, self._log_decay = decay, count, log_of_decay(decay)
        self.arrays: dict[Tensor, RowAverages] = {}

    def catch_up(self, touched: Iterable[tuple[Tensor, Rows]]) -> None:
        """Brings some rows of each parameter up to the present, with one kernel call for all tables."""
        step, jobs = average_step(self._log_decay, self.count), []
        for param, rows in touched:
            check_storage(param, "A parameter")
            weights, (values, steps) = _real_rows(param), self.arrays_of(param)
            if rows is None:
                values.lerp_(weights.to(values.dtype), self._shares(steps, values))
                steps.fill_(self.count)
            else:
                grad = _touching(rows, weights) if isinstance(rows, np.ndarray) else rows
                jobs.append(make_job(step, grad, weights, (values, steps), None))
        run(jobs)

    def restart(self, param: Tensor, ids: Tensor) -> None:
        """Makes the average of the rows `ids` start again at their weights."""
        if param in self.arrays:
            values, steps = self.arrays_of(param)
            values.index_fill_(0, ids, 0)
            steps.index_fill_(0, ids, _UNSTARTED)

    def write(self, param: Tensor, weights: Tensor) -> None:
        """Overwrites `param` with its present average. `weights` is a copy of `param`."""
        out, arrays = _real_rows(param), self.arrays_of(param)
        size = max(1, _NUMBERS_AT_ONCE // max(1, out[:1].numel()))
        parts = (x.split(size) for x in (out, _real_rows(weights), *arrays))
        for part, own, values, steps in zip(*parts, strict=True):
            part.copy_(values.lerp(own.to(values.dtype), self._shares(steps, values)))

    def arrays_of(self, param: Tensor) -> RowAverages:
        """Returns a parameter's arrays, which are created if need be, and follow its growth and moves."""
        arrays, weights = self.arrays.get(param), _real_rows(param)
        values, steps = arrays or RowAverages.empty(param)
        dtype, shape = arithmetic_dtype(weights.dtype), weights.shape
        if arrays and (values.shape, values.dtype, values.device) == (shape, dtype, weights.device):
            return arrays
        if values.shape[1:] != shape[1:] or len(values) > len(weights):
            warnings.warn(
                f"A parameter of shape {tuple(values.shape)} now has shape {tuple(shape)}, so its "
                "average starts again at its weights. Only added rows can be followed.",
                stacklevel=2,
            )
            values, steps = RowAverages.empty(param)
        if values.dtype is not dtype or values.device != weights.device:
            values, steps = copied(values.to(dtype), weights.device), copied(steps, weights.device)
        arrays = self.arrays[param] = RowAverages(values, steps).with_length(len(weights))
        return arrays

    def _shares(self, steps: Tensor, values: Tensor) -> Tensor:
        """Returns 1 − decay^(steps missed) for each row, in a form that broadcasts against `values`."""
        exponents = (self.count - steps).to(values.dtype).mul_(self._log_decay)
        shares = exponents.expm1_().neg_().masked_fill_(steps < 0, 1)
        return shares[..., None] if values.dim() > 1 else shares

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
            if steps.dtype is not torch.int32 or steps.shape != _STEPS.shape_for(values.shape):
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


def _real_rows(param: Tensor) -> Tensor:
    """Returns `as_rows(param)`, with each complex number as a pair of real ones."""
    return torch.view_as_real(as_rows(param)) if param.is_complex() else as_rows(param)


def _touching(rows: np.ndarray, weights: Tensor) -> CooGrad:
    """Returns a gradient that touches `rows`. The rule reads no values, so one zero stands for all."""
    ids = torch.from_numpy(rows[None]).to(weights.device, torch.int64)
    return CooGrad(ids, weights.new_zeros(()).expand(len(rows), *weights.shape[1:]))

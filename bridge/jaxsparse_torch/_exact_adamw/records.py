"""Keeps track of the steps that each row of an `ExactAdamW` table has still to take.

Without a gradient, a step of AdamW only shrinks a row, moves it along its fading momentum, and
scales its two moments. Five numbers describe that effect for any run of consecutive steps. They are
a `SkippedSteps`, and `a.then(b)` joins two runs into one. A run moves a row `w` with moments `m` and
`v` as follows, where only the treatment of ε is approximate:

    w += shrink·w − pull · m / (√v + ε·pull/weight)        m *= keep1        v *= keep2

jaxsparse/_optim/exact_adamw/skipped_steps.py derives this. Three entries of a parameter's state keep
the runs:

- `"lagging"` counts the steps since every row was up to date. The *clock* is that count modulo
  `PERIOD`.
- `"history"` has one run for each time on the clock, which covers the steps from that time to the
  present. Every step joins itself to all `PERIOD` runs.
- `"owed"` has one *record* for each row of the table. Its last column is the *anchor*, a time on the
  clock. The other columns hold the run that was already pending for the row at that time.

A row's pending steps are therefore its record's run, followed by the history's run at its anchor.

The clock wraps, and the history's run for a time is then overwritten. To keep every anchor younger
than that, each step *sweeps* the next few records: it joins the history into their runs and moves
their anchors to the present. A sweep changes no weight, and reaches each row every `PERIOD / 2` steps.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxsparse._interop import Slot, Step, skipped_steps

from .._engine.step import Seed, make_job, run
from .._optimizer.base import State
from .._optimizer.state import on_huge_pages
from .._tensors.checks import FLOATS, check_storage, check_tensor, check_writable, is_ordinary
from .._tensors.gradients import CooGrad, arithmetic_dtype

PERIOD, SkippedSteps = skipped_steps.PERIOD, skipped_steps.SkippedSteps
ROWS_AT_ONCE = 2**16  # Bounds the temporaries of a pass over a whole table.
_RECORD_WIDTH = len(skipped_steps.RECORD)


def complete(state: State, weights: Tensor, number: int) -> None:
    """Adds the records and the history to `state` if it has none, and checks them otherwise."""
    rows = weights.shape[:-1] if weights.dim() > 1 else weights.shape
    like: Any = {"dtype": arithmetic_dtype(weights.dtype).to_real(), "device": weights.device}
    if "owed" not in state:
        state["owed"] = on_huge_pages(torch.tensor(skipped_steps.RECORD, **like).repeat(*rows, 1))
        state["history"] = torch.tensor(SkippedSteps(), **like).repeat(PERIOD, 1)
        state["lagging"] = 0
    if state["owed"].shape != (*rows, _RECORD_WIDTH):
        raise ValueError(
            f"Parameter {number} has shape {tuple(weights.shape)}, but its state 'owed' has shape "
            f"{tuple(state['owed'].shape)}. After adding rows, call reset_rows(param, new_ids). "
            "Before any other resizing call catch_up(), and afterwards delete state['owed']."
        )
    if state["history"].shape != (PERIOD, len(SkippedSteps._fields)):
        raise ValueError(
            f"State 'history' of parameter {number} has shape {tuple(state['history'].shape)}. "
            f"It has {PERIOD} rows whatever the table's size, so leave it as it was."
        )
    for key in ("owed", "history"):
        if not (is_ordinary(state[key], (like["dtype"],)) and weights.is_cpu):
            check_storage(state[key], "ExactAdamW's record of pending steps")
            state[key] = state[key].to(**like).contiguous()
        check_writable(state[key], "ExactAdamW's record of pending steps")


def timing(state: State, lagging: int) -> dict[str, Any]:
    """Returns the hyperparameters with which a kernel finds pending steps, at step `lagging`."""
    check_tensor(state["history"], "ExactAdamW's history", FLOATS)
    return {"history": state["history"], "clock": float(lagging % PERIOD), "period": float(PERIOD)}


def append_step(state: State, hyper: Mapping[str, Any]) -> None:
    """Makes the step just taken with `hyper` pending for every row that the step did not touch.

    The step has already anchored the touched rows at the new time. This function empties that time's
    entry of the history, so those rows have no pending steps.
    """
    history = state["history"]
    state["lagging"] += 1
    clock = state["lagging"] % PERIOD
    betas = hyper["b1"].decay, hyper["b2"].decay
    step = SkippedSteps.of_step(hyper["rate"], hyper["weight_decay"], *betas, *hyper["corrections"])
    torch.stack(_runs(history).then(step), dim=1, out=history)
    history[clock] = _no_steps(history.dtype, history.device)
    records = state["owed"].view(-1, _RECORD_WIDTH)
    start, size = skipped_steps.swept_rows(records.shape[0], clock)
    if start < records.shape[0]:
        _sweep(records[start : start + size], history, clock)


def apply_pending(state: State, weights: Tensor, ids: Tensor, eps: float, seed: Seed) -> None:
    """Applies the pending steps of rows `ids` to their weights and moments, in place."""
    step = Step(skipped_steps.CATCH_UP, {"eps": eps, **timing(state, state["lagging"])})
    # The rule reads no gradient, so one expanded zero stands for all the values.
    rows = CooGrad(ids[None], weights.new_zeros(()).expand(ids.shape[0], *weights.shape[1:]))
    arrays = [state["exp_avg"], state["exp_avg_sq"], state["owed"]]
    run([make_job(step, rows, weights, arrays, seed)])


def restart_clock(state: State) -> None:
    """Sets the clock and every anchor to 0. No row may have pending steps."""
    history = state["history"]
    state["owed"][..., -1] = state["lagging"] = 0
    history[0] = _no_steps(history.dtype, history.device)


def sweep_all(state: State) -> None:
    """Sweeps every record, so that all anchors are at the present."""
    for records in state["owed"].flatten(0, -2).split(ROWS_AT_ONCE):
        _sweep(records, state["history"], state["lagging"] % PERIOD)


def new_record(state: State) -> Slot:
    """Describes the `"owed"` array, with an initial record that has no pending steps at present."""
    return skipped_steps.OWED._replace(init=np.array([*SkippedSteps(), state["lagging"] % PERIOD]))


def any_pending(state: State, rows: Tensor) -> bool:
    """Returns whether catching up would move any of `rows`, which are ids along the first axis."""
    if not len(rows):
        return False
    records = torch.atleast_2d(state["owed"])[rows]
    since_anchor = SkippedSteps.of_columns(state["history"][records[..., -1].long()])
    pending = SkippedSteps.of_columns(records).then(since_anchor)
    momentum = torch.atleast_1d(state["exp_avg"])[rows].reshape(*records.shape[:-1], -1)
    return bool(((pending.shrink != 0) | ((pending.pull != 0) & (momentum != 0))).any())


def _sweep(records: Tensor, history: Tensor, clock: int) -> None:
    *before, anchors = records.unbind(1)
    pending = SkippedSteps(*before).then(_runs(history.index_select(0, anchors.long())))
    torch.stack([*pending, torch.full_like(anchors, clock)], dim=1, out=records)


def _runs(history: Tensor) -> skipped_steps.SkippedSteps:
    """Splits `history` into columns with one call to torch, where `of_columns` makes five."""
    return SkippedSteps(*history.unbind(1))


@functools.cache
def _no_steps(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(SkippedSteps(), dtype=dtype, device=device)

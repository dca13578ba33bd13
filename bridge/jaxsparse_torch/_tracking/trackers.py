"""Attaches the trackers to an optimizer, and carries them through its steps, saves and loads.

The average is kept beside `optimizer.state`, and saved under a key of its own at the top of a
state_dict. torch's optimizers create a parameter's state only while it is empty, so extra entries
there would break them. The changed rows are not saved: after a load, any row may differ from the sets
so far, so the next set is a whole checkpoint.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._compat import state_dict_post_hooks
from .._optimizer.interrupts import uninterrupted
from .._tensors.checks import check_storage, check_writable, is_wrapper
from .average import Average
from .changes import Changes
from .rows import BridgeOptimizer, Rows, on_host, parameters_of

# The attribute of an optimizer that holds its trackers. It may be set on one of torch's.
ATTRIBUTE = "_jaxsparse_trackers"
# The key of a state_dict for the average.
AVERAGE = "moving_average"
# The key of a pickle that says whether the optimizer tracked its changes.
_TRACKS_CHANGES = "tracks_changes"


class Trackers:
    """Holds one optimizer's trackers.

    Attributes:
        average: The moving average, or None.
        changes: The changed rows, or None.
        is_averaged: Whether the parameters hold the average, inside `averaged()`.
        is_stepping: Whether `step` is running.
        finish_loading: Completes the `load_state_dict` that one of torch's optimizers is running.
    """

    def __init__(self, average: Average | None = None, changes: Changes | None = None) -> None:
        self.average, self.changes = average, changes
        self.is_averaged = self.is_stepping = False
        self.finish_loading: Callable[[], None] | None = None

    def step(self, rows: Iterable[tuple[Tensor, Rows]], step: Callable[[], Any]) -> None:
        """Tells the trackers of a step, and takes it. If it raises, they still describe the weights.

        Args:
            rows: Each parameter that the step may write, with its rows.
            step: Takes the optimizer's step.
        """
        self.refuse_while_averaged("step")
        self.before_writing(list(rows))
        self.is_stepping = True
        try:
            step()
        finally:
            self.is_stepping = False
        if self.average is not None:
            self.average.count += 1

    def before_writing(self, touched: Sequence[tuple[Tensor, Rows]]) -> None:
        """Prepares for a write to some rows of each parameter, which must be inside their table."""
        if self.changes is not None:
            for param, rows in touched:
                self.changes.mark(param, rows)
        if self.average is not None:
            for param, _ in touched:  # A group may have been added since `track_average`.
                _check_parameter(param, "track_average")
            self.average.catch_up(touched)

    def reset_rows(
        self, optimizer: Optimizer, param: Tensor, ids: Tensor, reset: Callable[[], None]
    ) -> None:
        """Calls `reset`, which gives the rows `ids` of `param` new state, and starts them afresh."""
        self.refuse_while_averaged("reset_rows")
        stored = [] if self.changes is None else self.changes.stored_keys(optimizer, param)
        reset()
        if self.changes is not None:
            self.changes.mark(param, on_host(ids))
            # The state of a table that has grown is in new arrays, whose old rows are the same.
            self.changes.note_stored(optimizer, param, stored)
        if self.average is not None:
            self.average.restart(param, ids)

    @contextlib.contextmanager
    def showing_average(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Writes the average into `params`, and their own bits back when the block ends."""
        average = self.average
        assert average is not None
        if self.is_averaged:
            yield
            return
        params = [param for param in params if param in average.arrays]
        for param in params:
            check_storage(param, "A parameter")
            check_writable(param, "A parameter")
        # All are copied before any is written, since two parameters may share memory.
        copies = [(param, param.detach().clone()) for param in params]

        def restore() -> None:
            self.is_averaged = False
            for param, weights in copies:
                param.copy_(weights)

        try:
            self.is_averaged = True
            for param, weights in copies:
                average.write(param, weights)
            yield
        finally:
            uninterrupted(restore)

    def refuse_while_averaged(self, action: str) -> None:
        """Raises inside `averaged()`, where `action` would take the average for the weights."""
        if self.is_averaged:
            raise RuntimeError(
                f"{action} is refused inside optimizer.averaged(), where the parameters hold their "
                "average. Leave the with block first."
            )


def trackers_of(optimizer: Optimizer) -> Trackers | None:
    """Returns an optimizer's trackers, or None if it has never tracked anything."""
    return getattr(optimizer, ATTRIBUTE, None)


def install(optimizer: Optimizer) -> Trackers:
    """Returns an optimizer's trackers, after attaching empty ones if it has none."""
    if _add_state not in state_dict_post_hooks(optimizer).values():
        optimizer.register_state_dict_post_hook(_add_state, prepend=True)
        if not isinstance(optimizer, BridgeOptimizer):
            optimizer.register_step_pre_hook(_refuse_own_step)
            optimizer.register_load_state_dict_pre_hook(_before_loading)
            optimizer.register_load_state_dict_post_hook(_after_loading)
    trackers = trackers_of(optimizer) or Trackers()
    setattr(optimizer, ATTRIBUTE, trackers)
    return trackers


def check_trackable(optimizer: Optimizer, method: str) -> None:
    """Raises unless `method` can follow every change that the optimizer makes to its parameters."""
    if _has_pending_steps(optimizer):
        raise ValueError(
            f"{method} cannot be used with {type(optimizer).__name__}, under which every row moves "
            "at every step. Use a lazy optimizer, such as AdamW, or call catch_up() and then copy "
            "whole tables."
        )
    for param in parameters_of(optimizer):
        _check_parameter(param, method)


def _has_pending_steps(optimizer: Optimizer) -> bool:
    """Says whether the optimizer postpones steps, as `ExactAdamW` does, and moves rows outside them."""
    return hasattr(optimizer, "catch_up")


def _check_parameter(param: Tensor, subject: str) -> None:
    if is_wrapper(param) or not (is_lazy(param) or param.layout is torch.strided):
        kind = type(param).__name__ if is_wrapper(param) else f"{param.layout} tensor"
        raise TypeError(
            f"{subject} needs plain, dense parameters, but one is a {kind}. Give that parameter to "
            "an optimizer that tracks nothing."
        )


def pickled_state(optimizer: Optimizer) -> dict[str, Any]:
    """Returns what `prepare_load` needs to give a copy of the optimizer the same trackers."""
    trackers = trackers_of(optimizer) or Trackers()
    trackers.refuse_while_averaged("Copying the optimizer")
    saved = {_TRACKS_CHANGES: True} if trackers.changes else {}
    _add_state(optimizer, saved)
    return saved


def prepare_load(optimizer: Optimizer, saved: Mapping[str, Any]) -> Callable[[], None]:
    """Reads the average of a state_dict, without changing anything.

    An optimizer takes on the trackers that it finds there, and keeps those that it already has.

    Args:
        optimizer: The optimizer that is about to load `saved`.
        saved: A state_dict, with or without an average, or the result of `pickled_state`.

    Returns:
        A function to call once the rest of `saved` is loaded. It attaches a new `Trackers`, so a
        caller can undo it by putting the old one back.
    """
    old = trackers_of(optimizer) or Trackers()
    old.refuse_while_averaged("load_state_dict")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if "param_groups" in saved and [len(g["params"]) for g in saved["param_groups"]] != sizes:
        return lambda: None  # torch raises its own error for groups of other sizes.
    average: Average | None
    if AVERAGE in saved and not _has_pending_steps(optimizer):
        average = Average.from_state_dict(saved[AVERAGE], parameters_of(optimizer))
    else:
        average = restarted(old.average, "This state_dict has")
    changes = Changes() if old.changes or _TRACKS_CHANGES in saved else None

    def finish() -> None:
        if average or changes:
            setattr(optimizer, ATTRIBUTE, Trackers(average, changes))
            install(optimizer)

    return finish


def restarted(average: Average | None, subject: str) -> Average | None:
    """Returns a new average in place of one that a checkpoint lacks, and warns that it starts again."""
    if average is None:
        return None
    warnings.warn(
        f"{subject} no average, so the optimizer's starts again at the weights. If that is intended, "
        "call track_average after restoring, and not before.",
        stacklevel=2,
    )
    return Average(average.decay)


def _add_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Adds the optimizer's average, if it has one, to a state_dict."""
    if (trackers := trackers_of(optimizer)) is not None and trackers.average is not None:
        saved[AVERAGE] = trackers.average.state_dict(parameters_of(optimizer))


def _refuse_own_step(optimizer: Optimizer, *_: Any) -> None:
    """Refuses a step of one of torch's optimizers that its `CombinedOptimizer` has not prepared."""
    if (trackers := trackers_of(optimizer)) is not None and not trackers.is_stepping:
        raise RuntimeError(
            f"This {type(optimizer).__name__} belongs to a CombinedOptimizer that tracks its "
            "parameters, and would miss this step. Call step() on the CombinedOptimizer."
        )


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if (trackers := trackers_of(optimizer)) is not None:
        trackers.finish_loading = prepare_load(optimizer, saved)


def _after_loading(optimizer: Optimizer) -> None:
    if (trackers := trackers_of(optimizer)) is not None and (finish := trackers.finish_loading):
        trackers.finish_loading = None
        finish()

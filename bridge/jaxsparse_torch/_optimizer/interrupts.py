"""Delays Ctrl-C while tables and their state are being written, so that they stay consistent."""

import _signal  # The `signal` module converts to enums, which costs a tenth of a small step.
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .._compat import set_grad_enabled


def uninterrupted(write: Callable[[], None]) -> None:
    """Calls `write` with autograd off, and delays any Ctrl-C until it has finished.

    Args:
        write: Changes parameters or optimizer state, in several calls that must not be parted.
    """
    held: list[FrameType | None] = []
    handler = _signal.getsignal(_signal.SIGINT)
    holding = callable(handler)
    if holding:
        try:
            _signal.signal(_signal.SIGINT, lambda _, frame: held.append(frame))
        except ValueError:  # Only the main thread can set a handler, or be interrupted.
            holding = False
    enabled = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)
        write()
    finally:
        set_grad_enabled(enabled)
        if holding:
            _signal.signal(_signal.SIGINT, handler)
        if held:
            handler(_signal.SIGINT, held.pop())


def step_after(closure: Callable[[], Any] | None, write: Callable[[], None]) -> Any:
    """Calls an optimizer's closure, if any, and then runs `write` uninterrupted and uncompiled.

    Returns:
        What `closure` returns, or None.
    """
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    if torch.compiler.is_compiling():
        torch.compiler.disable(uninterrupted)(write)
    else:
        uninterrupted(write)
    return loss

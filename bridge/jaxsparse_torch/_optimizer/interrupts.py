"""Holding Ctrl-C back while tables and their state are being written."""

import _signal  # The public wrappers convert to enums, which would be a tenth of a small step.
from collections.abc import Callable
from types import FrameType

import torch

from .._compat import set_grad_enabled


def uninterrupted(write: Callable[[], None]) -> None:
    """Calls `write` with autograd off. A Ctrl-C in that time reaches its handler afterwards."""
    held: list[FrameType | None] = []
    handler = _signal.getsignal(_signal.SIGINT)
    holding = callable(handler)
    if holding:
        try:
            _signal.signal(_signal.SIGINT, lambda _, frame: held.append(frame))
        except ValueError:  # This is not the main thread, which alone runs handlers.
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

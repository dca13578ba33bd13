"""Sharing a process with JAX: devices, threads, forks, and 64-bit types."""

import contextlib
import functools
import os
import pathlib
import warnings
from collections.abc import Iterable

import jax
import torch
from torch.utils.dlpack import to_dlpack

from jaxsparse._interop import HostRuntime

from .._compat import parallel_for

_FORKED_WITHOUT_EXEC = 0x40  # Among the flags that Linux keeps for a process.
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True
    host.cache_clear()


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    # DataLoader workers fork but never use JAX, and a child that tries gets the error of `enter`.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)


def enter(tensor: torch.Tensor) -> None:
    """Raises if JAX cannot work on the tensor's device in this process. The kernels need no JAX."""
    _watch_forks()
    if _forked:
        raise RuntimeError(
            "JAX's threads do not survive a fork, so this process would hang. Start processes that "
            "train with multiprocessing.get_context('spawn'), or fork before the first step."
        )
    if tensor.is_cpu:
        return
    device = tensor.device
    if device.type != "cuda":
        raise RuntimeError(f"JAX cannot reach a tensor on {device}. Move it to the CPU or to CUDA.")
    try:
        jax.devices("gpu")
    except RuntimeError:
        major = (torch.version.cuda or "13").split(".")[0]
        raise RuntimeError(
            f"The tensor is on {device}, but JAX has no GPU back end. "
            f'Install one: pip install "jax[cuda{major}]".'
        ) from None


@functools.cache
def host() -> HostRuntime:
    """The kernel runs on torch's threads, except after a fork, when OpenMP may wait for dead ones."""
    _watch_forks()  # Finding the kernels has started JAX.
    forked = _forked or _born_of_a_fork()
    loop = None if forked else parallel_for()
    return HostRuntime(to_dlpack, loop, torch.get_num_threads)


def _born_of_a_fork() -> bool:
    """Asks Linux, since the fork may have come before this module was imported."""
    try:
        fields = pathlib.Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def precision_for(tensors: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
    """JAX keeps 64 bits only when told to."""
    return jax.enable_x64(any(t.dtype in (torch.float64, torch.complex128) for t in tensors))


def waits_for_free(tensor: torch.Tensor) -> bool:
    """Whether looking at a result leaves no device idle."""
    return tensor.is_cpu


def finish(device: torch.device) -> None:
    """Waits for torch's reads of JAX's buffers, which JAX would otherwise free and reuse."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()

"""Lets torch share a process with JAX: its devices, threads, forks and 64-bit types."""

import contextlib
import ctypes
import functools
import os
import pathlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import torch
from torch.utils.dlpack import to_dlpack

from jaxsparse._interop import TYPE_NAMES, HostRuntime, pack_matrix

from .._compat import parallel_for

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat.
_forked = False
_CPU = torch.device("cpu")
_SCALARS: dict[torch.dtype, Any] = {
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
    torch.float32: ctypes.c_float,
}

# The number by which the kernels know each dtype.
TYPE_NUMBERS = {getattr(torch, name): number for number, name in enumerate(TYPE_NAMES)}


def _note_fork() -> None:
    global _forked
    _forked = True
    host.cache_clear()


@functools.cache
def _watch_forks() -> None:
    """Starts to notice forks. It is called once JAX may have started its threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    # DataLoader workers fork but never use JAX, and a child that tries gets the error of `enter`.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)


def enter(tensor: torch.Tensor) -> None:
    """Raises if JAX cannot work on a tensor in this process. The kernels do not need this check.

    Args:
        tensor: A tensor that is about to be handed to JAX.

    Raises:
        RuntimeError: If the process was forked after JAX started, or JAX cannot reach the device.
    """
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
    """Returns the interface through which the kernels are called on CPU tensors.

    The kernels run on torch's threads. After a fork they start their own, because OpenMP may wait
    for threads that exist only in the parent.
    """
    _watch_forks()  # Finding the kernels has started JAX.
    forked = _forked or _born_of_a_fork()
    loop = None if forked else parallel_for()
    return HostRuntime(to_dlpack, loop, torch.get_num_threads)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns uninitialized CPU memory for a kernel to write, whatever torch's default device is."""
    tensor = torch.empty(*shape, dtype=dtype, device=_CPU)  # torch parses a tuple more slowly.
    if type(tensor) is not torch.Tensor:
        raise RuntimeError(
            f"New tensors are {type(tensor).__name__}s here, whose memory the kernels cannot write. "
            "Run the forward pass under the same torch mode as the backward pass and the step."
        )
    return tensor


def matrix(tensor: torch.Tensor) -> bytes:
    """Describes an ordinary tensor to the kernels by its rows, while its `memory_of` stays the same."""
    rows, number = tensor.shape[0], TYPE_NUMBERS[tensor.dtype]
    width = tensor.numel() // rows
    return pack_matrix(tensor.data_ptr(), number, rows, width, width * tensor.itemsize)


def scalar_at(tensor: torch.Tensor, offset: int = 0) -> Any:
    """Returns a ctypes scalar on one element of a tensor, whose `value` reads and writes the element.

    Indexing and `item()` are operators, each of which costs as much as a small table's step.

    Args:
        tensor: A CPU tensor of int32, int64 or float32 that `is_understood`. The result is valid while
            the tensor's memory is.
        offset: The element's distance from the first one, in elements.
    """
    return _SCALARS[tensor.dtype].from_address(tensor.data_ptr() + offset * tensor.itemsize)


def _born_of_a_fork() -> bool:
    """Asks Linux whether this process is a fork, which may predate the import of this module."""
    try:
        fields = pathlib.Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def precision_for(tensors: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
    """Keeps JAX from narrowing 64-bit tensors, which it does by default.

    Args:
        tensors: The tensors that JAX is about to use.

    Returns:
        A context in which `jax_enable_x64` is on exactly if one of them is float64 or complex128.
    """
    return jax.enable_x64(any(t.dtype in (torch.float64, torch.complex128) for t in tensors))


def waits_for_free(tensor: torch.Tensor) -> bool:
    """Returns whether reading a result on the device of `tensor` leaves no accelerator idle."""
    return tensor.is_cpu


def finish(device: torch.device) -> None:
    """Waits until torch has read JAX's buffers, which JAX could otherwise free and reuse too early.

    Args:
        device: The device on which torch's reads were queued.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()

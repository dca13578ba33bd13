"""Runs an id map's operations in place, on NumPy views of its tensors.

The core's `admission.assign` calls these. It computes with NumPy and not with torch, whose uint32
tensors have no arithmetic, and whose operators cost several times as much to call.
"""

import dataclasses

import jax
import numpy as np
import torch

from jaxsparse._interop import Find, HostRuntime, Insert, Inserted, admission, run

from .._convert import capacity
from .._tensors import runtime
from .lookup import has_kernels


def operations() -> admission.Operations:
    """Returns the operations on the kernels, or through XLA if the kernels are not selected."""
    if has_kernels():
        _, parallel_for, threads = runtime.host()
        return _OnKernels(HostRuntime(np.ndarray.__dlpack__, parallel_for, threads))
    runtime.enter(torch.empty(0, device="cpu"))
    return _ThroughXla()


class _Counting:
    """Updates the counts of the ids that wait for a row."""

    def clear(self, counts: np.ndarray, places: np.ndarray, where: np.ndarray) -> np.ndarray:
        counts[places[where]] = 0
        return counts

    def increment(self, counts: np.ndarray, places: np.ndarray, where: np.ndarray) -> np.ndarray:
        np.add.at(counts, places[where], np.uint32(1))
        return counts


class _OnKernels(_Counting):
    """Finds and inserts keys with the kernels."""

    def __init__(self, host: HostRuntime) -> None:
        self._host = host

    def find(self, task: Find) -> np.ndarray:
        slots = np.empty(len(task.keys), np.int32)
        self._host.find(task, slots)
        return slots

    def insert(self, task: Insert) -> Inserted:
        results: admission.AnyArray = np.empty((2, len(task.keys)), np.int32)
        slots, fresh = results
        evictions: admission.AnyArray = np.uint32(self._host.insert(task, slots, fresh))
        return Inserted(slots, fresh, evictions, task.table)


class _ThroughXla(_Counting):
    """Finds and inserts keys with the XLA form. XLA cannot write to a tensor, so it copies the map."""

    def find(self, task: Find) -> np.ndarray:
        return np.asarray(run(Find(task.table, _padded(task.keys))))[: len(task.keys)]

    def insert(self, task: Insert) -> Inserted:
        done = run(dataclasses.replace(task, keys=_padded(task.keys), wanted=_padded(task.wanted)))
        slots, fresh, evictions, table = jax.device_get(done)
        np.asarray(task.table.keys)[:] = table.keys
        np.asarray(task.table.stamps)[:] = table.stamps
        return Inserted(slots[: len(task.keys)], fresh[: len(task.keys)], evictions, task.table)


def _padded(x: admission.AnyArray) -> admission.AnyArray:
    """Pads a batch with zeros to one of a few lengths, since XLA compiles again for each length."""
    padded = np.zeros((capacity(len(x)), *x.shape[1:]), x.dtype)
    padded[: len(x)] = x
    return padded

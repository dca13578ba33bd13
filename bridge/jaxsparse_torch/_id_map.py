"""Defines `IdMap`, the module that assigns the rows of a table to raw ids.

The core's `admission` decides which id gets which row, as it does for `jaxsparse.IdMap`. This file
keeps the map's arrays as buffers, checks them, and shows them to the core as NumPy arrays.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from jaxsparse._interop import Find, admission

from ._compat import active_ddp_module, buffers_of, current_autograd_node
from ._engine.hash_table import operations
from ._layers.base import is_transformed
from ._optimizer.interrupts import uninterrupted
from ._tensors.checks import check_tensor, is_ordinary

_ID_DTYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
_ASSIGNING = threading.Lock()  # The kernels release the GIL while they write.


class IdMap(nn.Module):
    """Gives each id a distinct row in `range(capacity)`, reusing the least recently used rows.

    The same batches give the same rows as `jaxsparse.IdMap` does. An id without a row gets
    `capacity`, so give the table one more row than that, and `padding_idx=capacity`.

    The map is saved in `state_dict`. It stays on the CPU when its model moves to another device, and
    returns its results on the device of the ids. `torch.compile` runs it between two graphs.

    Args:
        capacity: The number of rows to assign. Few ids are evicted until the map is 90% full.
        min_count: How many times the map must have seen an id in training before the id gets a row.

    Attributes:
        size: The number of ids that have a row, as an int32 tensor.
        evictions: How many ids have lost their rows, as an int32 tensor that wraps around.

    >>> id_map = jaxsparse_torch.IdMap(8)
    >>> id_map(torch.tensor([2**40, -5, 2**40]))
    (tensor([0, 1, 0]), tensor([0, 1]))
    >>> rows, _ = id_map.eval()(torch.tensor([-5, 77]))
    >>> rows
    tensor([1, 8])
    """

    size: Tensor
    evictions: Tensor

    def __init__(self, capacity: int, *, min_count: int = 1) -> None:
        super().__init__()
        self._capacity, self._min_count = admission.checked_settings(capacity, min_count)
        for name, spec in _specs(self._capacity, self._min_count).items():
            self.register_buffer(name, torch.zeros(spec.shape, dtype=torch.int32, device="cpu"))

    @property
    def capacity(self) -> int:
        """Returns the number of rows that the map can assign."""
        return self._capacity

    @property
    def min_count(self) -> int:
        """Returns how many times an id must be seen before it gets a row."""
        return self._min_count

    def extra_repr(self) -> str:
        return f"{self._capacity}, min_count={self._min_count}"

    def reset_parameters(self) -> None:
        """Empties the map. Call it after `to_empty`, unless a `state_dict` is loaded next."""
        for buffer in self.buffers():
            buffer.zero_()

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Looks ids up. In training mode, it also gives rows to new ids.

        In training, call it once in a step, with all the ids that the table will be given. A second
        call may evict an id of the first, and give its row to another id.

        Args:
            ids: Integers in any shape. All 64 bits count, and no id is reserved for padding.

        Returns:
            `(rows, fresh)`, both int64. `rows` has the shape of `ids`, with `capacity` for an id that
                has no row. `fresh` is 1-D, and lists each newly assigned row once. Give those rows
                new weights, and pass them to the optimizer's `reset_rows`.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._map)(ids)
        return self._map(ids)

    def _map(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if is_transformed() or isinstance(ids, torch.fx.Proxy):
            _refuse_tracing()
        check_tensor(ids, "The input of IdMap", _ID_DTYPES)
        keys = _keys_of(ids)
        # Activation checkpointing repeats the call during `backward`. Counting the ids again would
        # admit some that had no row in the forward pass, and send gradients to the wrong rows.
        assigns = self.training and current_autograd_node() is None
        slots, fresh = self._assign(keys) if assigns else self._look_up(keys)
        # As an unsigned number, the -1 of an id without a row exceeds the capacity.
        rows = np.empty(ids.shape, np.int64)
        np.minimum(slots.view(np.uint32), self._capacity, out=rows.reshape(-1))
        listed = fresh.compress(fresh >= 0).astype(np.int64)  # Indexing by a mask is slower.
        results = torch.from_numpy(rows), torch.from_numpy(listed)
        return results if ids.is_cpu else (results[0].to(ids.device), results[1].to(ids.device))

    def _look_up(self, keys: admission.AnyArray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each key's row or -1, and an empty list of fresh rows."""
        table = admission.row_table(self._arrays(), self._capacity)
        return operations().find(Find(table, keys)), np.zeros(0, np.int32)

    def _assign(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Runs `admission.assign` on the buffers, and lets neither a thread nor Ctrl-C interrupt it."""
        _check_is_only_copy()
        ops, arrays, wanted = operations(), self._arrays(), np.ones(len(keys), bool)
        settings, results = (self._capacity, self._min_count), []
        with _ASSIGNING:
            uninterrupted(
                lambda: results.append(admission.assign(ops, arrays, *settings, keys, wanted))
            )
        torch.autograd.graph.increment_version(buffers_of(self).values())
        return results[0]

    def _arrays(self) -> admission.Arrays:
        """Returns NumPy views of the buffers, after checking them, since the kernels trust them."""
        arrays = {}
        for name, spec in _specs(self._capacity, self._min_count).items():
            buffer = buffers_of(self)[name]
            if not is_ordinary(buffer, (torch.int32,)) or buffer.shape != spec.shape:
                raise RuntimeError(
                    f"{self!r} needs {name} as a plain, contiguous int32{list(spec.shape)} on the CPU, "
                    f"but has {_describe(buffer)}. Build the map again, and fill it with "
                    "load_state_dict."
                )
            arrays[name] = buffer.numpy().view(spec.dtype)
        return arrays

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignores the calls of `to`, `cuda` and `type` that would move the buffers or cast them."""
        probe = fn(torch.zeros(1, dtype=torch.int32, device="cpu"))
        return super()._apply(fn, recurse) if probe.is_cpu and probe.dtype is torch.int32 else self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The buffers' shapes give the capacity only to within a bucket of 16 rows.
        destination[f"{prefix}capacity"] = torch.tensor(self._capacity, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads all the buffers or none, since a part of one map is meaningless in another."""
        saved = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
        if saved and (problem := self._mismatch(saved)):
            error_msgs.append(
                f"{self!r} cannot load a state in which {prefix}{problem}. Build the map with the "
                "capacity and min_count that it was saved with, and do not cast its state."
            )
            return
        buffers = {prefix + name: saved[name].cpu() for name in buffers_of(self) if name in saved}
        others = {prefix + name: x for name, x in saved.items() if name != "capacity"}
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(others | buffers, prefix, local_metadata, strict, *lists)

    def _mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """Returns the first way in which a saved state is not that of a map like this one, or None."""
        if "capacity" not in saved:
            return "capacity is missing"
        if int(saved["capacity"]) != self._capacity:
            return f"capacity is {int(saved['capacity'])}"
        if "counts" in saved and self._min_count == 1:
            return "counts is present"
        for name, spec in _specs(self._capacity, self._min_count).items():
            found = saved.get(name)
            is_int32 = isinstance(found, Tensor) and found.dtype is torch.int32
            if not is_int32 or saved[name].shape != spec.shape:
                return f"{name} is {_describe(found)}, not int32{list(spec.shape)}"
        return None

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse_tracing()


class _Spec(NamedTuple):
    """Holds the shape of one buffer, and the dtype as which the core reads its bits."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@functools.cache
def _specs(capacity: int, min_count: int) -> dict[str, _Spec]:
    """Describes a map's buffers. All are int32, since many of torch's tools refuse uint32."""
    layout = admission.layout(capacity, min_count)
    return {name: _Spec(shape, np.dtype(dtype)) for name, (shape, dtype) in layout.items()}


def _keys_of(ids: Tensor) -> np.ndarray:
    """Returns checked ids as `uint32[n, 2]`, on their own memory if they are contiguous int64."""
    if not is_ordinary(ids, (torch.int64,)):
        ids = ids.to("cpu", torch.int64).contiguous()
    # `numpy()` keeps a tensor's storage from ever being resized, so it is called on an alias.
    return from_dlpack(to_dlpack(ids)).numpy().reshape(-1, 1).view(np.uint32)


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return "missing" if x is None else f"a {type(x).__name__}"
    dtype = str(x.dtype).removeprefix("torch.")
    return f"a {type(x).__name__} of {dtype}{list(x.shape)} on {x.device}"


def _refuse_tracing() -> NoReturn:
    raise RuntimeError(
        "jaxsparse_torch.IdMap reads and writes memory outside torch's operators, so it cannot be "
        "exported, traced or scripted, or run on fake tensors, in torch.func or under a dispatch mode. "
        "Call the map first, and give the rows to the rest of the model."
    )


def _check_is_only_copy() -> None:
    """Raises where several processes would each give the same row to a different id."""
    if torch.utils.data.get_worker_info() is not None:
        raise RuntimeError(
            "IdMap was called in training mode in a DataLoader worker, which has its own copy of the "
            "map. Let the loader yield raw ids, and call the map in the training loop."
        )
    wrapper = active_ddp_module()
    if wrapper is not None and wrapper.process_group.size() > 1:
        raise RuntimeError(
            "IdMap was called in training mode inside DistributedDataParallel, where each process would "
            "give the same row to a different id. Call the map outside the wrapped model, on the ids "
            "of all processes from all_gather, and give each process its own part of the rows."
        )

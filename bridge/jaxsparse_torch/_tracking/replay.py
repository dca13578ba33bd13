"""Applies a set of changes, whose format changes.py describes.

Everything that can fail comes first: the checks, and the making of any new array. The writes are
collected meanwhile, and run only once every optimizer has accepted its share.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._optimizer.state import on_huge_pages
from .._tensors.checks import JAX_DTYPES, check_tensor, check_writable
from .average import Average, RowAverages, checked_decay
from .changes import Changes
from .rows import BridgeOptimizer, as_rows, as_tensor, copied, parameters_of, with_length
from .trackers import Trackers, install, restarted, trackers_of

Saved = Mapping[str, Any]
Writes = list[Callable[[], object]]


def split(changes: Any, count: int) -> Sequence[Saved]:
    """Returns each optimizer's share of a set of changes, or raises unless there are `count`."""
    if not isinstance(changes, Mapping) or "optimizers" not in changes:
        found = f"the keys {list(changes)}" if isinstance(changes, Mapping) else type(changes)
        raise ValueError(
            f"apply_changes takes one result of take_changes, but got {found}. Apply several sets "
            "one by one, and load a state_dict with load_state_dict."
        )
    if len(changes["optimizers"]) != count:
        raise _mismatch(f"they are for {len(changes['optimizers'])} optimizers, not {count}")
    return changes["optimizers"]


@torch.inference_mode(False)
def prepare(optimizer: Optimizer, taken: Saved) -> Callable[[], None]:
    """Checks one optimizer's set of changes, and returns the function that writes it.

    Raises:
        ValueError: If the set does not fit the optimizer, or is out of order.
    """
    params, entries = parameters_of(optimizer), taken["params"]
    trackers = trackers_of(optimizer) or Trackers()
    _check_structure(optimizer, params, taken)
    _check_order(trackers.changes or Changes(), params, taken)
    writes: Writes = []
    state: defaultdict[Any, Any] = defaultdict(dict, copy.deepcopy(taken["other_state"]))
    options = {
        param: saved
        for group, saved in zip(optimizer.param_groups, taken["param_groups"], strict=True)
        for param in group["params"]
    }
    for param, entry in zip(params, entries, strict=True):
        _plan_weights(param, entry, writes)
        loaded = functools.partial(_loaded, optimizer, options[param], param)
        own = {key: loaded(key, value) for key, value in entry["state"].items()}
        for key, part in entry["row_state"].items():
            old = optimizer.state.get(param, {}).get(key)
            array = _plan_state(old, part, entries[part["table"]], param.device, writes)
            own[key] = array if isinstance(old, Tensor | None) else loaded(key, array)
        if own:
            state[param] = own
    average = _plan_average(trackers.average, params, taken, writes)
    groups = [
        copy.deepcopy(saved) | {"params": group["params"]}
        for group, saved in zip(optimizer.param_groups, taken["param_groups"], strict=True)
    ]

    def commit() -> None:
        for write in writes:
            write()
        # As in `load_state_dict`, this fills in any options that an older release did not have.
        optimizer.__setstate__({"state": state, "param_groups": groups})
        trackers = install(optimizer)
        trackers.average, trackers.changes = average, Changes()
        trackers.changes.start_after(optimizer, taken)

    return commit


def _check_structure(optimizer: Optimizer, params: Sequence[Tensor], taken: Saved) -> None:
    """Raises unless a set is for this kind of optimizer, with parameters of these widths and dtypes."""
    if taken["optimizer"] != type(optimizer).__name__:
        raise _mismatch(f"they are for {taken['optimizer']}, not {type(optimizer).__name__}")
    groups, entries = taken["param_groups"], taken["params"]
    sizes, needed = ([len(g["params"]) for g in x] for x in (groups, optimizer.param_groups))
    if sizes != needed or len(entries) != len(params):
        raise _mismatch(f"their groups have {sizes} parameters, where {needed} are needed")
    for number, (param, entry) in enumerate(zip(params, entries, strict=True)):
        check_tensor(param, f"Parameter {number}", JAX_DTYPES)
        check_writable(param, f"Parameter {number}")
        shape, dtype = tuple(entry["shape"]), entry["weights"].dtype
        if (len(shape), shape[1:], dtype) != (param.dim(), param.shape[1:], param.dtype):
            raise _mismatch(
                f"their parameter {number} is {dtype} of shape {shape}, but this optimizer's is "
                f"{param.dtype} of shape {tuple(param.shape)}"
            )
    for group, saved in zip(optimizer.param_groups, groups, strict=True):
        names, own_names = saved.get("param_names"), group.get("param_names")
        if names and own_names and list(names) != list(own_names):
            raise _mismatch(f"their parameters are {names}, but this optimizer's are {own_names}")
        if isinstance(optimizer, BridgeOptimizer):
            states = [
                entry["state"] | {key: part["values"] for key, part in entry["row_state"].items()}
                for entry in (entries[number] for number in saved["params"])
            ]
            optimizer._check_saved(group, saved, states)


def _check_order(changes: Changes, params: Sequence[Tensor], taken: Saved) -> None:
    """Raises unless the parameters are as the set before `taken` left them. Set 0 always applies."""
    number = taken["number"]
    if not number:
        return
    if number != changes.taken:
        fault = f"These changes are set {number} of their run, but set {changes.taken} is next"
    elif taken["follows"] != changes.fingerprint:
        fault = f"These changes are set {number} of another run than the set before them"
    elif any(
        entry["rows"] is not None and ((ids := changes.changed_rows(param)) is None or len(ids))
        for param, entry in zip(params, taken["params"], strict=True)
    ):
        fault = f"These changes are set {number}, but rows have changed since set {number - 1}"
    else:
        return
    raise ValueError(f"{fault}. Apply one run's sets in order, from set 0, with no step between.")


def _plan_weights(param: Tensor, entry: Saved, writes: Writes) -> None:
    """Adds the writes that give `param` the length and the rows that `entry` records."""
    weights = as_rows(param)
    if list(param.shape) != entry["shape"]:
        weights = with_length(weights[: _length(entry)], _length(entry), 0)

        def resize() -> None:
            param.grad, param.data = None, weights
            torch.autograd.graph.increment_version(param)

        writes.append(resize)
    writes.append(_row_writer(weights, entry, entry["weights"]))


def _plan_state(
    old: Any, part: Saved, table: Saved, device: torch.device, writes: Writes
) -> Tensor:
    """Returns the tensor that takes the place of the state array `old`, and plans its changed rows.

    Args:
        old: The array that the optimizer has, which may be a JAX array or None.
        part: The array's entry in `"row_state"`.
        table: The entry of the parameter to whose rows the array belongs.
        device: The device for a new array.
        writes: Receives the write, if that goes to memory which the optimizer already uses.
    """
    values, length = part["values"], _length(table)
    if part["fill"] is not None:
        array = with_length(values[:0].to(device), length, part["fill"].to(device))
    elif old is None:
        raise _mismatch("they have rows of a state array that this optimizer lacks")
    elif isinstance(old, Tensor) and len(old) == length:
        check_writable(old, "A parameter's state")
        writes.append(_row_writer(old, table, values))
        return old
    else:  # The table has grown, or the array is JAX's and cannot be written in place.
        array = with_length(as_tensor(old)[:length], length, 0)
    _row_writer(array, table, values)()
    return array


def _plan_average(
    old: Average | None, params: Sequence[Tensor], taken: Saved, writes: Writes
) -> Average | None:
    """Returns the average that follows `old`, and adds the writes of its changed rows."""
    if taken["average"] is None:
        return old if taken["number"] else restarted(old, "These changes have")
    average = Average(checked_decay(taken["average"]["decay"]), taken["average"]["count"])
    for param, entry in zip(params, taken["params"], strict=True):
        if entry["average"] is None:
            continue
        if old is None or param not in old.arrays or entry["rows"] is None:
            arrays = RowAverages.empty(param)
        else:
            arrays = old.arrays_of(param)
        arrays = average.arrays[param] = arrays.with_length(_length(entry))
        for name, array in arrays._asdict().items():
            writes.append(_row_writer(array, entry, entry["average"][name]))
    return average


def _row_writer(array: Tensor, table: Saved, values: Tensor) -> Callable[[], object]:
    """Checks `values`, and returns a function that writes them to the changed rows of `table`."""
    ids = table["rows"]
    shape = len(array if ids is None else ids), *array.shape[1:]
    if (values.shape, values.dtype) != (shape, array.dtype):
        raise _mismatch(
            f"they have {values.dtype} rows of shape {tuple(values.shape)}, where {array.dtype} rows "
            f"of shape {shape} are needed"
        )
    if ids is None:
        return lambda: array.copy_(values)
    if ids.dtype is not torch.int64 or ((ids < 0) | (ids >= len(array))).any():
        raise _mismatch(f"their ids are not all rows of a table of {len(array)}")
    ids, values = ids.to(array.device), values.to(array.device)
    return lambda: array.index_copy_(0, ids, values)


def _loaded(optimizer: Optimizer, group: Saved, param: Tensor, key: str, value: Any) -> Any:
    """Returns a copy of a saved value, in the form and on the device in which the optimizer keeps it."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if key == "step":
        return copied(
            value, param.device if group.get("fused") or group.get("capturable") else "cpu"
        )
    value = copied(value, param.device)
    if value.layout is torch.strided:
        on_huge_pages(value)
    return optimizer._loaded(param, key, value) if isinstance(optimizer, BridgeOptimizer) else value


def _length(entry: Saved) -> int:
    """Returns the number of rows that a parameter had when its entry was taken."""
    return entry["shape"][0] if entry["shape"] else 1


def _mismatch(fault: str) -> ValueError:
    """Returns the error for a set of changes that cannot be applied because of `fault`."""
    return ValueError(
        f"These changes do not fit this optimizer: {fault}. Build the model and the optimizer as the "
        "run had them when it took the changes."
    )

"""Notes which rows have changed, and collects them into a set of changes.

This is the incremental checkpoint of Check-N-Run (Eisenman et al., 2022). One optimizer's set is a
dict with these keys, which are a stored format:

- `"optimizer"`: the name of its class.
- `"number"`: how many sets came before. Set 0 is a whole checkpoint.
- `"follows"`, `"fingerprint"`: a checksum of the run's weights before and after this set. They tell a
  set from one of the same number that another run wrote, as after resuming from an earlier point.
- `"param_groups"`: as in a state_dict.
- `"params"`: for each parameter, its `"shape"`, the ids of its changed `"rows"` or None for all, their
  `"weights"`, their `"average"` if there is one, the `"state"` that is stored whole, and the
  `"row_state"` that is stored by row.
- `"average"`: the decay and the count, or None.
- `"other_state"`: whatever `optimizer.state` holds under keys that are not parameters.
"""

import copy
import weakref
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .._tensors.checks import check_storage
from .average import Average
from .rows import (
    BridgeOptimizer,
    Rows,
    as_rows,
    as_tensor,
    copied,
    own_row_arrays,
    parameters_of,
)

_ROWS_AT_ONCE = 1 << 14  # Bounds the temporaries of a pass over a whole table.


class Changes:
    """Holds what one optimizer has changed since its last set of changes.

    Attributes:
        taken: The number of sets so far.
        fingerprint: That of the last set.
    """

    def __init__(self) -> None:
        self.taken = self.fingerprint = 0
        # A flag for each row, and a last one that takes the padding id -1. Every row of a parameter
        # that is absent here has changed.
        self._marks: dict[Tensor, np.ndarray] = {}
        # The state that the sets so far hold, by parameter and key. A tensor that has since been
        # created or replaced differs in unmarked rows too, so each is remembered by identity.
        self._stored: dict[Tensor, dict[str, weakref.ref[Tensor] | None]] = {}
        # The lengths of those arrays. `reset_rows` may lengthen one after its table's growth was stored.
        self._lengths: dict[Tensor, dict[str, int]] = {}

    def mark(self, param: Tensor, rows: Rows) -> None:
        """Notes that some rows of `param` change."""
        if rows is None:
            self._marks.pop(param, None)
        elif (marks := self._marks_of(param)) is not None:
            ids = rows if isinstance(rows, np.ndarray) else rows.listed_ids()
            marks[ids.astype(np.intp, copy=False)] = True  # NumPy's fast path needs this type.

    def changed_rows(self, param: Tensor) -> Tensor | None:
        """Returns the ids of a parameter's changed rows in rising order, or None if all have changed."""
        marks = self._marks_of(param)
        if marks is None or marks[:-1].all():
            return None
        return torch.from_numpy(np.flatnonzero(marks[:-1]))

    def _marks_of(self, param: Tensor) -> np.ndarray | None:
        """Returns a parameter's flags, in which the rows that it has gained are set."""
        marks, length = self._marks.get(param), param.shape[0] if param.dim() else 1
        if marks is None or (added := length + 1 - len(marks)) == 0:
            return marks
        del self._marks[param]
        if added > 0:
            self._marks[param] = np.pad(marks[:-1], (0, added + 1), constant_values=True)
        return self._marks.get(param)

    def stored_keys(self, optimizer: Optimizer, param: Tensor) -> list[str]:
        """Returns the keys of a parameter's state whose unmarked rows are in the sets so far."""
        state = optimizer.state.get(param, {})
        return [
            key
            for key, tensor in self._stored.get(param, {}).items()
            if key in state and (tensor is None or tensor() is state[key])
        ]

    def note_stored(self, optimizer: Optimizer, param: Tensor, keys: Collection[str]) -> None:
        """Records that the sets so far hold the unmarked rows of a parameter's state under `keys`."""
        self._stored[param] = {
            key: weakref.ref(value) if isinstance(value, Tensor) else None
            for key, value in optimizer.state.get(param, {}).items()
            if key in keys
        }

    def start_after(self, optimizer: Optimizer, taken: Mapping[str, Any]) -> None:
        """Forgets all changes, since the optimizer is now exactly as the set `taken` leaves it."""
        self.taken, self.fingerprint = taken["number"] + 1, taken["fingerprint"]
        self._marks, self._stored, self._lengths = {}, {}, {}
        for param in parameters_of(optimizer):
            state = optimizer.state.get(param, {})
            self._marks[param] = np.zeros(len(as_rows(param)) + 1, bool)
            self._lengths[param] = {k: len(x) for k, x in state.items() if getattr(x, "ndim", 0)}
            self.note_stored(optimizer, param, state)

    def take(
        self, optimizer: Optimizer, average: Average | None
    ) -> tuple[dict[str, Any], Callable[[], None]]:
        """Returns the next set of changes, and a function that records it as taken."""
        params = parameters_of(optimizer)
        numbers = {param: number for number, param in enumerate(params)}
        rows = {param: self.changed_rows(param) for param in params}
        row_state = self._row_state(optimizer, rows, numbers)
        entries, fingerprint = [], self.fingerprint
        for param, ids in rows.items():
            check_storage(param, "A parameter")
            whole = optimizer.state.get(param, {}).items()
            entry: dict[str, Any] = {
                "shape": list(param.shape),
                "rows": ids,
                "weights": _gathered(as_rows(param), ids),
                "average": None,
                "state": {
                    key: _saved(value) for key, value in whole if key not in row_state[param]
                },
                "row_state": row_state[param],
            }
            if average is not None and param in average.arrays:
                arrays = average.arrays_of(param)._asdict()
                entry["average"] = {name: _gathered(array, ids) for name, array in arrays.items()}
            for tensor in entry["rows"], entry["weights"]:
                fingerprint = fingerprint if tensor is None else _checksum(tensor, fingerprint)
            entries.append(entry)
        taken = {
            "optimizer": type(optimizer).__name__,
            "number": self.taken,
            "follows": self.fingerprint,
            "fingerprint": fingerprint,
            "param_groups": [
                copy.deepcopy(group | {"params": [numbers[param] for param in group["params"]]})
                for group in optimizer.param_groups
            ],
            "params": entries,
            "average": average and {"decay": average.decay, "count": average.count},
            "other_state": {
                key: _saved(value)
                for key, value in optimizer.state.items()
                if not isinstance(key, Tensor)
            },
        }
        return taken, lambda: self.start_after(optimizer, taken)

    def _row_state(
        self,
        optimizer: Optimizer,
        rows: Mapping[Tensor, Tensor | None],
        numbers: Mapping[Tensor, int],
    ) -> dict[Tensor, dict[str, Any]]:
        """Returns, for each parameter, the changed rows of the state arrays that it holds.

        Most optimizers create their state in the first step, which usually follows the first set. The
        unmarked rows of such an array all have their initial value, so one `"fill"` row stands for them.
        """
        tables = {param: ids for param, ids in rows.items() if ids is not None}
        if isinstance(optimizer, BridgeOptimizer):
            arrays = optimizer._row_arrays(tables)
        else:
            arrays = own_row_arrays(optimizer, tables)
        found: dict[Tensor, dict[str, Any]] = {param: {} for param in rows}
        for holder, key, table in arrays:
            array, fill = as_tensor(optimizer.state[holder][key]), None
            check_storage(array, "A parameter's state")
            marks = self._marks[table][:-1]
            is_stored = (
                key in self.stored_keys(optimizer, holder)
                and marks[self._lengths[holder].get(key, 0) :].all()
            )
            if not is_stored and (fill := _common_row(array, ~marks)) is None:
                continue
            values = _gathered(array, tables[table])
            found[holder][key] = {"table": numbers[table], "values": values, "fill": fill}
        return found


def _gathered(array: Tensor, ids: Tensor | None) -> Tensor:
    """Returns a copy on the CPU of the rows `ids` of `array`, or of all of them."""
    return (
        copied(array, "cpu") if ids is None else array.index_select(0, ids.to(array.device)).cpu()
    )


def _saved(value: Any) -> Any:
    """Returns a copy of one value of an optimizer's state, with an array as a tensor on the CPU."""
    value = as_tensor(value)
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    check_storage(value, "A parameter's state")
    return copied(value, "cpu")


def _common_row(array: Tensor, flags: np.ndarray) -> Tensor | None:
    """Returns the row that all the flagged rows of `array` equal, or None if they differ."""
    chosen, row = torch.from_numpy(flags).to(array.device), array[int(flags.argmax())]
    for part, mask in zip(array.split(_ROWS_AT_ONCE), chosen.split(_ROWS_AT_ONCE), strict=True):
        if (part[mask] != row).any():
            return None
    return copied(row, "cpu")


def _checksum(tensor: Tensor, start: int) -> int:
    """Continues the CRC-32 `start` over the bytes of a tensor on the CPU."""
    if not tensor.numel():
        return start
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, start)

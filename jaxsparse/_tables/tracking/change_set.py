"""Defines the stored format of a set of changes, which is a flat dict of NumPy arrays.

- `"header"` is a `Header` as JSON, in an array of bytes.
- `"values_<i>"` holds array number i of the header, either whole or as its changed rows.
- `"rows_<t>"` holds the ascending, flat int32 ids of the changed rows of table t.
- `"checksum"` is the CRC-32 of all those, in the order of their keys. The next set's header repeats
  it, which tells that set from one of the same number that another run wrote.

An empty array is left out, since orbax cannot save one. The keys hold no paths, whose characters some
storage formats reserve.
"""

import json
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

Changes = dict[str, np.ndarray]
_FORMAT = 1


class Item(NamedTuple):
    """Describes one array of the parameters or the state.

    Attributes:
        name: The array's path, such as `params['items']` or `state.inner_state[0].count`.
        dtype: The name of its dtype.
        shape: Its whole shape.
        table: The table whose changed rows the set holds of this array, or `None` for all of it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    table: int | None = None


class Header(NamedTuple):
    """Describes a set of changes.

    Attributes:
        number: How many sets came before. Set 0 is a whole checkpoint.
        follows: The checksum of the set before.
        items: Every array of the parameters and the state, in the order of flattening.
    """

    number: int
    follows: int
    items: list[Item]


def pack(header: Header, arrays: Changes) -> Changes:
    """Returns the set that holds `header` and those of `arrays` that are not empty."""
    text = json.dumps({"format": _FORMAT, **header._asdict()}, separators=(",", ":"))
    changes = {key: x for key, x in arrays.items() if x.size}
    changes["header"] = np.frombuffer(text.encode(), np.uint8).copy()
    return {**changes, "checksum": np.array(_checksum(changes), np.uint32)}


def unpack(changes: Mapping[str, ArrayLike]) -> tuple[Header, Changes]:
    """Returns the header and the arrays of a set, or raises a ValueError if it is not an intact one."""
    if not isinstance(changes, Mapping) or not {"header", "checksum"} <= set(changes):
        raise ValueError(
            "changes is not a result of take_changes, which is a dict with a header and a checksum. "
            "The order is apply_changes(tx, params, state, changes), with one set in each call."
        )
    arrays = {key: np.asarray(x) for key, x in changes.items()}
    if _checksum(arrays) != arrays["checksum"]:
        raise ValueError(
            "These changes do not match their checksum, so an array was lost, added or altered after "
            "take_changes. Restore the set again, whole and without casting it."
        )
    fields = json.loads(arrays["header"].tobytes())
    if fields["format"] != _FORMAT:
        raise ValueError("These changes were taken by a later version of jaxsparse. Upgrade it.")
    items = [
        Item(name, dtype, tuple(shape), table) for name, dtype, shape, table in fields["items"]
    ]
    return Header(fields["number"], fields["follows"], items), arrays


def _checksum(arrays: Changes) -> int:
    checksum = 0
    for key in sorted(arrays.keys() - {"checksum"}):
        data = np.ascontiguousarray(arrays[key]).reshape(-1).view(np.uint8)
        checksum = zlib.crc32(data.data, zlib.crc32(key.encode(), checksum))
    return checksum

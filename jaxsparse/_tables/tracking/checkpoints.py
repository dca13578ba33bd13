"""Collects the rows that `track_changes` has noted into a set of changes, and applies such a set."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jax.typing import ArrayLike

from ... import _backend
from ..._backend import Overwrite
from ..._compat import is_traced
from ..._optim.core.row_state import row_state
from ..._optim.core.transform import fresh_state
from ..._optim.core.trees import is_leaf
from ..._rows.bcoo import is_bcoo
from ..._types import Params, State, TreeDef
from ..leaves import check_order
from . import change_set
from .average import TrackAverageState
from .change_set import Changes, Header, Item
from .changes import MARKS, TrackChangesState
from .common import position_in, states_of_kind, trackers_in

_Trackers = list[tuple[KeyPath, TrackChangesState]]


class _Run(NamedTuple):
    """Holds the parameters and the state as one tree, whose paths name the arrays of a set."""

    params: Params
    state: State


def take_changes(
    tx: optax.GradientTransformation, params: Params, state: State
) -> tuple[Changes, State]:
    """Returns what has changed since the last call. The first call returns a whole checkpoint.

    A set of changes has the changed rows of each table with their state, and the whole of all else,
    such as dense layers and counts. Nothing of a table's size is copied unless all its rows have
    changed. Call this outside jit.

    Args:
        tx: The transformation, which holds `track_changes`.
        params: The parameters.
        state: The state of `tx`.

    Returns:
        `(changes, state)`. The changes are a flat dict of NumPy arrays that share no memory with the
        run, so training may go on while they are saved. orbax restores them without a template. Carry
        on with the new state, in which no row has changed. If saving fails, carry on with the old
        state instead, and the next set has these rows too.

    >>> tx, table = jaxsparse.track_changes(jaxsparse.adam(0.1)), jnp.ones((1000, 8))
    >>> first, state = jaxsparse.take_changes(tx, table, tx.init(table))
    >>> second, state = jaxsparse.take_changes(tx, table, state)
    >>> [sum(x.nbytes for x in changes.values()) // 1000 for changes in (first, second)]
    [96, 0]
    """
    trackers = _checked_trackers("take_changes(tx, params, state)", tx, params, state)
    rows, tables = _changed_rows(tx, params, state, trackers)
    arrays, items = {f"rows_{t}": ids for t, ids in rows.items()}, []
    for i, (path, leaf) in enumerate(_saved_leaves(_Run(params, state), trackers)):
        table = tables.get(path)
        items.append(_describe(path, leaf)._replace(table=None if table is None else table.number))
        if table is None:
            arrays[f"values_{i}"] = np.array(_plain(leaf))
        elif count := len(ids := rows[table.number]):
            values = _read(_plain(leaf), _padded(ids, table.rows), len(table.leading))
            arrays[f"values_{i}"] = np.asarray(values)[:count].copy()
    last = trackers[0][1]
    changes = change_set.pack(Header(int(last.taken), int(last.checksum), items), arrays)
    return changes, _as_saved(params, state, int(last.taken) + 1, changes["checksum"])


def apply_changes(
    tx: optax.GradientTransformation, params: Params, state: State, changes: Mapping[str, ArrayLike]
) -> tuple[Params, State]:
    """Applies a set of changes from `take_changes` to the parameters and the state.

    Apply a run's sets in order, starting with its first. The weights are then the run's to the bit,
    and training resumes alike. A table takes on the length that it had, and stays sharded as the
    given one is. The arguments are left as they are, so each call copies the tables that changed.
    Call this outside jit.

    Args:
        tx: The transformation, which holds `track_changes`.
        params: For the first set, any parameters with the run's tree, widths and dtypes. For a later
            one, the result of applying the set before it.
        state: The state of `tx` for `params`.
        changes: One set.

    Returns:
        The new `(params, state)`.

    Raises:
        ValueError: If the set is damaged, out of order or of another run, or if it is for another
            tree, optimizer, width or dtype.

    >>> tx, table = jaxsparse.track_changes(jaxsparse.sgd(1.0)), jnp.ones(3)
    >>> everything, state = jaxsparse.take_changes(tx, table, tx.init(table))
    >>> grad = jaxsparse.SparseRows([1], [5.0], (3,))
    >>> table, state = jaxsparse.apply_gradients(tx, grad, state, table)
    >>> one_row, state = jaxsparse.take_changes(tx, table, state)
    >>> restored = jnp.zeros(1), tx.init(jnp.zeros(1))
    >>> for changes in everything, one_row:
    ...     restored = jaxsparse.apply_changes(tx, *restored, changes)
    >>> restored[0].tolist()
    [1.0, -4.0, 1.0]
    """
    trackers = _checked_trackers("apply_changes(tx, params, state, changes)", tx, params, state)
    header, arrays = change_set.unpack(changes)
    old = _saved_leaves(_Run(params, state), trackers)
    _check_items(header.items, [_describe(*pair) for pair in old])
    if header.number:
        _check_is_next(header, trackers)
    new = {}
    for i, (item, (path, leaf)) in enumerate(zip(header.items, old, strict=True)):
        # Some formats, such as NumPy's own, restore bfloat16 as raw bytes.
        values = arrays.get(f"values_{i}", np.zeros(0, np.uint8)).view(_plain_dtype(leaf))
        if item.table is None:
            new[path] = _placed_like(leaf, values, item.shape)
        else:
            new[path] = _with_rows(leaf, item.shape, arrays.get(f"rows_{item.table}"), values)
    params, state = jax.tree.map_with_path(new.get, _Run(params, state))
    state = _as_saved(params, state, header.number + 1, arrays["checksum"])
    row_state(tx, params, state, ())  # Raises if the run had state of other sizes than tx has.
    return params, state


def _checked_trackers(
    call: str, tx: optax.GradientTransformation, params: Params, state: State
) -> _Trackers:
    """Checks the arguments of `call`, and returns the states of `track_changes` with their paths."""
    check_order(call, tx)
    if is_traced(params, state):
        raise TypeError(f"The number of changed rows is unknown under jit. Call {call} outside it.")
    trackers = trackers_in(state, TrackChangesState, "track_changes")
    row_state(tx, params, state, ())
    return trackers


class _Table(NamedTuple):
    """Describes a table of which only some rows have changed.

    Attributes:
        number: The table's position among the parameters' leaves, where `None` counts as a leaf.
        leading: The sizes of the axes that number its rows.
        tracker: The path of the tracker that follows it.
    """

    number: int
    leading: tuple[int, ...]
    tracker: KeyPath

    @property
    def rows(self) -> int:
        return math.prod(self.leading)


def _changed_rows(
    tx: optax.GradientTransformation, params: Params, state: State, trackers: _Trackers
) -> tuple[dict[int, np.ndarray], dict[KeyPath, _Table]]:
    """Finds the arrays of which a set need hold only some rows.

    Returns:
        The ids of the changed rows by the table's number, and the table of each such array by the
        array's path in a `_Run`.
    """
    weights = jax.tree.leaves_with_path(params, is_leaf=is_leaf)
    rows, tables, seen = {}, {}, set()
    for prefix, tracker in trackers:
        pairs = jax.tree.leaves_with_path(tracker.unchanged)
        places = position_in(params, [path for path, _ in pairs])
        for i, (_, marks), dense in zip(places, pairs, jax.tree.leaves(tracker.dense), strict=True):
            if not (i in seen or dense or is_bcoo(weights[i][1]) or marks.ndim == 0):
                ids = np.flatnonzero(~np.asarray(_backend.replicated(marks)))
                if len(ids) < marks.size:
                    rows[i], tables[i] = ids.astype(np.int32), _Table(i, marks.shape, prefix)
            seen.add(i)
    found = {(GetAttrKey("params"), *weights[i][0]): table for i, table in tables.items()}
    # State outside the tracker may change unseen, as that of MultiSteps does while it waits. The
    # average changes only in rows that a step writes.
    averages = [
        (*prefix, GetAttrKey(field))
        for prefix, _ in states_of_kind(state, TrackAverageState)
        for field in ("average", "row_count")
    ]
    leaves = jax.tree.leaves(state)
    for array in row_state(tx, params, state, tables):
        table = tables[array.table]
        is_followed = any(array.path[: len(x)] == x for x in (table.tracker, *averages))
        if is_followed and leaves[array.place].shape[: len(table.leading)] == table.leading:
            found[GetAttrKey("state"), *array.path] = table
    return rows, found


def _saved_leaves(run: _Run, trackers: _Trackers) -> list[tuple[KeyPath, Any]]:
    """Lists the arrays that a set holds: all but those that `_as_saved` rebuilds."""
    rebuilt = [
        (GetAttrKey("state"), *prefix, GetAttrKey(field))
        for prefix, _ in trackers
        for field in ("taken", "checksum", MARKS.name)
    ]
    pairs = jax.tree.leaves_with_path(run)
    return [(path, x) for path, x in pairs if not any(path[: len(y)] == y for y in rebuilt)]


def _as_saved(params: Params, state: State, taken: int, checksum: np.ndarray) -> State:
    """Returns `state` as it is right after a set: with no changed row, and ready for the next set."""
    weights = jax.tree.leaves(params, is_leaf=is_leaf)

    def saved(node: State) -> State:
        if not isinstance(node, TrackChangesState):
            return node
        structure: TreeDef
        pairs, structure = jax.tree.flatten_with_path(node.unchanged)
        tracked = [weights[i] for i in position_in(params, [path for path, _ in pairs])]
        return node._replace(
            taken=_placed_like(node.taken, np.array(taken, np.int32), ()),
            checksum=_placed_like(node.checksum, checksum, ()),
            unchanged=structure.unflatten(fresh_state(MARKS._replace(init=True), tracked)),
            inner_state=all_saved(node.inner_state),
        )

    def all_saved(state: State) -> State:
        return jax.tree.map(saved, state, is_leaf=lambda x: isinstance(x, TrackChangesState))

    return all_saved(state)


def _check_items(found: list[Item], expected: list[Item]) -> None:
    """Raises unless a set's arrays are the expected ones, in all but their lengths."""
    fix = "Build the parameters and the optimizer as the run did."
    theirs, ours = ([item.name for item in items] for items in (found, expected))
    if theirs != ours:
        odd = sorted(set(theirs) ^ set(ours))
        detail = f"only one of the two has {odd[0]}" if odd else "the order of the arrays differs"
        raise ValueError(f"These changes are for another tree or optimizer: {detail}. {fix}")
    for a, b in zip(found, expected, strict=True):
        if (a.dtype, len(a.shape), a.shape[1:]) != (b.dtype, len(b.shape), b.shape[1:]):
            raise ValueError(
                f"These changes are for another width or dtype: they have {a.name} as "
                f"{a.dtype}{list(a.shape)}, but it is {b.dtype}{list(b.shape)}. {fix}"
            )


def _check_is_next(header: Header, trackers: _Trackers) -> None:
    """Raises unless the state is that of the run right after the set before this one."""
    for _, tracker in trackers:
        if header.number != int(tracker.taken):
            problem = f"the next one for this state is set {int(tracker.taken)}"
        elif header.follows != int(tracker.checksum):
            problem = "the sets before it came from another run"
        elif not all(x.all() for x in jax.tree.leaves(tracker.unchanged)):
            problem = "rows have changed since the set before it"
        else:
            continue
        raise ValueError(
            f"These changes are out of order: they are set {header.number}, but {problem}. Apply one "
            "run's sets in order, from set 0, with no training in between."
        )


def _describe(path: KeyPath, leaf: ArrayLike) -> Item:
    kind = jax.typeof(leaf)
    return Item(keystr(path).removeprefix("."), str(kind.dtype), kind.shape)


def _is_key(leaf: ArrayLike) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _plain(leaf: ArrayLike) -> Array:
    """Returns a leaf as an array of numbers, which a random key is not."""
    return jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf)


def _plain_dtype(leaf: ArrayLike) -> np.dtype:
    return np.dtype(np.uint32 if _is_key(leaf) else jax.typeof(leaf).dtype)


def _placed_like(old: Any, values: np.ndarray, shape: tuple[int, ...]) -> Array:
    """Returns a copy of `values`, of the given shape, on the devices that hold `old`."""
    sharding = old.sharding if getattr(old, "committed", False) else None
    if _is_key(old):
        keys = jax.random.wrap_key_data(jnp.array(values), impl=jax.random.key_impl(old))
        return jax.device_put(keys, sharding)
    return _backend.on_huge_pages(jax.device_put(values.reshape(shape), sharding, may_alias=False))


def _padded(ids: np.ndarray, rows: int) -> np.ndarray:
    """Pads ids to a power of two, since each new length would be compiled afresh."""
    return np.pad(ids, (0, (1 << (len(ids) - 1).bit_length()) - len(ids)), constant_values=rows)


@functools.partial(jax.jit, static_argnums=2)
def _read(table: Array, ids: Array, k: int) -> Array:
    """Gathers the rows that have these flat ids along the table's first `k` axes."""
    return _backend.read_rows(table, ids, math.prod(table.shape[:k]), table.shape[k:])


def _with_rows(
    old: ArrayLike, shape: tuple[int, ...], ids: np.ndarray | None, values: np.ndarray
) -> Array:
    """Returns `old` cut or extended to `shape`, with `values` in the rows `ids`."""
    table = jnp.asarray(old)
    if table.shape != shape:
        kept = np.arange(shape[0], dtype=np.int32)
        table = _backend.selected(table, jnp.where(kept < len(table), kept, -1), jnp.zeros(()))
    if ids is None or not values.size:
        return table
    padded = _padded(ids, math.prod(shape[: len(shape) - values.ndim + 1]))
    rows = np.pad(values, [(0, len(padded) - len(ids))] + [(0, 0)] * (values.ndim - 1))
    written = _backend.overwrite(Overwrite(table, jnp.asarray(padded), jnp.asarray(rows), True))
    return _backend.on_huge_pages(written)

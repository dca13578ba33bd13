"""Finds the arrays of an optimizer's state that belong to a table's rows, and their initial values.

Resetting, appending, freezing and lifting all edit state row by row. But the state may sit in any
of optax's classes and wrappers, which do not say what belongs to which parameter. Comparing shapes
is not enough either, since two tables can have the same shape.

So `probe_init` traces `tx.init` with each table's row count replaced by a *mark*: a number that
occurs in no other shape. An array of the traced state whose first axis has that length belongs to
the table. Tracing allocates nothing.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.tree_util import KeyPath, keystr

from ... import _backend, _jaxprs
from ..._rows.bcoo import stored
from ..._types import Params, State, Tree, TreeDef
from .pending import FROZEN_KEY, PendingSteps, has_pending_steps
from .trees import is_leaf, refuse_nnx_variables, shape_of

Shape = tuple[int, ...]


class RowArray(NamedTuple):
    """Describes an array of the state whose first axis runs along the rows of a table.

    Attributes:
        table: The table's position among the parameters' leaves, where `None` counts as a leaf.
        place: The array's position among the state's leaves.
        path: The array's path in the state, without any key that `freeze_rows` added.
        records_of: If the array holds records of pending steps, the state whose methods edit them.
    """

    table: int
    place: int
    path: KeyPath
    records_of: PendingSteps | None


class Probe(NamedTuple):
    """Holds the result of tracing `tx.init` with marks in place of row counts.

    Attributes:
        shapes: The shape of each array of the traced state, by path.
        marks: For each mark, its table's position among the parameters' leaves.
    """

    shapes: dict[KeyPath, Shape]
    marks: dict[int, int]

    def table_of(self, path: KeyPath) -> int | None:
        """Returns the position of the table that the state array at `path` belongs to, if any."""
        shape = self.shapes.get(path)
        return self.marks.get(shape[0]) if shape else None


def row_state(
    tx: optax.GradientTransformation, params: Params, state: State, tables: Collection[int]
) -> list[RowArray]:
    """Finds the state arrays that belong to the rows of some tables.

    Args:
        tx: The transformation.
        params: The parameters. Only their shapes and dtypes are read.
        state: The state of `tx`.
        tables: The tables' positions among the leaves of `params`, where `None` counts as a leaf.
            With no tables, the call only checks `state`.

    Returns:
        The arrays, in the order of the state's leaves.

    Raises:
        ValueError: If `state` does not have the shapes of `tx.init(params)`, or if some array
            depends on a table's length in another way than through its first axis.
    """
    structure: TreeDef
    leaves, structure = jax.tree.flatten(_abstract(params), is_leaf=is_leaf)
    expected = probe_init(tx, structure.unflatten, leaves, (), ()).shapes
    given = {_as_from_init(path): x for path, x in jax.tree.leaves_with_path(state)}
    for path, shape in expected.items():
        if path not in given or shape_of(given[path]) != shape:
            refuse_nnx_variables(state)
            found = f"has shape {shape_of(given[path])}" if path in given else "is missing"
            raise ValueError(
                f"The state at {keystr(path) or 'the root'} {found}, but tx.init(params) gives it "
                f"shape {shape}. Pass the tx and the parameters that this state belongs to, and add "
                "rows only with jaxsparse.grow."
            )
    marked, marks = probe_init(tx, structure.unflatten, leaves, tables, expected.values())
    for path in expected.keys() | marked.keys():
        old, new = expected.get(path), marked.get(path)
        if old != new and not (old and new and new[0] in marks and old[1:] == new[1:]):
            raise ValueError(
                f"The state at {keystr(path)} changes with a table's length, but not by one row for "
                "each of the table's, so no part of it belongs to a row. Give the table another "
                "optimizer with optax.partition, and label it by its name."
            )
    return [
        RowArray(marks[marked[path][0]], place, path, holder)
        for place, (path, holder) in enumerate(zip(given, _record_holders(state), strict=True))
        if expected.get(path) != marked.get(path)
    ]


def probe_init(
    tx: optax.GradientTransformation,
    unflatten: Callable[[Sequence[Tree]], Params],
    leaves: Sequence[Tree],
    tables: Iterable[int],
    state_shapes: Iterable[Shape],
) -> Probe:
    """Traces `tx.init` with the row count of each given table replaced by a distinct mark.

    Args:
        tx: The transformation.
        unflatten: Builds the tree of parameters from a list like `leaves`.
        leaves: The parameters, or anything with their shapes and dtypes. An item may be a subtree,
            all of whose arrays then get the same mark.
        tables: The positions in `leaves` to mark.
        state_shapes: The shapes of the real state, whose sizes the marks must avoid.

    Returns:
        The shapes of the traced state, and the marks.
    """
    taken = set(itertools.chain(*state_shapes, *map(shape_of, jax.tree.leaves(leaves))))
    marks: dict[int, int] = {}
    for i in tables:
        # A mark stays near the true length, in case an optimizer or a partition chooses by size.
        lengths = [n for x in jax.tree.leaves(leaves[i]) for n in shape_of(x)[:1]]
        candidates = itertools.count(max([2, *lengths]))
        marks[next(n for n in candidates if n not in taken and n not in marks)] = i

    def with_length(length: int, x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((length, *shape_of(x)[1:]), jnp.result_type(stored(x)))

    probes = list(leaves)
    for mark, i in marks.items():
        probes[i] = jax.tree.map(functools.partial(with_length, mark), probes[i])
    with _backend.without_mesh():
        state = jax.eval_shape(lambda probes: tx.init(unflatten(probes)), probes)
    shapes = {_as_from_init(path): x.shape for path, x in jax.tree.leaves_with_path(state)}
    return Probe(shapes, marks)


class FreshState:
    """Computes chosen rows of `tx.init(params)`, where possible without building the whole state.

    Most state starts as a constant, such as zeros. The jaxpr of `tx.init` shows when that is so,
    and one row then serves for all. Other state, such as a copy of the parameters, is computed
    whole and then indexed.

    Args:
        tx: The transformation.
        params: The parameters.
    """

    def __init__(self, tx: optax.GradientTransformation, params: Params) -> None:
        self._whole = functools.cache(lambda: jax.tree.leaves(tx.init(params)))
        with _backend.without_mesh():
            trace = jax.make_jaxpr(lambda params: tx.init(params), return_shape=True)
            self._program, shapes = trace(_abstract(params))
        self._paths = [_as_from_init(path) for path, _ in jax.tree.leaves_with_path(shapes)]

    def at(self, array: RowArray, indices: tuple[Array, ...]) -> Array:
        """Returns the initial state of some rows.

        Args:
            array: The state array, from `row_state`.
            indices: One vector of indices for each leading axis of the array that is indexed.

        Returns:
            One row for each index, or a single row, with a first axis of size 1, if all are equal.
        """
        output = self._paths.index(array.path)
        row = self._repeated_row(output, len(indices))
        return _backend.take(self._whole()[output], indices) if row is None else row

    def _repeated_row(self, output: int, k: int) -> Array | None:
        """Returns one row of an output of `init`, if that is a constant broadcast along k axes."""
        jaxpr = _jaxprs.opened(self._program)
        eqns = _jaxprs.ancestors(jaxpr, [jaxpr.outvars[output]])
        if not eqns or eqns[0].primitive.name != "broadcast_in_dim":
            return None
        last, needed = eqns[0], set(map(id, eqns))
        axes, shape = last.params["broadcast_dimensions"], last.params["shape"]
        read = {id(x) for eqn in eqns for x in eqn.invars}
        if any(axis < k for axis in axes) or not read.isdisjoint(map(id, jaxpr.invars)):
            return None

        def run(eqn: JaxprEqn, inputs: list[Array]) -> Sequence[Array | None]:
            if eqn is last:
                return [lax.broadcast_in_dim(inputs[0], (1, *shape[k:]), [x - k + 1 for x in axes])]
            return _jaxprs.bind(eqn, inputs) if id(eqn) in needed else [None] * len(eqn.outvars)

        return _jaxprs.interpret(self._program, [None] * len(jaxpr.invars), run)[output]


def _abstract(params: Params) -> Params:
    """Returns the shapes and dtypes of `params`, without their shardings.

    A mark need not divide evenly among the shards. Sharding would also add equations to the jaxpr
    of `init`, which would hide the broadcast that `FreshState` looks for.
    """
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape_of(x), jax.typeof(x).dtype), params)


def _as_from_init(path: KeyPath) -> KeyPath:
    """Returns `path` without the key that `freeze_rows` adds, which may differ from that of `init`."""
    return tuple(x for x in path if not str(getattr(x, "key", "")).startswith(FROZEN_KEY))


def _record_holders(state: State) -> Iterator[PendingSteps | None]:
    """Yields for each leaf of `state` the `PendingSteps` whose records the leaf holds, or `None`."""
    for node in jax.tree.leaves(state, is_leaf=has_pending_steps):
        if has_pending_steps(node):
            for path, _ in jax.tree.leaves_with_path(node):
                yield node if node.holds_records(path) else None
        else:
            yield None

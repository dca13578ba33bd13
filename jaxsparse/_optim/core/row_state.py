"""Which arrays of an optimizer's state run along a table's rows, and what a new row starts with.

State sits in optax's own classes and wrappers, which say neither. Equal shapes prove nothing, since
two tables can have the same. So `init` is traced with each table's row count replaced by a mark of
its own, to see where the marks turn up.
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
from .trees import is_leaf, shape_of

Shape = tuple[int, ...]


class RowArray(NamedTuple):
    """An array of the state whose first axis is a table's."""

    table: int  # Its table's place among the parameters' leaves, counting None.
    place: int  # Its own among the state's.
    path: KeyPath
    records_of: PendingSteps | None  # If it holds exact AdamW's records, their state.


class Probe(NamedTuple):
    shapes: dict[KeyPath, Shape]
    marks: dict[int, int]

    def table_of(self, path: KeyPath) -> int | None:
        shape = self.shapes.get(path)
        return self.marks.get(shape[0]) if shape else None


def row_state(
    tx: optax.GradientTransformation, params: Params, state: State, tables: Collection[int]
) -> list[RowArray]:
    """The state of these tables. Raises if that is more than some numbers for each row."""
    structure: TreeDef
    leaves, structure = jax.tree.flatten(_abstract(params), is_leaf=is_leaf)
    expected = probe_init(tx, structure.unflatten, leaves, (), ()).shapes
    given = {_as_from_init(path): x for path, x in jax.tree.leaves_with_path(state)}
    for path, shape in expected.items():
        if path not in given or shape_of(given[path]) != shape:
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
    """Rows of `tx.init(params)`, mostly without building the rest."""

    def __init__(self, tx: optax.GradientTransformation, params: Params) -> None:
        self._whole = functools.cache(lambda: jax.tree.leaves(tx.init(params)))
        with _backend.without_mesh():
            trace = jax.make_jaxpr(lambda params: tx.init(params), return_shape=True)
            self._program, shapes = trace(_abstract(params))
        self._paths = [_as_from_init(path) for path, _ in jax.tree.leaves_with_path(shapes)]

    def at(self, array: RowArray, indices: tuple[Array, ...]) -> Array:
        """A row for each of the indices, or one for all."""
        output = self._paths.index(array.path)
        row = self._repeated_row(output, len(indices))
        return _backend.take(self._whole()[output], indices) if row is None else row

    def _repeated_row(self, output: int, k: int) -> Array | None:
        """If an output is a constant that is broadcast along its first k axes, one row of it."""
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
    """Without shardings, which a mark need not fit, and behind which a broadcast would be hidden."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape_of(x), jax.typeof(x).dtype), params)


def _as_from_init(path: KeyPath) -> KeyPath:
    """Without the key that names the frozen rows, which may differ from `init`'s."""
    return tuple(x for x in path if not str(getattr(x, "key", "")).startswith(FROZEN_KEY))


def _record_holders(state: State) -> Iterator[PendingSteps | None]:
    for node in jax.tree.leaves(state, is_leaf=has_pending_steps):
        if has_pending_steps(node):
            for path, _ in jax.tree.leaves_with_path(node):
                yield node if node.holds_records(path) else None
        else:
            yield None

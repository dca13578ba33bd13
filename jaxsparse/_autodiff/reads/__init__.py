"""Answers the question: which rows of its parameters will a function read?

Exact AdamW must apply a row's pending steps before the model reads that row, so the ids are needed
before the loss runs. This interpreter runs the part of the function's jaxpr that needs no parameters,
which includes the computation of the ids. Every other array is an `Unknown` that remembers which
parameters its entries come from. A gather from such an array is traced back to rows of those parameters
by `views.py`.

The answer may list too many rows but never too few: a primitive that is not understood reads its
operands whole.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ... import _jaxprs
from ..._backend import use_mesh_of
from ..._compat import scan_layout
from ..._rows.bcoo import is_bcoo, stored, with_data
from ..._types import TreeDef
from ..lookups_first import may_move, with_lookups_first
from . import views
from .views import Boxes, Shape, ToOperand

# Bounds the work of tracing: an operand that would give an array more views than this is read whole.
_MAX_VIEWS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Describes how the entries of an array come from those of one parameter.

    Attributes:
        leaf: The parameter's position among the leaves.
        leaf_shape: The parameter's shape.
        steps: Functions that, applied in order, turn boxes in the array into boxes in the parameter.
    """

    leaf: int
    leaf_shape: Shape
    steps: tuple[ToOperand, ...] = ()

    def behind(self, step: ToOperand) -> "View":
        """Returns the view of an array from which `step` leads back to the array of `self`."""
        return View(self.leaf, self.leaf_shape, (step, *self.steps))


@dataclasses.dataclass(frozen=True)
class Unknown:
    """Stands for an array that is not computed, because it needs the parameters or a side effect.

    Attributes:
        views: The parameters whose entries the array holds, which count as read only once the array is.
            Everything else that the array needs of the parameters is already recorded as read.
    """

    views: tuple[View, ...] = ()


def rows_read(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `fun(params, ...)` into a function that lists the rows of `params` that `fun` reads.

    Reads under `stop_gradient` count. A leaf that is used whole lists every row. So does a leaf whose
    ids depend on parameters, since those parameters may have pending steps.

    Only the ids are computed: `fun` prints nothing, runs no callback and writes no ref. Ids that come
    from an `io_callback`, or from a ref when `fun` also writes one, are therefore unknown, and list
    every row too.

    Args:
        fun: A function that `jax.jit` can trace, whose first argument is the parameters.

    Returns:
        A function with the arguments of `fun`, whose result is a tree like `params` to pass to
        `catch_up`. A leaf that is read holds an array of ids, or a tuple of such arrays if several
        dimensions are indexed. A leaf that is not read holds `None`. Ids may repeat, and -1 is padding.

    >>> rows = jaxsparse.rows_read(lambda p, ids: p["table"][ids].sum())
    >>> rows({"table": jnp.ones((9, 4)), "spare": jnp.ones(2)}, jnp.array([3, -1]))
    {'spare': None, 'table': Array([3, 8], dtype=int32)}
    """

    @functools.wraps(fun)
    def rows(params: Any, *args: Any, **kwargs: Any) -> Any:
        structure: TreeDef
        leaves, structure = jax.tree.flatten(params, is_leaf=is_bcoo)
        arrays = [stored(leaf) for leaf in leaves]

        def traced_results(arrays: list[Any]) -> list[Any]:
            rebuilt = (
                with_data(p, x) if is_bcoo(p) else x for p, x in zip(leaves, arrays, strict=True)
            )
            results = jax.tree.leaves(fun(structure.unflatten(rebuilt), *args, **kwargs))
            return [x for x in results if isinstance(x, jax.core.Tracer)]

        def listed(program: _jaxprs.Program) -> list[Any]:
            reader = _Reader(writes_refs=_writes_refs(program))
            inputs = [Unknown((View(i, jnp.shape(x)),)) for i, x in enumerate(arrays)]
            reader.read_whole(reader.run(program, inputs), _jaxprs.opened(program).outvars)
            return [reader.ids(i, jnp.shape(x)) for i, x in enumerate(arrays)]

        def compute() -> list[Any]:
            program = jax.make_jaxpr(traced_results)(arrays)
            movable = may_move(program, len(program.out_avals), at_any_cost=False)
            moved = with_lookups_first(program, [False] * len(arrays)) if movable else None
            if moved is None:
                return listed(program)
            # As written, `(table @ w)[ids]` reads the whole table, but only some rows reach the result.
            # Either list holds all of those, so each leaf gets the shorter one.
            pairs = zip(listed(program), listed(jax.make_jaxpr(moved)(arrays)), strict=True)
            return [min(pair, key=_length) for pair in pairs]

        with use_mesh_of(arrays):
            return structure.unflatten(_jaxprs.without_dead_code(compute))

    return rows


@dataclasses.dataclass
class _Reader:
    """Runs the part of a program that needs no parameters, and records what the rest reads.

    Attributes:
        writes_refs: Whether the program writes any ref.
        whole: The positions of the leaves that are read whole.
        indices: By a leaf's position, the `[n, k]` indices of each read, in which -1 is padding.
    """

    writes_refs: bool
    whole: set[int] = dataclasses.field(default_factory=set)
    indices: dict[int, list[Array]] = dataclasses.field(default_factory=dict)
    _finished: set[View] = dataclasses.field(default_factory=set)

    def ids(self, leaf: int, shape: Shape) -> Array | tuple[Array, ...] | None:
        """Returns one leaf's entry in the result of `rows_read`."""
        if leaf in self.whole:
            return jnp.arange(shape[0] if shape else 1, dtype=jnp.int32)
        if not (reads := self.indices.get(leaf)):
            return None
        k = min(indices.shape[1] for indices in reads)
        columns = tuple(jnp.concatenate([indices[:, :k] for indices in reads]).T)
        return columns if k > 1 else columns[0]

    def read(self, view: View, boxes: Boxes) -> None:
        """Records that `boxes` are read in an array that is `view` of a parameter."""
        for step in view.steps:
            boxes = step(boxes)
        shape, window = view.leaf_shape, boxes.window
        partial = [axis for axis, size in enumerate(shape[:-1] or shape) if window[axis] < size]
        if not partial:
            self.whole.add(view.leaf)
            return
        k = max(partial) + 1
        boxes = functools.reduce(Boxes.cut_along, range(k), boxes)
        indices = jnp.where(boxes.real[:, None], jnp.stack(boxes.corner[:k], axis=1), -1)
        self.indices.setdefault(view.leaf, []).append(indices)

    def read_whole(self, values: Iterable[Any], atoms: Iterable[_jaxprs.Atom]) -> None:
        """Records that every entry of `values` is read. `atoms` gives their shapes."""
        for value, atom in zip(values, atoms, strict=True):
            for view in _views([value]):
                if view not in self._finished:
                    self._finished.add(view)
                    self.read(view, Boxes.whole(_jaxprs.shape_of(atom)))

    def run(self, jaxpr: _jaxprs.Program, args: Sequence[Any]) -> list[Any]:
        """Runs a jaxpr on arrays and `Unknown`s, and returns its outputs in the same forms."""
        return _jaxprs.interpret(jaxpr, args, self._step)

    def _step(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        """Runs an equation if its operands are known, and otherwise records what it reads."""
        name = eqn.primitive.name
        if not self._has_side_effects(eqn) and _known(inputs):
            return _jaxprs.bind(eqn, inputs)
        if name in _jaxprs.CALLS | _jaxprs.REMAT:
            return self.run(_jaxprs.body_of(eqn), inputs)
        if name == "cond":
            return self._cond(eqn, inputs)
        if name == "scan":
            return self._scan(eqn, inputs)
        if name == "gather" and _known(inputs[1:]):
            for view in _views(inputs):
                self.read(view, views.gathered(eqn, inputs[1]))
            return [Unknown()]
        return [self._moved(eqn, inputs, result) for result in range(len(eqn.outvars))]

    def _has_side_effects(self, eqn: JaxprEqn) -> bool:
        # JAX exports no effect classes, so they are matched by name. NamedAxisEffect only records that
        # a collective is used. Reading a ref is safe as long as no write to a ref is being skipped.
        harmless = {"NamedAxisEffect"} | (set() if self.writes_refs else {"ReadEffect"})
        return any(type(effect).__name__ not in harmless for effect in eqn.effects)

    def _moved(self, eqn: JaxprEqn, inputs: list[Any], result: int) -> Unknown:
        """Returns one result as a view of each operand whose entries the primitive only moves.

        The other operands are recorded as read whole.
        """
        found: list[View] = []
        indices = inputs[1:] if _known(inputs[1:]) else ()
        for i, (value, atom) in enumerate(zip(inputs, eqn.invars, strict=True)):
            if not (operand_views := _views([value])):
                continue
            if len(found) + len(operand_views) > _MAX_VIEWS:
                self.read_whole([value], [atom])
            elif eqn.primitive.name in _SAME_POSITIONS and _same_shape(atom, eqn.outvars[result]):
                found += operand_views
            elif step := views.to_operand(eqn, i, result, indices):
                found += [view.behind(step) for view in operand_views]
            else:
                self.read_whole([value], [atom])
        return Unknown(tuple(dict.fromkeys(found)))

    def _cond(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """Records the reads of every branch, taken or not, which is cheap since only ids are computed."""
        if portable := _jaxprs.portable_branch(eqn):
            return self.run(portable, inputs[1:])
        self.read_whole(inputs[:1], eqn.invars[:1])
        branches = [self.run(branch, inputs[1:]) for branch in eqn.params["branches"]]
        return [
            lax.select_n(inputs[0], *xs) if _known([inputs[0], *xs]) else Unknown(_views(xs))
            for xs in zip(*branches, strict=True)
        ]

    def _scan(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """Runs a scan's known part as a scan of its own, which stacks the reads of each iteration."""
        (consts, carried), program = scan_layout(eqn), eqn.params["jaxpr"]
        init, xs = inputs[consts : consts + carried], inputs[consts + carried :]
        jaxpr = _jaxprs.opened(program)
        # A carry that the body returns untouched acts as a constant, and keeps its views. The views of
        # any other carry would differ between iterations, so they are read whole.
        fixed = {i: x for i, x in enumerate(init) if jaxpr.outvars[i] is jaxpr.invars[consts + i]}
        known = {i: x for i, x in enumerate(init) if i not in fixed and _known([x])}
        for i in set(range(carried)) - fixed.keys():
            self.read_whole([init[i]], [eqn.invars[consts + i]])
        lost: set[int] = set()

        def body(carry: dict[int, Array], row: tuple[Array, dict[int, Array]]) -> tuple[Any, Any]:
            iteration, slices = row
            pick = functools.partial(views.picked, axis=0, index=iteration)
            args = [(fixed | carry).get(i, Unknown()) for i in range(carried)]
            args += [
                slices.get(i, Unknown(tuple(view.behind(pick) for view in _views([x]))))
                for i, x in enumerate(xs)
            ]
            inner = _Reader(self.writes_refs, self.whole)
            results = inner.run(program, [*inputs[:consts], *args])
            for i in set(range(len(results))) - fixed.keys():
                inner.read_whole([results[i]], [jaxpr.outvars[i]])
            outputs = {i: x for i, x in enumerate(results) if _known([x])}
            lost.update(carry.keys() - outputs.keys())
            ys = {i: x for i, x in outputs.items() if i >= carried}
            return {i: outputs.get(i, x) for i, x in carry.items()}, (ys, inner.indices)

        iterations = jnp.arange(eqn.params["length"], dtype=jnp.int32)
        rows = iterations, {i: x for i, x in enumerate(xs) if _known([x])}
        # A carry that starts known may come to depend on the parameters. Trace the body again without
        # such carries, until no further one is lost.
        while True:
            start = {i: x for i, x in known.items() if i not in lost}
            # A new partial each time keeps JAX from reusing its trace of the last attempt.
            carry, (ys, reads) = lax.scan(
                functools.partial(body), start, rows, reverse=eqn.params["reverse"]
            )
            if lost.isdisjoint(start):
                break
        for leaf, stacks in reads.items():
            flat = (x.reshape(math.prod(x.shape[:2]), x.shape[2]) for x in stacks)
            self.indices.setdefault(leaf, []).extend(flat)
        return [(fixed | carry | ys).get(i, Unknown()) for i in range(len(eqn.outvars))]


# These leave every entry at its position, so a result keeps the views of an operand of its shape.
_SAME_POSITIONS = _jaxprs.ENTRYWISE | _jaxprs.PLACEMENTS


def _length(ids: Array | tuple[Array, ...] | None) -> int:
    """Returns the number of ids in one leaf's entry of the result of `rows_read`."""
    return max(map(len, jax.tree.leaves(ids)), default=0)


def _known(values: Iterable[Any]) -> bool:
    """Returns whether all of `values` have been computed."""
    return not any(isinstance(x, Unknown) for x in values)


def _views(values: Iterable[Any]) -> tuple[View, ...]:
    """Returns the distinct views among `values`, in order."""
    return tuple(dict.fromkeys(view for x in values if isinstance(x, Unknown) for view in x.views))


def _same_shape(x: _jaxprs.Atom, y: _jaxprs.Atom) -> bool:
    return _jaxprs.shape_of(x) == _jaxprs.shape_of(y)


def _writes_refs(program: _jaxprs.Program) -> bool:
    return any(
        type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in program.effects
    )

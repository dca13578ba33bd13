"""Answers the question: how does a step's jaxpr read and write the rows of each argument?

This interpreter computes nothing. It follows each argument through the table-sized arrays that are made
from it, and records every lookup, write and whole pass together with its source line.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from .. import _jaxprs
from .callers import Callers
from .sizes import MANY_ROWS, Shape, length, spans_rows


class Use(NamedTuple):
    """Holds the name of a primitive that is applied to an argument, and where it was called."""

    primitive: str
    callers: Callers


@dataclasses.dataclass
class Uses:
    """Holds what a step does with one argument and with the table-sized arrays made from it.

    Attributes:
        shape: The argument's shape.
        lookups: The model's lookups. An optimizer's reads of rows are not among them.
        only_projected: Whether all those lookups are in projections of the argument (see `_Value`).
        entries_read: How many entries those lookups read, over all iterations of enclosing scans.
        most_ids: The most ids that one of those lookups takes at a time.
        pass_times: How many times enclosing scans repeat the most repeated pass or whole read.
        steps: The same for the writes of rows.
        prepared: The first operation that computes on, or edits, an array in which rows are then
            looked up.
        reordered: A lookup of every row, in whose result rows are looked up again.
        passes: Operations with a table-sized result, such as entrywise work, projections and long slices.
        whole_reads: Other operations on all of the argument, such as sums over its rows.
        rows_written: Whether the back end writes rows of the argument.
        written: The shape of the largest block of rows that is written.
        written_times: How many times enclosing scans repeat that write.
        misordered_cond: A `cond` that writes rows anywhere but in the second of two branches, which is
            the only branch that XLA runs in place.
        all_rows_written: Whether one write covers every row, as `catch_up` does for a dense layer.
        idle_write: Whether rows are written at ids that no argument affects.
        rewritten: Whether the argument is returned with every entry computed anew.
        dense_gradient: Whether that result includes the dense gradient of a lookup.
        averaged: Whether a result mixes a sparsely stepped table with another argument of its shape, as
            a moving average does, and this argument is one of the two.
        returned_with: The positions of the arguments that are mixed into that result.
    """

    shape: Shape
    lookups: list[Use] = dataclasses.field(default_factory=list)
    only_projected: bool = True
    entries_read: int = 0
    most_ids: int = 0
    pass_times: int = 0
    steps: int = 1
    prepared: Use | None = None
    reordered: Use | None = None
    passes: list[Use] = dataclasses.field(default_factory=list)
    whole_reads: list[Use] = dataclasses.field(default_factory=list)
    rows_written: bool = False
    written: Shape = ()
    written_times: int = 1
    misordered_cond: Use | None = None
    all_rows_written: bool = False
    idle_write: bool = False
    rewritten: bool = False
    dense_gradient: bool = False
    averaged: bool = False
    returned_with: set[int] = dataclasses.field(default_factory=set)

    @property
    def is_table(self) -> bool:
        """Returns whether the model looks rows up in the argument.

        An output layer's logits are also a projection in which a label is looked up. What tells them
        from a table is that the softmax reads all of them.
        """
        return bool(self.lookups) and not (self.only_projected and self.mixed)

    @property
    def mixed(self) -> Use | None:
        """Returns the first operation of the loss's forward pass that mixes the argument's rows."""
        in_loss = (x for x in self.whole_reads if x.callers.differentiated)
        return next((x for x in in_loss if not x.callers.backward), None)

    @property
    def edit(self) -> Use | None:
        """Returns the model's write to the array, such as `.at[0].set(0)`, that precedes a lookup."""
        return self.prepared if self.prepared and _is_write(self.prepared.primitive) else None


class Summary(NamedTuple):
    """Holds what a step's jaxpr shows.

    Attributes:
        uses: The uses of each argument.
        densified: By a table's shape, where `SparseRows` of that shape were added to a dense array.
    """

    uses: list[Uses]
    densified: dict[Shape, Use]


@dataclasses.dataclass(frozen=True)
class _Value:
    """Holds what is known about one array. `a | b` describes an array that is made from both.

    Attributes:
        sources: The positions of the arguments of which the array is a table-sized function.
        varies: Whether any argument affects the array.
        computed: Whether making the array takes a pass over its sources.
        scattered: Whether the array is an entrywise function of a scatter into zeros.
        made_by: The first operation that computed on the sources, or edited them.
        stepped: The sources of which the back end has written rows on the way to the array.
        reordered_by: The lookup of every row that made the array, if one did.
        projected: The arguments of which the array is a projection: it has a row for each of theirs,
            made by a matrix product or a reduction along that row, as `table @ w` has.
    """

    sources: frozenset[int] = frozenset()
    varies: bool = False
    computed: bool = False
    scattered: bool = False
    made_by: Use | None = None
    stepped: frozenset[int] = frozenset()
    reordered_by: Use | None = None
    projected: frozenset[int] = frozenset()

    def __or__(self, other: "_Value") -> "_Value":
        return _Value(
            self.sources | other.sources,
            self.varies or other.varies,
            self.computed or other.computed,
            self.scattered or other.scattered,
            self.made_by or other.made_by,
            self.stepped | other.stepped,
            self.reordered_by or other.reordered_by,
            self.projected | other.projected,
        )


def summarize(program: _jaxprs.Program) -> Summary:
    """Walks the jaxpr of a step, and returns what it does with each argument."""
    jaxpr = _jaxprs.opened(program)
    summary = Summary([Uses(getattr(x.aval, "shape", ())) for x in jaxpr.invars], {})
    inputs = [
        _Value(frozenset([i] if _has_rows(x) else []), True) for i, x in enumerate(jaxpr.invars)
    ]
    results = _Walk(summary, Callers(), 1).run(jaxpr, inputs)
    for atom, value in zip(jaxpr.outvars, results, strict=True):
        sources = (summary.uses[i] for i in value.sources if value.computed)
        mixed = [uses for uses in sources if uses.shape == _jaxprs.shape_of(atom)]
        averaged = not value.scattered and {uses.rows_written for uses in mixed} == {True, False}
        for uses in mixed:
            uses.rewritten = True
            uses.dense_gradient |= value.scattered
            uses.averaged |= averaged
            uses.returned_with |= value.sources
    return summary


def _has_rows(atom: _jaxprs.Atom) -> bool:
    return bool(getattr(atom.aval, "shape", ())) and jnp.issubdtype(
        _jaxprs.dtype_of(atom), jnp.number
    )


# The result of one of these is a table-sized function of a table-sized operand.
_PASSES = _jaxprs.ENTRYWISE | _jaxprs.JOINS | {"transpose", "pad", "rev", "all_gather"}
# These take part of their first operand, which may be a few rows or most of a table.
_PIECES = _jaxprs.SPLITS | {"gather", "dynamic_slice", "slice"}


@dataclasses.dataclass(frozen=True)
class _Walk:
    """Walks one jaxpr, and records its uses of the step's arguments.

    Attributes:
        summary: The record, which is updated in place.
        callers: The call stack of the enclosing equations.
        repeats: How many times the enclosing scans run this jaxpr.
    """

    summary: Summary
    callers: Callers
    repeats: int

    def run(self, program: _jaxprs.Program, inputs: Sequence[_Value]) -> list[_Value]:
        """Walks the equations in order, and returns what is known about each output."""
        jaxpr = _jaxprs.opened(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: _jaxprs.Atom) -> _Value:
            return _Value() if isinstance(atom, Literal) else values.get(atom, _Value())

        for eqn in jaxpr.eqns:
            results = self._step(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _step(self, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        """Records one equation's uses, and returns what is known about each of its results."""
        name = eqn.primitive.name
        if (results := self._nested(eqn, inputs)) is not None:
            return results
        other = _Value(varies=any(x.varies for x in inputs))
        if _is_write(name):
            return [self._write(eqn, inputs) | other]
        if not any(x.sources or x.scattered or x.projected for x in inputs):
            return [other] * len(eqn.outvars)
        if name == "optimization_barrier":
            return inputs
        use = Use(name, self.callers.of(eqn))
        if name in _jaxprs.ALIASES or (name == "broadcast_in_dim" and _keeps_size(eqn, 0)):
            return [inputs[0]]
        if name in _PIECES:
            return [self._piece(eqn, use, inputs[0], x) | other for x in eqn.outvars]
        results = [self._whole(eqn, use, i, value) for i, value in enumerate(inputs)]
        return [_union([other, *results])] * len(eqn.outvars)

    def _whole(self, eqn: JaxprEqn, use: Use, operand: int, value: _Value) -> _Value:
        """Records an operation on all of one operand, and returns what the result takes from it."""
        if not (value.sources or value.scattered or value.projected):
            return _Value()
        name = use.primitive
        kept = name in _PASSES and (name not in _jaxprs.ENTRYWISE or _keeps_size(eqn, operand))
        by_row = bool(eqn.outvars) and _works_by_row(eqn, operand)
        for uses in self._uses(value):
            (uses.passes if kept or by_row else uses.whole_reads).append(use)
            uses.pass_times = max(uses.pass_times, self.repeats)
        if kept:
            # `grad` marks an argument with a copy, which is not the model's work.
            return value | _Value(computed=True, made_by=None if name == "copy" else use)
        if by_row and (projected := value.sources | value.projected):
            return _Value(made_by=value.made_by or use, projected=projected)
        for i in value.projected:
            # The line that names the table says more than the line that reads its projection.
            self.summary.uses[i].whole_reads.append(value.made_by or use)
        return _Value()

    def _uses(self, value: _Value) -> list[Uses]:
        return [self.summary.uses[i] for i in value.sources]

    def _nested(self, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value] | None:
        """Walks the jaxprs inside an equation and returns its results, or `None` if it runs none."""
        name, params, bodies = eqn.primitive.name, eqn.params, list(jaxprs_in_params(eqn.params))
        if not bodies or name.startswith("scatter") or name == "reduce":
            return None
        repeats = self.repeats * (params["length"] if name == "scan" else 1)
        inner = _Walk(self.summary, self.callers.of(eqn), repeats)
        if name == "cond":
            portable = _jaxprs.portable_branch(eqn)
            branches = [inner.run(x, inputs[1:]) for x in ([portable] if portable else bodies)]
            if len(branches) > 1 and not inner.callers.in_optimizer:
                copying = branches[:1] if len(branches) == 2 else branches
                for i in _union(list(map(_union, copying))).stepped - _union(inputs).stepped:
                    self.summary.uses[i].misordered_cond = Use(name, inner.callers)
            chosen = _Value(varies=inputs[0].varies)
            return [_union([chosen, *xs]) for xs in zip(*branches, strict=True)]
        if name == "while":
            return inner.run(params["body_jaxpr"], inputs[params["cond_nconsts"] :])
        fits = (len(bodies[0].invars), len(bodies[0].outvars)) == (len(inputs), len(eqn.outvars))
        return inner.run(bodies[0], inputs) if fits else None

    def _piece(self, eqn: JaxprEqn, use: Use, table: _Value, result: _jaxprs.Atom) -> _Value:
        """Records a read of part of an array: a lookup, or a slice so long that it is still the table."""
        shape = _jaxprs.shape_of(result)
        window = eqn.params.get("slice_sizes", shape)
        if long := frozenset(
            i for i in table.sources if spans_rows(window, self.summary.uses[i].shape)
        ):
            piece = dataclasses.replace(table, sources=long) | _Value(computed=True, made_by=use)
            for uses in self._uses(piece):
                uses.passes.append(use)
                uses.pass_times = max(uses.pass_times, self.repeats)
            return piece
        static = all(isinstance(x, Literal) for x in eqn.invars[1:])
        # Only the model's dynamic reads are lookups. The package also reads rows of state arrays.
        if static or use.callers.in_optimizer or use.callers.in_sparse_rows:
            return _Value()
        old = _jaxprs.shape_of(eqn.invars[0])
        takes_rows = tuple(window) == (1, *old[1:])
        projected = (i for i in table.projected if self.summary.uses[i].shape[:1] == old[:1])
        for i in table.sources.union(projected if takes_rows else ()):
            uses = self.summary.uses[i]
            uses.lookups.append(use)
            uses.only_projected &= i not in table.sources
            scale = 1 if i in table.sources else math.prod(uses.shape) / max(math.prod(old), 1)
            uses.entries_read += round(self.repeats * math.prod(shape) * scale)
            uses.most_ids = max(uses.most_ids, math.prod(shape) // max(math.prod(window), 1))
            uses.prepared = uses.prepared or table.made_by
            if table.reordered_by:
                uses.reordered = table.reordered_by
        if shape == old and length(old) >= MANY_ROWS:
            return _Value(table.sources, reordered_by=use)
        return _Value()

    def _write(self, eqn: JaxprEqn, inputs: list[_Value]) -> _Value:
        """Records a scatter or slice update. Only one that the back end makes writes a table's rows."""
        use = Use(eqn.primitive.name, self.callers.of(eqn))
        result = inputs[0] | _Value(scattered=not inputs[0].sources)
        if not use.callers.in_backend or use.callers.differentiated:
            return result | _Value(made_by=use if inputs[0].sources else None)
        block = _jaxprs.shape_of(eqn.invars[1 if use.primitive == "dynamic_update_slice" else 2])
        for uses in self._uses(inputs[0]):
            uses.rows_written = True
            uses.steps = max(uses.steps, self.repeats)
            if math.prod(block) > math.prod(uses.written):
                uses.written, uses.written_times = block, self.repeats
            uses.all_rows_written |= block == _jaxprs.shape_of(eqn.invars[0])
            uses.idle_write |= not inputs[1].varies
        if not inputs[0].sources and not use.callers.in_optimizer:
            self.summary.densified.setdefault(_jaxprs.shape_of(eqn.outvars[0]), use)
        return result | _Value(stepped=inputs[0].sources)


def _is_write(primitive: str) -> bool:
    return primitive.startswith("scatter") or primitive == "dynamic_update_slice"


def _works_by_row(eqn: JaxprEqn, operand: int) -> bool:
    """Returns whether each of an operand's many rows affects only that row of the first result."""
    old, new = map(_jaxprs.shape_of, (eqn.invars[operand], eqn.outvars[0]))
    if not old or old[:1] != new[:1] or old[0] < MANY_ROWS:
        return False
    if eqn.primitive.name == "dot_general":
        (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
        return operand == 0 and 0 not in contracted and not batch
    if eqn.primitive.name in _jaxprs.REDUCTIONS:
        return 0 not in eqn.params["axes"]
    return eqn.primitive.name in _jaxprs.ENTRYWISE | {"broadcast_in_dim"}


def _union(values: Sequence[_Value]) -> _Value:
    return functools.reduce(operator.or_, values, _Value())


def _keeps_size(eqn: JaxprEqn, operand: int) -> bool:
    """Returns whether an operand has as many entries as the equation's first result."""
    shapes = map(_jaxprs.shape_of, (eqn.invars[operand], eqn.outvars[0]))
    return len(set(map(math.prod, shapes))) == 1

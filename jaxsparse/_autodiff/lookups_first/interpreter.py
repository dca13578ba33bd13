"""Answers the question: which lookups of a forward pass can come before the work on their tables?

The interpreter replays the jaxpr, and remembers the equation that made each array. At a lookup, a
`Reader` follows those equations backwards, and repeats them on the looked-up rows alone. The whole
arrays are traced as well, and become dead code unless something else needs them.

Repeating work is a loss if the whole array is needed anyway, as an attention layer needs its input, or
if lookups read more rows than the array has. A first replay finds such arrays, and the second reads rows
from them as the program did.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ... import _jaxprs
from ..._compat import BACKEND_CALL, scan_layout, varying_axes
from .ledger import Ledger, Share
from .meshes import automatic, typed_as
from .moves import look_up, lookup_of
from .reader import MOVES, Node, Reader, is_plain
from .rowwise import RULES

# Some nodes without their tracers: the key of each, and whether it is required.
_Summary = set[tuple[Hashable, bool]]


def may_move(program: _jaxprs.Program, outputs: int, *, at_any_cost: bool) -> bool:
    """Says, without tracing, whether a program looks rows up in an array that it has computed.

    Args:
        program: A forward pass, or the jaxpr of `jax.value_and_grad`.
        outputs: How many leading outputs belong to the forward pass.
        at_any_cost: Whether to count static slices, and lookups of more rows than there are.
    """
    found = False

    def follow(
        jaxpr: _jaxprs.Program, args: Sequence[bool], eqns: Iterable[JaxprEqn]
    ) -> list[bool]:
        nonlocal found
        inner = _jaxprs.opened(jaxpr)
        # A body's arguments are the last operands of its equation, as for `cond`, or all of them.
        computed = {
            id(var) for var, flag in zip(inner.invars[::-1], args[::-1], strict=False) if flag
        }
        for eqn in eqns:
            name, flags = eqn.primitive.name, [id(x) in computed for x in eqn.invars]
            if flags and flags[0] and (lookup := _float_lookup(eqn)):
                found |= at_any_cost or (lookup[1] < 1 and name != "slice")
            bodies = [follow(body, flags, body.eqns) for body in jaxprs_in_params(eqn.params)]
            if name in _jaxprs.CALLS | _jaxprs.REMAT and bodies:
                results = bodies[0]
            elif name in _jaxprs.ALIASES | {"copy"}:
                results = flags[:1]
            else:
                results = [name in RULES or name in MOVES] * len(eqn.outvars)
            computed.update(
                id(var) for var, flag in zip(eqn.outvars, results, strict=False) if flag
            )
        return [id(x) in computed for x in inner.outvars]

    forward = _jaxprs.ancestors(program, _jaxprs.opened(program).outvars[:outputs])
    follow(program, [], reversed(forward))
    return found


def with_lookups_first(
    program: _jaxprs.Program, required: Sequence[bool]
) -> Callable[[Sequence[Array]], list[Array]] | None:
    """Moves the lookups of a forward pass ahead of the work that keeps rows apart.

    Args:
        program: The forward pass.
        required: For each argument, whether its lookups must be moved even where that costs more.

    Returns:
        A function from the program's arguments to its outputs, or `None` if no lookup was moved.
    """

    def replay(scope: _Scope, arrays: Sequence[Array]) -> list[Array]:
        args = [Node(x, required=flag) for x, flag in zip(arrays, required, strict=True)]
        outputs = scope.run(program, args)
        scope.ledger.roots.extend(x.key for x in outputs)
        return [x.array for x in outputs]

    trial, avals = _Scope(kept=()), [x.aval for x in _jaxprs.opened(program).invars]
    jax.eval_shape(functools.partial(replay, trial), avals)
    if (kept := trial.ledger.arrays_to_keep()) is None:
        return None
    return lambda arrays: _jaxprs.without_dead_code(lambda: replay(_Scope(kept), arrays))


def _float_lookup(eqn: JaxprEqn) -> tuple[tuple[int, ...], float] | None:
    """Returns what `lookup_of` does, for a lookup in an array of floats."""
    lookup = lookup_of(eqn) if eqn.primitive.name in MOVES else None
    if lookup and all(map(is_plain, (*eqn.invars, *eqn.outvars))):
        return lookup if jnp.issubdtype(_jaxprs.dtype_of(eqn.invars[0]), jnp.inexact) else None
    return None


def _holds_lookup(eqn: JaxprEqn) -> bool:
    bodies = jaxprs_in_params(eqn.params)
    return any(_float_lookup(e) or _holds_lookup(e) for body in bodies for e in body.eqns)


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Replays one jaxpr of a program.

    Attributes:
        kept: The keys of the arrays that are computed whole anyway.
        ledger: The record, which all scopes of a replay share.
        path: Identifies the equations that enclose the jaxpr.
        trips: How often the jaxpr runs.
        call: The enclosing equation whose source line stands in for equations that have none.
        portable: Whether the jaxpr is part of a back-end operation, whose kernels are left out.
    """

    kept: Collection[Hashable]
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    path: tuple[int, ...] = ()
    trips: int = 1
    call: JaxprEqn | None = None
    portable: bool = False

    def run(self, program: _jaxprs.Program, args: Sequence[Node]) -> list[Node]:
        """Replays a jaxpr, and returns its outputs."""
        return list(map(_as_node, _jaxprs.interpret(program, args, self._step)))

    def _step(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Node]:
        operands, name = list(map(_as_node, inputs)), eqn.primitive.name
        path = *self.path, id(eqn)
        if self.call is not None and not _jaxprs.user_line(eqn):
            eqn = eqn.replace(source_info=self.call.source_info)
        inner = dataclasses.replace(self, path=path, call=eqn)
        if (results := inner._opened(eqn, operands)) is not None:
            return results
        nodes = inner._results(_jaxprs.bind(eqn, [x.array for x in operands]), _summary(operands))
        if eqn.effects:
            self.ledger.roots.extend(x.key for x in operands)
        # `grad` marks an argument that is not materialized with a copy, which has to stay.
        if eqn.effects or (name == "copy" and operands[0].eqn is None):
            return nodes
        nodes = [dataclasses.replace(x, eqn=eqn, operands=operands) for x in nodes]
        return [self._lookup(eqn, nodes[0])] if _float_lookup(eqn) else nodes

    def _results(self, arrays: Sequence[Array], sources: _Summary) -> list[Node]:
        """Returns nodes for the results of the enclosing equation, made from the whole `sources`."""
        keys, required = [key for key, _ in sources], any(flag for _, flag in sources)
        nodes = [
            Node(x, result=i, key=(self.path, i), trips=self.trips, required=required)
            for i, x in enumerate(arrays)
        ]
        self.ledger.needs |= {node.key: keys for node in nodes}
        return nodes

    def _lookup(self, eqn: JaxprEqn, node: Node) -> Node:
        """Returns a lookup's result, computed from rows of its table's operands if that saves work."""
        table, lookup = node.operands[0], lookup_of(eqn)
        assert lookup is not None
        axes, share = lookup
        # Rows that were looked up are a batch. Chosen columns are still a table.
        is_table = axes[0] > 0 and axes[0] == len(table.shape) - 1
        node = dataclasses.replace(node, required=table.required and is_table)
        if table.eqn is None or not (table.required or share * self.trips < table.trips):
            return node
        reader = Reader(self.kept)
        with _jaxprs.context_of(eqn):
            with automatic(eqn.outvars[0].aval):
                array = look_up(reader, eqn, node.operands)
            array = typed_as(array, eqn.outvars[0].aval)
            if missing := varying_axes(node.array) - varying_axes(array):
                array = lax.pcast(array, tuple(sorted(missing)), to="varying")
        shares = [
            Share(x.key, x.eqn.primitive.name, x.required, size * self.trips / x.trips)
            for x, size in reader.shares
            if x.eqn and jnp.issubdtype(x.array.dtype, jnp.inexact)
        ]
        if not any(share.saves_a_pass for share in shares):
            return node
        self.ledger.needs[node.key] = [x.key for x in reader.needs]
        self.ledger.shares[node.key] = shares
        return dataclasses.replace(node, array=array)

    def _opened(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node] | None:
        """Replays the jaxprs inside an equation, or returns `None` to have it run as it is."""
        name = eqn.primitive.name
        if self.portable and name == "cond" and (branch := _jaxprs.portable_branch(eqn)):
            return self.run(branch, operands[1:])
        if name in _jaxprs.PLAIN_CALLS or (self.portable and name in _jaxprs.CALLS):
            return self.run(_jaxprs.body_of(eqn), operands)
        if name == "jit" and eqn.params["name"] != BACKEND_CALL:
            return self._jit(eqn, operands)
        if not _holds_lookup(eqn):
            return None
        if name == "jit":
            # A kernel needs its table in memory, so it gives way if the lookup can be moved.
            before = len(self.ledger.shares)
            results = dataclasses.replace(self, portable=True).run(eqn.params["jaxpr"], operands)
            return results if len(self.ledger.shares) > before else None
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "cond" and eqn.params.get("branches_platforms") is None:
            return self._cond(eqn, operands)
        return self._remat(eqn, operands) if name in _jaxprs.REMAT else None

    def _jit(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        """Inlines a jit, and turns its shardings into constraints."""

        def constrained(node: Node, sharding: object) -> Node:
            if not isinstance(sharding, jax.sharding.Sharding):
                return node
            return dataclasses.replace(
                node, array=lax.with_sharding_constraint(node.array, sharding)
            )

        args = list(map(constrained, operands, eqn.params["in_shardings"]))
        results = self.run(eqn.params["jaxpr"], args)
        return list(map(constrained, results, eqn.params["out_shardings"]))

    def _scan(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        """Runs a scan whose body closes over its constants, so that lookups reach back beyond them."""
        consts, carried = scan_layout(eqn)
        changing, sources = operands[consts:], _summary(operands[consts:])
        scope = dataclasses.replace(self, trips=self.trips * max(eqn.params["length"], 1))

        def body(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            pairs = zip([*carry, *row], changing, strict=True)
            args = [Node(x, required=outer.required) for x, outer in pairs]
            results = scope._closure(eqn.params["jaxpr"], [*operands[:consts], *args], sources)()
            return results[:carried], results[carried:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        arrays = [x.array for x in changing]
        with _jaxprs.context_of(eqn):
            carry, stacked = lax.scan(body, arrays[:carried], arrays[carried:], **options)
        return self._results([*carry, *stacked], sources)

    def _cond(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        sources = _summary(operands[:1])
        branches = [self._closure(x, operands[1:], sources) for x in eqn.params["branches"]]
        with _jaxprs.context_of(eqn):
            return self._results(lax.switch(operands[0].array, branches), sources)

    def _remat(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node] | None:
        options, sources = {x: eqn.params[x] for x in ("prevent_cse", "policy")}, _summary([])
        if eqn.params["differentiated"] or not isinstance(options["prevent_cse"], bool):
            return None  # `jax.checkpoint` cannot make such an equation again.
        body = self._closure(eqn.params["jaxpr"], operands, sources)
        with _jaxprs.context_of(eqn):
            return self._results(jax.checkpoint(body, **options)(), sources)

    def _closure(
        self, program: _jaxprs.Program, args: Sequence[Node], sources: _Summary
    ) -> Callable[[], list[Array]]:
        """Returns a function that replays a jaxpr, and adds its outputs to `sources`."""

        def run() -> list[Array]:
            results = self.run(program, args)
            sources.update(_summary(results))
            return [x.array for x in results]

        return run


def _summary(nodes: Sequence[Node]) -> _Summary:
    return {(x.key, x.required) for x in nodes}


def _as_node(x: Any) -> Node:
    return x if isinstance(x, Node) else Node(x)

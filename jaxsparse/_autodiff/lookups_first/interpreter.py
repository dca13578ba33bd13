"""Answers the question: which lookups of a forward pass can come before the work on their tables?

The interpreter replays the jaxpr, and remembers the equation that made each array. At a lookup, a
`Reader` follows those equations backwards, and repeats them on the looked-up rows alone. The whole
arrays are traced as well, and become dead code unless something else needs them.

Repeating work is a loss if the whole array is needed anyway, as an attention layer needs its input, or
if lookups read more rows than the array has. A first replay finds such arrays, and the second reads rows
from them as the program did.
"""

import collections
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
from .moves import look_up, lookup_of
from .reader import MOVES, Node, Reader, is_plain
from .rowwise import RULES


def may_move(program: _jaxprs.Program, outputs: int, *, at_any_cost: bool) -> bool:
    """Says, without tracing, whether a program looks rows up in an array that it has computed.

    Args:
        program: The jaxpr of `jax.value_and_grad`.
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

    def replay(kept: Collection[Hashable], arrays: Sequence[Array]) -> list[Node]:
        """Returns the outputs, and then everything else that has to be computed."""
        scope = _Scope(kept)
        args = [Node(x, required=flag) for x, flag in zip(arrays, required, strict=True)]
        return [*scope.run(program, args), *scope.effects]

    jaxpr, roots = _jaxprs.opened(program), list[Node]()
    jax.eval_shape(lambda arrays: roots.extend(replay((), arrays)), [x.aval for x in jaxpr.invars])
    shares: dict[Node, float] = collections.defaultdict(float)
    for lookup in _needed(roots):
        for node, share in lookup.shares:
            shares[node] += share
    overread = [
        node
        for node, share in shares.items()
        if share >= 1 and not node.required and _name_of(node) not in _jaxprs.SPLITS | {"slice"}
    ]
    kept = {node.key for node in _needed([*roots, *overread])}
    if not _any_work(node for node in shares if node.required or node.key not in kept):
        return None

    def outputs(arrays: Sequence[Array]) -> list[Array]:
        return [node.array for node in replay(kept, arrays)[: len(jaxpr.outvars)]]

    return lambda arrays: _jaxprs.without_dead_code(functools.partial(outputs, arrays))


def _needed(roots: Iterable[Node]) -> set[Node]:
    """Returns the nodes whose whole arrays have to be computed for `roots`."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(node.needs)
    return found


def _any_work(nodes: Iterable[Node]) -> bool:
    """Returns whether computing any of the nodes whole would take a pass over it."""
    return any(_name_of(node) not in _jaxprs.ALIASES for node in nodes)


def _name_of(node: Node) -> str | None:
    return node.eqn.primitive.name if node.eqn else None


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
        effects: Nodes for the operands of side effects, shared by all scopes of a replay.
        moved: The lookups that were moved, shared likewise.
        path: Identifies the equations that enclose the jaxpr.
        trips: How often the jaxpr runs.
        call: The enclosing equation whose source line stands in for equations that have none.
        portable: Whether the jaxpr is part of a back-end operation, whose kernels are left out.
    """

    kept: Collection[Hashable]
    effects: list[Node] = dataclasses.field(default_factory=list)
    moved: list[Node] = dataclasses.field(default_factory=list)
    path: tuple[int, ...] = ()
    trips: int = 1
    call: JaxprEqn | None = None
    portable: bool = False

    def run(self, program: _jaxprs.Program, args: Sequence[Node]) -> list[Node]:
        """Replays a jaxpr, and returns its outputs."""
        return list(map(_as_node, _jaxprs.interpret(program, args, self._step)))

    def _step(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Node]:
        operands, name, path = (
            list(map(_as_node, inputs)),
            eqn.primitive.name,
            (*self.path, id(eqn)),
        )
        if self.call is not None and not _jaxprs.user_line(eqn):
            eqn = eqn.replace(source_info=self.call.source_info)
        inner = dataclasses.replace(self, path=path, call=eqn)
        if (results := inner._opened(eqn, operands)) is not None:
            return results
        arrays = _jaxprs.bind(eqn, [x.array for x in operands])
        required = any(x.required for x in operands)
        if eqn.effects:
            self.effects.extend(operands)
        # `grad` marks an argument that is not materialized with a copy, which has to stay.
        is_opaque = eqn.effects or (name == "copy" and operands[0].eqn is None)
        nodes = [
            Node(
                x,
                None if is_opaque else eqn,
                operands,
                i,
                (path, i),
                self.trips,
                required,
                operands,
            )
            for i, x in enumerate(arrays)
        ]
        return [self._lookup(eqn, nodes[0])] if _float_lookup(eqn) else nodes

    def _lookup(self, eqn: JaxprEqn, node: Node) -> Node:
        """Returns a lookup's result, computed from rows of its table's operands if that saves work."""
        table, lookup = node.operands[0], lookup_of(eqn)
        assert lookup is not None
        axes, share = lookup
        # Rows that were looked up are a batch. Chosen columns are still a table.
        node = dataclasses.replace(node, required=table.required and 0 not in axes)
        if table.eqn is None or not (table.required or share * self.trips < table.trips):
            return node
        reader = Reader(self.kept)
        with _jaxprs.context_of(eqn):
            array = look_up(reader, eqn, node.operands)
            if missing := varying_axes(node.array) - varying_axes(array):
                array = lax.pcast(array, tuple(sorted(missing)), to="varying")
        tables = [x for x, _ in reader.shares if jnp.issubdtype(x.array.dtype, jnp.inexact)]
        if not _any_work(tables):
            return node
        shares = [(x, share * self.trips / x.trips) for x, share in reader.shares]
        self.moved.append(dataclasses.replace(node, array=array, needs=reader.needs, shares=shares))
        return self.moved[-1]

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
            before = len(self.moved)
            results = dataclasses.replace(self, portable=True).run(eqn.params["jaxpr"], operands)
            return results if len(self.moved) > before else None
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
        return list(
            map(constrained, self.run(eqn.params["jaxpr"], args), eqn.params["out_shardings"])
        )

    def _scan(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        """Runs a scan whose body closes over its constants, so that lookups reach back beyond them."""
        consts, carried = scan_layout(eqn)
        changing, inside = operands[consts:], list[Node]()
        scope = dataclasses.replace(self, trips=self.trips * max(eqn.params["length"], 1))

        def body(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            pairs = zip([*carry, *row], changing, strict=True)
            args = [Node(x, required=outer.required) for x, outer in pairs]
            inside[:] = scope.run(eqn.params["jaxpr"], [*operands[:consts], *args])
            return [x.array for x in inside[:carried]], [x.array for x in inside[carried:]]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        arrays = [x.array for x in changing]
        with _jaxprs.context_of(eqn):
            carry, stacked = lax.scan(body, arrays[:carried], arrays[carried:], **options)
        return _results([*carry, *stacked], [*changing, *inside])

    def _cond(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node]:
        inside = operands[:1]
        branches = [self._closure(x, operands[1:], inside) for x in eqn.params["branches"]]
        with _jaxprs.context_of(eqn):
            return _results(lax.switch(operands[0].array, branches), inside)

    def _remat(self, eqn: JaxprEqn, operands: list[Node]) -> Sequence[Node] | None:
        options, inside = {x: eqn.params[x] for x in ("prevent_cse", "policy")}, list[Node]()
        if eqn.params["differentiated"] or not isinstance(options["prevent_cse"], bool):
            return None  # `jax.checkpoint` cannot make such an equation again.
        body = self._closure(eqn.params["jaxpr"], operands, inside)
        with _jaxprs.context_of(eqn):
            return _results(jax.checkpoint(body, **options)(), inside)

    def _closure(
        self, program: _jaxprs.Program, args: Sequence[Node], outputs: list[Node]
    ) -> Callable[[], list[Array]]:
        """Returns a function that replays a jaxpr, and adds the nodes of its outputs to `outputs`."""

        def run() -> list[Array]:
            results = self.run(program, args)
            outputs.extend(results)
            return [x.array for x in results]

        return run


def _results(arrays: Sequence[Array], needs: Sequence[Node]) -> list[Node]:
    return [Node(x, required=any(node.required for node in needs), needs=needs) for x in arrays]


def _as_node(x: Any) -> Node:
    return x if isinstance(x, Node) else Node(x)

"""Answers the question: what does the forward pass do with each leaf?

The gradient alone leaves two things open. A zero gradient may belong to an unused dense layer or to a
table that is looked up under `stop_gradient`. The table needs an empty sparse gradient, or an optimizer
would step and decay all its rows. And a sparse gradient may still take table-sized work, as that of
`tanh(table)[ids]` does, which deserves a warning.

This interpreter computes nothing. It follows each leaf through the arrays of its size that are made
from it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from ... import _jaxprs
from ..._compat import scan_layout
from ..._jaxprs import dtype_of, shape_of

# XLA applies these to the rows that are looked up afterwards, and not to the whole table.
_CHEAP = _jaxprs.ALIASES.union(
    _jaxprs.JOINS,
    _jaxprs.SPLITS,
    {"slice", "transpose", "copy", "convert_element_type"},
    {"add", "add_any", "sub", "neg", "mul", "div", "select_n"},
)


@dataclasses.dataclass
class Uses:
    """Holds what a program does with one leaf.

    Attributes:
        any: Whether anything is computed from the leaf's entries.
        looked_up: Whether the leaf is gathered from, or sliced at a dynamic position.
        costly: The first equation that applies a function to the whole leaf which its gradient needs
            too, so that XLA cannot confine the work to the looked-up rows.
    """

    any: bool = False
    looked_up: bool = False
    costly: JaxprEqn | None = None


def uses_of(program: _jaxprs.Program) -> list[Uses]:
    """Finds what a program does with each of its arguments.

    Args:
        program: The jaxpr of `jax.value_and_grad`, whose arguments are the differentiated leaves.

    Returns:
        The uses of each leaf, in order.
    """
    invars = _jaxprs.opened(program).invars
    uses = [Uses() for _ in invars]
    _follow(program, [frozenset([i]) for i in range(len(invars))], uses, None)
    # jax.numpy turns a lookup of no ids into an empty constant, and the jaxpr does not mention the
    # table. A leaf that is otherwise unused is taken to be that table if its rows have the right shape.
    empties = [eqn.outvars[0] for eqn in _equations(program) if _is_empty_constant(eqn)]
    for var, use in zip(invars, uses, strict=True):
        if not use.any and shape_of(var):
            use.looked_up = any(_could_be_rows_of(var, empty) for empty in empties)
    return uses


def _follow(
    program: _jaxprs.Program,
    args: Sequence[frozenset[int]],
    uses: list[Uses],
    call: JaxprEqn | None,
) -> list[frozenset[int]]:
    """Walks a jaxpr and records its uses of the leaves.

    Args:
        program: The jaxpr.
        args: For each argument, the positions of the leaves of which it is a leaf-sized function.
        uses: The record of each leaf, which is updated in place.
        call: The enclosing equation whose source line stands in for equations that have none.

    Returns:
        For each output, the leaves of which it is a leaf-sized function.
    """
    jaxpr, nothing = _jaxprs.opened(program), frozenset[int]()
    made_of = dict(zip(map(id, jaxpr.invars), args, strict=True))
    for eqn in jaxpr.eqns:
        inputs = [made_of.get(id(atom), nothing) for atom in eqn.invars]
        if any(inputs):
            # An equation inside a jax.numpy function has no line of user code, so use the call's.
            located = eqn if call is None or _jaxprs.user_line(eqn) else call
            made_of.update(
                zip(map(id, eqn.outvars), _step(eqn, inputs, uses, located), strict=False)
            )
    return [made_of.get(id(atom), nothing) for atom in jaxpr.outvars]


def _step(
    eqn: JaxprEqn, inputs: list[frozenset[int]], uses: list[Uses], located: JaxprEqn
) -> Sequence[frozenset[int]]:
    """Records one equation's uses, and returns the leaves behind its results, or `()` for none."""
    name = eqn.primitive.name
    if name in _jaxprs.CALLS | _jaxprs.REMAT:
        return _follow(_jaxprs.body_of(eqn), inputs, uses, located)
    if name == "cond":
        portable = _jaxprs.portable_branch(eqn)
        for branch in [portable] if portable else eqn.params["branches"]:
            _follow(branch, inputs[1:], uses, located)
        return ()
    if name == "scan":
        unsliced = sum(scan_layout(eqn))
        sliced = [frozenset[int]()] * (len(inputs) - unsliced)
        _follow(eqn.params["jaxpr"], [*inputs[:unsliced], *sliced], uses, located)
        inputs = inputs[unsliced:]
    if name == "while":
        count = eqn.params["cond_nconsts"]
        carry = inputs[count + eqn.params["body_nconsts"] :]
        _follow(eqn.params["cond_jaxpr"], [*inputs[:count], *carry], uses, located)
        _follow(eqn.params["body_jaxpr"], inputs[count:], uses, located)
    if name == "shard_map":
        _follow(eqn.params["jaxpr"], inputs, uses, located)
    for leaf in frozenset[int]().union(*inputs):
        uses[leaf].any = True
    if name == "gather" or (name == "dynamic_slice" and not _is_static(eqn)):
        for leaf in inputs[0]:
            uses[leaf].looked_up = True
    if name not in _CHEAP | _jaxprs.ENTRYWISE:
        return ()
    size = math.prod(shape_of(eqn.outvars[0]))
    pairs = zip(eqn.invars, inputs, strict=True)
    if name in _jaxprs.ENTRYWISE:  # A scale that is broadcast over a table does not become a table.
        inputs = [leaves for atom, leaves in pairs if math.prod(shape_of(atom)) == size]
    leaves = frozenset[int]().union(*inputs)
    if name not in _CHEAP:
        for leaf in leaves:
            uses[leaf].costly = uses[leaf].costly or eqn.replace(source_info=located.source_info)
    return [leaves] * len(eqn.outvars)


def _is_static(dynamic_slice: JaxprEqn) -> bool:
    return all(isinstance(atom, Literal) for atom in dynamic_slice.invars[1:])


def _equations(program: _jaxprs.Program) -> Iterator[JaxprEqn]:
    """Yields every equation of a jaxpr and of the jaxprs inside it."""
    for eqn in _jaxprs.opened(program).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _is_empty_constant(eqn: JaxprEqn) -> bool:
    broadcast = eqn.primitive.name == "broadcast_in_dim" and isinstance(eqn.invars[0], Literal)
    return broadcast and 0 in shape_of(eqn.outvars[0])


def _could_be_rows_of(table: _jaxprs.Atom, empty: _jaxprs.Atom) -> bool:
    """Returns whether looking up no ids in `table` could give the shape and dtype of `empty`."""
    row, shape = shape_of(table)[1:], shape_of(empty)
    ids = shape[: len(shape) - len(row)]
    matches = (*ids, *row) == shape and dtype_of(table) == dtype_of(empty)
    return matches and 0 in (ids if row else ids[-1:])

"""Finding which rows of its parameters a function will read."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .. import _jaxprs
from .._backend import replicated, use_mesh_of
from .._compat import scan_layout
from .._rows.bcoo import is_bcoo, stored, with_data
from .._types import TreeDef
from .sparsity import indices_under

# For some leaves, by position: arrays of indices [n, k], in which -1 is padding.
Reads = dict[int, list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class ParamDependent:
    """An array that depends on the parameters. Each entry needs the same entry of each of `tables`."""

    array: Any
    tables: frozenset[int] = frozenset()


def rows_read(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `fun(params, ...)` into a function that says which rows of `params` it reads.

    The result, for `catch_up`, is a tree like `params`. It holds an array of ids at each leaf that is
    read, a tuple of them if several dimensions are indexed, and `None` at a leaf that is not. Ids may
    repeat, and -1 is padding. Reads under `stop_gradient` count. A leaf that is used whole, or whose
    ids depend on parameters that may be behind, gives every row. Only the ids are computed.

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
            own = (
                with_data(p, x) if is_bcoo(p) else x for p, x in zip(leaves, arrays, strict=True)
            )
            results = jax.tree.leaves(fun(structure.unflatten(own), *args, **kwargs))
            return [x for x in results if isinstance(x, jax.core.Tracer)]

        def compute() -> list[Any]:
            program = jax.make_jaxpr(traced_results)(arrays)
            whole: set[int] = set()
            inputs = [ParamDependent(x, frozenset([i])) for i, x in enumerate(arrays)]
            results, reads = _run(program, inputs, whole)
            whole.update(_tables(results))
            return [_ids(jnp.shape(x), reads.get(i), i in whole) for i, x in enumerate(arrays)]

        with use_mesh_of(arrays):
            return structure.unflatten(_jaxprs.without_dead_code(compute))

    return rows


def _ids(shape: tuple[int, ...], reads: list[Array] | None, whole: bool) -> Any:
    if whole:
        return jnp.arange(shape[0] if shape else 1, dtype=jnp.int32)
    if not reads:
        return None
    k = min(indices.shape[1] for indices in reads)
    columns = tuple(jnp.concatenate([indices[:, :k] for indices in reads]).T)
    return columns if k > 1 else columns[0]


def _run(jaxpr: _jaxprs.Program, args: Sequence[Any], whole: set[int]) -> tuple[list[Any], Reads]:
    """The program's results and its lookups. Leaves that it uses whole are added to `whole`."""
    reads: Reads = {}

    def step(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, tables = eqn.primitive.name, _tables(inputs)
        if tables and name in _NESTED:
            results, inner = _NESTED[name](eqn, inputs, whole)
            for leaf, found in inner.items():
                reads.setdefault(leaf, []).extend(found)
            return results
        arrays = _jaxprs.bind(eqn, [_array(x) for x in inputs])
        if not any(isinstance(x, ParamDependent) for x in inputs):
            return arrays
        if name in _jaxprs.ENTRYWISE | _PLACEMENT:
            same = [x for x in inputs if jnp.shape(_array(x)) == jnp.shape(arrays[0])]
            whole.update(_tables([x for x in inputs if not any(x is y for y in same)]))
            return [ParamDependent(arrays[0], _tables(same))]
        known = name in _LOOKUPS and not any(isinstance(x, ParamDependent) for x in inputs[1:])
        indices = _LOOKUPS[name](eqn, *inputs[1:]) if known and tables else None
        for leaf in tables:
            whole.add(leaf) if indices is None else reads.setdefault(leaf, []).append(indices)
        return [ParamDependent(x) for x in arrays]

    return _jaxprs.interpret(jaxpr, args, step), reads


def _array(x: Any) -> Any:
    return x.array if isinstance(x, ParamDependent) else x


def _tables(values: Sequence[Any]) -> frozenset[int]:
    return frozenset(leaf for x in values if isinstance(x, ParamDependent) for leaf in x.tables)


def _windows(
    eqn: JaxprEqn, starts: dict[int, Any], sizes: Sequence[int], clip: bool
) -> Array | None:
    """The rows under windows of `sizes` at `starts`, or None if that is all of them."""
    shape = _jaxprs.shape_of(eqn.invars[0])
    partial = [
        axis for axis in starts if sizes[axis] < shape[axis] and axis < max(len(shape) - 1, 1)
    ]
    if not partial:
        return None
    k, count = max(partial) + 1, max(jnp.size(start) for start in starts.values())
    wide = jnp.result_type(jnp.int32, *starts.values())
    corner = jnp.stack(
        [jnp.broadcast_to(jnp.ravel(starts.get(axis, 0)), (count,)) for axis in range(k)],
        1,
        dtype=wide,
    )
    last = jnp.array([[shape[axis] - sizes[axis] for axis in range(k)]], wide)
    inside = jnp.clip(corner, 0, last)
    fits = clip | jnp.all(inside == corner, axis=1)
    return indices_under(inside.astype(jnp.int32), sizes[:k], fits)


def _gather(eqn: JaxprEqn, indices: Any) -> Array | None:
    numbers, indices = eqn.params["dimension_numbers"], jnp.asarray(replicated(indices))
    starts = {axis: indices[..., i] for i, axis in enumerate(numbers.start_index_map)}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: lax.broadcasted_iota(jnp.int32, indices.shape[:-1], i) for axis, i in pairs}
    clip = eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    return _windows(eqn, starts, eqn.params["slice_sizes"], clip)


def _dynamic_slice(eqn: JaxprEqn, *starts: Any) -> Array | None:
    return _windows(eqn, dict(enumerate(starts)), eqn.params["slice_sizes"], clip=True)


def _slice(eqn: JaxprEqn) -> Array | None:
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    sizes = [limit - start for start, limit in zip(starts, limits, strict=True)]
    return _windows(eqn, dict(enumerate(map(int, starts))), sizes, clip=True)


def _call(eqn: JaxprEqn, inputs: list[Any], whole: set[int]) -> tuple[list[Any], Reads]:
    return _run(_jaxprs.body_of(eqn), inputs, whole)


def _cond(eqn: JaxprEqn, inputs: list[Any], whole: set[int]) -> tuple[list[Any], Reads]:
    """The reads of every branch, taken or not, which is cheap since only their ids are computed."""
    if portable := _jaxprs.portable_branch(eqn):
        return _run(portable, inputs[1:], whole)
    reads: Reads = {}
    whole.update(_tables(inputs[:1]))
    for branch in eqn.params["branches"]:
        results, own = _run(branch, inputs[1:], whole)
        whole.update(_tables(results))
        for leaf, found in own.items():
            reads.setdefault(leaf, []).extend(found)
    return [ParamDependent(x) for x in _jaxprs.bind(eqn, [_array(x) for x in inputs])], reads


def _scan(eqn: JaxprEqn, inputs: list[Any], whole: set[int]) -> tuple[list[Any], Reads]:
    consts, carried = scan_layout(eqn)
    init, xs = inputs[consts : consts + carried], inputs[consts + carried :]
    whole.update(_tables([*init, *xs]))
    learned = [isinstance(x, ParamDependent) for x in [*init, *xs]]
    outputs: list[bool] = []

    def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], Any]:
        args = [
            ParamDependent(x) if flag else x
            for x, flag in zip([*carry, *row], learned, strict=True)
        ]
        results, reads = _run(eqn.params["jaxpr"], [*inputs[:consts], *args], whole)
        whole.update(_tables(results))
        outputs[:] = [isinstance(x, ParamDependent) for x in results]
        arrays = [_array(x) for x in results]
        return arrays[:carried], (arrays[carried:], reads)

    while True:  # Until no further carry comes to depend on the parameters.
        options = {name: eqn.params[name] for name in ("length", "reverse")}
        operands = [_array(x) for x in init], [_array(x) for x in xs]
        carry, (ys, reads) = lax.scan(functools.partial(body), *operands, **options)
        gained = [i for i in range(carried) if outputs[i] and not learned[i]]
        if not gained:
            break
        for i in gained:
            learned[i] = True
    flags = [*learned[:carried], *outputs[carried:]]
    results = [
        ParamDependent(x) if flag else x for x, flag in zip([*carry, *ys], flags, strict=True)
    ]
    return results, jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:2]), x.shape[2]), reads)


_PLACEMENT = frozenset({"sharding_constraint", "reshard"})
_LOOKUPS: dict[str, Any] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
}
_NESTED = {**dict.fromkeys(_jaxprs.CALLS | _jaxprs.REMAT, _call), "cond": _cond, "scan": _scan}

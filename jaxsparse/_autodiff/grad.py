"""grad and value_and_grad."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO
from jax.extend.core import JaxprEqn

from .. import _jaxprs
from .._backend import Entries, use_mesh_of
from .._compat import is_stored, is_traced
from .._masks import spread_mask
from .._rows import SparseRows
from .._rows.bcoo import is_bcoo, stored, with_data
from .._types import Mask, Params, Tree, TreeDef, Updates
from .ordering import order_reads_before_writes
from .sparsity import rules  # noqa: F401  Importing them registers them.
from .sparsity.interpreter import evaluate_gradient
from .sparsity.uses import Uses, uses_of
from .sparsity.values import LARGE, Dense, ScatterSum, Value, is_zero, to_entries


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Mask = None,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, in which a leaf that is only looked up has a `SparseRows` gradient.

    No table-sized gradient is built for such a leaf. Lookups keep JAX's meaning, so `table[-1]` is
    the last row. A leaf that is unused, or read only by static slices, stays dense. One that is
    looked up but gets no gradient, as under `stop_gradient`, has an empty one. One that is looked up
    but also used whole is dense, with a warning. A `BCOO` leaf's gradient is a `BCOO` with
    the same indices.

    Args:
        fun: A function that `jax.jit` can trace, with a scalar result.
        argnums: The argument or arguments to differentiate.
        has_aux: Whether `fun` returns `(loss, aux)`.
        sparse: A tree of booleans like the differentiated arguments, a prefix of one, or a function
            of them that gives one. `False` keeps a leaf dense. `True` makes a dense use an error.
            `None` leaves the choice as above.

    >>> loss, grad = jaxsparse.value_and_grad(lambda t, ids: t[ids].sum())(
    ...     jnp.ones((1000, 4)), jnp.array([7, 7])
    ... )
    >>> float(loss), grad
    (8.0, SparseRows(shape=(1000, 4), slots=2, dtype=float32))
    """
    return _differentiated(fun, argnums, has_aux, sparse, with_value=True)


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Mask = None,
) -> Callable[..., Any]:
    """`jax.grad`, with sparse gradients as in `value_and_grad`.

    >>> jaxsparse.grad(lambda t: t[jnp.array([2, 2])].sum())(jnp.ones(3)).to_dense().tolist()
    [0.0, 0.0, 2.0]
    """
    return _differentiated(fun, argnums, has_aux, sparse, with_value=False)


def _differentiated(
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    sparse: Mask,
    with_value: bool,
) -> Callable[..., Any]:
    if not callable(fun):
        raise TypeError(f"fun is a {type(fun).__name__}. Pass the loss function, not its result.")
    single = not isinstance(argnums, Sequence)
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    warned: set[str] = set()

    @functools.wraps(fun)
    def differentiated(*args: Tree, **kwargs: Tree) -> Tree:
        _check_argnums(numbers, len(args))

        def loss(params: Params) -> Tree:
            changed = list(args)
            for number, value in zip(numbers, [params] if single else params, strict=True):
                changed[number] = value
            result = fun(*changed, **kwargs)
            return result if has_aux else (result, None)

        params = args[numbers[0]] if single else tuple(args[number] for number in numbers)
        with use_mesh_of(args):
            value, aux, grads = _differentiate(loss, params, sparse, with_value, warned)
        if with_value:
            return ((value, aux) if has_aux else value), grads
        return (grads, aux) if has_aux else grads

    return differentiated


def _differentiate(
    loss: Callable[[Params], Tree], params: Params, sparse: Mask, with_value: bool, warned: set[str]
) -> tuple[Array | None, Tree, Updates]:
    structure: TreeDef
    pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_bcoo)
    leaves, wishes = [leaf for _, leaf in pairs], _wishes(sparse, params)
    aux_leaves: list[Any] = []
    aux_structure: list[Any] = []

    def rebuilt(arrays: Sequence[Tree]) -> Params:
        return structure.unflatten(
            with_data(leaf, x) if isinstance(leaf, BCOO) else x
            for leaf, x in zip(leaves, arrays, strict=True)
        )

    def flat_loss(arrays: list[Array]) -> tuple[Array, list[Array]]:
        # A copy is free, and keeps it known that the argument is only a formula.
        arrays = [x if kept else jnp.copy(x) for x, kept in zip(arrays, in_memory, strict=True)]
        result = loss(rebuilt(arrays))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("With has_aux=True, fun must return a pair: (loss, aux).")
        # Auxiliary output may hold things that are not arrays, so only traced ones go through JAX.
        aux_leaves[:], aux_structure[:] = (
            jax.tree.leaves(result[1]),
            [jax.tree.structure(result[1])],
        )
        return result[0], [x for x in aux_leaves if is_traced(x)]

    arrays = [stored(leaf) for leaf in leaves]
    in_memory = list(map(is_stored, arrays))
    program = jax.make_jaxpr(jax.value_and_grad(flat_loss, has_aux=True))(arrays)
    uses = uses_of(program)

    def compute() -> tuple[list[Array | None], list[Array | Entries]]:
        first_grad = len(program.out_avals) - len(leaves)
        results = evaluate_gradient(program, [Value(x, Dense()) for x in arrays], first_grad)
        # Left in, a loss that is not returned would still be computed, to be ordered.
        outputs = [x.array if i or with_value else None for i, x in enumerate(results[:first_grad])]
        grads = [
            result.array if is_bcoo(leaf) else _choose(path, result, use, wish, warned)
            for (path, leaf), result, use, wish in zip(
                pairs, results[first_grad:], uses, wishes, strict=True
            )
        ]
        tables = {i: g for i, g in enumerate(grads) if isinstance(g, Entries)}
        if is_traced([arrays[i] for i in tables]):
            dense = [None if i in tables else g for i, g in enumerate(grads)]
            token, ((outputs, tables), grads) = order_reads_before_writes((outputs, tables), dense)
            for i, entries in tables.items():
                grads[i] = dataclasses.replace(entries, ids=jnp.where(token, -1, entries.ids))
        return outputs, grads

    # SparseRows are made afterwards: passing through a jaxpr would flatten them, and so sum them.
    (value, *traced), grads = _jaxprs.without_dead_code(compute)
    grads = [
        SparseRows._from_entries(g, x.shape) if isinstance(g, Entries) else g
        for x, g in zip(arrays, grads, strict=True)
    ]
    aux = (traced.pop(0) if is_traced(x) else x for x in aux_leaves)
    return jax.tree.map(jnp.asarray, value), aux_structure[0].unflatten(aux), rebuilt(grads)


def _choose(
    path: jax.tree_util.KeyPath, result: Value, uses: Uses, wish: bool | None, warned: set[str]
) -> Array | Entries:
    """The form in which a leaf's gradient is returned."""
    array, sparsity = result.array, result.sparsity
    looked_up = sparsity.looked_up or (is_zero(sparsity) and uses.looked_up)
    if wish is False or (wish is None and not looked_up):
        return array
    name = jax.tree_util.keystr(path) or "the argument"

    def warn_once(message: str) -> None:
        if name not in warned:
            warned.add(name)
            warnings.warn(message, stacklevel=2)

    if isinstance(sparsity, ScatterSum) and jnp.ndim(array):
        entries = to_entries(sparsity, array.shape, array.dtype)
        causes = [
            *(s.costly for s in sparsity.scatters),
            uses.costly if sparsity.scatters else None,
        ]
        if array.size >= LARGE and (cause := next(filter(None, causes), None)):
            warn_once(
                f"The gradient of {name} is sparse, but its cost follows the table, much of which is "
                f"computed or selected{_where(cause)} before rows are looked up. Look rows up first, "
                "and in one step: f(table[ids]) for f(table)[ids], table[a[b]] for table[a][b]."
            )
        return entries
    use = _where(sparsity.cause if isinstance(sparsity, Dense) else None)
    if wish:
        raise ValueError(
            f"sparse=True was asked for {name}, but it is used whole{use}. Use only rows that are "
            "looked up, also in penalties, or pass sparse=False for this leaf."
        )
    warn_once(
        f"The gradient of {name} is dense, so its optimizer will step every row: it is looked "
        f"up, but also used whole{use}. Use only rows that are looked up, also in penalties, or "
        "pass sparse=False for this leaf to accept it."
    )
    return array


def _where(cause: JaxprEqn | None) -> str:
    return f" at {_jaxprs.source_line(cause)} (`{cause.primitive.name}`)" if cause else ""


def _wishes(sparse: Mask, params: Params) -> list[bool | None]:
    flags = spread_mask(sparse, params, "sparse")
    return [None if flag is None or is_bcoo(flag) else bool(flag) for flag in flags]


def _check_argnums(numbers: Sequence[int], count: int) -> None:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(
            f"argnums is {numbers}, but {count} positional arguments were given. "
            "Pass the differentiated arguments by position."
        )
    if len({number % count for number in numbers}) < len(numbers):
        raise ValueError(f"argnums is {numbers}, which names an argument twice. List each once.")

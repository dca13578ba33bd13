"""grad and value_and_grad."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO

from .. import _jaxprs
from .._backend import within
from .._masks import flagged_parts
from .._rows.bcoo import is_bcoo, stored, with_data
from . import rules  # noqa: F401  Importing them registers them.
from .fence import fence
from .forms import Dense, Sum, Value, to_sparse_rows
from .interpreter import evaluate_gradient


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Any = None,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, in which a leaf that is only looked up has a `SparseRows` gradient.

    No table-sized gradient is built for such a leaf. Lookups keep JAX's meaning, so `table[-1]` is
    the last row. A leaf that is unused, or read only by static slices, stays dense. One that is
    looked up but also used whole is dense, with a warning. A `BCOO` leaf's gradient is a `BCOO` with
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
    if not callable(fun):
        raise TypeError(f"fun is a {type(fun).__name__}. Pass the loss function, not its result.")
    single = not isinstance(argnums, Sequence)
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    warned: set[str] = set()

    @functools.wraps(fun)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        _check_argnums(numbers, len(args))

        def loss(params: Any) -> Any:
            changed = list(args)
            for number, value in zip(numbers, [params] if single else params, strict=True):
                changed[number] = value
            result = fun(*changed, **kwargs)
            return result if has_aux else (result, None)

        params = args[numbers[0]] if single else tuple(args[number] for number in numbers)
        with within(args):
            (value, aux), grads = _differentiate(loss, params, sparse, warned)
        return ((value, aux) if has_aux else value), grads

    return differentiated


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Any = None,
) -> Callable[..., Any]:
    """`jax.grad`, with sparse gradients as in `value_and_grad`.

    >>> jaxsparse.grad(lambda t: t[jnp.array([2, 2])].sum())(jnp.ones(3)).to_dense().tolist()
    [0.0, 0.0, 2.0]
    """
    both = value_and_grad(fun, argnums, has_aux, sparse=sparse)

    @functools.wraps(fun)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def _differentiate(
    loss: Callable[[Any], Any], params: Any, sparse: Any, warned: set[str]
) -> tuple[Any, Any]:
    structure: Any
    pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_bcoo)
    leaves, wishes = [leaf for _, leaf in pairs], _wishes(sparse, params)
    aux_leaves: list[Any] = []
    aux_structure: list[Any] = []

    def rebuilt(arrays: Sequence[Any]) -> Any:
        return structure.unflatten(
            with_data(leaf, x) if isinstance(leaf, BCOO) else x
            for leaf, x in zip(leaves, arrays, strict=True)
        )

    def flat_loss(arrays: list[Any]) -> tuple[Any, list[Any]]:
        result = loss(rebuilt(arrays))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("With has_aux=True, fun must return a pair: (loss, aux).")
        # Auxiliary output may hold things that are not arrays, so only traced ones go through JAX.
        aux_leaves[:], aux_structure[:] = (
            jax.tree.leaves(result[1]),
            [jax.tree.structure(result[1])],
        )
        return result[0], [x for x in aux_leaves if isinstance(x, jax.core.Tracer)]

    arrays = [stored(leaf) for leaf in leaves]
    program = jax.make_jaxpr(jax.value_and_grad(flat_loss, has_aux=True))(arrays)

    def compute() -> tuple[list[Any], list[Any]]:
        first_grad = len(program.out_avals) - len(leaves)
        results = evaluate_gradient(program, [Value(x, Dense()) for x in arrays], first_grad)
        outputs = [x.array for x in results[:first_grad]]
        grads = [
            result.array if is_bcoo(leaf) else _choose(path, result, wish, warned)
            for (path, leaf), result, wish in zip(pairs, results[first_grad:], wishes, strict=True)
        ]
        wait = jnp.bool_(False)
        tables = [x for x, g in zip(arrays, grads, strict=True) if isinstance(g, Sum)]
        if any(isinstance(table, jax.core.Tracer) for table in tables):
            wait, (outputs, grads) = fence(outputs[0], (outputs, grads))
        return outputs, [
            to_sparse_rows(g, x.shape, x.dtype, wait) if isinstance(g, Sum) else g
            for x, g in zip(arrays, grads, strict=True)
        ]

    (value, *traced), grads = _jaxprs.without_dead_code(compute)
    aux = (traced.pop(0) if isinstance(x, jax.core.Tracer) else x for x in aux_leaves)
    return (jnp.asarray(value), aux_structure[0].unflatten(aux)), rebuilt(grads)


def _choose(path: Any, result: Value, wish: bool | None, warned: set[str]) -> Array | Sum:
    """The form in which a leaf's gradient is returned."""
    array, form = result
    if wish is False or (wish is None and not form.looked_up):
        return array
    if isinstance(form, Sum) and jnp.ndim(array):
        return form
    name = jax.tree_util.keystr(path) or "the argument"
    cause = form.cause if isinstance(form, Dense) else None
    use = f" at {_jaxprs.source_line(cause)} (`{cause.primitive.name}`)" if cause else ""
    if wish:
        raise ValueError(
            f"sparse=True was asked for {name}, but it is used whole{use}. Use only rows that are "
            "looked up, also in penalties, or pass sparse=False for this leaf."
        )
    if name not in warned:
        warned.add(name)
        warnings.warn(
            f"The gradient of {name} is dense, so its optimizer will step every row: it is looked "
            f"up, but also used whole{use}. Use only rows that are looked up, also in penalties, or "
            "pass sparse=False for this leaf to accept it.",
            stacklevel=2,
        )
    return array


def _wishes(sparse: Any, params: Any) -> list[bool | None]:
    def is_leaf(x: Any) -> bool:
        return x is None or is_bcoo(x)

    return [
        None if is_leaf(flag) else bool(flag)
        for flag, part in flagged_parts("sparse", sparse, params, is_leaf)[0]
        for _ in jax.tree.leaves(part, is_leaf=is_bcoo)
    ]


def _check_argnums(numbers: Sequence[int], count: int) -> None:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(
            f"argnums is {numbers}, but {count} positional arguments were given. "
            "Pass the differentiated arguments by position."
        )
    if len({number % count for number in numbers}) < len(numbers):
        raise ValueError(f"argnums is {numbers}, which names an argument twice. List each once.")

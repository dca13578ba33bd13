"""Defines `grad` and `value_and_grad`, which return `SparseRows` for tables that are looked up.

JAX traces the ordinary dense gradient. The interpreter in `sparsity/` then replays that jaxpr, and also
describes each array as a sum of scattered rows where it can. A leaf's gradient is returned in that form
if it has one, and the dense form becomes dead code.

If the loss looks rows up in a table that it has computed, `lookups_first/` rewrites the loss, and the
gradient is taken from the rewritten one. The loss as written still decides which gradients are sparse
by default.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .. import _jaxprs
from .._backend import Entries, use_mesh_of
from .._compat import is_stored, is_traced
from .._masks import spread_mask
from .._rows import SparseRows
from .._rows.bcoo import is_bcoo, stored, with_data
from .._types import Mask, Params, Tree, TreeDef, Updates
from .batching import evaluate_with_batched_lookups
from .lookups_first import may_move, with_lookups_first
from .ordering import order_reads_before_writes
from .sparsity import rules  # noqa: F401  Importing the rules registers them.
from .sparsity.interpreter import evaluate_gradient
from .sparsity.uses import Uses, uses_of
from .sparsity.values import LARGE, Dense, ScatterSum, Sparsity, Value, is_zero, to_entries


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Mask = None,
) -> Callable[..., tuple[Any, Any]]:
    """Works like `jax.value_and_grad`, but gives `SparseRows` for leaves that are only looked up.

    No table-sized gradient is built for such a leaf. Lookups keep JAX's meaning, so `table[-1]` is the
    last row. The form of a leaf's gradient depends on how `fun` uses the leaf:

    * Only looked up: a `SparseRows`.
    * Looked up but given no gradient, as under `stop_gradient`: an empty `SparseRows`.
    * Looked up and also used whole: dense, with a warning.
    * Unused, only used whole, or read only by static slices: dense.
    * Looked up after a product, a reduction along each row or a write, as in `(table @ w)[ids]`: dense,
      but a `SparseRows` at the cost of the batch under `sparse=True`.
    * A `BCOO` leaf: a `BCOO` with the same indices.

    Args:
        fun: A function that `jax.jit` can trace, with a scalar result.
        argnums: The position or positions of the arguments to differentiate.
        has_aux: Whether `fun` returns `(loss, aux)`.
        sparse: Overrides the form of each leaf's gradient. It is a tree of booleans like the
            differentiated arguments, a prefix of such a tree, or a function of those arguments that
            returns one. `False` keeps a gradient dense. `True` makes it sparse, and raises `ValueError`
            if the leaf is used whole. `None` chooses automatically.

    Returns:
        A function with the arguments of `fun` that returns `(loss, grads)`, or `((loss, aux), grads)`
        with `has_aux`.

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
    """Works like `jax.grad`, but gives `SparseRows` for leaves that are only looked up.

    `value_and_grad` describes which leaves get which form of gradient.

    Args:
        fun: A function that `jax.jit` can trace, with a scalar result.
        argnums: The position or positions of the arguments to differentiate.
        has_aux: Whether `fun` returns `(loss, aux)`.
        sparse: Overrides the form of each leaf's gradient. It is a tree of booleans like the
            differentiated arguments, a prefix of such a tree, or a function of those arguments that
            returns one. `False` keeps a gradient dense. `True` makes it sparse, and raises `ValueError`
            if the leaf is used whole. `None` chooses automatically.

    Returns:
        A function with the arguments of `fun` that returns `grads`, or `(grads, aux)` with `has_aux`.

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
    """Builds the function that `grad` or, if `with_value` is set, `value_and_grad` returns."""
    if not callable(fun):
        raise TypeError(
            f"fun is a {type(fun).__name__}, which cannot be called. Pass the loss function, not its "
            "result."
        )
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
    """Returns `(value, aux, grads)` of a loss that returns `(value, aux)`.

    The value is `None` unless `with_value` is set. `warned` holds the names of the leaves that have
    already had a warning, and is added to.
    """
    structure: TreeDef
    pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_bcoo)
    leaves, requests = [leaf for _, leaf in pairs], _sparse_requests(sparse, params)
    aux_leaves: list[Any] = []
    aux_structure: list[Any] = []

    def rebuilt(arrays: Sequence[Tree]) -> Params:
        return structure.unflatten(
            with_data(leaf, x) if isinstance(leaf, BCOO) else x
            for leaf, x in zip(leaves, arrays, strict=True)
        )

    def flat_loss(arrays: list[Array]) -> tuple[Array, list[Array]]:
        # Every argument of this trace looks materialized to `is_stored`. A copy, which XLA removes,
        # marks those that are not, so that no kernel forces a computed table into memory.
        arrays = [x if kept else jnp.copy(x) for x, kept in zip(arrays, materialized, strict=True)]
        result = loss(rebuilt(arrays))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"fun returned a {type(result).__name__} that is not a pair, but has_aux is True. "
                "Return (loss, aux), or leave has_aux out."
            )
        # Auxiliary output may hold things that are not arrays, so only traced ones go through JAX.
        aux_leaves[:], aux_structure[:] = (
            jax.tree.leaves(result[1]),
            [jax.tree.structure(result[1])],
        )
        return result[0], [x for x in aux_leaves if is_traced(x)]

    arrays = [stored(leaf) for leaf in leaves]
    materialized = list(map(is_stored, arrays))
    program = jax.make_jaxpr(jax.value_and_grad(flat_loss, has_aux=True))(arrays)
    first_grad = len(program.out_avals) - len(leaves)

    def compute(
        program: _jaxprs.Program, as_written: Sequence[_Form] | None
    ) -> tuple[list[Array | None], list[Array | Entries]] | None:
        results = evaluate_gradient(program, [Value(x, Dense()) for x in arrays], first_grad)
        uses = uses_of(program)
        forms = list(map(_form_of, (x.sparsity for x in results[first_grad:]), uses, arrays))
        defaults = as_written or forms
        for old, new, request in zip(defaults, forms, requests, strict=True):
            if (
                old.is_sparse
                and not new.is_sparse
                and (old.looked_up if request is None else request)
            ):
                return None  # The rewrite must not cost a leaf its sparse gradient.
        # `grad` drops the loss here. Otherwise the ordering below would keep its computation alive.
        outputs = [x.array if i or with_value else None for i, x in enumerate(results[:first_grad])]
        grads = [
            result.array
            if is_bcoo(leaf)
            else _gradient_form(path, result, use, form, request, warned)
            for (path, leaf), result, use, form, request in zip(
                pairs, results[first_grad:], uses, defaults, requests, strict=True
            )
        ]
        tables = {i: g for i, g in enumerate(grads) if isinstance(g, Entries)}
        if is_traced([arrays[i] for i in tables]):
            dense = [None if i in tables else g for i, g in enumerate(grads)]
            token, ((outputs, tables), grads) = order_reads_before_writes(
                (outputs, tables), dense, [x.ids for x in tables.values()]
            )
            for i, entries in tables.items():
                grads[i] = dataclasses.replace(entries, ids=jnp.where(token, -1, entries.ids))
        return outputs, grads

    run = functools.partial(_jaxprs.without_dead_code, evaluate=evaluate_with_batched_lookups)
    computed = None
    if rewritten := _rewritten(flat_loss, arrays, program, requests):
        computed = run(lambda: compute(*rewritten))
    (value, *traced), grads = computed or run(lambda: compute(program, None))
    # SparseRows are made afterwards: passing through a jaxpr would flatten them, and so sum them.
    grads = [
        SparseRows._from_entries(g, x.shape) if isinstance(g, Entries) else g
        for x, g in zip(arrays, grads, strict=True)
    ]
    aux = (traced.pop(0) if is_traced(x) else x for x in aux_leaves)
    return jax.tree.map(jnp.asarray, value), aux_structure[0].unflatten(aux), rebuilt(grads)


class _Form(NamedTuple):
    """Says whether a leaf is looked up and whether its gradient is sparse, or else what made it dense."""

    looked_up: bool
    is_sparse: bool
    cause: JaxprEqn | None


def _form_of(sparsity: Sparsity, uses: Uses, leaf: Array) -> _Form:
    return _Form(
        sparsity.looked_up or (is_zero(sparsity) and uses.looked_up),
        isinstance(sparsity, ScatterSum) and jnp.ndim(leaf) > 0,
        sparsity.cause if isinstance(sparsity, Dense) else None,
    )


def _rewritten(
    loss: Callable[[list[Array]], tuple[Array, list[Array]]],
    arrays: list[Array],
    program: ClosedJaxpr,
    requests: Sequence[bool | None],
) -> tuple[_jaxprs.Program, list[_Form]] | None:
    """Traces the gradient of a loss whose lookups have been moved ahead of the work on their tables.

    Args:
        loss: Returns the loss and the auxiliary arrays.
        arrays: The differentiated leaves.
        program: The jaxpr of `jax.value_and_grad` of the loss as written.
        requests: Each leaf's entry in the `sparse` argument.

    Returns:
        The new jaxpr, and the form of each leaf's gradient in `program`. `None` if nothing was moved.
    """
    first_grad = len(_jaxprs.opened(program).outvars) - len(arrays)
    if not may_move(program, first_grad, at_any_cost=any(requests)):
        return None

    def sparsities() -> list[Sparsity]:
        results = evaluate_gradient(program, [Value(x, Dense()) for x in arrays], first_grad)
        return [x.sparsity for x in results[first_grad:]]

    forms = list(map(_form_of, jax.eval_shape(sparsities), uses_of(program), arrays))
    required = [bool(x) and not form.is_sparse for x, form in zip(requests, forms, strict=True)]
    if not may_move(program, first_grad, at_any_cost=any(required)):
        return None
    try:
        as_written = jax.make_jaxpr(loss)(arrays)
    except Exception:  # The loss has run once, so it keeps state or needs to be differentiated.
        return None
    forward = with_lookups_first(as_written, required)
    if forward is None:
        return None

    def moved_loss(arrays: list[Array]) -> tuple[Array, list[Array]]:
        value, *aux = forward(arrays)
        return value, aux

    # A custom derivative that closes over a value of the loss works only while the loss runs. Later
    # JAX either refuses that value, or takes it for a constant that neither earlier trace has.
    try:
        moved = jax.make_jaxpr(jax.value_and_grad(moved_loss, has_aux=True))(arrays)
    except jax.errors.UnexpectedTracerError:
        return None
    known = set(map(id, (*program.consts, *as_written.consts)))
    return (
        None if any(is_traced(x) and id(x) not in known for x in moved.consts) else (moved, forms)
    )


def _gradient_form(
    path: jax.tree_util.KeyPath,
    result: Value,
    uses: Uses,
    as_written: _Form,
    request: bool | None,
    warned: set[str],
) -> Array | Entries:
    """Returns a leaf's gradient as dense or as `Entries`, and warns if its cost follows the table.

    Args:
        path: The leaf's path, for messages.
        result: The gradient and what is known of its sparsity.
        uses: What the forward pass does with the leaf.
        as_written: The gradient's form before any lookup was moved, which sets the default.
        request: The leaf's entry in the `sparse` argument.
        warned: The names of the leaves that have already had a warning.
    """
    array, sparsity = result.array, result.sparsity
    if request is False or (request is None and not as_written.looked_up):
        return array
    name = jax.tree_util.keystr(path) or "the argument"

    def warn_once(message: str) -> None:
        if name not in warned:
            warned.add(name)
            warnings.warn(message, stacklevel=2)

    if isinstance(sparsity, ScatterSum) and jnp.ndim(array):
        if not (request or as_written.is_sparse):
            warn_once(
                f"The gradient of {name} is dense, so its optimizer will step every row: it is "
                f"changed{_location(as_written.cause)} before rows are looked up. Pass sparse=True "
                "for this leaf to get a sparse gradient, or sparse=False to accept a dense one."
            )
            return array
        entries = to_entries(result.in_place or sparsity, array.shape, array.dtype)
        causes = [
            *(s.costly for s in sparsity.scatters),
            uses.costly if sparsity.scatters else None,
        ]
        if array.size >= LARGE and (cause := next(filter(None, causes), None)):
            warn_once(
                f"The gradient of {name} is sparse, but its cost follows the table's size: much of "
                f"the table is computed or selected{_location(cause)} before rows are looked up. "
                "Look rows up first, and only once: write f(table[ids]) in place of f(table)[ids], "
                "and table[a[b]] in place of table[a][b]."
            )
        return entries
    use = _location(sparsity.cause if isinstance(sparsity, Dense) else None)
    if request:
        raise ValueError(
            f"sparse is True for {name}, but that leaf is used whole{use}. Use only rows that are "
            "looked up, also in penalties, or pass sparse=False for this leaf."
        )
    warn_once(
        f"The gradient of {name} is dense, so its optimizer will step every row: it is looked "
        f"up, but also used whole{use}. Use only rows that are looked up, also in penalties, or "
        "pass sparse=False for this leaf to accept a dense gradient."
    )
    return array


def _location(cause: JaxprEqn | None) -> str:
    """Returns " at file:line (`primitive`)" for a message, or nothing if the cause is unknown."""
    return f" at {_jaxprs.source_line(cause)} (`{cause.primitive.name}`)" if cause else ""


def _sparse_requests(sparse: Mask, params: Params) -> list[bool | None]:
    """Expands the `sparse` argument to one entry for each leaf of `params`."""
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

"""Making stock optax transformations lazy."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .. import _backend
from .._rows import SparseRows, is_sparse
from .._rows.bcoo import stored
from . import restrict
from .exact_adamw import ExactAdamWState
from .mechanism import Last, Lazy
from .restrict import Touched
from .trees import Gradients, Tree, map_params, shape_of

# These look like momentum when traced, but a row that they hold back would wait for its next touch.
_DEFERRING = (
    optax.MultiStepsState,
    optax.ApplyEvery,
    optax.LookaheadState,
    optax.contrib.SAMState,
    optax.contrib.ScheduleFreeState,
)
_PASS_PARAMS = (
    "With a gradient of None, lift needs the parameters: tx.update(grads, state, params)."
)
# Lengths that no real axis is likely to have, by which a leaf's state is recognised.
_FIRST_MARK, _MARK_STRIDE = 1_000_003, 1_000_033


def lift(tx: optax.GradientTransformation) -> Lazy:
    """Makes a stock optax transformation lazy, keeping its state tree.

    The touched rows of a sparse leaf, and their state, get what `tx` would give them for the dense
    gradient. All other rows keep every bit. If that result would depend on untouched rows, as in
    `lamb`, or `tx` defers updates, as `MultiSteps` does, `update` raises with the reason when it is
    traced. A jaxsparse transformation comes back unchanged.

    >>> tx, table = jaxsparse.lift(optax.lion(0.5, weight_decay=0.0)), jnp.zeros(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(table), table)
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [0.0, -0.5]
    """
    if isinstance(tx, Lazy):
        return tx
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"lift takes a transformation, not a {type(tx).__name__}. Call the optimizer first, as "
            "in lift(optax.lion(1e-4))."
        )
    stock = optax.with_extra_args_support(tx)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        grads = Gradients(updates)
        try:
            with _backend.within(updates, state, params):
                return _update(stock, grads, state, params, extra)
        except ValueError as error:
            if params is None and any(grad is None for grad in grads.leaves):
                error.add_note(_PASS_PARAMS)
            raise

    def init(params: Tree) -> Any:
        params = map_params(_backend.widened, params)
        return _sharded_like(params, stock.init(params))

    return Lazy(init, update)


def chain(*txs: optax.GradientTransformation) -> Lazy:
    """`optax.chain` of the lifted members, so that stock transformations and ours mix freely.

    >>> tx, table = jaxsparse.chain(optax.clip(1.0), jaxsparse.sgd(0.5)), jnp.zeros(2)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(table))[0].to_dense().tolist()
    [0.0, -0.5]
    """
    if any(isinstance(tx, Last) for tx in txs[:-1]):
        raise ValueError(
            "exact_adamw must come last in a chain, since what follows it would not act on the steps "
            "that absent rows catch up. Put clipping before it, and any scaling in its learning rate."
        )
    return (Last if txs and isinstance(txs[-1], Last) else Lazy)(*optax.chain(*map(lift, txs)))


def _sharded_like(params: Tree, state: Any) -> Any:
    """Under jit, `zeros_like` does not tell XLA to shard its result like its operand."""
    tables = [
        (path, p)
        for path, p in jax.tree.leaves_with_path(params)
        if isinstance(p, jax.core.Tracer) and _backend.mesh_of(p)
    ]

    def placed(path: Any, leaf: Any) -> Any:
        for own, table in tables:
            if path[len(path) - len(own) :] == own and shape_of(leaf) == table.shape:
                return _backend.cut_like(table, leaf, table.ndim)
        return leaf

    return jax.tree.map_with_path(placed, state) if tables else state


def _update(
    tx: optax.GradientTransformationExtraArgs,
    grads: Gradients,
    state: Any,
    params: Tree,
    extra: dict[str, Any],
) -> tuple[Tree, Any]:
    for i, grad in enumerate(grads.leaves):
        if is_sparse(grad):
            _refuse_deferring(state, grads.name(i))
            break
    weights = None if params is None else grads.align(params, "parameter")
    grads.check_floats()
    for i, grad in enumerate(grads.leaves):
        if weights is not None and grad is not None:
            grads.check_shape(i, shape_of(weights[i]), "parameter")
    tables = {i: Touched(g, grads.name(i)) for i, g in enumerate(grads.leaves) if is_sparse(g)}

    # The transformation sees a dense problem, in which a missing gradient is zero.
    dense_params = None if weights is None else [map_params(lambda p: p, w) for w in weights]
    dense_grads = [
        _stand_in(g, dense_params and dense_params[i]) for i, g in enumerate(grads.leaves)
    ]
    structure: Any
    pairs, structure = jax.tree.flatten_with_path(state)
    old = [leaf for _, leaf in pairs]
    owners = _owners(tx, grads, dense_grads, pairs)

    def dense_update(dense_grads: list[Any], old: list[Any], dense_params: Any) -> Any:
        tree = None if dense_params is None else grads.unflatten(dense_params)
        updates, new = tx.update(
            grads.unflatten(dense_grads), structure.unflatten(old), tree, **extra
        )
        return grads.align(updates, "update"), new

    before = dense_grads, old, dense_params
    if tables:
        operands, (updates, new) = _on_touched_rows(dense_update, tables, owners, *before)
    else:
        operands = jax.tree.map(_backend.widened, before)
        updates, new = dense_update(*operands)

    # State is matched by path, since some transformations add to it in their first step.
    places = {path: j for j, (path, _) in enumerate(pairs)}

    def finished(path: Any, value: Any) -> Any:
        if (j := places.pop(path, None)) is None:
            return restrict.plain(value)
        owner = owners[j]
        if value is operands[1][j] or (owner is not None and grads.leaves[owner] is None):
            return old[j]
        if owner in tables:
            return _backend.write_rows(old[j], tables[owner].extract(value, old[j].shape))
        half = _backend.is_half(getattr(old[j], "dtype", None))
        return restrict.plain(value).astype(old[j].dtype) if half else restrict.plain(value)

    new = jax.tree.map_with_path(finished, new)
    if places:
        raise ValueError("The transformation dropped some of its state.")
    return grads.as_updates(
        map(_as_update, grads.leaves, map(tables.get, range(len(updates))), updates)
    ), new


def _as_update(grad: Any, table: Touched | None, value: Any) -> Any:
    if table:
        return SparseRows._from_entries(table.extract(value, table.shape), table.shape)
    return None if grad is None else restrict.plain(value)


def _on_touched_rows(
    dense_update: Any,
    tables: dict[int, Touched],
    owners: Sequence[int | None],
    grads: list[Any],
    old: list[Any],
    params: list[Any] | None,
) -> tuple[Any, Any]:
    """The operands of `dense_update` and its results, with tables cut down to their touched rows."""

    def traced(owner: int | None, value: Any) -> Any:
        if owner in tables:  # Its touched rows are on every device, however it is sharded.
            value = jax.ShapeDtypeStruct(value.shape, value.dtype)
        return jax.tree.map(_abstract, value)

    program, shapes = jax.make_jaxpr(dense_update, return_shape=True)(
        jax.tree.map(_abstract, grads),
        list(map(traced, owners, old)),
        params and [traced(i, value) for i, value in enumerate(params)],
    )

    def operand(owner: int | None, value: Any) -> Any:
        if owner in tables:
            return tables[owner].read(value)
        return jax.tree.map(_backend.widened, value)

    operands = (
        [tables[i].gradient() if i in tables else operand(None, g) for i, g in enumerate(grads)],
        list(map(operand, owners, old)),
        params and [operand(i, value) for i, value in enumerate(params)],
    )
    results = restrict.run(program, jax.tree.leaves(operands), list(tables.values()))
    return operands, jax.tree.unflatten(jax.tree.structure(shapes), results)


def _stand_in(grad: Any, param: Tree) -> Tree:
    if is_sparse(grad):
        return jax.ShapeDtypeStruct(grad.shape, grad.dtype)
    return jax.tree.map(jnp.zeros_like, param) if grad is None else grad


def _abstract(x: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, _backend.widen(x.dtype))
    return _backend.widened(x)


def _owners(
    tx: optax.GradientTransformation, grads: Gradients, dense_grads: list[Any], state: list[Any]
) -> list[int | None]:
    """For each (path, leaf) of the state, the sparse or missing gradient along whose rows it runs."""
    special = [i for i, g in enumerate(grads.leaves) if g is None or is_sparse(g)]
    if not special or not state:
        return [None] * len(state)
    marks = {_FIRST_MARK + _MARK_STRIDE * place: i for place, i in enumerate(special)}
    probes = jax.tree.map(_abstract, dense_grads)
    for mark, i in marks.items():
        probes[i] = jax.tree.map(functools.partial(_with_length, mark), probes[i])
    probed = dict(jax.tree.leaves_with_path(jax.eval_shape(tx.init, grads.unflatten(probes))))
    if missing := probed.keys() - {path for path, _ in state}:
        raise ValueError(
            f"The state lacks {jax.tree_util.keystr(missing.pop())}. Give gradients the tree that "
            "tx.init was given, and call tx.update(grads, state, params)."
        )

    def owner(path: Any, leaf: Any) -> int | None:
        shape = shape_of(probed.get(path))
        i = marks.get(shape[0]) if shape else None
        if i is None or not is_sparse(grad := grads.leaves[i]):
            return i
        grads.check_shape(i, shape_of(leaf), "state", (grad.shape[0], *shape[1:]))
        return i if leaf.shape[: grad._sparse_ndim] == grad.shape[: grad._sparse_ndim] else None

    return [owner(path, leaf) for path, leaf in state]


def _with_length(length: int, x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((length, *shape_of(x)[1:]), jnp.result_type(stored(x)))


def _refuse_deferring(state: Any, table: str) -> None:
    for node in jax.tree.leaves(
        state, is_leaf=lambda node: isinstance(node, (*_DEFERRING, ExactAdamWState))
    ):
        if isinstance(node, ExactAdamWState):
            raise ValueError(
                "exact_adamw cannot be lifted from inside an optax wrapper, and needs no lifting. "
                "Use optax.chain here, with jaxsparse.lift around the stock members alone."
            )
        if isinstance(node, _DEFERRING):
            raise ValueError(
                f"This transformation cannot be made lazy: it defers updates ({type(node).__name__})"
                f", so rows of {table} would get theirs late or never. To accumulate, add the "
                "sparse gradients with + and step once. Otherwise give tables another optimizer "
                "with optax.partition, or pay for a dense step with grad.to_dense()."
            )

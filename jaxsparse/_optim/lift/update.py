"""The update of a stock transformation, on touched rows only.

The transformation is traced on the dense problem, with shapes in place of the tables. Its jaxpr is
then run by interpreter.py on the touched rows of the gradient, the parameter and the state, and
the rows of state are written back. So it never meets a SparseRows, and needs no knowledge of them.

That requires knowing which arrays of the state belong to which table: see row_state.py.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ... import _backend
from ..._rows import SparseRows, is_sparse
from ..._types import Params, State, Tree, TreeDef, Updates
from ..core.pending import has_pending_steps
from ..core.row_state import probe_init
from ..core.trees import Gradients, map_params, shape_of
from . import interpreter
from .interpreter import Touched

# These look like momentum when traced, but a row that they hold back would wait for its next touch.
_DEFERRING = (
    optax.MultiStepsState,
    optax.ApplyEvery,
    optax.LookaheadState,
    optax.contrib.SAMState,
    optax.contrib.ScheduleFreeState,
)


def update_lazily(
    tx: optax.GradientTransformationExtraArgs,
    grads: Gradients,
    state: State,
    params: Params,
    extra: dict[str, object],
) -> tuple[Updates, State]:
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
    structure: TreeDef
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

    def finished(path: jax.tree_util.KeyPath, value: Any) -> Any:
        if (j := places.pop(path, None)) is None:
            return interpreter.plain(value)
        owner = owners[j]
        if value is operands[1][j] or (owner is not None and grads.leaves[owner] is None):
            return old[j]
        if owner in tables:
            return _backend.write_rows(old[j], tables[owner].extract(value, old[j].shape))
        half = _backend.is_half(getattr(old[j], "dtype", None))
        return interpreter.plain(value).astype(old[j].dtype) if half else interpreter.plain(value)

    new = jax.tree.map_with_path(finished, new)
    if places:
        raise ValueError("The transformation dropped some of its state.")
    own_tables = map(tables.get, range(len(updates)))
    return grads.as_updates(map(_as_update, grads.leaves, own_tables, operands[0], updates)), new


def _as_update(grad: Any, table: Touched | None, operand: Any, value: Any) -> Any:
    if table and value is operand and not _backend.is_half(grad.dtype):
        return grad
    if table:
        return SparseRows._from_entries(table.extract(value, table.shape), table.shape)
    return None if grad is None else interpreter.plain(value)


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
    results = interpreter.run(program, jax.tree.leaves(operands), list(tables.values()))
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
    leaves = jax.tree.map(_abstract, dense_grads)
    probe = probe_init(tx, grads.unflatten, leaves, special, [shape_of(x) for _, x in state])
    if missing := probe.shapes.keys() - {path for path, _ in state}:
        raise ValueError(
            f"The state lacks {jax.tree_util.keystr(missing.pop())}. Give gradients the tree that "
            "tx.init was given, and call tx.update(grads, state, params)."
        )

    def owner(path: jax.tree_util.KeyPath, leaf: Any) -> int | None:
        i = probe.table_of(path)
        if i is None or not is_sparse(grad := grads.leaves[i]):
            return i
        grads.check_shape(i, shape_of(leaf), "state", (grad.shape[0], *probe.shapes[path][1:]))
        return i if leaf.shape[: grad._sparse_ndim] == grad.shape[: grad._sparse_ndim] else None

    return [owner(path, leaf) for path, leaf in state]


def _refuse_deferring(state: State, table: str) -> None:
    def is_suspect(node: object) -> bool:
        return isinstance(node, _DEFERRING) or has_pending_steps(node)

    for node in jax.tree.leaves(state, is_leaf=is_suspect):
        if has_pending_steps(node):
            raise ValueError(
                f"{node.optimizer_name} cannot be lifted from inside an optax wrapper, and needs no "
                "lifting. Use optax.chain here, with jaxsparse.lift around the stock members alone."
            )
        if isinstance(node, _DEFERRING):
            raise ValueError(
                f"This transformation cannot be made lazy: it defers updates ({type(node).__name__})"
                f", so rows of {table} would get theirs late or never. To accumulate, add the "
                "sparse gradients with + and step once. Otherwise give tables another optimizer "
                "with optax.partition, or pay for a dense step with grad.to_dense()."
            )

"""Runs the update of a stock optax transformation on the touched rows alone.

1. Find which state arrays belong to which table, with the probe of core/row_state.py.
2. Trace `tx.update` on the dense problem, with abstract shapes in place of the tables.
3. Gather the touched rows of each table's gradient, parameter and state, and let interpreter.py
   evaluate the jaxpr on those rows.
4. Write the new rows of state back, and return the rows of each update as a `SparseRows`.

The transformation never sees a `SparseRows`, so it needs no support for them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ... import _backend
from ..._rows import SparseRows, is_sparse
from ..._rows.bcoo import stored
from ..._types import Params, State, Tree, TreeDef, Updates
from ..core.pending import has_pending_steps
from ..core.row_state import probe_init
from ..core.trees import Gradients, map_params, shape_of
from . import interpreter
from .interpreter import Touched

# The states of transformations that hold an update back until a later step. Their jaxprs look like
# momentum, so the interpreter would accept them. But a row would get its deferred update only if that
# later step happened to touch it, so they are refused by type.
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
    """Runs `tx.update` on the whole of each dense gradient and the touched rows of each sparse one.

    Args:
        tx: A stock optax transformation.
        grads: The gradients.
        state: The state of `tx`.
        params: The parameters, or `None`.
        extra: Keyword arguments for `tx.update`.

    Returns:
        The updates and the new state. A parameter whose gradient is `None` gets no update, and
        keeps its state.

    Raises:
        ValueError: If `tx` cannot be made lazy, or the arguments do not match each other.
    """
    for i, grad in enumerate(grads.leaves):
        if is_sparse(grad):
            _refuse_deferring(state, grads.name(i))
            break
    weights = None if params is None else grads.align(params, "parameter")
    grads.check_floats()
    for i, grad in enumerate(grads.leaves):
        if weights is not None and grad is not None:
            grads.check_shape(i, shape_of(weights[i]), "parameter")
            _backend.refuse_narrow(jnp.result_type(stored(weights[i])))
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
        """Returns the new state array at `path`, given what the dense update computed for it."""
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
    touched = map(tables.get, range(len(updates)))
    return grads.as_updates(map(_as_update, grads.leaves, touched, operands[0], updates)), new


def _as_update(grad: Any, table: Touched | None, operand: Any, value: Any) -> Any:
    """Converts `value`, one result of the dense update, to the same kind of leaf as `grad`.

    `operand` is the form in which `grad` went in. If the transformation passed it through, `grad`
    itself is returned, unless it has to be widened from half precision.
    """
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
    """Traces `dense_update` on whole tables, and evaluates it on their touched rows.

    Args:
        dense_update: A function of `(grads, old, params)`.
        tables: The touched rows of each sparse gradient, by position in `grads`.
        owners: For each array in `old`, the position of the table that it belongs to, or `None`.
        grads: The dense gradients, with abstract shapes in place of sparse ones.
        old: The leaves of the state.
        params: The parameter for each gradient, or `None`.

    Returns:
        The operands as the interpreter got them, and the results. In both, a table-sized array is a
        `GatheredRows`.
    """

    def traced(owner: int | None, value: Any) -> Any:
        if owner in tables:  # Drop the sharding, since the gathered rows are on every device.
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
    """Returns the dense gradient to trace with: a shape for a sparse one, and zeros for `None`."""
    if is_sparse(grad):
        return jax.ShapeDtypeStruct(grad.shape, grad.dtype)
    return jax.tree.map(jnp.zeros_like, param) if grad is None else grad


def _abstract(x: Any) -> Any:
    """Widens an array or an abstract shape from half precision to the compute dtype."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, _backend.widen(x.dtype))
    return _backend.widened(x)


def _owners(
    tx: optax.GradientTransformation, grads: Gradients, dense_grads: list[Any], state: list[Any]
) -> list[int | None]:
    """Finds the table that each state array belongs to.

    Args:
        tx: The transformation.
        grads: The gradients.
        dense_grads: The stand-ins for the gradients, which serve as parameters for `tx.init`.
        state: The `(path, leaf)` pairs of the state.

    Returns:
        For each pair, the position of the sparse or missing gradient along whose rows the leaf
        runs, or `None`.
    """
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


def accumulates(state: State) -> bool:
    """Returns whether `state` holds that of a `jaxsparse.MultiSteps`, a module that imports this one."""

    def has_buffer(node: object) -> bool:
        return hasattr(type(node), "acc_ids")

    return any(map(has_buffer, jax.tree.leaves(state, is_leaf=has_buffer)))


def _refuse_deferring(state: State, table: str) -> None:
    """Raises if `state` holds updates or steps back for later. `table` names a table for the error."""

    def is_suspect(node: object) -> bool:
        return isinstance(node, _DEFERRING) or has_pending_steps(node)

    if accumulates(state):
        raise ValueError(
            "jaxsparse.MultiSteps cannot be lifted from inside an optax wrapper, and needs no lifting. "
            "Put MultiSteps outermost, or use the wrapper without jaxsparse.lift, chain or freeze_rows."
        )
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

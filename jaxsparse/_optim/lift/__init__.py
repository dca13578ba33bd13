"""Makes stock optax transformations lazy, so that they step only the rows that a gradient touches.

This module has `lift` and `chain`. update.py explains the method.
"""

import warnings
from typing import Any

import jax
import optax

from ... import _backend, _jaxprs
from ..._rows import is_sparse
from ..._rows.bcoo import is_bcoo
from ..._types import Params, State, Updates
from ..core.must_be_last import object_to_follower
from ..core.pending import states_with_pending_steps
from ..core.rounding import asks_for_rounding
from ..core.transform import SparseTransformation, with_checks
from ..core.trees import Gradients, is_leaf, map_params, shape_of
from ..if_finite import replace_if_finite
from .update import accumulates, update_lazily

_PASS_PARAMS = (
    "With a gradient of None, lift needs the parameters: tx.update(grads, state, params)."
)
# Nothing shows whether a stock transformation returns final updates, or gradients for a later one.
_CANNOT_ROUND = (
    "A lifted transformation passes key on to optax, and does not round half-precision weights "
    "stochastically. End the chain with jaxsparse's learning rate, as in "
    "jaxsparse.chain(optax.scale_by_lion(), jaxsparse.scale_by_learning_rate(1e-4)), or pass the key "
    "to jaxsparse.apply_gradients."
)


def lift(tx: optax.GradientTransformation) -> SparseTransformation:
    """Makes a stock optax transformation lazy, keeping the structure of its state.

    For a sparse gradient, the touched rows and their state get what `tx` would give them for the
    equivalent dense gradient. All other rows and their state stay bit for bit the same.

    Some transformations cannot be lazy: those whose result depends on untouched rows, such as
    `optax.lamb`, and those that defer updates, such as `optax.MultiSteps`. For these, `update`
    raises an error with the reason when it is traced.

    `optax.apply_if_finite` is replaced by a faster equivalent, and what it wraps is lifted only if
    it needs to be.

    Args:
        tx: Any optax transformation.

    Returns:
        A transformation that accepts `SparseRows` gradients. If `tx` comes from jaxsparse, this is
        `tx` itself.

    >>> tx, table = jaxsparse.lift(optax.lion(0.5, weight_decay=0.0)), jnp.zeros(2)
    >>> updates, _ = tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(table), table)
    >>> jaxsparse.apply_updates(table, updates).tolist()
    [0.0, -0.5]
    """
    return _lift(tx, is_last=True)


def _lift(tx: optax.GradientTransformation, is_last: bool) -> SparseTransformation:
    """Implements `lift`. `is_last` is false if a later member of a chain is known to follow `tx`."""
    tx = replace_if_finite(tx, lambda inner: lift_if_needed(inner, is_last))
    if isinstance(tx, SparseTransformation):
        return tx
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"lift takes a transformation, not a {type(tx).__name__}. Call the optimizer first, as "
            "in lift(optax.lion(1e-4))."
        )
    stock = optax.with_extra_args_support(tx)

    def update(
        updates: Updates, state: State, params: Params = None, **extra: object
    ) -> tuple[Updates, State]:
        if is_last and asks_for_rounding(params, extra.get("key")):
            warnings.warn(_CANNOT_ROUND, stacklevel=1)
        grads = Gradients(updates)
        try:
            return update_lazily(stock, grads, state, params, extra)
        except ValueError as error:
            if params is None and any(grad is None for grad in grads.leaves):
                error.add_note(_PASS_PARAMS)
            raise

    def init(params: Params) -> State:
        params = map_params(_backend.widened, params)
        return _sharded_like(params, stock.init(params))

    return with_checks(init, update)


def chain(*txs: optax.GradientTransformation) -> SparseTransformation:
    """Chains transformations like `optax.chain`, lifting each stock optax member.

    An optax wrapper around a jaxsparse optimizer, such as
    `optax.inject_hyperparams(jaxsparse.adam)`, already accepts sparse gradients. It is not lifted,
    so the optimizer keeps its C++ kernel.

    Args:
        *txs: The transformations, from optax or jaxsparse, in the order in which they apply.

    Returns:
        A transformation whose state is a tuple of the members' states.

    >>> tx, table = jaxsparse.chain(optax.clip(1.0), jaxsparse.sgd(0.5)), jnp.zeros(2)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(table))[0].to_dense().tolist()
    [0.0, -0.5]
    """
    members = [lift_if_needed(tx, is_last=i == len(txs) - 1) for i, tx in enumerate(txs)]
    final = [member.must_be_last for member in members]
    for name in final[:-1]:
        object_to_follower(name)
    chained = SparseTransformation(*optax.chain(*members))
    chained.must_be_last = final[-1] if final else None
    return chained


def lift_if_needed(tx: optax.GradientTransformation, is_last: bool = True) -> SparseTransformation:
    """Lifts a transformation, but bypasses the lifting for gradients that it handles unaided.

    Args:
        tx: Any optax transformation.
        is_last: Whether `tx` ends its chain. If it does not, it must not contain `exact_adamw`.

    Returns:
        A transformation that accepts `SparseRows` gradients. It chooses between `tx` and `lift(tx)`
        each time that `update` is traced.
    """
    tx = replace_if_finite(tx, lambda inner: lift_if_needed(inner, is_last))
    lifted = _lift(tx, is_last)
    if lifted is tx:
        return lifted
    stock = optax.with_extra_args_support(tx)

    def update(
        updates: Updates, state: State, params: Params = None, **extra: object
    ) -> tuple[Updates, State]:
        if not _works_as_it_is(stock, updates, state, params, extra):
            return lifted.update(updates, state, params, **extra)
        if not is_last:
            for node in states_with_pending_steps(state):
                object_to_follower(node.optimizer_name)
        return stock.update(updates, state, params, **extra)

    return SparseTransformation(lifted.init, update)


def _works_as_it_is(
    tx: optax.GradientTransformationExtraArgs,
    grads: Updates,
    state: State,
    params: Params,
    extra: dict[str, object],
) -> bool:
    """Returns whether `tx` accepts these sparse gradients and returns sparse updates for their rows.

    The test is to trace `tx.update`. That is reliable, because stock code either handles a
    `SparseRows` correctly or raises. It would silently mishandle BCOO, `None` and half precision,
    however, so gradients with any of those are always left to `lift`.
    """
    leaves = jax.tree.leaves(grads, is_leaf=is_leaf)
    tables = [i for i, leaf in enumerate(leaves) if is_sparse(leaf)]
    halves = (_backend.is_half(getattr(x, "dtype", None)) for x in jax.tree.leaves((grads, params)))
    if not tables or any(x is None or is_bcoo(x) for x in leaves) or any(halves):
        return False

    def rows_updated(grads: Updates) -> list[jax.Array]:
        updates, new_state = tx.update(grads, state, params, **extra)
        if _count_sparse(new_state) > _count_sparse(state):
            # `optax.zero_nans` maps over the gradient's leaves to make its state.
            raise TypeError("The state has taken on the tree of a SparseRows. Use jaxsparse.lift.")
        results = jax.tree.leaves(updates, is_leaf=is_leaf)
        return [results[i]._leaves[0] for i in tables]

    try:
        program = _jaxprs.opened(jax.make_jaxpr(rows_updated)(grads))
    except (TypeError, ValueError, NotImplementedError, AttributeError, IndexError):
        if accumulates(state):  # Lifting would be refused, which would hide the cause.
            raise
        return False  # If the caller's arguments are at fault, the lifted update raises too.

    def follows_gradient(rows: _jaxprs.Atom) -> bool:
        """Returns whether `rows` depends on the gradient. `set_to_zero`'s updates touch no row."""
        read = [rows, *(x for eqn in _jaxprs.ancestors(program, [rows]) for x in eqn.invars)]
        return not set(map(id, program.invars)).isdisjoint(map(id, read))

    return all(map(follows_gradient, program.outvars))


def _count_sparse(state: State) -> int:
    return sum(map(is_sparse, jax.tree.leaves(state, is_leaf=is_sparse)))


def _sharded_like(params: Params, state: State) -> State:
    """Shards each state array like the parameter whose shape and trailing path it shares.

    Stock optax makes its state with `zeros_like`, which under jit does not tell XLA to shard the
    result like the operand.
    """
    tables = [
        (path, p)
        for path, p in jax.tree.leaves_with_path(params)
        if isinstance(p, jax.core.Tracer) and _backend.mesh_of(p)
    ]

    def placed(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        for suffix, table in tables:
            if path[len(path) - len(suffix) :] == suffix and shape_of(leaf) == table.shape:
                return _backend.shard_like(table, leaf, table.ndim)
        return leaf

    return jax.tree.map_with_path(placed, state) if tables else state

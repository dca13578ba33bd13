"""Turns a rule into an optax transformation.

The transformation runs the rule on the whole of a leaf whose gradient is dense, and on the touched
rows of a leaf whose gradient is sparse.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ... import _backend
from ..._backend import Job, Rule, Slot, Step
from ..._compat import is_traced
from ..._rows import SparseRows, is_sparse
from ..._rows.bcoo import stored
from ..._rows.finite import is_in_branch
from ..._types import Hyper, Params, State, Tree, Updates
from .must_be_last import Final, check_unchanged, mark
from .rounding import asks_for_rounding, round_ahead
from .trees import BCOO_FOR_DENSE, Gradients, holds_bcoo, map_params, shape_of


class SparseTransformation(optax.GradientTransformationExtraArgs):
    """Marks a transformation that understands SparseRows, so that `lift` leaves it unwrapped."""

    # Names the transformation's last optimizer, if nothing may change that optimizer's updates.
    must_be_last: Final | None = None


def sparse_transformation(
    init: Callable[[Params], State],
    update: Callable[[Updates, State, Params], tuple[Updates, State]],
    *,
    must_be_last: Final | None = None,
    applies_rate: bool = False,
) -> SparseTransformation:
    """Builds a transformation as `with_checks` does, from an `update` without extra arguments.

    If it applies the learning rate or must be last, its updates are what is added to the parameters.
    Only then does the extra argument `key` round them, since rounding would ruin a gradient.
    """

    def update_and_round(
        updates: Updates, state: State, params: Params, key: Any = None, **_: object
    ) -> tuple[Updates, State]:
        updates, state = update(updates, state, params)
        if (applies_rate or must_be_last) and asks_for_rounding(params, key):
            updates = round_ahead(updates, params, key)
            mark(updates, "key")
        return updates, state

    return with_checks(init, update_and_round, must_be_last)


def with_checks(
    init: Callable[[Params], State],
    update: Callable[..., tuple[Updates, State]],
    must_be_last: Final | None = None,
) -> SparseTransformation:
    """Builds a transformation that runs on its arguments' mesh and refuses updates it would misread.

    Args:
        init: Makes the state from the parameters.
        update: Takes the updates, the state, the parameters and any extra keyword arguments.
        must_be_last: Names the optimizer, if no later transformation may change its updates.

    Returns:
        The transformation.
    """
    # A BCOO gradient belongs to a BCOO parameter. If `update` gets no parameters and the state has no
    # arrays, the only sign that the parameter is dense is that `init` has seen no BCOO.
    met_bcoo: set[bool] = set()

    def checked_init(params: Params) -> State:
        if jax.tree.leaves(params):
            met_bcoo.add(holds_bcoo(params))
        _backend.move_to_huge_pages(params)
        return init(params)

    def checked_update(
        updates: Updates, state: State, params: Params = None, **extra: object
    ) -> tuple[Updates, State]:
        if params is None and met_bcoo == {False} and holds_bcoo(updates):
            raise TypeError(
                f"A gradient is a BCOO, but tx.init was given none. {BCOO_FOR_DENSE} If its parameter "
                "is a BCOO after all, call tx.update(grads, state, params)."
            )
        with _backend.use_mesh_of(updates, state, params):
            results, state = update(updates, state, params, **extra)
        check_unchanged(updates, results)
        if is_in_branch("do_update"):
            _note_updates(updates, results)
        if must_be_last:
            mark(results, must_be_last)
        return results, state

    transformation = SparseTransformation(checked_init, checked_update)
    transformation.must_be_last = must_be_last
    return transformation


def _note_updates(grads: Updates, updates: Updates) -> None:
    """Tells each sparse gradient what has become of it, for the reason given in `_rows/finite.py`."""
    trees = (jax.tree.leaves(tree, is_leaf=is_sparse) for tree in (grads, updates))
    for grad, update in zip(*(filter(is_sparse, leaves) for leaves in trees), strict=False):
        grad._note_update(update)


class Epilogue(NamedTuple):
    """Holds the weight decay and scaling that follow a rule, and run in the same pass as the rule."""

    scale: ArrayLike | None = None
    decay: ArrayLike | None = None
    decay_mask: Tree = None  # Booleans in a tree like the parameters. None means everywhere.


class Preconditioner(NamedTuple):
    """Holds an optimizer's first stage, which optax calls `scale_by_*`. It also takes an epilogue."""

    init: Callable[[Params], State]
    update: Callable[[Updates, State, Params, Epilogue], tuple[Updates, State]]


def precondition(
    rule: Rule,
    state_type: type[tuple],
    hyper: Hyper | Callable[[Array], Hyper],
    *,
    init: Mapping[str, ArrayLike] | None = None,
    dtypes: Mapping[str, DTypeLike | None] | None = None,
) -> Preconditioner:
    """Builds the stage that runs a rule, and that makes and keeps the state which the rule declares.

    Args:
        rule: The rule.
        state_type: A NamedTuple with a field for each of the rule's state arrays. If it also has a
            field `count`, that counts the past steps.
        hyper: The rule's hyperparameters, or a function of `count` that gives them.
        init: The initial values that the user chose, by the name of the state array.
        dtypes: The dtypes that the user chose, likewise. None stands for the default.

    Returns:
        The stage.
    """
    for name, dtype in (dtypes or {}).items():
        if dtype is not None and not _backend.is_supported(dtype):
            raise TypeError(
                f"The state {name} cannot be kept in {jnp.dtype(dtype)}. Choose {_backend.FLOATS}."
            )
    slots = [
        slot._replace(
            init=(init or {}).get(slot.name, slot.init),
            dtype=(dtypes or {}).get(slot.name, slot.dtype),
        )
        for slot in rule.slots
    ]
    counts = "count" in getattr(state_type, "_fields", ())

    def make_state(params: Params) -> State:
        count = {"count": jnp.zeros((), jnp.int32)} if counts else {}
        return state_type(**count, **{slot.name: fresh_state(slot, params) for slot in slots})

    def update(
        updates: Updates, state: State, params: Params, epilogue: Epilogue
    ) -> tuple[Updates, State]:
        step = Step(rule, hyper(state.count) if callable(hyper) else hyper)
        trees = [_as_declared(slot, getattr(state, slot.name)) for slot in slots]
        updates, trees = step_tree(step, updates, params, trees, epilogue)
        count = {"count": optax.safe_increment(state.count)} if counts else {}
        fields = {slot.name: tree for slot, tree in zip(slots, trees, strict=True)}
        return updates, state_type(**count, **fields)

    return Preconditioner(make_state, update)


def step_tree(
    step: Step, updates: Updates, params: Params, state: Sequence[Tree], epilogue: Epilogue
) -> tuple[Updates, list[Tree]]:
    """Runs one step on every leaf of a tree, with one back-end call for all the sparse leaves.

    Args:
        step: The rule and its hyperparameters.
        updates: The gradients.
        params: The parameters, or None if the caller did not pass them.
        state: For each of the rule's state arrays, a tree like the parameters.
        epilogue: The weight decay and scaling that follow the rule.

    Returns:
        The updates, and the new trees of state.
    """
    grads = Gradients(updates)
    if is_traced(updates):  # An eager step would compile again for each new value.
        step = step.noting_constants()
    tables = [grads.align(tree, "state") for tree in state]
    weights = None if params is None else grads.align(params, "parameter")
    decays = None if epilogue.decay_mask is None else grads.align(epilogue.decay_mask, "mask")
    grads.check_floats()
    results: list[Array | SparseRows | None] = [None] * len(grads.leaves)
    new_state: dict[int, tuple[Array, ...]] = {}
    jobs: dict[int, Job] = {}
    for i, grad in enumerate(grads.leaves):
        if grad is None:
            continue
        decay = epilogue.decay if decays is None or decays[i] else None
        leaf_step = dataclasses.replace(step, scale=epilogue.scale, decay=decay)
        if weights is not None:
            grads.check_shape(i, shape_of(weights[i]), "parameter")
            _backend.refuse_narrow(jnp.result_type(stored(weights[i])))
        elif leaf_step.reads_param:
            raise ValueError(
                "This optimizer reads the parameters: tx.update(grads, state, params)."
            )
        leaf_state = tuple(table[i] for table in tables)
        for slot, table in zip(step.rule.slots, leaf_state, strict=True):
            grads.check_shape(i, shape_of(table), "state", slot.shape_for(shape_of(grad)))
        param = stored(weights[i]) if weights is not None and leaf_step.reads_param else None
        if is_sparse(grad):
            # State that is kept for a row must see the whole row, even if single entries are listed.
            whole_rows = step.rule.needs_whole_rows and grad._sparse_ndim == grad.ndim > 1
            entries = grad._cheapest_entries(grad.ndim - 1 if whole_rows else None)
            jobs[i] = Job(entries, leaf_step, param, leaf_state)
        else:
            results[i], new_state[i] = leaf_step(grad, param, leaf_state)
    stepped = _backend.step_with_fused_results(
        list(jobs.values()), [None if weights is None else stored(weights[i]) for i in jobs]
    )
    for i, (result, fused) in zip(jobs, stepped, strict=True):
        results[i] = SparseRows._from_step(result.update, fused, shape_of(grads.leaves[i]))
        new_state[i] = result.state
    for i, leaf_state in new_state.items():
        for table, new in zip(tables, leaf_state, strict=True):
            table[i] = new
    return grads.as_updates(results), [grads.unflatten(table) for table in tables]


def fresh_state(slot: Slot, params: Params) -> Tree:
    """Returns a tree with one new state array for each parameter, sharded like that parameter."""

    def fresh(param: Array) -> Array:
        dtype = _backend.widen(jnp.result_type(param))
        if slot.per == "row" and jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.finfo(dtype).dtype  # Real, even for complex parameters.
        dtype = jax.dtypes.canonicalize_dtype(slot.dtype or dtype)
        record = (slot.width,) if slot.width else ()
        dims = len(slot.shape_for(jnp.shape(param))) - len(record)
        return _backend.full_like(param, slot.init, dtype, dims, record)

    return map_params(fresh, params)


def _as_declared(slot: Slot, tree: Tree) -> Tree:
    """Casts state to the dtype of `fresh_state`, since stock optax saves it in half precision too."""
    if slot.dtype is None:
        return jax.tree.map(_backend.widened, tree)
    dtype = jax.dtypes.canonicalize_dtype(slot.dtype)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)

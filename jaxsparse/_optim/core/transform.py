"""From a rule to a transformation: whole on a dense leaf, and on the touched rows of a sparse one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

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
from ..._types import Hyper, Params, State, Tree, Updates
from . import must_be_last as finality
from .must_be_last import Final
from .trees import BCOO_FOR_DENSE, Gradients, holds_bcoo, map_params, shape_of


class SparseTransformation(optax.GradientTransformationExtraArgs):
    """A transformation that understands SparseRows, which `lift` therefore leaves as it is."""

    # The optimizer that ends it, if that one's updates must be applied as they are.
    must_be_last: Final | None = None


def sparse_transformation(
    init: Callable[[Params], State],
    update: Callable[[Updates, State, Params], tuple[Updates, State]],
    *,
    must_be_last: Final | None = None,
) -> SparseTransformation:
    return with_checks(
        init, lambda updates, state, params, **_: update(updates, state, params), must_be_last
    )


def with_checks(
    init: Callable[[Params], State],
    update: Callable[..., tuple[Updates, State]],
    must_be_last: Final | None = None,
) -> SparseTransformation:
    """The transformation, run on its arguments' mesh, and refusing updates that it would misread."""
    # A BCOO gradient is for a BCOO parameter. Where `update` gets no parameters and the state has no
    # arrays, the only sign of a dense one is that `init` has met no other kind.
    met_bcoo: set[bool] = set()

    def checked_init(params: Params) -> State:
        if jax.tree.leaves(params):
            met_bcoo.add(holds_bcoo(params))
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
        finality.check_unchanged(updates, results)
        if must_be_last:
            finality.mark(results, must_be_last)
        return results, state

    transformation = SparseTransformation(checked_init, checked_update)
    transformation.must_be_last = must_be_last
    return transformation


class Epilogue(NamedTuple):
    """The later members of an optimizer's chain, which run in the same pass as its rule."""

    scale: ArrayLike | None = None
    decay: ArrayLike | None = None
    decay_mask: Tree = None  # Booleans in a tree like the parameters. None means everywhere.


class Preconditioner(NamedTuple):
    """The stateful start of an optimizer: optax's `scale_by_*` stage, with room for an epilogue."""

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
    """The stage that runs a rule, and makes and keeps the state that the rule declares.

    Args:
        rule: The rule.
        state_type: A NamedTuple with a field for each slot, and optionally `count`, of past steps.
        hyper: The rule's hyperparameters, or a function of `count` that gives them.
        init: For some slots, the first value that the user chose.
        dtypes: For some slots, the dtype that the user chose, or None.
    """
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
    """The updates, and each slot's tree, after one step. All sparse leaves share one call."""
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
    stepped = _backend.step_and_offer(
        list(jobs.values()), [None if weights is None else stored(weights[i]) for i in jobs]
    )
    for (i, job), (result, offer) in zip(jobs.items(), stepped, strict=True):
        results[i] = SparseRows._from_step(job, result, offer, shape_of(grads.leaves[i]))
        new_state[i] = result.state
    for i, leaf_state in new_state.items():
        for table, new in zip(tables, leaf_state, strict=True):
            table[i] = new
    return grads.as_updates(results), [grads.unflatten(table) for table in tables]


def fresh_state(slot: Slot, params: Params) -> Tree:
    """The slot's array for each parameter, sharded like it."""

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
    """State in the type that `fresh_state` gives. Stock optax saves half-precision state as it is."""
    if slot.dtype is None:
        return jax.tree.map(_backend.widened, tree)
    dtype = jax.dtypes.canonicalize_dtype(slot.dtype)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)

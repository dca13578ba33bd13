"""Accumulating gradients over micro-batches."""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from .._backend import Entries, widen
from .._masks import tree_for
from .._rows import SparseRows, is_sparse
from .._rows.bcoo import is_bcoo, stored
from .._types import Params, State, Tree, Updates
from .core.transform import SparseTransformation, with_checks
from .core.trees import Gradients, shape_of
from .lift import lift_if_needed


class MultiStepsState(NamedTuple):
    """optax's first three fields, and the micro-batches so far.

    At a table, `acc_ids` is `[k, slots]` and `acc_grads` has a row for each of those. Elsewhere
    `acc_grads` is the sum, and `acc_ids` is an unused scalar, since orbax saves no empty array.
    """

    mini_step: Array
    gradient_step: Array
    inner_opt_state: State
    acc_ids: Tree
    acc_grads: Tree


@jax.tree_util.register_static  # As a tuple, it would be rebuilt from its two functions.
class MultiSteps(SparseTransformation):
    """`optax.MultiSteps` for a fixed k: one lazy step on the rows of k micro-batches.

    The other k − 1 updates touch no row, and are zero for dense leaves. Time and memory follow the
    micro-batches, not the tables. A gradient of `None` counts as zero.

    Args:
        opt: The transformation that takes the step. A stock one is lifted.
        every_k_schedule: k, a number.
        slots: A tree like the parameters, or a function of them that gives one. At a table, the most
            ids that one micro-batch looks up, and `None` elsewhere. More are refused when traced.
        use_grad_mean: Whether the step is on the mean of the gradients, or on their sum.

    >>> tx, table = jaxsparse.MultiSteps(jaxsparse.sgd(1.0), 2, slots=1), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 2):
    ...     grad = jaxsparse.SparseRows([row], [4.0], (3,))
    ...     table, state = jaxsparse.apply_gradients(tx, grad, state, table)
    ...     print(table.tolist(), tx.has_updated(state))
    [0.0, 0.0, 0.0] False
    [-2.0, 0.0, -2.0] True
    """

    inner_opt: optax.GradientTransformation

    def __new__(
        cls,
        opt: optax.GradientTransformation,
        every_k_schedule: int,
        *,
        slots: Tree,
        use_grad_mean: bool = True,
    ) -> "MultiSteps":
        if callable(every_k_schedule) or operator.index(every_k_schedule) < 1:
            raise ValueError(
                f"every_k_schedule is {every_k_schedule!r}, but it sets the size of the state. "
                "Pass a whole number of at least 1."
            )
        inner = lift_if_needed(opt)
        steps = _Accumulator(inner, operator.index(every_k_schedule), slots, use_grad_mean)
        checked = with_checks(steps.init, steps.update, getattr(inner, "must_be_last", None))
        new = tuple.__new__(cls, checked)
        new.inner_opt, new.must_be_last = opt, checked.must_be_last
        return new

    def __deepcopy__(self, _: object) -> "MultiSteps":
        return self

    def has_updated(self, state: MultiStepsState) -> Array:
        """Whether the last update was a step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> optax.GradientTransformation:
        """Itself, for code that was written for optax's."""
        return self


class _Accumulator(NamedTuple):
    inner: optax.GradientTransformationExtraArgs
    k: int
    slots: Tree
    mean: bool

    def init(self, params: Params) -> MultiStepsState:
        slots = tree_for(self.slots, params)

        def ids(_: Array, size: int | None) -> Array:
            return jnp.full(() if size is None else (self.k, size), -1, jnp.int32)

        def grads(param: Array, size: int | None) -> Array:
            param = jnp.asarray(stored(param))
            row = param.shape[_sparse_ndim(param.shape) :]
            if size is None:
                return jnp.zeros_like(param, widen(param.dtype))
            return jnp.zeros((self.k, size, *row), widen(param.dtype))

        try:
            trees = [jax.tree.map(f, params, slots, is_leaf=is_bcoo) for f in (ids, grads)]
        except (ValueError, TypeError) as error:
            raise ValueError(
                "slots must be a tree like the parameters, with a number of ids at each table and None "
                f"elsewhere. {error}"
            ) from None
        return MultiStepsState(
            jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), self.inner.init(params), *trees
        )

    def update(
        self, updates: Updates, state: MultiStepsState, params: Params, **extra: object
    ) -> tuple[Updates, MultiStepsState]:
        grads = Gradients(updates)
        grads.check_floats()
        ids, values = grads.align(state.acc_ids, "state"), grads.align(state.acc_grads, "state")
        if params is None and any(x is None for x in grads.leaves):
            raise ValueError(
                "With a gradient of None, pass the parameters: tx.update(grads, state, params)."
            )
        shapes = list(
            map(shape_of, grads.leaves if params is None else grads.align(params, "parameter"))
        )
        present = [i for i, x in enumerate(ids) if hasattr(x, "shape")]
        for i in present:
            ids[i], values[i] = _added(grads, i, ids[i], values[i], state.mini_step)

        def step(inner: State) -> tuple[Updates, State]:
            totals: list[Array | SparseRows | None] = [None] * len(ids)
            for i in present:
                totals[i] = _total(ids[i], values[i] / (self.k if self.mean else 1), shapes[i])
            return self.inner.update(grads.as_updates(totals), inner, params, **extra)

        like = jax.eval_shape(step, state.inner_opt_state)

        def wait(inner: State) -> tuple[Updates, State]:
            # Zeros in place of a SparseRows' leaves are padding.
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like[0])
            return zeros, jax.tree.map(lambda x, new: jnp.asarray(x, new.dtype), inner, like[1])

        due = state.mini_step == self.k - 1
        results, inner = lax.cond(due, step, wait, state.inner_opt_state)
        for i in present:  # A table's slots are simply written over.
            values[i] = values[i] if ids[i].ndim == 2 else jnp.where(due, 0, values[i])
        done = jnp.where(due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return results, MultiStepsState(
            (state.mini_step + 1) % self.k,
            done,
            inner,
            grads.unflatten(ids),
            grads.unflatten(values),
        )


def without_pending(
    state: State, path: jax.tree_util.KeyPath, ids: Array, shape: tuple[int, ...], k: int
) -> State:
    """Any state, without the sparse gradients that it has gathered for some rows of one table.

    The table is at `path` and has `shape`. The ids count along its first k axes.
    """

    def kept(own: jax.tree_util.KeyPath, slots: Array) -> Array:
        if own != path or not slots.ndim or not ids.size:
            return slots
        rows = slots // math.prod(shape[k : _sparse_ndim(shape)])
        return jnp.where(jnp.isin(rows, ids, method="binary_search"), -1, slots)

    def cleared(node: State) -> State:
        if not isinstance(node, MultiStepsState):
            return node
        return node._replace(
            inner_opt_state=without_pending(node.inner_opt_state, path, ids, shape, k),
            acc_ids=jax.tree.map_with_path(kept, node.acc_ids),
        )

    return jax.tree.map(cleared, state, is_leaf=lambda node: isinstance(node, MultiStepsState))


def _sparse_ndim(shape: tuple[int, ...]) -> int:
    """The state is made before any gradient is seen, so a row is always a run of the last axis."""
    return max(len(shape) - 1, 1)


def _added(
    grads: Gradients, i: int, ids: Array, values: Array, place: Array
) -> tuple[Array, Array]:
    """One leaf's accumulators, with its gradient in them."""
    grad, is_table = grads.leaves[i], ids.ndim == 2
    if grad is None:
        return ids.at[place].set(-1) if is_table else ids, values
    if is_sparse(grad) != is_table:
        fix = "None" if is_table else "the most ids that one micro-batch looks up"
        raise ValueError(
            f"The gradient at {grads.name(i)} is {'dense' if is_table else 'sparse'}. "
            f"Set its entry in slots to {fix}."
        )
    if not is_table:
        grads.check_shape(i, values.shape, "state")
        return ids, values + jnp.asarray(grad, values.dtype)
    if grad._sparse_ndim > _sparse_ndim(grad.shape):
        raise ValueError(
            f"The gradient at {grads.name(i)} lists single entries, and MultiSteps keeps whole rows. "
            "Look up rows, or make the table a vector."
        )
    summed = grad._entries()
    # A sparse row of several axes is several runs of the last.
    runs = math.prod(grad.shape[grad._sparse_ndim : _sparse_ndim(grad.shape)])
    rows = summed.ids[:, None] * runs + jnp.arange(runs, dtype=jnp.int32)
    rows = jnp.where(summed.ids[:, None] < summed.table_rows, rows, -1).reshape(-1)
    if (spare := ids.shape[1] - len(rows)) < 0:
        raise ValueError(
            f"The gradient at {grads.name(i)} has {len(rows)} slots, but the state has {ids.shape[1]}. "
            f"Set its entry in slots to at least {len(rows)}."
        )
    new = summed.values.reshape(1, len(rows), *values.shape[2:]).astype(values.dtype)
    return (
        ids.at[place].set(jnp.pad(rows, (0, spare), constant_values=-1)),
        lax.dynamic_update_slice_in_dim(values, new, place, axis=0),
    )


def _total(ids: Array, values: Array, shape: tuple[int, ...]) -> Array | SparseRows:
    if ids.ndim < 2:
        return values
    rows, flat = (
        math.prod(shape[: _sparse_ndim(shape)]),
        values.reshape(ids.size, *values.shape[2:]),
    )
    return SparseRows._from_entries(Entries(ids.reshape(-1), flat, rows, summed=False), shape)

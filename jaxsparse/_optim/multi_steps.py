"""Accumulates gradients over micro-batches, without a table-sized accumulator.

A dense gradient is added to a running sum, as in optax. A sparse gradient is stored as a list of
entries, each an id and its row of values, in a buffer with room for k micro-batches. On every k-th
call the whole buffer becomes one sparse gradient for the inner optimizer.
"""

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
    """Holds the first three fields of `optax.MultiStepsState`, and the gradients accumulated so far.

    Attributes:
        mini_step: The number of micro-batches since the last step.
        gradient_step: The number of steps that the inner optimizer has taken.
        inner_opt_state: The inner optimizer's state.
        acc_ids: For a table, the ids of each micro-batch, of shape `[k, slots]` and padded with -1.
            For any other parameter, an unused scalar, because orbax cannot save an empty array.
        acc_grads: For a table, one row of values for each of `acc_ids`. For any other parameter,
            the sum of its gradients.
    """

    mini_step: Array
    gradient_step: Array
    inner_opt_state: State
    acc_ids: Tree
    acc_grads: Tree


# A transformation is a NamedTuple of two functions. JAX would try to rebuild this subclass from those
# two, which its constructor does not take, so it is registered as a pytree without leaves.
@jax.tree_util.register_static
class MultiSteps(SparseTransformation):
    """Accumulates k micro-batches, then takes one lazy step on all the rows that they touched.

    This is `optax.MultiSteps` for a fixed k. The other k − 1 updates touch no row of a table, and
    are zero for dense parameters. Time and memory depend on the size of the micro-batches and not
    of the tables. A gradient of `None` counts as zero.

    Args:
        opt: The transformation that takes the step. A stock optax transformation is passed through
            `lift`.
        every_k_schedule: k, which must be a number and not a schedule.
        slots: A tree like the parameters, or a function of the parameters that returns one. At a
            table it has the largest number of ids that one micro-batch looks up, and elsewhere it
            has `None`. A gradient with more ids raises an error when it is traced.
        use_grad_mean: Whether to step on the mean of the gradients rather than their sum.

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
        """Returns whether the last call of `update` stepped the inner optimizer."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> optax.GradientTransformation:
        """Returns this object, for code that was written for `optax.MultiSteps`."""
        return self


class _Accumulator(NamedTuple):
    """Holds the arguments of `MultiSteps`, and implements its `init` and `update`."""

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
        # A parameter that is `None` has no accumulator.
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
            # A SparseRows whose leaves are all zeros holds only padding, and so touches no row.
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like[0])
            return zeros, jax.tree.map(lambda x, new: jnp.asarray(x, new.dtype), inner, like[1])

        due = state.mini_step == self.k - 1
        results, inner = lax.cond(due, step, wait, state.inner_opt_state)
        for i in present:  # Only sums need clearing. Later micro-batches overwrite a table's ids.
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
    """Drops the sparse gradients that `MultiSteps` has accumulated for some rows of one table.

    Args:
        state: The state of any transformation. Every `MultiStepsState` in it is edited.
        path: The table's path in the parameters.
        ids: The flat ids of the rows, which count along the table's first `k` axes.
        shape: The table's shape.
        k: The number of leading axes that `ids` index.

    Returns:
        The state, in which the accumulated entries for those rows have become padding.
    """

    def kept(leaf_path: jax.tree_util.KeyPath, stored_ids: Array) -> Array:
        if leaf_path != path or not stored_ids.ndim or not ids.size:
            return stored_ids
        rows = stored_ids // math.prod(shape[k : _sparse_ndim(shape)])
        return jnp.where(jnp.isin(rows, ids, method="binary_search"), -1, stored_ids)

    def cleared(node: State) -> State:
        if not isinstance(node, MultiStepsState):
            return node
        return node._replace(
            inner_opt_state=without_pending(node.inner_opt_state, path, ids, shape, k),
            acc_ids=jax.tree.map_with_path(kept, node.acc_ids),
        )

    return jax.tree.map(cleared, state, is_leaf=lambda node: isinstance(node, MultiStepsState))


def _sparse_ndim(shape: tuple[int, ...]) -> int:
    """Returns how many leading axes the accumulated ids index: all but the last, or one for a vector.

    The choice cannot follow the gradient, because `init` makes the state before any gradient is
    seen.
    """
    return max(len(shape) - 1, 1)


def _added(
    grads: Gradients, i: int, ids: Array, values: Array, place: Array
) -> tuple[Array, Array]:
    """Returns the accumulators of leaf `i`, with its gradient added as micro-batch number `place`."""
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
    # The buffer's rows span only the last axis, so a gradient row of several axes fills `runs` of them.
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
    """Returns one leaf's accumulated gradient: the dense sum, or a `SparseRows` of every entry."""
    if ids.ndim < 2:
        return values
    rows, flat = (
        math.prod(shape[: _sparse_ndim(shape)]),
        values.reshape(ids.size, *values.shape[2:]),
    )
    return SparseRows._from_entries(Entries(ids.reshape(-1), flat, rows, summed=False), shape)

"""Learning rates and weight decay, alone or fused behind a rule."""

from typing import Any, TypeAlias

import jax
import optax
from jax.typing import ArrayLike

from .._backend import Step
from .._masks import spread_mask
from .._rows.bcoo import is_bcoo
from .._types import Mask, Params, State, Tree, Updates
from .core.must_be_last import Final
from .core.transform import (
    Epilogue,
    Preconditioner,
    SparseTransformation,
    sparse_transformation,
    step_tree,
)

Rate: TypeAlias = optax.ScalarOrSchedule


def scale_by_learning_rate(
    learning_rate: Rate | None = None, *, flip_sign: bool = True
) -> SparseTransformation:
    """Multiplies updates by minus the learning rate, as optax's does.

    Args:
        learning_rate: A number, a schedule, or `None` to change nothing.
        flip_sign: Whether to negate, so as to descend.

    >>> tx = jaxsparse.scale_by_learning_rate(0.5)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(None))[0].to_dense().tolist()
    [0.0, -2.0]
    """

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        if learning_rate is None:
            return updates, state
        rate, state = current(learning_rate, state)
        return PLAIN.update(updates, None, params, Epilogue(-rate if flip_sign else rate))[0], state

    return sparse_transformation(optax.scale_by_learning_rate(learning_rate).init, update)


def add_decayed_weights(weight_decay: Rate = 0.0, mask: Mask = None) -> SparseTransformation:
    """Adds `weight_decay * params` to the updates, on touched rows only.

    Args:
        weight_decay: A number or a schedule.
        mask: Where to decay: a tree of booleans, or a function of the parameters that gives one.

    >>> tx, table = jaxsparse.add_decayed_weights(0.5), jnp.ones(2)
    >>> grad = jaxsparse.SparseRows([1], [0.0], (2,))
    >>> tx.update(grad, tx.init(table), table)[0].to_dense().tolist()
    [0.0, 0.5]
    """

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        epilogue, state = _decay_epilogue(weight_decay, mask, state, params)
        return PLAIN.update(updates, None, params, epilogue)[0], state

    return sparse_transformation(lambda _: _init_decay(weight_decay, mask), update)


PLAIN = Preconditioner(
    init=lambda _: optax.EmptyState(),
    update=lambda updates, state, params, epilogue: (
        step_tree(Step(), updates, params, (), epilogue)[0],
        state,
    ),
)


def alone(
    preconditioner: Preconditioner, must_be_last: Final | None = None
) -> SparseTransformation:
    return sparse_transformation(
        preconditioner.init,
        lambda updates, state, params: preconditioner.update(updates, state, params, Epilogue()),
        must_be_last=must_be_last,
    )


def with_rate(preconditioner: Preconditioner, learning_rate: Rate | None) -> SparseTransformation:
    """The result and the state of `chain(preconditioner, scale_by_learning_rate)`."""

    def init(params: Params) -> State:
        return preconditioner.init(params), optax.scale_by_learning_rate(learning_rate).init(params)

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        rule_state, rate_state = _members(state, 2)
        scale, rate_state = _descent(learning_rate, rate_state)
        updates, rule_state = preconditioner.update(updates, rule_state, params, Epilogue(scale))
        return updates, (rule_state, rate_state)

    return sparse_transformation(init, update)


def with_decay_and_rate(
    preconditioner: Preconditioner, weight_decay: Rate, mask: Mask, learning_rate: Rate
) -> SparseTransformation:
    """The result and state of `chain(preconditioner, add_decayed_weights, scale_by_learning_rate)`."""

    def init(params: Params) -> State:
        rate_state = optax.scale_by_learning_rate(learning_rate).init(params)
        return preconditioner.init(params), _init_decay(weight_decay, mask), rate_state

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        rule_state, decay_state, rate_state = _members(state, 3)
        epilogue, decay_state = _decay_epilogue(weight_decay, mask, decay_state, params)
        scale, rate_state = _descent(learning_rate, rate_state)
        updates, rule_state = preconditioner.update(
            updates, rule_state, params, epilogue._replace(scale=scale)
        )
        return updates, (rule_state, decay_state, rate_state)

    return sparse_transformation(init, update)


def current(rate: Rate, state: State) -> tuple[Any, State]:
    """This step's value of a number or a schedule, and optax's state for the next step."""
    if not callable(rate):
        return rate, state
    return rate(state.count), state._replace(count=optax.safe_increment(state.count))


def expand_mask(mask: Mask, params: Params) -> Tree:
    """A boolean for every parameter, from a tree, a prefix of one, or a function."""
    flags = spread_mask(mask, params, "mask")
    booleans = [flag is not None and all(jax.tree.leaves(flag)) for flag in flags]
    return jax.tree.unflatten(jax.tree.structure(params, is_leaf=is_bcoo), booleans)


def _descent(learning_rate: Rate | None, state: State) -> tuple[ArrayLike | None, State]:
    if learning_rate is None:
        return None, state
    rate, state = current(learning_rate, state)
    return -rate, state


def _init_decay(weight_decay: Rate, mask: Mask) -> State:
    state = optax.add_decayed_weights(weight_decay).init(())
    return state if mask is None else optax.MaskedState(state)


def _decay_epilogue(
    weight_decay: Rate, mask: Mask, state: State, params: Params
) -> tuple[Epilogue, State]:
    decay, inner = current(weight_decay, state if mask is None else state.inner_state)
    state = inner if mask is None else optax.MaskedState(inner)
    if isinstance(decay, int | float) and decay == 0:
        return Epilogue(), state
    flags = None if mask is None or params is None else expand_mask(mask, params)
    return Epilogue(decay=decay, decay_mask=flags), state


def _members(state: State, count: int) -> tuple[State, ...]:
    if type(state) not in (tuple, list) or len(state) != count:
        raise ValueError(
            f"The state should be a tuple of {count}, from this optimizer's init, but is a "
            f"{type(state).__name__}. Call tx.update(grads, state, params), in that order."
        )
    return tuple(state)

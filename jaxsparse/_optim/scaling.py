"""Applies learning rates and weight decay, as separate transformations or fused with a rule.

optax builds an optimizer as a chain, such as `scale_by_adam`, `add_decayed_weights` and
`scale_by_learning_rate`. Here each member of such a chain would make a pass over the touched rows.
`with_rate` and `with_decay_and_rate` therefore hand the decay and the rate to the rule as an
`Epilogue`, which runs in the rule's pass. The state is still that of optax's chain.
"""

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
    """Multiplies dense and sparse updates by minus the learning rate, as optax's function does.

    Args:
        learning_rate: A number, a schedule, or `None` to leave the updates unchanged.
        flip_sign: Whether to negate the rate, so that adding the updates descends the loss.

    Returns:
        A transformation with the state of `optax.scale_by_learning_rate`.

    >>> tx = jaxsparse.scale_by_learning_rate(0.5)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(None))[0].to_dense().tolist()
    [0.0, -2.0]
    """

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        if learning_rate is None:
            return updates, state
        rate, state = current(learning_rate, state)
        return PLAIN.update(updates, None, params, Epilogue(-rate if flip_sign else rate))[0], state

    init = optax.scale_by_learning_rate(learning_rate).init
    return sparse_transformation(init, update, applies_rate=learning_rate is not None and flip_sign)


def add_decayed_weights(weight_decay: Rate = 0.0, mask: Mask = None) -> SparseTransformation:
    """Adds `weight_decay * params` to the updates. A sparse update gets it on its touched rows only.

    Args:
        weight_decay: A number or a schedule.
        mask: Which parameters decay: a tree of booleans, or a function of the parameters that
            returns one.

    Returns:
        A transformation with the state of `optax.add_decayed_weights`.

    >>> tx, table = jaxsparse.add_decayed_weights(0.5), jnp.ones(2)
    >>> grad = jaxsparse.SparseRows([1], [0.0], (2,))
    >>> tx.update(grad, tx.init(table), table)[0].to_dense().tolist()
    [0.0, 0.5]
    """

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        epilogue, state = _decay_epilogue(weight_decay, mask, state, params)
        return PLAIN.update(updates, None, params, epilogue)[0], state

    return sparse_transformation(lambda _: _init_decay(weight_decay, mask), update)


# The preconditioner without a rule or state, which only applies the epilogue.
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
    """Makes a transformation of a preconditioner, with no weight decay and no learning rate.

    Args:
        preconditioner: The stage that runs the rule.
        must_be_last: The optimizer's name, if its updates must be applied unchanged.

    Returns:
        A transformation with the preconditioner's state.
    """
    return sparse_transformation(
        preconditioner.init,
        lambda updates, state, params: preconditioner.update(updates, state, params, Epilogue()),
        must_be_last=must_be_last,
    )


def with_rate(preconditioner: Preconditioner, learning_rate: Rate | None) -> SparseTransformation:
    """Fuses a preconditioner with a learning rate.

    Args:
        preconditioner: The stage that runs the rule.
        learning_rate: A number, a schedule, or `None` for no scaling.

    Returns:
        A transformation with the updates and state of `chain(preconditioner,
        scale_by_learning_rate)`.
    """

    def init(params: Params) -> State:
        return preconditioner.init(params), optax.scale_by_learning_rate(learning_rate).init(params)

    def update(updates: Updates, state: State, params: Params) -> tuple[Updates, State]:
        rule_state, rate_state = _members(state, 2)
        scale, rate_state = _descent(learning_rate, rate_state)
        updates, rule_state = preconditioner.update(updates, rule_state, params, Epilogue(scale))
        return updates, (rule_state, rate_state)

    return sparse_transformation(init, update, applies_rate=learning_rate is not None)


def with_decay_and_rate(
    preconditioner: Preconditioner, weight_decay: Rate, mask: Mask, learning_rate: Rate
) -> SparseTransformation:
    """Fuses a preconditioner with decoupled weight decay and a learning rate.

    Args:
        preconditioner: The stage that runs the rule.
        weight_decay: A number or a schedule.
        mask: Which parameters decay, or `None` for all.
        learning_rate: A number or a schedule.

    Returns:
        A transformation with the updates and state of `chain(preconditioner, add_decayed_weights,
        scale_by_learning_rate)`.
    """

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

    return sparse_transformation(init, update, applies_rate=True)


def current(rate: Rate, state: State) -> tuple[Any, State]:
    """Returns this step's value of a number or a schedule, and the schedule's next state."""
    if not callable(rate):
        return rate, state
    return rate(state.count), state._replace(count=optax.safe_increment(state.count))


def expand_mask(mask: Mask, params: Params) -> Tree:
    """Expands a weight decay mask to one boolean for each parameter.

    Args:
        mask: A tree of booleans like `params`, a prefix of one, or a function that returns either.
        params: The parameters.

    Returns:
        A tree like `params` of Python booleans, in which a BCOO has a single boolean.
    """
    flags = spread_mask(mask, params, "mask")
    booleans = [flag is not None and all(jax.tree.leaves(flag)) for flag in flags]
    return jax.tree.unflatten(jax.tree.structure(params, is_leaf=is_bcoo), booleans)


def _descent(learning_rate: Rate | None, state: State) -> tuple[ArrayLike | None, State]:
    """Returns minus this step's learning rate, or `None` if there is none, and the next state."""
    if learning_rate is None:
        return None, state
    rate, state = current(learning_rate, state)
    return -rate, state


def _init_decay(weight_decay: Rate, mask: Mask) -> State:
    """Returns the initial state of `optax.add_decayed_weights(weight_decay, mask)`."""
    state = optax.add_decayed_weights(weight_decay).init(())
    return state if mask is None else optax.MaskedState(state)


def _decay_epilogue(
    weight_decay: Rate, mask: Mask, state: State, params: Params
) -> tuple[Epilogue, State]:
    """Returns the epilogue that applies this step's weight decay, and the decay's next state."""
    decay, inner = current(weight_decay, state if mask is None else state.inner_state)
    state = inner if mask is None else optax.MaskedState(inner)
    if isinstance(decay, int | float) and decay == 0:
        return Epilogue(), state  # Without decay, the step does not need the parameters.
    flags = None if mask is None or params is None else expand_mask(mask, params)
    return Epilogue(decay=decay, decay_mask=flags), state


def _members(state: State, count: int) -> tuple[State, ...]:
    """Returns the states of a chain's `count` members, after checking that `state` has that form."""
    if type(state) not in (tuple, list) or len(state) != count:
        raise ValueError(
            f"The state should be a tuple of {count}, from this optimizer's init, but is a "
            f"{type(state).__name__}. Call tx.update(grads, state, params), in that order."
        )
    return tuple(state)

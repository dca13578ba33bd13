"""Learning rates and weight decay, alone or fused behind a rule."""

from typing import Any, TypeAlias

import jax
import optax

from .._backend import Step
from .._masks import flagged_parts
from .mechanism import Core, Lazy, Tail, lazy, step_tree
from .trees import Tree, is_leaf, map_params

Rate: TypeAlias = optax.ScalarOrSchedule


def scale_by_learning_rate(learning_rate: Rate | None = None, *, flip_sign: bool = True) -> Lazy:
    """Multiplies updates by minus the learning rate, as optax's does.

    Args:
        learning_rate: A number, a schedule, or `None` to change nothing.
        flip_sign: Whether to negate, so as to descend.

    >>> tx = jaxsparse.scale_by_learning_rate(0.5)
    >>> tx.update(jaxsparse.SparseRows([1], [4.0], (2,)), tx.init(None))[0].to_dense().tolist()
    [0.0, -2.0]
    """

    def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        if learning_rate is None:
            return updates, state
        rate, state = current(learning_rate, state)
        return PLAIN.update(updates, None, params, Tail(-rate if flip_sign else rate))[0], state

    return lazy(optax.scale_by_learning_rate(learning_rate).init, update)


def add_decayed_weights(weight_decay: Rate = 0.0, mask: Any = None) -> Lazy:
    """Adds `weight_decay * params` to the updates, on touched rows only.

    Args:
        weight_decay: A number or a schedule.
        mask: Where to decay: a tree of booleans, or a function of the parameters that gives one.

    >>> tx, table = jaxsparse.add_decayed_weights(0.5), jnp.ones(2)
    >>> grad = jaxsparse.SparseRows([1], [0.0], (2,))
    >>> tx.update(grad, tx.init(table), table)[0].to_dense().tolist()
    [0.0, 0.5]
    """

    def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        tail, state = _decay_tail(weight_decay, mask, state, params)
        return PLAIN.update(updates, None, params, tail)[0], state

    return lazy(lambda _: _init_decay(weight_decay, mask), update)


PLAIN = Core(
    init=lambda _: optax.EmptyState(),
    update=lambda updates, state, params, tail: (
        step_tree(Step(), updates, params, (), tail)[0],
        state,
    ),
)


def alone(core: Core) -> Lazy:
    return lazy(
        core.init, lambda updates, state, params: core.update(updates, state, params, Tail())
    )


def with_rate(core: Core, learning_rate: Rate | None) -> Lazy:
    """The result and the state of `chain(core, scale_by_learning_rate)`."""

    def init(params: Tree) -> tuple[Any, Any]:
        return core.init(params), optax.scale_by_learning_rate(learning_rate).init(params)

    def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        own, rate_state = _members(state, 2)
        scale, rate_state = _descent(learning_rate, rate_state)
        updates, own = core.update(updates, own, params, Tail(scale))
        return updates, (own, rate_state)

    return lazy(init, update)


def with_decay_and_rate(core: Core, weight_decay: Rate, mask: Any, learning_rate: Rate) -> Lazy:
    """The result and the state of `chain(core, add_decayed_weights, scale_by_learning_rate)`."""

    def init(params: Tree) -> tuple[Any, Any, Any]:
        rate_state = optax.scale_by_learning_rate(learning_rate).init(params)
        return core.init(params), _init_decay(weight_decay, mask), rate_state

    def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        own, decay_state, rate_state = _members(state, 3)
        tail, decay_state = _decay_tail(weight_decay, mask, decay_state, params)
        scale, rate_state = _descent(learning_rate, rate_state)
        updates, own = core.update(updates, own, params, tail._replace(scale=scale))
        return updates, (own, decay_state, rate_state)

    return lazy(init, update)


def current(rate: Rate, state: Any) -> tuple[Any, Any]:
    """This step's value of a number or a schedule, and optax's state for the next step."""
    if not callable(rate):
        return rate, state
    return rate(state.count), state._replace(count=optax.safe_increment(state.count))


def expand_mask(mask: Any, params: Tree) -> Tree:
    """A boolean for every parameter, from a tree, a prefix of one, or a function."""

    def spread(flag: Any, part: Tree) -> Tree:
        return map_params(lambda _: all(jax.tree.leaves(flag)) and flag is not None, part)

    pairs, structure = flagged_parts("mask", mask, params, is_leaf)
    return structure.unflatten(spread(*pair) for pair in pairs)


def _descent(learning_rate: Rate | None, state: Any) -> tuple[Any, Any]:
    if learning_rate is None:
        return None, state
    rate, state = current(learning_rate, state)
    return -rate, state


def _init_decay(weight_decay: Rate, mask: Any) -> Any:
    state = optax.add_decayed_weights(weight_decay).init(())
    return state if mask is None else optax.MaskedState(state)


def _decay_tail(weight_decay: Rate, mask: Any, state: Any, params: Tree) -> tuple[Tail, Any]:
    decay, inner = current(weight_decay, state if mask is None else state.inner_state)
    state = inner if mask is None else optax.MaskedState(inner)
    if isinstance(decay, int | float) and decay == 0:
        return Tail(), state
    flags = None if mask is None or params is None else expand_mask(mask, params)
    return Tail(decay=decay, decay_mask=flags), state


def _members(state: Any, count: int) -> tuple[Any, ...]:
    if type(state) not in (tuple, list) or len(state) != count:
        raise ValueError(
            f"The state should be a tuple of {count}, from this optimizer's init, but is a "
            f"{type(state).__name__}. Call tx.update(grads, state, params), in that order."
        )
    return tuple(state)

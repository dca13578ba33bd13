"""Lists every wrapper that the docs allow around an optimizer, each with its dense oracle.

`tests/optim/test_seams.py` crosses each entry of `WRAPPERS` with the optimizers, and with every other
entry in both orders. All entries are written for the parameters of `start` and the gradients of
`batches`.

An *oracle* is a function `step(params, grads) -> params` in float64 NumPy, which keeps its own state.
Its `grads` maps each parameter's name to a dense gradient and a mask of the entries that it touches.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import optax

import jaxsparse
from tests.helpers import normal, scatter
from tests.optim import reference

SHAPES = {"head": (3,), "other": (7, 2), "table": (11, 4)}
SLOTS = {
    "head": None,
    "other": 3,
    "table": 3,
}  # The ids in one batch. The head's gradient is dense.
FROZEN = np.isin(np.arange(11), [2, 5])  # The rows of "table" that `freeze_rows` freezes.
K = 2  # The micro-batches in one step of `MultiSteps`.


class Wrapper(NamedTuple):
    """Holds a wrapper and what the tests expect of it.

    Attributes:
        wrap: Wraps a transformation.
        oracle: Turns the oracle of a transformation into the oracle of the wrapped one. By default
            the wrapper changes no weight.
        refuses: Maps the name of each optimizer or wrapper that may not go inside this one to a
            pattern that the `ValueError` matches.
    """

    wrap: Callable
    oracle: Callable = lambda inner: inner
    refuses: Mapping[str, str] = {}


def start():
    """Returns the first parameters."""
    return {name: normal(i, *shape) for i, (name, shape) in enumerate(SHAPES.items())}


def batches(count, bad=None):
    """Yields, for each step, every table's `(ids, values)` and the head's dense gradient.

    Args:
        count: The number of steps.
        bad: The number of a step that has a NaN, in a row of "table" that is not frozen.
    """
    rng = np.random.default_rng(0)
    for step in range(count):
        batch = {"head": rng.normal(size=SHAPES["head"]).astype(np.float32)}
        for name in "other", "table":
            ids = rng.integers(-1, 6, SLOTS[name], np.int32)
            batch[name] = ids, rng.normal(size=(len(ids), SHAPES[name][1])).astype(np.float32)
        if step == bad:
            batch["table"][0][0], batch["table"][1][0, 0] = 1, np.nan
        yield batch


def sparse_gradients(batch):
    """Returns a batch as the gradients for a transformation."""
    return {
        name: jaxsparse.SparseRows(*x, SHAPES[name]) if SLOTS[name] else x
        for name, x in batch.items()
    }


def dense_gradients(batch):
    """Returns a batch as the gradients for an oracle."""
    return {
        name: scatter(*x, SHAPES[name]) if SLOTS[name] else (np.float64(x), np.ones(x.shape, bool))
        for name, x in batch.items()
    }


def lazy(rule):
    """Returns a new oracle for a rule of `tests/optim/reference.py`."""
    (update, first), states, counter = rule, {}, itertools.count(1)

    def step(params, grads):
        params, t = dict(params), next(counter)
        for name, (grad, touched) in grads.items():
            old = states.get(name, first)
            new, state = update(np.float64(params[name]), grad, old, t)
            params[name] = np.where(touched, new, params[name])
            states[name] = [np.where(touched, a, b) for a, b in zip(state, old, strict=True)]
        return params

    return step


def _accumulated(inner):
    held = []

    def step(params, grads):
        held.append(grads)
        if len(held) < K:
            return params
        parts = {name: zip(*(x[name] for x in held), strict=True) for name in grads}
        mean = {name: (np.mean(g, 0), np.any(t, 0)) for name, (g, t) in parts.items()}
        held.clear()
        return inner(params, mean)

    return step


def _if_finite(inner):
    def step(params, grads):
        is_finite = all(np.isfinite(grad).all() for grad, _ in grads.values())
        return inner(params, grads) if is_finite else params

    return step


def _with_other_under_sgd(rate):
    def oracle(inner):
        sgd = lazy(reference.sgd(rate))

        def step(params, grads):
            params = inner(params, {name: x for name, x in grads.items() if name != "other"})
            return sgd(params, {name: x for name, x in grads.items() if name == "other"})

        return step

    return oracle


def _after(change):
    """Makes an oracle that first changes each gradient by `change(name, grad, touched, count)`."""

    def oracle(inner):
        counter = itertools.count()

        def step(params, grads):
            count = next(counter)
            return inner(params, {name: change(name, *x, count) for name, x in grads.items()})

        return step

    return oracle


def _without_frozen(name, grad, touched, _):
    trains = ~FROZEN[:, None] if name == "table" else True
    return np.where(trains, grad, 0), touched & trains


def _schedule(count):
    return 2 / (2 + count)


def _injected(tx):
    def build(scale):
        return optax.chain(jaxsparse.scale_by_learning_rate(scale, flip_sign=False), tx)

    return optax.inject_hyperparams(build)(_schedule)


_NOT_LAZY = {"exact_adamw": "cannot be used with exact_adamw"}
WRAPPERS = {
    "MultiSteps": Wrapper(lambda tx: jaxsparse.MultiSteps(tx, K, slots=SLOTS), _accumulated),
    "apply_if_finite": Wrapper(lambda tx: optax.apply_if_finite(tx, 3), _if_finite),
    # `masked` passes the other gradients on as updates, which is descent at a rate of -1.
    "masked": Wrapper(
        lambda tx: optax.masked(tx, {"head": True, "other": False, "table": True}),
        _with_other_under_sgd(-1.0),
    ),
    "partition": Wrapper(
        lambda tx: optax.partition(
            {"a": tx, "b": jaxsparse.sgd(0.5)}, {"head": "a", "other": "b", "table": "a"}
        ),
        _with_other_under_sgd(0.5),
    ),
    "inject_hyperparams": Wrapper(
        _injected, _after(lambda _, grad, touched, count: (_schedule(count) * grad, touched))
    ),
    "freeze_rows": Wrapper(
        lambda tx: jaxsparse.freeze_rows(tx, {"head": None, "other": None, "table": FROZEN}),
        _after(_without_frozen),
    ),
    "track_average": Wrapper(lambda tx: jaxsparse.track_average(tx, 0.9), refuses=_NOT_LAZY),
    "track_changes": Wrapper(jaxsparse.track_changes, refuses=_NOT_LAZY),
    "chain": Wrapper(
        lambda tx: jaxsparse.chain(optax.clip(0.8), tx),
        _after(lambda _, grad, touched, count: (np.clip(grad, -0.8, 0.8), touched)),
    ),
}

"""Defines every rule in float64 NumPy.

Each function returns a step on whole arrays, `(w, g, state, t) -> (w, state)`, and its first state.
"""

import numpy as np


def row_mean(x):
    return x if x.ndim < 2 else np.broadcast_to(x.mean(-1, keepdims=True), x.shape)


def adam(
    lr,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    eps_root=0,
    weight_decay=0,
    nesterov=False,
    per_row_count=False,
    square=np.square,
):
    def step(w, g, state, t):
        m, v, touches = state
        m, v, touches = (
            b1 * m + (1 - b1) * g,
            b2 * v + (1 - b2) * square(g),
            touches + np.ones_like(g),
        )
        t = touches if per_row_count else t
        mean = m / (1 - b1**t)
        if nesterov:
            mean = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        direction = mean / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
        return w - lr * (direction + weight_decay * w), (m, v, touches)

    return step, (0, 0, 0)


def partial_rowwise_adam(lr, **options):
    return adam(lr, square=lambda g: row_mean(g**2), **options)


def rowwise_rmsprop(lr, decay, eps, weight_decay):
    options = {"b1": 0, "b2": decay, "eps": eps, "weight_decay": weight_decay}
    return partial_rowwise_adam(lr, per_row_count=True, **options)


def adagrad(lr, initial=0.1, eps=1e-7, eps_in_sqrt=True, square=np.square):
    def step(w, g, state, _):
        a = state[0] + square(g)
        return w - lr * g / (np.sqrt(a + eps) if eps_in_sqrt else np.sqrt(a) + eps), (a,)

    return step, (initial,)


def rowwise_adagrad(lr, initial=0.0, eps=1e-8):
    return adagrad(lr, initial, eps, eps_in_sqrt=False, square=lambda g: row_mean(g**2))


def sgd(lr, momentum=0, nesterov=False):
    def step(w, g, state, _):
        trace = momentum * state[0] + g
        return w - lr * (g + momentum * trace if nesterov else trace), (trace,)

    return step, (0,)


def ftrl(lr, l1, l2, beta, initial=0.1):
    def step(w, g, state, _):
        z, n = state
        z = z + g - (np.sqrt(n + g * g) - np.sqrt(n)) * w / lr
        n = n + g * g
        shrunk = np.where(np.abs(z) <= l1, 0, np.sign(z) * l1 - z)
        return shrunk / ((beta + np.sqrt(n)) / lr + 2 * l2), (z, n)

    return step, (0, initial)


def run_lazily(rule, w, batches):
    """Yields the table after each (dense gradient, mask of touched entries)."""
    step, state = rule
    w = np.asarray(w, np.float64)
    for t, (g, touched) in enumerate(batches, 1):
        new, new_state = step(w, g, state, t)
        w = np.where(touched, new, w)
        state = tuple(np.where(touched, a, b) for a, b in zip(new_state, state, strict=True))
        yield w

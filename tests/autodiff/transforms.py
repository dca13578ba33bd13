"""Functions of a table whose result is then looked up. Each maps (table, w, ids) to a table.

`w` is a small square matrix. Every function keeps the table's width, so that they can be composed.
"""

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_vjp
def _quantized(t, scale):
    return jnp.round(t / scale) * scale


def _straight_through(saved, g):
    t, scale = saved
    return jnp.where(abs(t) < 1, g, 0), (g * t).sum() / scale


_quantized.defvjp(lambda t, scale: (_quantized(t, scale), (t, scale)), _straight_through)


def with_backward(backward):
    """Returns the identity, with `backward(t, g)` as its gradient."""
    f = jax.custom_vjp(lambda t: t)
    f.defvjp(lambda t: (t, t), lambda t, g: (backward(t, g),))
    return f


def with_tangent(tangent):
    """Returns the sine, with `tangent(t, dt)` as its derivative."""
    f = jax.custom_jvp(lambda t: jnp.sin(t))
    f.defjvp(lambda primals, tangents: (f(*primals), tangent(*primals, *tangents)))
    return f


def _frozen(t):
    return jnp.cos(lax.stop_gradient(t))


def _columns(t):
    return jnp.arange(t.shape[1]) * 3 % (t.shape[1] - 1)


def _numbers(t):
    return jnp.arange(len(t))


def _halves(t):
    real, imaginary = jnp.split(t, 2, axis=1)
    return jnp.concatenate([real * imaginary, real - imaginary], axis=1)


# Row i of the result comes from one row of the table, so `sparse=True` costs the batch.
KEEP_ROWS_APART = {
    "tanh": lambda t, w, i: jnp.tanh(t),
    "cast": lambda t, w, i: t.astype("float16").astype("float32") * w[0, 0],
    "relu": lambda t, w, i: jax.nn.relu(t),
    "softplus": lambda t, w, i: jax.nn.softplus(t + w[:1]),
    "normalized": lambda t, w, i: t / jnp.linalg.norm(t, axis=1, keepdims=True),
    "layer_norm": lambda t, w, i: jax.nn.standardize(t, epsilon=0.1) * w[:1] + w[1:2],
    "softmax": lambda t, w, i: jax.nn.softmax(t),
    "sorted": lambda t, w, i: jnp.sort(t, axis=1).cumsum(1) - t.max(1)[:, None],
    "fft": lambda t, w, i: jnp.fft.fft(t).real,
    "projected": lambda t, w, i: t @ w,
    "transposed": lambda t, w, i: (w @ t.T).T,
    "lora": lambda t, w, i: _frozen(t) + 0.5 * t[:, :2] @ w[:2],
    "heads": lambda t, w, i: jax.nn.softmax(t.reshape(len(t), 2, -1)).reshape(t.shape),
    "columns": lambda t, w, i: t[:, _columns(t)],
    "halves": lambda t, w, i: _halves(t),
    "padded": lambda t, w, i: jnp.pad(t[:, 1:], ((2, 1), (0, 1)), constant_values=0.5),
    "permuted": lambda t, w, i: t[_numbers(t)[::-1] - 3],
    "window": lambda t, w, i: lax.dynamic_slice_in_dim(t, i[0], len(t) * 3 // 4),
    "strided": lambda t, w, i: t[1::2, ::-1],
    "joined": lambda t, w, i: jnp.concatenate([w[:1], jnp.sin(t), *jnp.split(t, [3])[::-1]]),
    "interleaved": lambda t, w, i: jnp.stack([t, t @ w], axis=1).reshape(-1, t.shape[1]),
    "tiled": lambda t, w, i: jnp.tile(t[:, :2] @ w[:2, :2], (2, 2)),
    "masked": lambda t, w, i: jnp.where(_numbers(t)[:, None] % 3 > 0, t @ w, 1),
    "row_set": lambda t, w, i: t.at[0].set(0.25),
    "rows_added": lambda t, w, i: t.at[i[:3] * 2].add(w[:3]),
    "column_set": lambda t, w, i: t.at[:, 1].set(w[0, 0]),
    "block_set": lambda t, w, i: lax.dynamic_update_slice(t, w[:2, :2], (i[0], i[1])),
    "jit": lambda t, w, i: jax.jit(lambda t: t.at[1].set(1) @ w)(t),
    "remat": lambda t, w, i: jax.checkpoint(lambda t: jnp.sin(t @ w))(t),
    "custom_jvp": lambda t, w, i: with_tangent(lambda t, dt: dt * t.sum(1, keepdims=True))(t),
    "custom_vjp": lambda t, w, i: _quantized(t, 0.3 + w[0, 0] ** 2),
}
# Here a row's gradient needs other rows, or the sum of that row's cotangents.
MIX_ROWS = {
    "centered": lambda t, w, i: t - t.mean(0),
    "scaled_by_norm": lambda t, w, i: t / jnp.linalg.norm(t),
    "softmax_of_columns": lambda t, w, i: jax.nn.softmax(t, axis=0),
    "cumulative": lambda t, w, i: t.cumsum(0),
    "gram": lambda t, w, i: t @ (t.T @ t) / len(t),
    "clipped_gradient": lambda t, w, i: with_backward(lambda t, g: g.clip(-0.1, 0.1))(t),
    "decayed_gradient": lambda t, w, i: with_backward(lambda t, g: g + 0.1 * t)(t),
    "centered_gradient": lambda t, w, i: with_backward(lambda t, g: g - g.mean(0))(t),
    "centered_tangent": lambda t, w, i: with_tangent(lambda t, dt: dt - dt.mean(0))(t),
}

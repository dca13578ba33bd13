"""Parts from which models are put together. Each maps (table, ids) to an array."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

import jaxsparse


def _linen(dtype):
    def lookup(t, ids):
        import flax.linen as nn  # Only here, so that the wrappers can be used without flax.

        return nn.Embed(*t.shape, dtype=dtype).apply({"params": {"embedding": t}}, ids)

    return lookup


def _nnx(dtype):
    def lookup(t, ids):
        from flax import nnx  # Only here, as the other lookups also run where nnx cannot load.

        return nnx.Embed(*t.shape, dtype=dtype, embedding_init=lambda *_: t, rngs=nnx.Rngs(0))(ids)

    return lookup


def _halves(t, ids):
    real, imaginary = jnp.split(t, 2, axis=1)
    return real[ids] * imaginary[ids[::-1]]


def _columns(t, ids):
    return (ids[:, None] + jnp.arange(t.shape[1])[None, :]) % len(t)


def _stacked(t):
    return t.reshape(2, -1, t.shape[1])


LOOKUPS = {
    "index": lambda t, ids: t[ids],
    "batched_ids": lambda t, ids: t[jnp.stack([ids, ids // 2])],
    "take": lambda t, ids: jnp.take(t, ids, axis=0),
    "bag": lambda t, ids: jaxsparse.embedding_bag(t, ids[None] % len(t), combiner="mean"),
    "twice": lambda t, ids: t[ids] * t[ids // 2],
    "linen": _linen(None),
    "linen_bfloat16": _linen(jnp.bfloat16),
    "nnx": _nnx(None),
    "nnx_bfloat16": _nnx(jnp.bfloat16),
    "equinox": lambda t, ids: jax.vmap(eqx.nn.Embedding(weight=t))(ids),
    "scalar_id": lambda t, ids: t[ids[0]],
    "dynamic_slice": lambda t, ids: lax.dynamic_slice(t, (ids[0], ids[-1]), (3, 2)),
    "dynamic_slices": lambda t, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(t, i, 2))(ids),
    "along_axis_rows": lambda t, ids: jnp.take_along_axis(t, ids[:, None], axis=0),
    "along_axis_entries": lambda t, ids: jnp.take_along_axis(t, _columns(t, ids), axis=0),
    "some_columns": lambda t, ids: t[ids, 1:3],
    "listed_columns": lambda t, ids: t[ids[:, None], jnp.array([[0, 3]])],
    "one_column": lambda t, ids: t[ids, 2],
    "rows_and_entries": lambda t, ids: t[ids].sum(-1) * t[ids // 2, ids % 4],
    "with_static_row": lambda t, ids: t[ids] * t[:1],
    "clip": lambda t, ids: jnp.take(t, ids * 3 - 9, axis=0, mode="clip"),
    "wrap": lambda t, ids: jnp.take(t, ids * 3 - 9, axis=0, mode="wrap"),
    "fill": lambda t, ids: t.at[ids * 5 - 19].get(mode="fill", fill_value=1.0),
    "drop": lambda t, ids: t.at[ids * 5 - 19].get(mode="drop", fill_value=0.0),
    "out_of_bounds": lambda t, ids: t[ids * 5 - 19],
    "scaled": lambda t, ids: (t * 3)[ids],
    "divided": lambda t, ids: (-t / jnp.sqrt(2.0))[ids],
    "scaled_columns": lambda t, ids: (jnp.arange(t.shape[1])[None, :] * t)[ids],
    "masked": lambda t, ids: jnp.where(jnp.arange(len(t))[:, None] > 0, t, 0)[ids],
    "stacked": lambda t, ids: _stacked(t)[ids % 2, ids // 2],
    "stacked_all": lambda t, ids: _stacked(t)[:, ids // 2],
    "stacked_vmap": lambda t, ids: jax.vmap(lambda t, i: t[i])(
        _stacked(t), jnp.stack([ids, -ids]) // 2
    ),
}
# Their gradients are sparse too, but XLA may copy the table for the forward pass.
RESHAPED = {
    "halves": _halves,
    "sliced": lambda t, ids: t[2::2, 1::2][ids // 4],
    "transposed": lambda t, ids: t.T[:, ids],
    "flattened": lambda t, ids: t.reshape(-1)[ids * 3],
    "joined": lambda t, ids: jnp.concatenate([jnp.ones((2, t.shape[1])), t])[ids],
    "piled": lambda t, ids: jnp.stack([t, 2 * t], axis=1)[ids],
    "static_table": lambda t, ids: _stacked(t)[1][ids // 2],
    "dynamic_table": lambda t, ids: _stacked(t)[ids[0] % 2][ids // 2],
    "scanned_tables": lambda t, ids: lax.map(lambda t: t[ids // 2], _stacked(t)),
}


def _pairs(ids):
    return jnp.stack([ids, ids[::-1] // 2])


def _score(f, t, ids):
    return jnp.sin(f(t, ids).astype(jnp.float32)).sum()


def _scan(f):
    def run(t, ids):
        def body(h, ids):
            return jnp.tanh(h + _score(f, t, ids) / 9), h

        last, history = lax.scan(body, 0.0, _pairs(ids))
        return last + history.sum()

    return run


def _fori_loop(f):
    def run(t, ids):
        def body(i, carry):
            return carry[0], 0.5 * carry[1] + _score(f, carry[0], _pairs(ids)[i])

        return lax.fori_loop(0, 2, body, (t, 0.0))[1]

    return run


def _cond(f):
    def run(t, ids):
        branches = [lambda: 1.0, lambda: _score(f, t, ids), lambda: _score(f, t, ids[:2]) ** 2 / 9]
        return lax.switch(ids[0] % 3, branches)

    return run


def _custom_vjp(f):
    def backward(saved, cotangent):
        t, ids = saved
        return jax.vjp(lambda t: f(t, ids), t)[1](2 * cotangent)[0], None

    wrapped = jax.custom_vjp(lambda t, ids: f(t, ids))
    wrapped.defvjp(lambda t, ids: (f(t, ids), (t, ids)), backward)
    return wrapped


def _custom_jvp(f):
    def derivative(primals, tangents):
        value, tangent = jax.jvp(lambda t: f(t, primals[1]), primals[:1], tangents[:1])
        return value, 2 * tangent

    wrapped = jax.custom_jvp(lambda t, ids: f(t, ids))
    wrapped.defjvp(derivative)
    return wrapped


WRAPPERS = {
    "jit": lambda f: jax.jit(lambda t, ids: f(t, ids)),
    "vmap": lambda f: lambda t, ids: jax.vmap(f, (None, 0))(t, _pairs(ids)),
    "scan": _scan,
    "fori_loop": _fori_loop,
    "cond": _cond,
    "remat": lambda f: jax.checkpoint(lambda t, ids: _score(f, t, ids)),
    "custom_vjp": _custom_vjp,
    "custom_jvp": _custom_jvp,
}


def model(lookup, *wrappers):
    f = {**LOOKUPS, **RESHAPED}[lookup]
    for wrapper in wrappers:
        f = WRAPPERS[wrapper](f)
    return lambda t, ids: _score(f, t, ids)

"""Pooling, by embedding_bag or by indexing, matches jax.grad and materializes no row for each id."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxsparse
from jaxsparse import embedding_bag
from tests.backend.calls import kernel_calls, lookup_calls
from tests.helpers import assert_close, compile_as_users_do, extra_bytes, normal, take_step


def flat(x):
    return x.reshape(-1)


def offsets(ids):
    return np.arange(len(ids) + 1) * ids.shape[1]


def segments(ids):
    return {"segment_ids": jnp.arange(ids.size) % len(ids), "num_segments": len(ids)}


def as_bags(t, i, w):
    return embedding_bag(t, i % len(t), w)


# Each is a function of a table, ids [bags, size] and weights like them.
PLAIN = {
    "sum": lambda t, i, w: t[i].sum(1),
    "mean": lambda t, i, w: t[i].mean(1),
    "keepdims": lambda t, i, w: t[i].sum(-2, keepdims=True),
    "first_axis": lambda t, i, w: t[i.T].sum(0),
    "two_axes": lambda t, i, w: t[i.reshape(len(i), 2, -1)].sum((1, 2)),
    "take": lambda t, i, w: jnp.take(t, i, axis=0).sum(1),
    "fill": lambda t, i, w: t.at[i * 3].get(mode="fill", fill_value=0).sum(1),
    "out_of_bounds": lambda t, i, w: t[i * 3].sum(1),
    "times_mask": lambda t, i, w: (t[i] * (i > 1)[..., None]).sum(1),
    "where": lambda t, i, w: jnp.where((i > 1)[..., None], t[i], 0).sum(1),
    "where_not": lambda t, i, w: jnp.where((i > 1)[..., None], 0.0, t[i]).mean(1),
    "sum_where": lambda t, i, w: t[i].sum(1, where=(i > 1)[..., None]),
    "weights": lambda t, i, w: (w[..., None] * t[i]).sum(1),
    "divided": lambda t, i, w: (-t[i] / (2 + w**2)[..., None]).sum(1),
    "einsum": lambda t, i, w: jnp.einsum("bk,bkd->bd", w, t[i]),
    "einsum_transposed": lambda t, i, w: jnp.einsum("bkd,bk->db", t[i], w).T,
    "reshaped": lambda t, i, w: t[flat(i)].reshape(*i.shape, -1).sum(1),
    "scores": lambda t, i, w: jnp.einsum("bd,bkd->bk", jnp.cos(w[:, :1] * t[i[:, 0]]), t[i]),
    "two_lookups": lambda t, i, w: t[i[:, ::2]].sum(1) * (t[i[:, 1::2]] * w[:, ::2, None]).sum(1),
    "scaled_table": lambda t, i, w: t[i].sum(1) * 2 + t[i[:, 0]],
}
BAGS = {
    "bag": lambda t, i, w: as_bags(t, i, None),
    "weighted_bag": as_bags,
    "sqrtn": lambda t, i, w: embedding_bag(t, i, w, combiner="sqrtn"),
    "offsets": lambda t, i, w: embedding_bag(t, flat(i), flat(w), offsets=offsets(i)),
    "segments": lambda t, i, w: embedding_bag(t, flat(i), flat(w), **segments(i)),
    "three_axes": lambda t, i, w: embedding_bag(t.reshape(len(t), 2, -1), i, w),
    "scan": lambda t, i, w: lax.map(lambda i: as_bags(t, i, None), i.reshape(2, -1, i.shape[1])),
    "cond": lambda t, i, w: lax.cond(i[0, 0] > 0, lambda: as_bags(t, i, None), lambda: t[i[:, 0]]),
    "remat": jax.checkpoint(lambda t, i, w: jnp.cos(as_bags(t, i, w))),
}
# These need their rows materialized, or are not pooling, so only their values are checked.
OTHERS = {
    "weights_in_cond": lambda t, i, w: lax.cond(True, as_bags, as_bags, t, i, w),
    "maximum": lambda t, i, w: t[i].max(1),
    "nonlinear": lambda t, i, w: jnp.tanh(t[i]).sum(1),
    "column_mask": lambda t, i, w: jnp.where(jnp.arange(t.shape[1]) > 1, t[i], 0).sum(1),
    "column_weights": lambda t, i, w: (t[i] * jnp.arange(t.shape[1])).sum(1),
    "other_filler": lambda t, i, w: jnp.where((i > 1)[..., None], t[i], 1).sum(1),
    "other_fill": lambda t, i, w: t.at[i * 3].get(mode="fill", fill_value=2).sum(1),
    "matrix": lambda t, i, w: t[i] @ normal(3, t.shape[1], 2),
    "vector": lambda t, i, w: t[i] @ normal(3, t.shape[1]) * w,
    "row_sums": lambda t, i, w: t[i].sum(2),
    "everything": lambda t, i, w: t[i].sum() / 9,
    "pairs": lambda t, i, w: (t[i] * t[i[::-1]]).sum(2),
    "pooled_pairs": lambda t, i, w: (t[i] * t[i[::-1]]).sum(1),
    "query": lambda t, i, w: (t[i[:, :1]] * t[i]).sum(2),
    "rows_used_twice": lambda t, i, w: t[i].sum(1) + (t[i] ** 2).mean(1),
    "masked_table": lambda t, i, w: (t * (jnp.arange(len(t)) % 3)[:, None])[i].sum(1),
    "some_columns": lambda t, i, w: t[:, 1:3][i].sum(1),
    "transposed_table": lambda t, i, w: t.T[:, i].sum(2),
    "vmap": lambda t, i, w: jax.vmap(lambda i, w: w @ t[i])(i, w),
    "vmapped_bag": lambda t, i, w: jax.vmap(as_bags, (None, 0, 0))(t, i, w),
    "small_ids": lambda t, i, w: t[i.astype("uint8") % 9].sum(1),
}
MODELS = PLAIN | BAGS | OTHERS


def loss_of(name):
    return lambda t, w, i: jnp.sin(MODELS[name](t, i, w).astype("float32")).sum()


def check_against_jax(name, rows, dtype="float32", tolerance=2e-5):
    rng = np.random.default_rng(0)
    args = normal(0, rows, 6).astype(dtype), normal(1, 4, 6), rng.integers(-1, 9, (4, 6))
    ours = jaxsparse.value_and_grad(loss_of(name), (0, 1), sparse=(True, False))
    actual, expected = jax.jit(
        lambda *x: (ours(*x), jax.value_and_grad(loss_of(name), (0, 1))(*x))
    )(*args)
    assert_close(actual, expected, tolerance, tolerance)


# These triple their ids, to as much as 24, and so read beyond the end of a table of 11 rows.
BEYOND_THE_END = ["fill", "out_of_bounds", "other_fill"]
# These take dot products of looked-up rows, or multiply two lookups. A table with fewer rows than the
# batch has ids may then serve as the distinct rows of a factored product.
FACTORED = ["scores", "pairs", "pooled_pairs", "query", "einsum", "reshaped", "offsets", "segments"]


@pytest.mark.parametrize("name", [name for name in MODELS if name not in BEYOND_THE_END])
def test_the_value_and_both_gradients_are_those_of_jax(name):
    check_against_jax(name, rows=30)


@pytest.mark.parametrize("name", [*BEYOND_THE_END, *FACTORED])
def test_a_table_with_fewer_rows_than_ids_gives_the_results_of_jax(name):
    check_against_jax(name, rows=11)


@pytest.mark.parametrize("name", ["where", "einsum", "two_lookups", "offsets", "segments", "scan"])
def test_on_both_back_ends_and_in_other_types(backend, name):
    check_against_jax(name, 30, "bfloat16", 0.05)
    with jax.enable_x64():
        check_against_jax(name, 30, "float64", 1e-6)


def test_what_plain_pooling_rounds_or_fills_with_nan_stays_so():
    table, ids = jnp.full((4, 2), 1 + 2**-10), jnp.array([[0, 1], [2, 9]])

    def pooled(t):
        rounded = t[ids].astype("bfloat16").astype("float32").sum(1)
        return t[ids].sum(), (rounded, jnp.take(t, ids, axis=0).sum(1))

    rounded, filled = jaxsparse.grad(pooled, has_aux=True)(table)[1]
    assert (rounded == 2).all()
    assert np.isnan(filled).tolist() == [[False, False], [True, True]]


def test_a_masked_id_touches_its_row_and_takes_no_nan_from_its_bag():
    def loss(t):
        return (
            jnp.where(jnp.array([[[True], [False]]]), t[jnp.array([[0, 2]])], 0).sum(1) * jnp.nan
        ).sum()

    grad = jax.jit(jaxsparse.grad(loss))(jnp.ones((3, 2)))
    assert grad.indices.tolist() == [0, 2]
    np.testing.assert_array_equal(grad.values[:, 0], [np.nan, 0])


BAG_COUNT, SIZE, WIDTH = 128, 64, 128
ROWS_BYTES = BAG_COUNT * SIZE * WIDTH * 4


def compiled(name, tx, fused):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, ids):
        value, grads = jaxsparse.value_and_grad(lambda p: loss_of(name)(*p, ids))(params)
        if fused:
            return jaxsparse.apply_gradients(tx, grads, state, params), value
        return take_step(tx, params, state, grads), value

    params = jax.ShapeDtypeStruct((50_000, WIDTH), "float32"), jnp.zeros((BAG_COUNT, SIZE))
    ids = jnp.zeros((BAG_COUNT, SIZE), int)
    return compile_as_users_do(step.lower(params, jax.eval_shape(tx.init, params), ids))


CLIPPED = optax.chain(jaxsparse.clip_by_global_norm(1.0), jaxsparse.adam(0.1))


@pytest.mark.parametrize("name", [*PLAIN, *BAGS])
def test_no_row_is_materialized_for_each_id(native, name):
    step = compiled(name, CLIPPED, fused=True)
    assert extra_bytes(step) < 0.2 * ROWS_BYTES
    assert kernel_calls(step)[-2:] == [["identity"], ["adam"]]
    assert lookup_calls(step)


@pytest.mark.parametrize("name", ["sum", "einsum", "weighted_bag", "offsets", "segments"])
def test_a_step_in_two_calls_materializes_only_the_update(native, name):
    assert extra_bytes(compiled(name, CLIPPED, fused=False)) < 1.2 * ROWS_BYTES


@pytest.mark.parametrize("name", ["einsum", "offsets", "segments"])
def test_a_pooled_step_lowers_for_cuda_without_cpu_code(name):
    gradient = jax.jit(jaxsparse.grad(loss_of(name), (0, 1)))
    exported = jax.export.export(gradient, platforms=["cuda"])(
        jnp.ones((30, 6)), jnp.ones((4, 6)), jnp.ones((4, 6), int)
    )
    assert "stablehlo.custom_call" not in exported.mlir_module()

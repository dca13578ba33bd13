"""Checks that the lookups of many tables share one kernel call, and that plain ones are prefetched."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse
from tests.backend.calls import lookup_calls
from tests.helpers import assert_close, assert_same_bits, compile_as_users_do, normal

BAGS = 6
OFFSETS = np.int32([0, 2, 2, 5, 9, 11, 12])


def ids_of(seed, *shape):
    return np.random.default_rng(seed).integers(0, 9, shape, np.int32)


def mixed(tables, ids, weights, bag):
    """Pools in every way that can share a call, and then once more, by ids that a lookup gave."""
    a, b, c, d, e = tables
    pooled = [
        bag(a, ids),
        b[ids].sum(1),
        jnp.take(c, ids[:, :1], axis=0).sum(1),
        bag(d, ids, weights),
        bag(a, ids.ravel(), offsets=OFFSETS),
        bag(e, ids).reshape(BAGS, -1).astype(jnp.float32),
    ]
    joined = jnp.concatenate(pooled, axis=1)
    return jnp.sin(joined).sum() + bag(b, jnp.argsort(pooled[0])[:, :2]).sum() ** 2, joined


def by_indexing(table, ids, weights=None, offsets=None):
    if offsets is not None:
        return jax.ops.segment_sum(table[ids], np.repeat(range(BAGS), np.diff(offsets)), BAGS)
    rows = table[ids].astype(jnp.float32)
    return (rows if weights is None else rows * weights[..., None]).sum(1).astype(table.dtype)


@pytest.mark.kernels
def test_lookups_that_do_not_depend_on_each_other_share_a_call(native):
    shapes = (9, 3), (9, 16), (9, 5), (9, 20), (9, 2, 2)
    tables = [normal(i, *shape) for i, shape in enumerate(shapes)]
    tables[-1] = tables[-1].astype(jnp.float16)
    ids, weights = ids_of(0, BAGS, 2), normal(9, BAGS, 2)

    def gradient(tables, ids, weights):
        grad = jaxsparse.grad(mixed, (0, 2), has_aux=True)
        (grads, slopes), joined = grad(tables, ids, weights, jaxsparse.embedding_bag)
        return ([x.to_dense() for x in grads], slopes), joined

    compiled = jax.jit(gradient).lower(tables, ids, weights).compile()
    assert lookup_calls(compiled) == ["dot_rows", "sum_bags", "sum_bags"]
    expected = jax.jit(jax.grad(mixed, (0, 2), has_aux=True), static_argnums=3)
    assert_close(
        compiled(tables, ids, weights), expected(tables, ids, weights, by_indexing), 2e-3, 2e-3
    )

    ids[3, 0] = 9  # Outside the tables. Only plain indexing, in columns 3 to 19, clips it.
    (grads, _), joined = compiled(tables, ids, weights)
    is_nan = np.zeros(joined.shape, bool)
    is_nan[3, :3] = is_nan[3, 19:] = True
    np.testing.assert_array_equal(np.isnan(joined), is_nan)
    assert np.isfinite(grads[3]).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_sums_that_are_concatenated_are_written_in_their_places(native, dtype):
    def joined(tables, ids):
        pooled = jnp.concatenate([jaxsparse.embedding_bag(x, ids) for x in tables], axis=1)
        return (pooled**2).sum()

    tables = [jax.ShapeDtypeStruct((9, width), dtype) for width in (3, 4, 5, 6)]
    lowered = jax.jit(jaxsparse.value_and_grad(joined)).lower(tables, ids_of(0, BAGS, 2))
    compiled = compile_as_users_do(lowered)
    assert lookup_calls(compiled) == ["sum_bags"]
    assert not [
        x for x in compiled.as_text().splitlines() if "f32[6,18]" in x and "concatenate(" in x
    ]


def test_sharing_a_call_makes_no_sum_vary_between_devices(native):
    def body(tables, ids, own_table):
        def loss(tables):
            total = sum(jaxsparse.embedding_bag(x, ids).sum() for x in tables)
            return total, jaxsparse.embedding_bag(own_table, own_ids)

        own_ids = jax.lax.pcast(ids, "x", to="varying")
        return jaxsparse.value_and_grad(loss, has_aux=True)(tables)[0]

    mesh, whole, split = jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P(), jax.P("x")
    run = jax.shard_map(body, mesh=mesh, in_specs=(whole, whole, split), out_specs=(whole, split))
    table, ids = normal(0, 9, 4), ids_of(0, BAGS, 2)
    assert_close(
        jax.jit(run)([table] * 4, ids, table), (4 * table[ids].sum(), table[ids].sum(1)), 1e-4
    )


def _take(table, ids):
    return jnp.take(table, ids, axis=0, fill_value=0).sum(-2)


JOINED = {
    "bags, concatenated": (jaxsparse.embedding_bag, functools.partial(jnp.concatenate, axis=-1)),
    "bags, stacked": (jaxsparse.embedding_bag, functools.partial(jnp.stack, axis=1)),
    "single rows": (lambda table, ids: table[ids[:, 0]], jnp.hstack),
    "bags in rows": (_take, jnp.vstack),
    "masked": (lambda table, ids: jnp.where(ids[:, :1] > 3, _take(table, ids), 0), jnp.hstack),
    "masked by column": (lambda table, ids: jnp.tril(_take(table, ids)), jnp.hstack),
    "reshaped": (lambda table, ids: table[ids].sum(1).reshape(2, -1, table.shape[1]), jnp.dstack),
    "flattened": (lambda table, ids: table[ids].reshape(BAGS, -1), jnp.hstack),
}


@pytest.mark.parametrize("name", JOINED)
def test_tables_whose_sums_are_joined_get_their_own_gradients(native, name):
    look_up, join = JOINED[name]
    # The fourth table is wider where the join allows that, and the first is read twice.
    widths = [4, 4, 4, 8 if join is jnp.hstack else 4, 4]
    tables, ids = [normal(i, 9, width) for i, width in enumerate(widths)], ids_of(0, 6, BAGS, 2)

    def loss(tables, ids):
        joined = join([look_up(x, i) for x, i in zip([*tables, tables[0]], ids, strict=True)])
        return jnp.sin(joined * normal(7, *joined.shape)).sum()

    @jax.jit
    def both(tables, ids):
        return [x.to_dense() for x in jaxsparse.grad(loss)(tables, ids)], jax.grad(loss)(
            tables, ids
        )

    assert_close(*both(tables, ids), 1e-5, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_gradient_of_joined_sums_is_read_in_place(native, dtype):
    tx, count = jaxsparse.sgd(0.1), 100

    def step(tables, ids, slopes):
        loss = lambda x: (jnp.hstack([jaxsparse.embedding_bag(t, ids) for t in x]) * slopes).sum()  # noqa: E731
        return jaxsparse.apply_gradients(tx, jaxsparse.grad(loss)(tables), tx.init(tables), tables)

    tables, ids = [jnp.zeros((9, 64), dtype) for _ in range(4)], ids_of(0, count, 2)
    slopes = np.sign(normal(0, count, 4 * 64))
    compiled = compile_as_users_do(jax.jit(step, donate_argnums=0).lower(tables, ids, slopes))
    assert f"[{count},64]" not in compiled.as_text()
    expected = -0.1 * np.eye(9)[ids].sum(1).T @ slopes
    assert_close(np.hstack(compiled(tables, ids, slopes)[0]).astype(float), expected, 2**-8, 1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_a_plain_lookup_in_a_large_table_keeps_every_bit(native, mode):
    table, ids = normal(0, 40_000, 20), ids_of(0, 100, 3) * 5_000 - 1
    table[4_999, :3] = -0.0, 1e-42, np.inf
    ids[0, 0] = 50_000

    def loss(table, ids):
        rows = jnp.take(table, ids, axis=0, mode=mode)
        return jnp.tanh(rows).sum(), rows

    compiled = jax.jit(jaxsparse.grad(loss, has_aux=True)).lower(table, ids).compile()
    assert lookup_calls(compiled) == ["sum_bags"]
    (grad, rows), expected = compiled(table, ids), jax.jit(jax.grad(loss, has_aux=True))(table, ids)
    assert_same_bits(rows, expected[1])
    assert_close(grad.to_dense(), expected[0])

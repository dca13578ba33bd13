import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import jaxsparse
from jaxsparse import SparseRows, averaged_params, track_average, track_changes
from tests.helpers import (
    TABLE,
    TABLE_BYTES,
    assert_close,
    assert_same_bits,
    compile_as_users_do,
    extra_bytes,
    longest_gap,
    normal,
    zipf_batches,
)
from tests.tables.optimizers import only
from tests.tables.tracking import DECAY, as_float64, blend, both, start, train

SGD, ADAM, ONES = jaxsparse.sgd(1.0), jaxsparse.adam(0.1), jnp.ones((10, 4))
AVERAGED = track_average(SGD, DECAY)


@pytest.mark.parametrize(
    ("every_backend", "dtype", "decay"),
    [
        pytest.param("native", jnp.float32, 0.9999, marks=pytest.mark.kernels),
        pytest.param("native", jnp.bfloat16, 0.99, marks=pytest.mark.kernels),
        ("xla", jnp.float32, 0.9999),
        ("xla_gpu", jnp.float16, 0.999),
    ],
    indirect=["every_backend"],
)
def test_the_average_is_the_dense_one_after_long_gaps(every_backend, dtype, decay):
    tx, first = track_average(ADAM, decay), jnp.asarray(normal(0, 400, 3), dtype)
    batches = zipf_batches(2000, 2, 400)
    assert longest_gap(batches) > 1000

    @jax.jit
    def run(first):
        def step(carry, batch):
            grad = SparseRows(*batch, first.shape)
            table, state = jaxsparse.apply_gradients(tx, grad, carry[1], carry[0])
            return (table, state), table.astype(jnp.float32)

        # The count passes 2^24, beyond which a float32 cannot hold it.
        state = tx.init(first)._replace(count=jnp.int32(2**24 - 1000))
        (table, state), tables = jax.lax.scan(
            step, (first, state), (batches, normal(1, 2000, 2, 3))
        )
        return averaged_params(table.astype(jnp.float32), state), tables

    found, tables = run(first)
    expected = as_float64(first)
    for table in np.asarray(tables):
        expected = blend(expected, table, decay)
    assert np.abs(expected - as_float64(tables[-1])).max() > 0.1
    assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("decay", [0.0, DECAY])
def test_every_kind_of_parameter_is_averaged(backend, decay):
    matrix = BCOO((np.float32([1, 2]), np.int32([[0, 0], [1, 1]])), shape=(2, 2))
    shapes = {"vector": (5,), "cube": (3, 2, 4), "slabs": (3, 2, 4), "entries": (3, 4)}
    params = {name: normal(0, *shape) for name, shape in shapes.items()}
    params |= {"scalar": np.float32(1), "matrix": matrix, "fixed": np.arange(3), "absent": None}
    sparse_ndim, tx = {"vector": 1, "cube": 2, "slabs": 1, "entries": 2}, track_average(SGD, decay)

    @jax.jit
    def step(params, state, i):
        grads = {"scalar": 1.0, "matrix": matrix, "fixed": None, "absent": None}
        for name, k in sparse_ndim.items():
            index = jnp.stack([i % size for size in shapes[name][:k]])[None]
            grads[name] = SparseRows(index, jnp.ones((1, *shapes[name][k:])), shapes[name])
        return jaxsparse.apply_gradients(tx, grads, state, params)

    state, expected = jax.jit(tx.init)(params), as_float64(params)
    for i in 0, 1, 2, 2, 0:
        params, state = step(params, state, i)
        expected = blend(expected, params, decay)
    found = jax.jit(averaged_params)(params, state)
    assert jax.tree.structure(found) == jax.tree.structure(params)
    assert [x.dtype for x in jax.tree.leaves(found)] == [x.dtype for x in jax.tree.leaves(params)]
    assert_close(found, expected)


def test_rows_that_a_transformation_adds_are_averaged_too():
    extra = optax.stateless(lambda g, _: g + SparseRows([7], np.ones((1, 4)), ONES.shape))
    tx, table = track_average(optax.chain(extra, SGD), DECAY), ONES
    step = jax.jit(lambda grad, *rest: jaxsparse.apply_gradients(tx, grad, *rest))
    state, expected = tx.init(table), as_float64(table)
    for row in range(3):
        table, state = step(SparseRows([row], np.ones((1, 4)), ONES.shape), state, table)
        expected = blend(expected, table)
    assert table[7, 0] == -2
    assert_close(averaged_params(table, state), expected)


@jax.numpy_dtype_promotion("strict")
@jax.numpy_rank_promotion("raise")
def test_two_averages_nest_outside_jit_and_a_masked_parameter_is_its_own():
    tx = optax.masked(track_average(AVERAGED, 0.5), [True, False])
    grads = [SparseRows([1], np.ones((1, 4)), ONES.shape), ONES]
    params, state = jaxsparse.apply_gradients(tx, grads, tx.init([ONES, ONES]), [ONES, ONES])
    outer, inner = averaged_params(params, state), averaged_params(params, state[0].inner_state)
    assert_close([outer[0], inner[0]], [blend(1.0, params[0], 0.5), blend(1.0, params[0])])
    assert outer[1] is params[1]


def test_inside_multi_steps_a_step_is_an_accumulated_one():
    tx = jaxsparse.MultiSteps(AVERAGED, 2, slots=only(items=4, users=4))
    params = start()
    state, expected = tx.init(params), as_float64(params)
    for i in 0, 2, 4:
        params, state = train(tx, params, state, [i, i + 1])
        expected = blend(expected, params)
    assert_close(averaged_params(params, state), expected)


def test_the_average_follows_rows_that_are_reset_added_and_moved():
    tx, params = both(ADAM), start()
    params, state = train(tx, params, tx.init(params), range(4))
    before, order = (
        np.asarray(averaged_params(params, state)["items"]),
        [3, 11, 1, 7, 7, -1, 4, 5, 6, 0],
    )
    assert not np.allclose(before[[4, 7]], params["items"][np.r_[4, 7]], atol=1e-3)
    params, state = jaxsparse.reset_rows(tx, params, state, only(items=np.array([4])), 3.0)
    params, state = jaxsparse.grow(tx, params, state, only(items=np.full((2, 4), 5.0)))
    params, state = jaxsparse.select_rows(tx, params, state, only(items=np.array(order)), 9.0)
    before = np.concatenate([before[:4], [[3] * 4], before[5:], [[5] * 4] * 2, [[9] * 4]])
    expected = as_float64(averaged_params(params, state))
    assert_close(expected["items"], before[order])
    for i in range(4, 7):
        params, state = train(tx, params, state, [i])
        expected = blend(expected, params)
    assert_close(averaged_params(params, state), expected)


def pooled_step(tx, is_fused=True):
    def step(table, state, ids):
        value, grad = jaxsparse.value_and_grad(lambda t: (t[ids].mean(1) ** 2).sum())(table)
        if is_fused:
            return *jaxsparse.apply_gradients(tx, grad, state, table), value
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state, value

    operands = TABLE, jax.eval_shape(tx.init, TABLE), np.zeros((512, 20), np.int32)
    return compile_as_users_do(jax.jit(step, donate_argnums=(0, 1)).lower(*operands))


@pytest.mark.parametrize(
    ("tx", "calls"),
    [
        (track_changes(ADAM), 1),
        (both(jaxsparse.chain(jaxsparse.clip_by_global_norm(1.0), ADAM)), 3),
        (track_average(track_changes(ADAM), DECAY), 2),
    ],
    ids=["changes", "clipped", "both"],
)
def test_the_step_stays_fused_and_in_place(native, tx, calls):
    compiled = pooled_step(tx)
    assert len(re.findall('target="jaxsparse_step"', compiled.as_text())) == calls
    assert extra_bytes(compiled) < 1_000_000  # Less than a byte for each row of the table.


@pytest.mark.parametrize(
    ("backend", "tx", "is_fused"),
    [
        ("xla", both(ADAM), True),
        ("native", both(ADAM), False),
        ("native", both(optax.rmsprop(0.1)), True),
        ("native", both(jaxsparse.freeze_rows(ADAM, lambda t: np.arange(len(t)) < 5)), True),
    ],
    ids=["xla", "two calls", "lifted", "frozen"],
    indirect=["backend"],
)
def test_no_other_step_copies_the_table(backend, tx, is_fused):
    assert extra_bytes(pooled_step(tx, is_fused)) < TABLE_BYTES / 10


EXACT = jaxsparse.exact_adamw(0.1)
INJECTED = optax.inject_hyperparams(lambda decay: track_average(SGD, decay))(0.9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: track_average(0.9, SGD), TypeError, "not a transformation"),
        (lambda _: track_average(SGD, 1.0), ValueError, "below 1"),
        (lambda _: track_average(SGD, np.nan), ValueError, "below 1"),
        (lambda _: track_average(SGD, lambda count: 0.9), TypeError, "must be a constant"),
        (
            lambda _: jax.jit(INJECTED.update)(ONES, INJECTED.init(ONES), ONES),
            TypeError,
            "static_args",
        ),
        (lambda _: track_average(EXACT, DECAY).init(ONES), ValueError, "with exact_adamw"),
        (lambda s: averaged_params(ONES, (s, EXACT.init(ONES))), ValueError, "with exact_adamw"),
        (lambda s: AVERAGED.update(ONES, s), ValueError, "reads the parameters"),
        (lambda s: AVERAGED.update(ONES[:5], s, ONES[:5]), ValueError, "jaxsparse.grow"),
        (lambda s: averaged_params(s, ONES), ValueError, "holds nothing from track_average"),
        (lambda s: averaged_params([ONES], s), ValueError, "but there is none"),
        (lambda s: averaged_params(ONES[:5], s), ValueError, "its average has shape"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(AVERAGED.init(ONES))


def test_the_average_starts_at_the_parameters():
    assert_same_bits(averaged_params(ONES / 3, AVERAGED.init(ONES)), ONES / 3)

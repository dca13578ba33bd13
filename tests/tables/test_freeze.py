import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import SparseRows, catch_up, freeze_rows
from tests.helpers import (
    TABLE,
    TABLE_BYTES,
    assert_close,
    assert_same_bits,
    dense,
    normal,
    temporaries,
    training_step,
)
from tests.tables.optimizers import OPTIMIZERS, gradients, of_items, only, parameters, train_on_ids

ONES = np.ones((10, 4), np.float32)
FIRST_EIGHT = np.arange(10) < 8
EXACT = jaxsparse.exact_adamw(0.1, weight_decay=0.1)
KINDS = ["per_row_nadamw", "partial_rowwise_adam", "ftrl", "chain", "injected", "partition"]


@pytest.mark.parametrize("form", [lambda grads: grads, dense], ids=["sparse", "dense"])
@pytest.mark.parametrize("name", KINDS)
def test_frozen_rows_keep_every_bit_and_others_train_as_if_they_were_not_there(name, form):
    tx, params, flags = OPTIMIZERS[name], parameters(), np.isin(np.arange(10), [0, 3])
    frozen = freeze_rows(tx, only(items=flags))

    @jax.jit
    def run(params):
        params, state = jaxsparse.apply_gradients(tx, gradients(params, 0), tx.init(params), params)
        params = {**params, "items": params["items"].at[0].set(-0.0)}
        grads, others = gradients(params, 1), gradients(params, 1)
        poison = SparseRows([3], jnp.full((1, 4), jnp.nan), (10, 4))
        grads["items"] += poison
        others["items"] = SparseRows([1, -1, -1, 8], normal(1, 4, 4), (10, 4))
        return (
            (params, state),
            jaxsparse.apply_gradients(frozen, form(grads), state, params),
            jaxsparse.apply_gradients(tx, form(others), state, params),
        )

    def check(path, before, after, without):
        rows = flags if of_items(path, before) else np.zeros(before.shape, bool)
        assert_same_bits(np.asarray(after)[rows], np.asarray(before)[rows])
        assert_close(np.asarray(after)[~rows], np.asarray(without)[~rows])

    jax.tree.map_with_path(check, *run(params))


def test_frozen_weights_and_moments_count_in_no_norm():
    """LAMB scales by the norms of the parameter and of Adam's step."""
    tx, table, grad = optax.lamb(0.1, weight_decay=0.1), normal(0, 10, 4), normal(1, 10, 4)
    state = jax.jit(tx.update)(grad, tx.init(table), table)[1]
    updates, _ = jax.jit(freeze_rows(tx, FIRST_EIGHT).update)(grad, state, table)
    rest = jax.tree.map(lambda x: x[8:] if x.ndim else x, (grad, state, table))
    assert_close(updates, np.concatenate([np.zeros((8, 4)), jax.jit(tx.update)(*rest)[0]]))


def test_only_two_rows_train(backend):
    tx = freeze_rows(jaxsparse.adamw(0.1, weight_decay=0.1), lambda p: jnp.arange(len(p)) < 8)
    table, _ = train_on_ids(tx, ONES, tx.init(ONES), *[[2, 9]] * 10)
    assert_same_bits(table[:9], ONES[:9])
    assert_close(table[9], np.full(4, -0.0518), atol=1e-4)


@pytest.mark.kernels
def test_exact_adamw_neither_catches_up_frozen_rows_nor_charges_them_later(backend):
    tx, start = freeze_rows(EXACT, FIRST_EIGHT), jnp.asarray(ONES).at[0].set(-0.0)
    first = tx.init(start)
    table, state = train_on_ids(tx, start, first, *[[2, 9]] * 10)
    for rows in jnp.arange(10), None:
        caught_up, later = catch_up(table, state, rows)
        assert_same_bits(caught_up[:8], start[:8])
        assert_close(caught_up[8:, 0], np.array([0.9044, -0.0518]), atol=1e-4)
        for old, new in zip(first.values(), later.values(), strict=True):
            assert_same_bits(*([x[:8] for x in (s.mu, s.nu, s.owed)] for s in (old, new)))

    # Row 8 is frozen while ten steps behind, which it gets once it is thawed.
    table, state = train_on_ids(freeze_rows(EXACT, np.arange(10) > 6), table, state, *[[-1]] * 3)
    assert_close(catch_up(table, state)[0][6:9, 0], np.array([0.99**3, 1, 1]))
    table, state = train_on_ids(freeze_rows(EXACT, None), table, state, [-1])
    table, state = train_on_ids(EXACT, table, state, [-1])
    assert_close(catch_up(table, state)[0][6:9, 0], 0.99 ** np.array([5, 2, 12]))


def test_exact_adamw_with_dense_and_missing_gradients_and_new_rows():
    tx = freeze_rows(EXACT, FIRST_EIGHT)
    table, state = ONES, EXACT.init(ONES)
    for grad in np.zeros_like(ONES), None:
        table, state = jax.jit(jaxsparse.apply_gradients, static_argnums=0)(tx, grad, state, table)
    table, state = jaxsparse.reset_rows(tx, table, state, [7, 9], 2.0)
    longer = freeze_rows(EXACT, np.r_[FIRST_EIGHT, False, True])
    table, state = jaxsparse.grow(longer, table, state, ONES[:2])
    table, state = train_on_ids(longer, table, state, [-1])
    assert_close(catch_up(table, state)[0][6:, 0], np.array([1, 2, 0.99**3, 1.98, 0.99, 1]))


def test_inside_a_partition_without_parameters_and_with_traced_flags():
    params = {"items": ONES, "mlp": {"bias": ONES[0]}}

    @jax.jit
    def updates(flags):
        inner = freeze_rows(jaxsparse.sgd(1.0, 0.9), {"items": flags, "mlp": None})
        tx = optax.partition({"a": inner, "b": optax.sgd(1.0)}, {"items": "a", "mlp": "b"})
        return tx.update(params, tx.init(params))[0]

    assert updates(FIRST_EIGHT)["items"][:, 0].tolist() == [0] * 8 + [-1] * 2


def test_a_stack_of_tables_freezes_along_its_first_axis():
    tx, table = freeze_rows(jaxsparse.sgd(1.0), np.array([True, False])), jnp.zeros((2, 3, 1))
    grad = SparseRows([[0, 2], [1, 0]], jnp.ones((2, 1)), table.shape)
    assert tx.update(grad, tx.init(table))[0].to_dense().ravel().tolist() == [0, 0, 0, -1, 0, 0]


@pytest.mark.parametrize("name", ["adam", "exact"])
def test_a_sparse_step_stays_in_place(name):
    tx = freeze_rows(OPTIMIZERS[name], np.arange(len(TABLE)) % 2 == 0)
    step = training_step(lambda table, ids: table[ids].sum(), tx)
    assert temporaries(step, tx, TABLE, jnp.arange(100)) < TABLE_BYTES / 500


def step_with(tx, state=None):
    return tx.update(ONES, tx.init(ONES) if state is None else state, ONES)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: freeze_rows(FIRST_EIGHT, EXACT), TypeError, "The order is"),
        (lambda: freeze_rows(EXACT, np.arange(8)).init(ONES), TypeError, r"must be bool\[10\]"),
        (lambda: freeze_rows(EXACT, True).init(ONES), TypeError, r"must be bool\[10\]"),
        (lambda: step_with(freeze_rows(EXACT, FIRST_EIGHT[:9])), ValueError, "9 flags"),
        (
            lambda: jax.jit(lambda x: freeze_rows(EXACT, x).init(ONES))(FIRST_EIGHT),
            TypeError,
            "traced",
        ),
        (lambda: step_with(freeze_rows(freeze_rows(EXACT, FIRST_EIGHT), None)), ValueError, "once"),
        (lambda: step_with(EXACT, freeze_rows(EXACT, FIRST_EIGHT).init(ONES)), TypeError, "thaw"),
        (lambda: jaxsparse.chain(freeze_rows(EXACT, None), optax.scale(2)), ValueError, "last"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()

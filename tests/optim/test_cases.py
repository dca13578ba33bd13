"""Checks inputs that trip other tools, optax's wrappers, and the messages for mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import SparseRows
from tests.helpers import assert_close, assert_same_bits, take_step


def rows(ids, value=1.0):
    return SparseRows(ids, np.ones((len(ids), 4)) * np.reshape(value, (-1, 1)), (10, 4))


def first_column(tx, *grads, table=None):
    table = jnp.zeros((10, 4)) if table is None else table
    state = tx.init(table)
    for grad in grads:
        updates, state = tx.update(grad, state, table)
        table = optax.apply_updates(table, updates)
    return np.asarray(table[:, 0], np.float64)


def only(**values):
    return np.array([values.get(f"r{i}", 0) for i in range(10)])


def test_row_zero_is_updated_once_among_duplicates(backend):
    assert_close(first_column(jaxsparse.sgd(0.1), rows([0, 3, 3, 3])), only(r0=-0.1, r3=-0.3))


def test_a_listed_row_is_touched_even_by_zeros(backend):
    moved = first_column(jaxsparse.sgd(1.0, 0.5), rows([1, 2]), rows([1], 0.0))
    assert_close(moved, only(r1=-1.5, r2=-1))


def test_apply_if_finite_ignores_padding_and_rejects_real_nan(backend):
    tx = optax.apply_if_finite(jaxsparse.adam(0.1), 5)
    moved = first_column(tx, rows([2, 3], [np.nan, 1]), rows([-1, 4], [np.nan, 1]))
    assert_close(moved, only(r4=-0.1))


def test_partition_and_masked_take_a_tree_of_labels():
    params, grads = (
        {"t": jnp.zeros((10, 4)), "b": jnp.zeros(2)},
        {"t": rows([1, 1]), "b": jnp.ones(2)},
    )
    tx = optax.partition({"t": jaxsparse.sgd(1.0), "b": optax.adam(0.1)}, {"t": "t", "b": "b"})
    tx = optax.chain(tx, optax.masked(jaxsparse.sgd(-2.0), {"t": True, "b": False}))
    moved, _ = take_step(tx, params, tx.init(params), grads)
    assert_close((moved["t"][:, 0], moved["b"]), (only(r1=-4), np.full(2, -0.1)))


@pytest.mark.parametrize(
    "name", ["adam", "adamw", "adagrad", "sgd", "rowwise_adagrad", "partial_rowwise_adam", "ftrl"]
)
def test_injected_hyperparameters_take_effect(name):
    build, table = getattr(jaxsparse, name), jnp.ones((10, 4))
    tx = optax.inject_hyperparams(build)(0.1)
    state = tx.init(table)
    state.hyperparams["learning_rate"] = jnp.float32(0.5)
    moved, _ = jax.jit(take_step, static_argnums=0)(tx, table, state, rows([1]))
    assert_close(
        moved, take_step(build(0.5), table, build(0.5).init(table), rows([1]))[0], atol=1e-5
    )


def test_half_precision_betas_are_refused():
    with pytest.raises(ValueError, match="hyperparam_dtype=jnp.float32"):
        optax.inject_hyperparams(jaxsparse.adam)(0.1).init(jnp.zeros(3, jnp.bfloat16))


def test_a_float16_table_stays_finite(backend):
    moved = first_column(
        jaxsparse.adam(0.1), rows([1, 2], [1e-3, 0]), table=jnp.zeros((10, 4), "float16")
    )
    assert_close(moved, only(r1=-0.1), rtol=1e-3)


def test_half_precision_state_from_stock_optax_is_widened(backend):
    table = jnp.zeros((10, 4), "float16")
    moved, state = take_step(
        jaxsparse.adam(0.1), table, optax.adam(0.1).init(table), rows([1], 1e-3)
    )
    assert state[0].nu.dtype == "float32"
    assert_close(moved[:, 0], only(r1=-0.1), rtol=1e-3)


@pytest.mark.parametrize(("per_row_count", "expected"), [(False, -0.1 * 10**0.5), (True, -0.1)])
def test_a_row_first_touched_late(backend, per_row_count, expected):
    tx, table = jaxsparse.adam(0.1, per_row_count=per_row_count), jnp.zeros((10, 4))
    state = optax.tree.set(tx.init(table), count=jnp.int32(99_999))
    assert_close(take_step(tx, table, state, rows([1]))[0][:, 0], only(r1=expected))


def test_ftrl_is_finite_at_rate_zero_and_with_empty_accumulators(backend):
    tx = jaxsparse.ftrl(optax.linear_schedule(0, 0.1, 1), initial_accumulator_value=0.0)
    table = jnp.ones((10, 4))
    assert_close(first_column(tx, rows([1]), table=table), np.ones(10))
    moved = first_column(tx, rows([1]), rows([1, 2], [1, 0]), table=table)
    assert_close(moved, 1 + only(r1=-0.1))


def test_apply_updates_skips_none_on_either_side():
    moved = jaxsparse.apply_updates({"a": None, "b": jnp.ones(2)}, {"a": jnp.ones(2), "b": None})
    assert moved["a"] is None
    assert_same_bits(moved["b"], jnp.ones(2))


PAIR = (jnp.array([1, 2]), jnp.ones((2, 4)))


@pytest.mark.parametrize(
    "tx",
    [jaxsparse.adam(0.1), jaxsparse.sgd(0.1), jaxsparse.lift(optax.lion(0.1))],
    ids=["adam", "sgd", "lift"],
)
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"t": PAIR}, r"\['t'\].*jaxsparse.SparseRows\(indices"),
        ({"t": jnp.ones((2, 4))}, r"\['t'\] has shape \(2, 4\).*\(10, 4\).*wrap"),
        ({"t": "small"}, r"\['t'\] has shape \(9, 4\).*whole table's shape"),
        ({"t": jnp.ones((10, 4), int)}, r"\['t'\] has dtype int32"),
        ({"u": jnp.ones((10, 4))}, r"gradient at \['u'\], but no .*tx.init"),
        ({}, r"at \['t'\], but no gradient.*None"),
    ],
)
def test_mistakes_name_the_leaf_and_the_fix(tx, grads, message):
    if isinstance(grads.get("t"), str):
        grads = {"t": SparseRows([1], jnp.ones((1, 4)), (9, 4))}
    params = {"t": jnp.zeros((10, 4))}
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(grads, tx.init(params), params)
    if "int32" not in message:
        with pytest.raises(ValueError, match=message):
            jaxsparse.apply_updates(params, grads)


def test_other_mistakes_say_what_to_do():
    table = jnp.zeros((10, 4))
    with pytest.raises(TypeError, match="wrap it"):
        jaxsparse.sgd(0.1).update(PAIR, jaxsparse.sgd(0.1).init(table))
    with pytest.raises(ValueError, match=r"tx.update\(grads, state, params\)"):
        jaxsparse.adamw(0.1).update(rows([1]), jaxsparse.adamw(0.1).init(table))
    with pytest.raises(ValueError, match="in that order"):
        jaxsparse.adam(0.1).update(rows([1]), table)
    for tx in (
        jaxsparse.adam(0.1),
        jaxsparse.rowwise_adagrad(0.1),
        jaxsparse.lift(optax.adam(0.1)),
    ):
        with pytest.raises(ValueError, match="and its state, use jaxsparse.grow"):
            tx.update(rows([1]), tx.init(table[:5]), table)

"""Checks how updates are applied: stochastic rounding, and leaves that are not arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import SparseRows
from tests import wrappers
from tests.helpers import assert_same_bits, normal


@pytest.mark.parametrize(
    ("backend", "sparse"), [("native", True), ("xla", True), ("xla", False)], indirect=["backend"]
)
@pytest.mark.parametrize(
    ("dtype", "low", "gap"),
    [("bfloat16", 1.0, 2**-7), ("bfloat16", -3.0, 2**-6), ("float16", 1.0, 2**-10),
     ("float16", -3.0, 2**-9), ("float16", 0.0, 2**-24), ("float16", -(2**-20), 2**-24)],
)  # fmt: skip
def test_stochastic_rounding_is_unbiased(backend, dtype, low, gap, sparse):
    table = jnp.full((400, 250), low, dtype)
    for fraction in (0.0, 0.01, 0.3, 0.9):
        update = jnp.full(table.shape, fraction * gap)
        update = SparseRows(np.arange(400), update, table.shape) if sparse else update
        moved = jaxsparse.apply_updates(table, update, key=jax.random.key(0))
        up = (np.asarray(moved, np.float64) - low) / gap
        assert set(np.unique(up)) <= {0, 1}
        variance = fraction * (1 - fraction)
        assert abs(up.mean() - fraction) <= 4 * np.sqrt(variance / up.size)
        for axis in (0, 1):  # No two rows, and no two columns, share their random bits.
            assert up.mean(axis).var() <= 1.5 * variance / up.shape[axis]


def test_each_key_and_each_leaf_gets_its_own_bits():
    params, updates = [jnp.ones(500, "bfloat16")] * 2, [jnp.full(500, 2**-8)] * 2
    first, again, other = (
        jaxsparse.apply_updates(params, updates, key=jax.random.key(i)) for i in (0, 0, 1)
    )
    assert_same_bits(first, again)
    assert (first[0] != first[1]).any()
    assert (first[0] != other[0]).any()


@pytest.mark.parametrize(("stochastic", "expected"), [(False, -0.5), (True, -1.5)])
def test_small_steps_add_up_in_bfloat16_only_with_a_key(backend, stochastic, expected):
    tx, table = jaxsparse.adam(1e-3), jnp.zeros((10, 64), "bfloat16")

    def step(carry, key):
        updates, state = tx.update(SparseRows([3], jnp.ones((1, 64)), table.shape), carry[1])
        return (
            jaxsparse.apply_updates(carry[0], updates, key=key if stochastic else None),
            state,
        ), None

    (table, _), _ = jax.lax.scan(
        step, (table, tx.init(table)), jax.random.split(jax.random.key(0), 1500)
    )
    assert np.asarray(table[3], np.float64).mean() == pytest.approx(expected, abs=0.04)
    assert not table.at[3].set(0).any()


def half_precision_step():
    """Returns parameters of three dtypes, of which one is infinite in part, and their gradients."""
    params = {"table": normal(0, 9, 64), "bias": normal(1, 64), "scale": normal(2, 3)}
    params["bias"][0] = -np.inf
    grads = {"table": SparseRows([7, 2, 7, -1], normal(3, 4, 64), (9, 64))}
    grads |= {"bias": normal(4, 64), "scale": normal(5, 3)}
    dtypes = {"table": "bfloat16", "bias": "float16", "scale": "float32"}
    return {name: jnp.asarray(x, dtypes[name]) for name, x in params.items()}, grads


@pytest.mark.parametrize(
    ("backend", "tx"),
    [
        ("native", jaxsparse.adam(1e-3)),
        ("xla", jaxsparse.adam(1e-3)),
        ("xla", optax.chain(jaxsparse.clip_by_global_norm(0.1), jaxsparse.sgd(0.1))),
        ("native", optax.apply_if_finite(jaxsparse.adamw(1e-3, weight_decay=0.0), 3)),
        ("native", jaxsparse.exact_adamw(1e-3, mask={"table": True, "bias": False, "scale": True})),
        ("native", jaxsparse.chain(optax.scale_by_lion(), jaxsparse.scale_by_learning_rate(1e-3))),
    ],
    indirect=["backend"],
)
def test_a_key_for_update_rounds_as_a_key_for_apply_updates_does(backend, tx):
    @jax.jit
    def steps(params, grads, key):
        plain, _ = tx.update(grads, tx.init(params), params)
        ahead, _ = tx.update(grads, tx.init(params), params, key=key)
        expected = jaxsparse.apply_updates(params, plain, key=key)
        return optax.apply_updates(params, ahead), expected, optax.apply_updates(params, plain)

    ours, expected, nearest = steps(*half_precision_step(), jax.random.key(0))
    assert_same_bits(ours, expected)
    assert all((ours[name] != nearest[name]).any() for name in ("table", "bias"))


@pytest.mark.parametrize("name", wrappers.WRAPPERS)
def test_every_wrapper_passes_a_key_on_to_its_optimizer(name):
    tx = wrappers.WRAPPERS[name].wrap(jaxsparse.sgd(1.0))
    params = {name: jnp.ones(shape, "bfloat16") for name, shape in wrappers.SHAPES.items()}
    grads = {
        name: SparseRows(np.array([0, 1, 3]), np.full((3, x.shape[1]), 1e-3, "float32"), x.shape)
        for name, x in params.items()
        if name != "head"
    } | {"head": jnp.zeros(3)}

    def step(carry, key):
        updates, state = tx.update(grads, carry[1], carry[0], key=key)
        return (optax.apply_updates(carry[0], updates), state), None

    keys = jax.random.split(jax.random.key(0), 16)
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), keys)
    # A step is under half the gap below 1, so rounding to nearest would move nothing.
    assert np.flatnonzero((np.float32(params["table"]) < 1).any(1)).tolist() == [0, 1, 3]


def test_changing_updates_that_a_key_has_rounded_warns():
    later = jaxsparse.scale_by_learning_rate(0.1, flip_sign=False)
    tx, (params, grads) = optax.chain(jaxsparse.sgd(0.1), later), half_precision_step()
    with pytest.warns(UserWarning, match="after the optimizer has rounded them"):
        jax.eval_shape(lambda: tx.update(grads, tx.init(params), params, key=jax.random.key(0)))


def test_a_lifted_optimizer_warns_that_a_key_for_update_rounds_nothing():
    tx, (params, grads) = jaxsparse.lift(optax.sgd(0.1)), half_precision_step()
    with pytest.warns(UserWarning, match="does not round half-precision weights"):
        jax.eval_shape(lambda: tx.update(grads, tx.init(params), params, key=jax.random.key(0)))


@pytest.mark.parametrize("lift", [False, True])
def test_leaves_that_are_not_arrays_pass_through_a_jitted_step(lift):
    tx = jaxsparse.lift(optax.sgd(0.5, 0.9)) if lift else jaxsparse.sgd(0.5, 0.9)
    others = {"name": "items", "activation": jnp.tanh, "width": 3, "dropout": 0.5}
    others |= {"dtype": np.dtype("float32"), "type": np.float32, "key": jax.random.key(0)}
    absent = dict.fromkeys(others)

    @jax.jit
    def step(table):
        # Python numbers are parameters too, if they have a gradient or state.
        trained = {"table": table, "scale": 2.0, "resting": 1.0}
        grads = {"table": SparseRows([1], [4.0], (2,)), "scale": 2.0, "resting": None} | absent
        new, _ = jaxsparse.apply_gradients(tx, grads, tx.init(trained | absent), trained | others)
        assert all(new[name] is leaf for name, leaf in others.items())
        return new["table"], new["scale"], new["resting"]

    assert [x.tolist() for x in step(jnp.zeros(2))] == [[0, -2], 1, 1]

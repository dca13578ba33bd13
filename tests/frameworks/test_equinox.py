"""Compares with equinox's own training with Adagrad, whose lazy and dense steps agree."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxsparse
from tests.helpers import assert_close

IDS = jnp.array([3, 3, 7])


def build(rows=10):
    keys = jax.random.split(jax.random.key(0))
    return eqx.nn.Sequential(
        [eqx.nn.Embedding(rows, 4, key=keys[0]), eqx.nn.MLP(4, 1, 3, 1, key=keys[1])]
    )


def make_step(module, tx, donate="all-except-first"):
    @module.filter_value_and_grad(has_aux=True)
    def loss(model, ids, *, power):
        outputs = jax.vmap(model)(ids)
        return ((outputs - 1) ** power).sum(), outputs

    @eqx.filter_jit(donate=donate)
    def step(ids, model, state):
        values, grads = loss(model, ids, power=2)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return module.apply_updates(model, updates), state, values

    return step


def test_training_matches():
    results = []
    for module, tx in (jaxsparse.equinox, jaxsparse.adagrad(0.1)), (eqx, optax.adagrad(0.1)):
        model, step = build(), make_step(module, tx)
        state = tx.init(eqx.filter(model, eqx.is_array))
        for i in range(4):
            model, state, values = step((IDS + i) % 10, model, state)
        results.append(eqx.filter((model, state, values), eqx.is_array))
    assert_close(*results)


@pytest.mark.parametrize(
    ("donate", "healthy"), [("all", True), ("all-except-first", True), ("none", False)]
)
def test_check_step_reads_filter_jit(donate, healthy):
    model, tx = build(100_000), jaxsparse.adam(0.1)
    state = tx.init(eqx.filter(model, eqx.is_array))
    report = jaxsparse.check_step(make_step(jaxsparse.equinox, tx, donate), IDS, model, state)
    assert "sparse gradient" in str(report)
    assert report.problems == [] if healthy else "not donated" in report.problems[0]


@pytest.mark.parametrize(
    ("tx", "dense"),
    [
        (jaxsparse.adagrad(0.1), optax.adagrad(0.1)),
        (jaxsparse.lift(optax.adagrad(0.1)), optax.adagrad(0.1)),
        (jaxsparse.exact_adamw(0.1, weight_decay=0.0), optax.adam(0.1)),
    ],
)
def test_apply_gradients_takes_a_whole_model(tx, dense):
    layers = eqx.nn.Embedding(weight=jnp.ones((9, 2))), eqx.nn.Lambda(jnp.sin), eqx.nn.Dropout(0.0)
    model = {"net": eqx.nn.Sequential(layers), "counts": jnp.arange(3)}
    params = eqx.filter(model, eqx.is_inexact_array)

    def loss(model):
        return jax.vmap(model["net"])(IDS).sum()

    @eqx.filter_jit
    def steps(model):
        grads = jaxsparse.equinox.filter_grad(loss)(model)
        updates, _ = dense.update(eqx.filter_grad(loss)(model), dense.init(params))
        ours, _ = jaxsparse.apply_gradients(tx, grads, tx.init(params), model)
        return ours, eqx.apply_updates(model, updates)

    assert eqx.tree_equal(*steps(model), rtol=1e-5)  # This also compares what is not an array.


def test_sparse_takes_a_tree_like_the_model():
    model = build()
    for wish in True, False:
        flags = eqx.tree_at(lambda m: m[0].weight, jax.tree.map(lambda _: False, model), wish)
        grads = jaxsparse.equinox.filter_grad(lambda m: m(IDS[0]).sum(), sparse=flags)(model)
        assert jaxsparse.is_sparse(grads[0].weight) == wish

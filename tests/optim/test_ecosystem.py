"""Compares training with flax, equinox, orbax and BCOO with the same model under dense optax."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental.sparse import BCOO

import jaxsparse
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compile_as_users_do,
    normal,
    take_step,
)

BATCHES = np.random.default_rng(0).integers(0, 20, (4, 6))
# Adagrad's lazy step is its dense one, so whole runs can be compared.
SPARSE, DENSE = (jaxsparse, jaxsparse.adagrad(0.1)), (jax, optax.adagrad(0.1))


def test_flax_train_state():
    model = nn.Sequential([nn.Embed(20, 4), nn.Dense(2)])

    def train(library, tx):
        @jax.jit
        def step(state, ids):
            grads = library.grad(lambda p: jnp.sin(state.apply_fn(p, ids)).sum())(state.params)
            assert jaxsparse.is_sparse(grads["params"]["layers_0"]["embedding"]) == (
                library is jaxsparse
            )
            return state.apply_gradients(grads=grads)

        params = model.init(jax.random.key(0), BATCHES[0])
        return functools.reduce(
            step, BATCHES, TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        )

    assert_close(train(*SPARSE), train(*DENSE))


def test_nnx_optimizer_keeps_batch_norm_and_dropout_state():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(20, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, ids):
            return jnp.sin(self.dropout(self.norm(self.embed(ids)))).sum()

    @nnx.jit
    def sparse_step(model, optimizer, ids):
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params):
            local = nnx.merge(graph, params, rest, copy=True)
            return local(ids), nnx.state(local, nnx.Not(nnx.Param))

        grads, rest = jaxsparse.grad(loss, has_aux=True)(params)
        assert any(map(jaxsparse.is_sparse, jax.tree.leaves(grads, is_leaf=jaxsparse.is_sparse)))
        nnx.update(model, rest)
        optimizer.update(model, grads)

    @nnx.jit
    def dense_step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: model(ids))(model))

    def train(step, tx):
        model = Model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for ids in BATCHES:
            step(model, optimizer, ids)
        assert model.norm.mean[...].any()
        return nnx.state(model, nnx.Not(nnx.RngKey)), nnx.state(optimizer)

    assert_close(train(sparse_step, SPARSE[1]), train(dense_step, DENSE[1]), atol=1e-5)


def test_equinox():
    def train(library, tx):
        key = jax.random.key(0)
        model = eqx.nn.Sequential(
            [eqx.nn.Embedding(20, 4, key=key), eqx.nn.MLP(4, 1, 4, 1, key=key)]
        )
        params, static = eqx.partition(model, eqx.is_inexact_array)

        @jax.jit
        def step(carry, ids):
            grads = library.grad(lambda p: jax.vmap(eqx.combine(p, static))(ids).sum())(carry[0])
            assert jaxsparse.is_sparse(grads.layers[0].weight) == (library is jaxsparse)
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return functools.reduce(step, BATCHES, (params, tx.init(params)))

    assert_close(train(*SPARSE), train(*DENSE))


def loss(params, ids):
    return jnp.sin(params["table"][ids] * params["scale"]).sum()


def start():
    return {"table": jnp.asarray(normal(0, 20, 4)), "scale": jnp.ones(())}


def test_orbax_resumes_bit_for_bit_and_moves_to_and_from_optax(tmp_path):
    schedule = optax.linear_schedule(0.1, 0.01, 9)
    ours, theirs = jaxsparse.adamw(schedule), optax.adamw(schedule)

    def train(library, tx, carry):
        step = jax.jit(lambda carry, ids: take_step(tx, *carry, library.grad(loss)(carry[0], ids)))
        return functools.reduce(step, BATCHES, carry)

    def through_disk(name, carry, tx):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, carry)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / name, (start(), tx.init(start())))

    carry = train(jaxsparse, ours, (start(), ours.init(start())))
    assert_same_bits(
        train(jaxsparse, ours, through_disk("a", carry, ours)), train(jaxsparse, ours, carry)
    )
    stock = train(jax, theirs, through_disk("b", carry, theirs))
    assert_same_bits(stock, train(jax, theirs, carry))
    assert_same_bits(
        train(jaxsparse, ours, through_disk("c", stock, ours)), train(jaxsparse, ours, stock)
    )


def test_accumulating_gives_the_gradient_of_the_whole_batch():
    first, *rest = (jaxsparse.grad(loss)(start(), ids) for ids in BATCHES)
    total = jax.tree.map(lambda a, *b: sum(b, a), first, *rest, is_leaf=jaxsparse.is_sparse)
    looped = jaxsparse.grad(lambda p: jax.lax.map(lambda ids: loss(p, ids), BATCHES).sum())(start())
    assert all(jaxsparse.is_sparse(grads["table"]) for grads in (total, looped))
    assert_close((total, looped), (jax.grad(loss)(start(), BATCHES),) * 2)


def matrix():
    return BCOO((jnp.array([1.0, -2, 3]), jnp.array([[2, 1], [0, 3], [1, 0]])), shape=(3, 4))


@pytest.mark.parametrize(
    "tx",
    [jaxsparse.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 0, p)), jaxsparse.ftrl(0.1),
     jaxsparse.adagrad(0.1), jaxsparse.sgd(0.1, 0.9), jaxsparse.rowwise_adagrad(0.1),
     jaxsparse.partial_rowwise_adam(0.1), jaxsparse.exact_adamw(0.1),
     jaxsparse.chain(jaxsparse.clip_by_global_norm(0.1), optax.lamb(0.1))],
)  # fmt: skip
@pytest.mark.parametrize("apply", [optax.apply_updates, jaxsparse.apply_updates])
def test_a_bcoo_parameter_trains_its_stored_values(tx, apply):
    x, indices = normal(0, 4, 2), matrix().indices
    params, values = {"w": matrix()}, {"w": matrix().data}
    state, expected_state = tx.init(params), tx.init(values)
    for _ in range(2):
        grads = jaxsparse.grad(lambda p: jnp.sin(p["w"] @ x).sum())(params)
        expected = jax.grad(
            lambda v: jnp.sin(jnp.zeros((3, 4)).at[tuple(indices.T)].set(v["w"]) @ x).sum()
        )(values)
        assert_same_bits(grads["w"].indices, indices)
        updates, state = tx.update(grads, state, params)
        params = apply(params, updates)
        values, expected_state = take_step(tx, values, expected_state, expected)
    assert_same_bits(params["w"].indices, indices)
    assert_close((params["w"].data, state), (values, expected_state))


def test_a_huge_bcoo_weight_in_a_flax_module_costs_its_stored_values():
    size = 1_000_000

    class Layer(nnx.Module):
        def __init__(self):
            indices = jnp.stack([jnp.arange(100) * 9973] * 2, axis=1)
            self.weight = nnx.Param(BCOO((jnp.ones(100), indices), shape=(size, size)))

    graph, params = nnx.split(Layer())
    tx = jaxsparse.adam(0.1)

    @jax.jit
    def step(params, state, x):
        grads = jaxsparse.grad(lambda p: (nnx.merge(graph, p).weight.get_value() @ x).sum())(params)
        return take_step(tx, params, state, grads)

    operands = params, tx.init(params), jnp.ones(size)
    assert (
        compile_as_users_do(step.lower(*operands)).memory_analysis().temp_size_in_bytes
        < 3 * 4 * size
    )
    params, state = step(*operands)
    assert_close(nnx.merge(graph, params).weight.get_value().data, np.full(100, 0.9))
    assert {x.size for x in jax.tree.leaves(state)} == {1, 100}

"""Trains through each adapter under each wrapper of tests/wrappers.py, against its dense oracle."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsparse
from tests import wrappers
from tests.helpers import assert_close
from tests.optim import reference
from tests.wrappers import FROZEN, SHAPES, SLOTS, WRAPPERS, K


def wrap(name, tx, like):
    """Applies a wrapper. `like` turns a dict into the adapter's kind of tree, for masks and the like."""
    if name == "MultiSteps":
        return jaxsparse.MultiSteps(tx, K, slots=like(SLOTS))
    if name == "masked":
        return optax.masked(tx, like({"head": True, "other": False, "table": True}))
    if name == "partition":
        labels = like({"head": "a", "other": "b", "table": "a"})
        # optax would call an equinox module of labels, taking it for a function.
        return optax.partition({"a": tx, "b": jaxsparse.sgd(0.5)}, lambda _: labels)
    if name == "freeze_rows":
        return jaxsparse.freeze_rows(tx, like({"head": None, "other": None, "table": FROZEN}))
    return WRAPPERS[name].wrap(tx)


def loss(params, batch):
    """Computes a loss whose gradients are the batch's."""
    total = (params["head"] * batch["head"]).sum()
    for name in "other", "table":
        ids, values = batch[name]
        rows = params[name].at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        total += (rows * values).sum()
    return total


def train_with_keras(make_tx, batches):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.params = {name: self.add_weight(shape, "zeros") for name, shape in SHAPES.items()}
            self.built = True

        def call(self, batch):
            params = {name: x.value for name, x in self.params.items()}
            return loss(params, jax.tree.map(lambda x: x[0], batch))[None]

    model = Model()
    model.set_weights(list(wrappers.start().values()))
    tx = make_tx(lambda tree: list(tree.values()))
    jaxsparse.keras.compile(model, tx, loss=lambda _, value: value)
    x = jax.tree.map(lambda *xs: np.stack(xs), *batches)
    model.fit(x, np.zeros(len(batches)), batch_size=1, shuffle=False, verbose=0)
    return dict(zip(SHAPES, model.get_weights(), strict=True))


def train_with_nnx(make_tx, batches):
    model = nnx.Dict({name: nnx.Param(jnp.asarray(x)) for name, x in wrappers.start().items()})
    optimizer = nnx.Optimizer(model, make_tx(nnx.State), wrt=nnx.Param)

    def params_of(model):
        return {name: model[name][...] for name in SHAPES}

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        optimizer.update(model, jaxsparse.nnx.grad(lambda m: loss(params_of(m), batch))(model))

    for batch in batches:
        step(model, optimizer, batch)
    return params_of(model)


class Module(eqx.Module):
    head: jax.Array
    other: jax.Array
    table: jax.Array
    activation: object = None

    def __call__(self, batch):
        return self.activation(loss(vars(self), batch))


def train_with_equinox(make_tx, batches):
    model = Module(**jax.tree.map(jnp.asarray, wrappers.start()), activation=lambda x: x)
    tx = make_tx(lambda tree: Module(**tree))
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, state, batch):
        grads = jaxsparse.equinox.filter_grad(lambda model: model(batch))(model)
        return jaxsparse.apply_gradients(tx, grads, state, model)

    for batch in batches:
        model, state = step(model, state, batch)
    return {name: getattr(model, name) for name in SHAPES}


def follow(oracle, batches):
    return functools.reduce(oracle, map(wrappers.dense_gradients, batches), wrappers.start())


TRAINERS = [train_with_keras, train_with_nnx, train_with_equinox]


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("train", TRAINERS)
def test_a_wrapped_optimizer_gives_its_oracles_weights(train, name):
    batches = list(wrappers.batches(6, bad=2 if name == "apply_if_finite" else None))
    ours = train(functools.partial(wrap, name, jaxsparse.sgd(0.1, 0.9)), batches)
    oracle = WRAPPERS[name].oracle(wrappers.lazy(reference.sgd(0.1, 0.9)))
    assert_close(ours, follow(oracle, batches), atol=1e-5)


EXACT = jaxsparse.exact_adamw(0.1, weight_decay=0.2)
AROUND_EXACT = [name for name, wrapper in WRAPPERS.items() if "exact_adamw" not in wrapper.refuses]


def test_keras_catches_up_exact_adamw_inside_every_wrapper_that_takes_it(backend):
    dense = wrappers.lazy(reference.adam(0.1, weight_decay=0.2))

    def oracle(params, grads):
        moves = {"head": True, "table": ~FROZEN[:, None]}
        return dense(params, {name: (grad, moves[name]) for name, (grad, _) in grads.items()})

    def make_tx(like):
        return functools.reduce(lambda tx, name: wrap(name, tx, like), AROUND_EXACT, EXACT)

    for name in AROUND_EXACT:
        oracle = WRAPPERS[name].oracle(oracle)
    batches = list(wrappers.batches(9, bad=2))
    assert_close(train_with_keras(make_tx, batches), follow(oracle, batches), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name not in AROUND_EXACT])
@pytest.mark.parametrize("train", TRAINERS)
def test_the_other_wrappers_refuse_exact_adamw_by_name(train, name):
    with pytest.raises(ValueError, match=WRAPPERS[name].refuses["exact_adamw"]):
        train(functools.partial(wrap, name, EXACT), list(wrappers.batches(1)))

"""Times a model with a 1M × 32 table in Keras and nnx, under their usual Adam and under jaxsparse's."""

import os
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import jaxsparse

from .measure import Contender
from .workloads import Workload

WORKLOAD = Workload("1M × 32", (1_000_000,), 32, 256 * 20, bag=20)
_RATE = 1e-3


def _data() -> tuple[np.ndarray, np.ndarray]:
    """Returns ids and targets, whose first axis counts batches."""
    batches = [table for (table,) in WORKLOAD.batches()]
    return np.stack([x.ids for x in batches]), np.stack([x.values[:, :1] for x in batches])


def keras_fit(sparse: bool) -> Contender:
    """Returns a contender whose step is one call of Keras's `fit` over all the batches."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    ids, targets = _data()
    model = keras.Sequential(
        [
            keras.Input(ids.shape[2:], dtype="int32"),
            keras.layers.Embedding(WORKLOAD.rows[0], WORKLOAD.width),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(1),
        ]
    )
    if sparse:
        jaxsparse.keras.compile(model, jaxsparse.adam(_RATE), loss="mse")
    else:
        model.compile(keras.optimizers.Adam(_RATE), loss="mse")

    def fit(_: int) -> None:
        model.fit(np.concatenate(ids), np.concatenate(targets), ids.shape[1], verbose=0)
        jax.block_until_ready(model.weights[0].value)

    return Contender(fit, None, slow=not sparse)


def nnx_step(sparse: bool) -> Contender:
    """Returns a contender that takes one step of `nnx.Optimizer`."""
    from flax import nnx

    rngs, (ids, targets) = nnx.Rngs(0), _data()
    table = nnx.Embed(WORKLOAD.rows[0], WORKLOAD.width, rngs=rngs)
    model = nnx.Sequential(table, lambda x: x.mean(1), nnx.Linear(WORKLOAD.width, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, (jaxsparse if sparse else optax).adam(_RATE), wrt=nnx.Param)
    grad: Any = jaxsparse.nnx.grad if sparse else nnx.grad

    @nnx.jit(donate_argnums=(0, 1))
    def update(model: nnx.Sequential, optimizer: nnx.Optimizer, ids: Array, targets: Array) -> None:
        optimizer.update(model, grad(lambda m: ((m(ids) - targets) ** 2).mean())(model))

    def step(i: int) -> None:
        update(model, optimizer, ids[i], targets[i])
        table.embedding[...].block_until_ready()

    return Contender(step, None, slow=not sparse)

"""Compares with Keras's own training with Adagrad, whose lazy and dense steps agree."""

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jaxsparse
from tests.helpers import assert_close, assert_same_bits

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.integers(20, size=(24, 3)), RNG.normal(size=(24, 1)), RNG.random(24)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def build(rows=20):
    keras.utils.set_random_seed(0)
    ids = keras.Input((3,), dtype="int32")
    learned = layers.GlobalAveragePooling1D()(layers.Embedding(rows, 4, mask_zero=True)(ids))
    frozen = layers.Flatten()(layers.Embedding(rows, 2, trainable=False)(ids))
    hidden = layers.Dropout(0.2)(layers.BatchNormalization()(layers.concatenate([learned, frozen])))
    head = layers.Dense(
        1, kernel_regularizer="l2", kernel_constraint=keras.constraints.MaxNorm(0.5)
    )
    return keras.Model(ids, head(hidden))


def compiled(tx, **options):
    model = build()
    jaxsparse.keras.compile(model, tx, loss="mse", **options)
    return model


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_and_evaluate_match(steps_per_execution):
    options = {"metrics": ["mae"], "steps_per_execution": steps_per_execution}
    ours, theirs, results = compiled(jaxsparse.adagrad(0.1), **options), build(), []
    theirs.compile(keras.optimizers.Adagrad(0.1), "mse", **options)
    for model in ours, theirs:
        callbacks = [keras.callbacks.EarlyStopping(min_delta=100, patience=2)]
        data = {"sample_weight": WEIGHTS, "validation_data": (X, Y)}
        history = model.fit(X, Y, epochs=9, callbacks=callbacks, **data, **FIT).history
        results.append((history, model.get_weights(), model.evaluate(X, Y, verbose=0)))
        assert int(model.optimizer.iterations) == 9
    assert_close(*results, atol=1e-5)


def test_the_step_costs_the_batch_also_with_a_frozen_table():
    model = build(100_000)
    jaxsparse.keras.compile(model, jaxsparse.adam(0.1), loss="mse")
    model.fit(X, Y, **FIT)
    groups = model.trainable_variables, model.non_trainable_variables
    groups += model.optimizer.variables, model.metrics_variables
    state = tuple([variable.value for variable in group] for group in groups)
    report = jaxsparse.check_step(jax.jit(model.train_step, donate_argnums=0), state, (X, Y))
    assert "sparse gradient" in str(report)
    assert report.problems == []


def test_saved_weights_resume_exactly_and_a_saved_model_says_how_to_load(tmp_path):
    first, second = (compiled(jaxsparse.adam(0.1)) for _ in range(2))
    for model in first, second:  # Keras saves no dropout seed, so both advance theirs.
        model.fit(X, Y if model is first else -Y, **FIT)
    first.save_weights(tmp_path / "a.weights.h5")
    second.load_weights(tmp_path / "a.weights.h5")
    fresh = compiled(jaxsparse.adam(0.1))
    fresh.load_weights(tmp_path / "a.weights.h5")
    assert_same_bits(*([v.value for v in m.optimizer.variables] for m in (fresh, first)))
    for model in first, second:
        model.fit(X, Y, **FIT)
    assert_same_bits(second.get_weights(), first.get_weights())

    first.save(tmp_path / "a.keras")
    assert_same_bits(
        keras.saving.load_model(tmp_path / "a.keras", compile=False).get_weights(),
        first.get_weights(),
    )
    with pytest.raises(TypeError, match="compile=False"):
        keras.saving.load_model(tmp_path / "a.keras")


def test_a_model_may_be_built_by_fit_and_compiled_again_by_keras():
    model = keras.Sequential([layers.Embedding(20, 2), layers.Flatten(), layers.Dense(1)])
    jaxsparse.keras.compile(model, jaxsparse.sgd(0.1), loss="mse")
    first = model.fit(X, Y, **FIT).history["loss"]
    model.compile("sgd", "mse")
    assert model.fit(X, Y, **FIT).history["loss"] < first


def test_a_callback_that_sets_the_rate_raises():
    model = compiled(jaxsparse.sgd(0.1))
    for callback in (
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.1),
        keras.callbacks.ReduceLROnPlateau("loss", min_delta=100, patience=1),
    ):
        with pytest.raises(TypeError, match="Pass a schedule"):
            model.fit(X, Y, epochs=3, callbacks=[callback], **FIT)


def test_what_cannot_work_is_refused():
    class Custom(keras.Model):
        def train_step(self, state, data):
            raise AssertionError

    with pytest.raises(TypeError, match="train_step of its own"):
        jaxsparse.keras.compile(Custom(), jaxsparse.sgd(0.1))
    with pytest.raises(TypeError, match="must be an optax transformation"):
        jaxsparse.keras.compile(build(), "adam")
    model = build()
    model.dtype_policy = "mixed_float16"
    with pytest.raises(ValueError, match="loss scaling"):
        jaxsparse.keras.compile(model, jaxsparse.sgd(0.1))

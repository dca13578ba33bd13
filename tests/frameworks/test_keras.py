"""Compares with Keras's own training: Adagrad, whose lazy and dense steps agree, and AdamW."""

import h5py
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from keras import layers

import jaxsparse
from tests.helpers import assert_close, assert_same_bits, extra_bytes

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


def step_and_state(model):
    groups = model.trainable_variables, model.non_trainable_variables
    groups += model.optimizer.variables, model.metrics_variables
    state = tuple([variable.value for variable in group] for group in groups)
    return jax.jit(model.train_step, donate_argnums=0), state


def table(rows=50, width=1, **options):
    layer = layers.Embedding(rows, width, "ones", **options)
    return keras.Sequential([keras.Input((), dtype="int32"), layer])


def state_of(model):
    return [variable.numpy() for variable in model.optimizer.variables]


@pytest.mark.parametrize("optimizer", [jaxsparse.adam, jaxsparse.exact_adamw])
def test_the_step_costs_the_batch_also_with_a_frozen_table(optimizer):
    model = build(100_000)
    jaxsparse.keras.compile(model, optimizer(0.1), loss="mse")
    model.evaluate(X, Y, verbose=0)  # This builds the metrics.
    report = jaxsparse.check_step(*step_and_state(model), (X, Y))
    assert "sparse gradient" in str(report)
    assert report.problems == []


@pytest.mark.parametrize("constraint", [None, keras.constraints.MaxNorm(5.0)])
def test_exact_adamw_is_keras_adamw_wherever_the_weights_are_read(constraint):
    ours, theirs = (table(embeddings_constraint=constraint) for _ in range(2))
    jaxsparse.keras.compile(ours, jaxsparse.exact_adamw(0.1, weight_decay=0.2), loss="mse")
    theirs.compile(keras.optimizers.AdamW(0.1, weight_decay=0.2, epsilon=1e-8), "mse")
    ids, zeros, results = np.arange(50), np.zeros((50, 1)), []

    class Reader(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                results[-1].append(self.model.layers[0].get_weights())

    for model in ours, theirs:
        results.append([])
        options = FIT | {"batch_size": 1, "epochs": 3, "callbacks": [Reader()]}
        history = model.fit(ids[:4], zeros[:4], validation_data=(ids[7:8], zeros[:1]), **options)
        if constraint is None:
            assert model.get_weights()[0][[0, 49], 0] == pytest.approx([0.230, 0.785], abs=1e-3)
        results[-1] += [history.history, model.get_weights(), model(ids)]
        results[-1] += [model.train_on_batch(ids[9:10], zeros[:1]), model.get_weights()]
        results[-1] += [
            model.evaluate(ids[:1], zeros[:1], verbose=0),
            model.predict(ids[:9], verbose=0),
        ]
    assert_close(*results, atol=1e-4)


def test_exact_adamw_warns_when_every_step_catches_up_a_large_table():
    model = table(2**18)
    jaxsparse.keras.compile(model, jaxsparse.exact_adamw(0.1), loss="mse")
    model.fit(np.arange(25), np.zeros((25, 1)), batch_size=1, verbose=0)
    for _ in range(19):
        model.train_on_batch(np.arange(1), np.zeros((1, 1)))
    with pytest.warns(UserWarning, match="catching up every row after every step"):
        model.train_on_batch(np.arange(1), np.zeros((1, 1)))


def test_an_error_in_the_step_is_not_hidden_by_catching_up():
    model = table()
    jaxsparse.keras.compile(model, jaxsparse.exact_adamw(0.1), loss="mse", sparse=[True, True])
    with pytest.raises(ValueError, match="sparse must be a tree"):
        model.fit(np.arange(4), np.zeros((4, 1)), verbose=0)


def two_tables(optimizer):
    """Returns a model whose variables are all alike in shape, with a number of its own in each."""
    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, layers.Embedding(9, 2)(ids) * layers.Embedding(9, 2)(ids))
    if isinstance(optimizer, keras.optimizers.Optimizer):
        model.compile(optimizer, "mse")
        optimizer.build(model.trainable_variables)
    else:
        jaxsparse.keras.compile(model, optimizer, loss="mse")
    for variable in model.optimizer.variables:
        variable.assign(np.full(variable.shape, RNG.integers(1, 10**6)))
    return model


SCHEDULE = keras.optimizers.schedules.CosineDecay(0.1, 9)
FOREIGN = [
    (keras.optimizers.Adam, lambda: jaxsparse.adam(0.1)),
    (keras.optimizers.SGD, lambda: jaxsparse.sgd(optax.constant_schedule(0.1))),
    (lambda: keras.optimizers.SGD(SCHEDULE, 0.9), lambda: jaxsparse.adagrad(0.1)),
    (lambda: jaxsparse.sgd(0.1, 0.9), lambda: jaxsparse.adagrad(0.1)),
    (lambda: jaxsparse.adam(0.1), lambda: jaxsparse.partial_rowwise_adam(0.1)),
]


@pytest.mark.parametrize("pair", FOREIGN)
def test_another_optimizers_state_is_skipped_with_a_warning(pair, tmp_path):
    for saving, loading in pair, pair[::-1]:
        source, target = two_tables(saving()), two_tables(loading())
        before = state_of(target)
        assert len(before) == len(state_of(source))
        source.save_weights(tmp_path / "a.weights.h5")
        with pytest.warns(UserWarning, match="Skipping.*optimizer"):
            target.load_weights(tmp_path / "a.weights.h5")
        assert_same_bits((target.get_weights(), state_of(target)), (source.get_weights(), before))


@pytest.mark.parametrize("name", ["a.keras", "a.weights.json", "by_position.weights.h5"])
def test_the_state_loads_from_every_kind_of_file_and_into_a_longer_chain(name, tmp_path):
    source, path = two_tables(jaxsparse.adam(0.1)), tmp_path / name
    target = two_tables(jaxsparse.chain(optax.clip(1.0), jaxsparse.adamw(0.1)))
    if name == "a.keras":
        source.save(path)
    else:
        source.save_weights(path, max_shard_size=1e-7 if name.endswith("json") else None)
    if name.startswith("by_position"):  # Release 0.2.0 saved the state as Keras's optimizers do.
        with h5py.File(path, "a") as file:
            del file["optimizer/optax_state"]
            keras.optimizers.Optimizer.save_own_variables(source.optimizer, file["optimizer/vars"])
    target.load_weights(path)
    assert_same_bits(state_of(target), state_of(source))


def test_a_state_may_start_as_the_parameters_or_as_the_users_arrays():
    rate, model = jnp.array(0.5), table(4)
    scale = optax.inject_hyperparams(optax.scale)(rate)
    tx = optax.chain(optax.contrib.cocob(), scale)
    jaxsparse.keras.compile(model, tx, loss="mse")
    model.fit(np.arange(4), np.zeros((4, 1)), epochs=2, **FIT)
    expected = jnp.ones((4, 1))
    state = tx.init(expected)  # This reads `rate`, which `fit` must not have donated.
    for _ in range(2):
        updates, state = jax.jit(tx.update)(expected / 2, state, expected)
        expected += updates
    assert (expected < 1).all()
    assert_close(model.get_weights(), [expected])


def test_with_a_key_small_steps_add_up_in_bfloat16():
    model = table(4, 512, dtype="bfloat16")
    tx, key = jaxsparse.adam(1e-3), jax.random.key(0)
    jaxsparse.keras.compile(model, tx, key=key, loss=lambda _, rows: rows.sum(-1))
    model.fit(np.full(100, 3), np.zeros((100, 1)), batch_size=1, verbose=0)
    weights = np.float64(model.get_weights()[0])
    assert weights[3].mean() == pytest.approx(0.9, abs=0.005)
    assert weights[3].std() < 0.03  # The same random bits in every step would give 0.17.
    assert (weights[:3] == 1).all()


@pytest.mark.parametrize(("sparse", "moves"), [(True, False), (False, True), ([False, None], True)])
def test_sparse_chooses_the_form_of_the_gradients_beside_dense_weights(sparse, moves):
    model = table(4)
    model.add(layers.Dense(1, use_bias=False))
    jaxsparse.keras.compile(model, jaxsparse.adamw(0.1, weight_decay=1), sparse=sparse, loss="mse")
    model.train_on_batch(np.arange(1), np.zeros((1, 1)))
    assert model.get_weights()[0][3, 0] == pytest.approx(0.9 if moves else 1)


def with_lora(rows):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(rows, 8, "ones")])
    model.layers[0].enable_lora(4, lora_alpha=2, a_initializer="ones")
    model.add(layers.Flatten())
    model.add(layers.Dense(1))
    return model


@pytest.mark.parametrize(
    ("tx", "optimizer"),
    [
        (jaxsparse.adagrad(0.1), lambda: keras.optimizers.Adagrad(0.1)),
        (
            jaxsparse.exact_adamw(0.1, eps=1e-12, weight_decay=0.2),
            lambda: keras.optimizers.AdamW(0.1, weight_decay=0.2, epsilon=1e-12),
        ),
    ],
    ids=["adagrad", "exact_adamw"],
)
def test_lora_trains_as_in_keras_at_the_batchs_cost(default_emitters, tx, optimizer):
    ours, theirs = with_lora(1_000_000), with_lora(30)  # No id is above 20.
    jaxsparse.keras.compile(ours, tx, sparse=True, loss="mse")
    theirs.compile(optimizer(), "mse")
    for model in ours, theirs:
        model.fit(X, Y, epochs=2, **FIT)
    assert ours.layers[0].lora_embeddings_b.numpy().all()
    assert_close([x[:30] for x in ours.get_weights()], theirs.get_weights(), atol=1e-4)
    step, state = step_and_state(ours)
    report = jaxsparse.check_step(step, state, (X, Y))
    assert "sparse gradient" in str(report)
    assert report.problems == []
    compiled = step.lower(state, (X, Y)).compile()
    assert extra_bytes(compiled) < 0.01 * 1_000_000 * 8 * 4


def test_sparse_true_refuses_what_it_cannot_make_sparse():
    dense = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    penalised = table(embeddings_regularizer="l2")
    for model in dense, penalised:
        jaxsparse.keras.compile(model, jaxsparse.sgd(0.1), sparse=True, loss="mse")
        with pytest.raises(ValueError, match="used whole"):
            model.train_on_batch(np.ones(model.input_shape[1:])[None], np.zeros((1, 1)))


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
    with pytest.raises(TypeError, match="not a random key"):
        jaxsparse.keras.compile(table(), jaxsparse.sgd(0.1), key=0)
    model = table()
    tx = optax.monitor({"total": lambda grads: grads[0].sum()})
    jaxsparse.keras.compile(model, tx, loss="mse")
    with pytest.raises(ValueError, match="fixed set of variables"):
        model.train_on_batch(np.arange(1), np.zeros((1, 1)))
    model.dtype_policy = "mixed_float16"
    with pytest.raises(ValueError, match="loss scaling"):
        jaxsparse.keras.compile(model, jaxsparse.sgd(0.1))

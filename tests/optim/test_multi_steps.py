import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import MultiSteps, SparseRows
from tests.helpers import assert_close, normal, take_step, training_step


def loss(params, ids):
    bags = jaxsparse.embedding_bag(params["table"], ids) * params["scale"]
    return jnp.sin(bags).sum() + jnp.sin(params["cube"][ids[0] % 4]).sum()


@pytest.mark.parametrize(
    ("backend", "k", "mean", "inner"),
    [
        ("native", 3, True, jaxsparse),
        ("xla", 3, True, jaxsparse),
        ("native", 2, False, optax),
        ("xla", 1, True, jaxsparse),
    ],
    indirect=["backend"],
)
def test_it_matches_optax_under_adagrad(backend, k, mean, inner):
    start = {"table": normal(0, 9, 4), "scale": normal(1, 4), "cube": normal(2, 4, 2, 3)}
    slots = {"table": 8, "scale": None, "cube": 6}
    ours = MultiSteps(inner.adagrad(0.1), k, slots=slots, use_grad_mean=mean)
    theirs = optax.MultiSteps(optax.adagrad(0.1), k, use_grad_mean=mean)

    @jax.jit
    def steps(a, b, ids):
        a = jaxsparse.apply_gradients(ours, jaxsparse.grad(loss)(a[0], ids), a[1], a[0])
        return a, take_step(theirs, *b, jax.grad(loss)(b[0], ids))

    a, b = (start, ours.init(start)), (start, theirs.init(start))
    for i in range(7):
        a, b = steps(a, b, np.random.default_rng(i).integers(-1, 9, (2, 3)))
        assert_close((a[0], a[1][:3]), (b[0], b[1][:3]))
        assert ours.has_updated(a[1]) == theirs.has_updated(b[1])


def test_adam_takes_one_lazy_step_and_forgets_earlier_rows():
    tx, table = MultiSteps(jaxsparse.adam(0.1), 2, slots=2), jnp.ones(7)
    step, state = jax.jit(lambda *args: take_step(tx, *args)), tx.init(table)
    for ids in [1, 2], [2, 5]:
        table, state = step(table, state, SparseRows(ids, [1.0, 1.0], (7,)))
    assert_close(table, np.array([1, 0.9, 0.9, 1, 1, 0.9, 1]))
    for grad in None, SparseRows([0], [1.0], (7,)):
        table, state = step(table, state, grad)
    assert table[0] < 1
    assert_close(table[1:], np.array([0.9, 0.9, 1, 1, 0.9, 1]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_step_is_in_place_and_its_state_follows_the_batch(native, default_emitters, dtype):
    tx = MultiSteps(
        optax.chain(jaxsparse.clip_by_global_norm(1.0), jaxsparse.adamw(0.1)), 4, slots=lambda _: 64
    )
    table = jax.ShapeDtypeStruct((1_000_000, 16), dtype)
    state = jax.eval_shape(tx.init, table)
    assert state.acc_grads.shape == (4, 64, 16)
    step = training_step(lambda t, ids: jnp.sin(jaxsparse.embedding_bag(t, ids)).sum(), tx)
    assert jaxsparse.check_step(step, table, state, jnp.zeros((8, 8), int)).problems == []


@pytest.mark.parametrize(
    ("slots", "grad", "message"),
    [
        (1, SparseRows([1, 2], np.ones((2, 2)), (5, 2)), "to at least 2"),
        (None, SparseRows([1], np.ones((1, 2)), (5, 2)), "is sparse. Set its entry in slots"),
        (1, np.ones((5, 2), "f"), "is dense. Set its entry in slots to None"),
        (1, SparseRows([[1, 0]], [1.0], (5, 2)), "single entries"),
        ([1], None, "slots must be a tree like the parameters"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused(slots, grad, message):
    tx, table = MultiSteps(jaxsparse.sgd(0.1), 2, slots=slots), jnp.ones((5, 2))
    with pytest.raises(ValueError, match=message):
        tx.update(grad, tx.init(table), table)


@pytest.mark.parametrize("k", [0, lambda step: 2])
def test_k_must_be_a_positive_number(k):
    with pytest.raises(ValueError, match="whole number of at least 1"):
        MultiSteps(jaxsparse.sgd(0.1), k, slots=1)


def test_it_may_be_copied_and_passed_to_a_jitted_function():
    tx = MultiSteps(jaxsparse.sgd(0.1), 2, slots=1)
    state = jax.jit(lambda tx: tx.init(jnp.ones(3)))(copy.deepcopy(tx))
    assert state.acc_ids.shape == (2, 1)

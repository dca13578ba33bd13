import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import MultiSteps, SparseRows
from tests.helpers import assert_close, normal, take_step, temporaries, training_step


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
        (1.5, None, "It has 1.5 for one parameter"),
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


def summing(k, slots=1):
    return MultiSteps(jaxsparse.sgd(1.0), k, slots=slots)


def feed(tx, table, state, *entries):
    """Makes one call for each `(row, value)`."""
    step = jax.jit(
        lambda table, state, row, value: take_step(
            tx, table, state, SparseRows([row], jnp.full((1, *table.shape[1:]), value), table.shape)
        )
    )
    for row, value in entries:
        table, state = step(table, state, row, value)
    return table, state


def test_a_run_carries_on_under_another_k(backend):
    table = jnp.zeros(4)
    table, state = feed(summing(3), table, summing(1).init(table), (0, 3.0), (1, 6.0), (2, 9.0))
    assert_close(table, np.array([-1, -2, -3, 0]))
    # The third place of the buffer still holds row 2, which must not count again.
    table, state = feed(summing(2), table, state, (3, 2.0), (3, 2.0))
    assert_close(table, np.array([-1, -2, -3, -2]))
    table, state = feed(summing(3), table, state, (0, 3.0), (0, 3.0))
    table, state = feed(summing(2), table, state, (1, 3.0))
    assert_close(table, np.array([-3, -3, -3, -2]))
    assert summing(2).has_updated(state)


@pytest.mark.parametrize("shape", [(4,), (4, 2, 3)])
def test_a_row_that_is_frozen_while_its_gradient_waits_keeps_every_bit(backend, shape):
    tx, table = MultiSteps(jaxsparse.adam(0.1), 3, slots=2), jnp.ones(shape)
    table, state = feed(tx, table, tx.init(table), (2, 1.0), (1, 1.0))
    table, state = feed(jaxsparse.freeze_rows(tx, np.arange(4) == 2), table, state, (0, 1.0))
    assert_close(table[:2], np.full((2, *shape[1:]), 0.9))
    assert (table[2:] == 1).all()
    assert not state.inner_opt_state[0].mu[2].any()


def test_a_dense_sum_for_a_frozen_row_is_not_applied_after_it_thaws():
    tx, table = summing(2, slots=None), jnp.zeros(2)
    state = tx.init(table)
    for stage, value in (
        (tx, 2),
        (jaxsparse.freeze_rows(tx, np.arange(2) == 0), 2),
        (tx, 0),
        (tx, 0),
    ):
        table, state = take_step(stage, table, state, jnp.full(2, value, float))
    assert table.tolist() == [0, -2]


@pytest.mark.parametrize("slots", [[1, None], [1, 5], lambda params: jax.tree.map(len, params)])
def test_slots_may_cover_parameters_that_a_mask_leaves_out(slots):
    params, inner = [jnp.zeros(3), jnp.zeros(2)], summing(2, slots)
    grads = [SparseRows([1], [4.0], (3,)), jnp.zeros(2)]
    split = optax.partition({"a": inner, "b": optax.sgd(1.0)}, ["a", "b"])
    for tx in optax.masked(inner, [True, False]), split:
        step = jax.jit(functools.partial(take_step, tx, grads=grads))
        assert step(*step(params, tx.init(params)))[0][0].tolist() == [0, -4, 0]


@pytest.mark.parametrize(
    ("wrap", "one_call"),
    [
        (lambda tx: tx, False),
        (lambda tx: optax.apply_if_finite(tx, 3), True),
        (lambda tx: jaxsparse.freeze_rows(tx, np.arange(200_000) == 0), False),
    ],
)
def test_no_update_is_materialized_for_k_micro_batches(native, wrap, one_call):
    tx = wrap(MultiSteps(jaxsparse.adam(0.1), 64, slots=256))

    def step(table, state, ids):
        grad = jaxsparse.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        if one_call:
            return jaxsparse.apply_gradients(tx, grad, state, table)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state

    table = jax.ShapeDtypeStruct((200_000, 64), "float32")
    step = jax.jit(step, donate_argnums=(0, 1))
    assert temporaries(step, tx, table, jnp.zeros(256, int)) < 0.25 * (64 * 256 * 64 * 4)


def test_updates_that_are_read_or_rounded_give_the_same_step():
    tx, key = MultiSteps(jaxsparse.sgd(1e-3), 2, slots=1), jax.random.key(0)
    table, grad = jnp.ones((3, 256), jnp.bfloat16), SparseRows([1], jnp.ones((1, 256)), (3, 256))

    @jax.jit
    def both(table, state):
        updates, _ = tx.update(grad, state, table)
        unfused = jaxsparse.apply_updates(table, updates, key=key)
        return *jaxsparse.apply_gradients(tx, grad, state, table, key=key), unfused, updates.indices

    new, state, unfused, rows = both(table, tx.init(table))
    assert (new == 1).all() and (unfused == 1).all() and rows.tolist() == [3, 3]
    new, _, unfused, rows = both(table, state)
    assert (new == unfused).all() and (new[1] < 1).any() and rows.tolist() == [1, 3]


def test_an_effect_of_the_optimizer_happens_once_a_step():
    seen = []
    rate = lambda count: (jax.debug.callback(seen.append, count), 1.0)[1]  # noqa: E731
    tx, table = MultiSteps(jaxsparse.sgd(rate), 2, slots=1), jnp.zeros(2)
    table, _ = feed(tx, table, tx.init(table), *[(0, 1.0)] * 4)
    jax.effects_barrier()
    assert table.tolist() == [-2, 0] and seen == [0, 1]


def test_what_cannot_work_is_refused_by_name():
    table, exact = jnp.ones(3), jaxsparse.exact_adamw(0.1)
    grad = SparseRows([0, 1], [1.0, 1.0], (3,))
    old, new = (
        MultiSteps(jaxsparse.freeze_rows(exact, np.arange(3) == i), 2, slots=2) for i in (0, 1)
    )
    masked = optax.masked(summing(2), True)
    for tx, state, message in [
        (new, old.init(table), "put freeze_rows outside MultiSteps"),
        (jaxsparse.lift(masked), masked.init(table), "MultiSteps cannot be lifted"),
        (jaxsparse.chain(masked), (masked.init(table),), "slots to at least 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(functools.partial(tx.update, grad), state, table)

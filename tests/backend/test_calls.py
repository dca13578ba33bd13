"""How many kernel calls a step makes, and that fusing them changes no number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse._backend import fusing
from tests.backend.calls import kernel_calls
from tests.helpers import (
    TABLE,
    TABLE_BYTES,
    assert_close,
    assert_same_bits,
    compile_as_users_do,
    extra_bytes,
    normal,
    take_step,
)

ADAM, IDS = jaxsparse.adam(0.1), np.array([1, 7, 1, 3])


def everywhere(tree, value):
    return jax.tree.map(lambda _: value, tree, is_leaf=jaxsparse.is_sparse)


WRAPPED = {
    "bare": ADAM,
    "chain": jaxsparse.chain(optax.chain(optax.identity(), ADAM)),
    "optax.chain": optax.chain(optax.identity(), ADAM),
    "inject": jaxsparse.chain(optax.inject_hyperparams(jaxsparse.adam)(0.1)),
    "partition": jaxsparse.chain(optax.partition({"a": ADAM}, lambda tree: everywhere(tree, "a"))),
    "masked": jaxsparse.chain(optax.masked(ADAM, True)),
}


def loss(tables, ids):
    return sum(jnp.sin(table[ids]).sum() for table in tables)


def one_call(tx, params, state, ids):
    return jaxsparse.apply_gradients(tx, jaxsparse.grad(loss)(params, ids), state, params)


def two_calls(tx, params, state, ids):
    return take_step(tx, params, state, jaxsparse.grad(loss)(params, ids))


def compiled(step, tx, params):
    step = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    return compile_as_users_do(step.lower(params, jax.eval_shape(tx.init, params), IDS))


@pytest.mark.parametrize("name", WRAPPED)
def test_a_step_on_all_tables_is_one_call_or_two(native, name):
    count = 26 if name == "inject" else 3
    tables = [jax.ShapeDtypeStruct((9, 4), "float32")] * count
    assert kernel_calls(compiled(one_call, WRAPPED[name], tables)) == [["adam"] * count]
    calls = kernel_calls(compiled(two_calls, WRAPPED[name], tables))
    assert calls == [["adam"] * count, ["identity"] * count]


def test_each_rule_takes_one_call_and_clipping_adds_one(native):
    rules = optax.partition({"a": ADAM, "b": jaxsparse.rowwise_adagrad(0.1)}, ["a", "b"])
    tx = jaxsparse.chain(jaxsparse.clip_by_global_norm(1.0), rules)
    step = compiled(one_call, tx, [TABLE, TABLE])
    assert sorted(kernel_calls(step)) == [["adam"], ["identity", "identity"], ["rowwise_adagrad"]]
    assert extra_bytes(step) < 0.01 * TABLE_BYTES


def test_stochastic_rounding_is_fused_too(native):
    def step(tx, params, state, ids):
        grads = jaxsparse.grad(loss)(params, ids)
        return jaxsparse.apply_gradients(tx, grads, state, params, key=jax.random.key(ids[0]))

    tables = [jax.ShapeDtypeStruct((9, 4), dtype) for dtype in ("bfloat16", "float32")]
    assert kernel_calls(compiled(step, ADAM, tables)) == [["adam", "adam"]]


def test_apply_if_finite_keeps_its_rules_kernel(native):
    tx = jaxsparse.chain(optax.apply_if_finite(ADAM, 3))
    assert ["adam"] in kernel_calls(compiled(two_calls, tx, [TABLE]))


def logging_the_norm():
    def update(updates, _, params=None):
        return updates, jaxsparse.global_norm(updates)

    return optax.GradientTransformation(lambda _: jnp.zeros(()), update)


TRANSFORMATIONS = {
    "fused": optax.chain(jaxsparse.clip_by_global_norm(0.5), jaxsparse.adamw(0.1)),
    "stateless": jaxsparse.sgd(0.1),
    "two rules": optax.chain(jaxsparse.scale_by_adam(), jaxsparse.scale_by_learning_rate(0.1)),
    "scaled after": jaxsparse.chain(ADAM, optax.scale(0.5)),
    "logged": optax.chain(ADAM, logging_the_norm()),
    "exact": jaxsparse.exact_adamw(0.1),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_apply_gradients_is_update_and_apply_updates_in_place(backend, name):
    tx, key = TRANSFORMATIONS[name], jax.random.key(0)
    params = [jnp.asarray(normal(0, 9, 4)), jnp.asarray(normal(1, 9, 4), "bfloat16"), jnp.ones(2)]

    @jax.jit
    def both(params, state):
        grads = [*jaxsparse.grad(loss)(params[:2], IDS), params[2]]
        updates, expected = tx.update(grads, state, params)
        moved = jaxsparse.apply_updates(params, updates, key=key)
        return jaxsparse.apply_gradients(tx, grads, state, params, key=key), (moved, expected)

    actual, expected = both(*both(params, tx.init(params))[1])
    assert_close(actual, expected, rtol=1e-6, atol=0)
    assert (actual[0][0][1] != params[0][1]).all()
    assert extra_bytes(compiled(one_call, tx, [TABLE])) < 0.01 * TABLE_BYTES


def test_apply_gradients_passes_extra_arguments_and_names_a_wrong_order():
    tx, table = optax.polyak_sgd(), jnp.ones(3)
    step = jax.jit(lambda t: jaxsparse.apply_gradients(tx, t, tx.init(t), t, value=1.5)[0])
    assert_close(step(table), table / 2)
    with pytest.raises(TypeError, match="The order is"):
        jaxsparse.apply_gradients(table, table, (), tx)


def test_exact_adamw_works_inside_a_wrapper_in_a_chain_if_that_comes_last():
    exact, table = jaxsparse.exact_adamw(0.1), [jnp.ones((9, 4))]
    wrapped = optax.masked(exact, True)
    results = [
        jax.jit(functools.partial(one_call, tx))(table, tx.init(table), IDS)
        for tx in (jaxsparse.chain(wrapped), exact)
    ]
    assert_same_bits(*results)
    tx = jaxsparse.chain(wrapped, optax.scale(2.0))
    with pytest.raises(ValueError, match="must come last"):
        one_call(tx, table, tx.init(table), IDS)


def test_a_frozen_table_in_a_chain_is_still_lifted_and_in_place(backend):
    tx = jaxsparse.chain(optax.partition({"a": optax.set_to_zero(), "b": ADAM}, ["a", "b"]))
    assert extra_bytes(compiled(two_calls, tx, [TABLE, TABLE])) < 0.01 * TABLE_BYTES


def test_grad_does_not_compute_the_loss():
    text = jax.jit(jaxsparse.grad(loss)).lower([TABLE], IDS).as_text()
    assert "cosine" in text
    assert "stablehlo.sine" not in text


@pytest.fixture
def every_update_is_large(monkeypatch):
    monkeypatch.setattr(fusing, "LARGE_BYTES", 0)


def test_a_large_update_that_nothing_else_reads_is_never_stored(native):
    ids = jax.ShapeDtypeStruct((fusing.LARGE_BYTES // (4 * 64),), "int32")
    table = jax.ShapeDtypeStruct((10**6, 64), "float32")
    step = jax.jit(functools.partial(two_calls, ADAM), donate_argnums=(0, 1))
    arguments = [table], jax.eval_shape(ADAM.init, [table]), ids
    assert kernel_calls(compile_as_users_do(step.lower(*arguments))) == [["adam"]]
    assert jaxsparse.check_step(step, *arguments).problems == []


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_preparing_fused_results_changes_no_number_and_copies_nothing(name, request):
    tx, params = TRANSFORMATIONS[name], [jnp.asarray(normal(0, 9, 4)), jnp.ones((9, 4), "bfloat16")]
    expected = jax.jit(functools.partial(two_calls, tx))(params, tx.init(params), IDS)
    request.getfixturevalue("every_update_is_large")
    actual = jax.jit(functools.partial(two_calls, tx))(params, tx.init(params), IDS)
    assert_close(actual, expected, rtol=1e-6, atol=0)
    assert extra_bytes(compiled(two_calls, tx, [TABLE])) < 0.01 * TABLE_BYTES


def _update(params, state, ids):
    return ADAM.update(jaxsparse.grad(loss)(params, ids), state, params)


def _under_cond(_, params, state, ids):
    updates, state = _update(params, state, ids)
    apply = functools.partial(jaxsparse.apply_updates, params, updates)
    return jax.lax.cond(ids[0] > 0, apply, lambda: params), state


def _returning_the_update(_, params, state, ids):
    updates, state = _update(params, state, ids)
    return jaxsparse.apply_updates(params, updates), state, updates


def _to_other_parameters(_, params, state, ids):
    updates, state = _update(params, state, ids)
    return jaxsparse.apply_updates([params[0].at[0].set(2.0)], updates), state


def _only_the_state(_, params, state, ids):
    return params, _update(params, state, ids)[1]


def _looping(tx, params, state, ids):
    return jax.lax.fori_loop(0, ids[-1], lambda _, x: two_calls(tx, *x, ids), (params, state))


def _scanning(tx, params, state, ids):
    return jax.lax.scan(
        lambda x, i: (two_calls(tx, *x, i), ()), (params, state), ids.reshape(2, 2)
    )[0]


def _batched(tx, params, state, ids):
    return jax.vmap(functools.partial(two_calls, tx, params, state))(ids.reshape(2, 2))


def _differentiated(tx, params, state, ids):
    return jax.grad(lambda p: loss(two_calls(tx, p, state, ids)[0], ids))(params)


IN_PLACE = _under_cond, _returning_the_update, _only_the_state, _looping, _scanning


@pytest.mark.parametrize("step", [*IN_PLACE, _to_other_parameters, _batched, _differentiated])
def test_whatever_else_is_done_with_a_large_update_is_right(step, request):
    params = [jnp.asarray(normal(0, 9, 4))]
    state = jax.tree.map(lambda x: x + 1, ADAM.init(params))
    expected = jax.jit(functools.partial(step, ADAM))(params, state, IDS)
    request.getfixturevalue("every_update_is_large")
    actual = jax.jit(functools.partial(step, ADAM))(params, state, IDS)
    dense = functools.partial(
        jax.tree.map,
        lambda x: x.to_dense() if jaxsparse.is_sparse(x) else x,
        is_leaf=jaxsparse.is_sparse,
    )
    assert_close(dense(actual), dense(expected), rtol=1e-6, atol=0)
    if step in IN_PLACE:
        assert extra_bytes(compiled(step, ADAM, [TABLE])) < 0.01 * TABLE_BYTES

"""Checks `optax.apply_if_finite` on sparse gradients, as it is and as `lift` replaces it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import SparseRows
from tests.backend.calls import kernel_calls
from tests.helpers import (
    TABLE,
    TABLE_BYTES,
    assert_close,
    compile_as_users_do,
    extra_bytes,
    take_step,
)

FORMS = {"stock": lambda tx: tx, "lifted": jaxsparse.lift}
BIG = 3e38
# Each has the ids, their values, and the gradient of a dense parameter.
BATCHES = [
    ([0, 1], [1.0, 2.0], 1.0),
    ([0, -1], [1.0, np.nan], 1.0),  # Padding may hold anything.
    ([2, 2], [BIG, BIG], 1.0),  # Only the sum is infinite.
    ([2, 2], [BIG, -BIG], 1.0),
    ([0, 1], [1.0, 2.0], np.inf),
    ([0, 1], [np.nan, 2.0], 1.0),
    ([2, 1], [-np.inf, 2.0], 1.0),  # The wrapper gives up, and takes this step.
]


@pytest.mark.parametrize("form", FORMS)
def test_it_decides_as_it_does_for_dense_gradients(backend, form):
    ours = FORMS[form](optax.apply_if_finite(jaxsparse.sgd(0.5), 2))
    theirs = optax.apply_if_finite(optax.sgd(0.5), 2)

    @jax.jit
    def steps(a, b, ids, values, bias):
        table = jnp.zeros(3).at[ids].add(values, mode="drop", wrap_negative_indices=False)
        a = take_step(ours, *a, [SparseRows(ids, values, (3,)), bias])
        return a, take_step(theirs, *b, [table, bias])

    params, finite = [jnp.zeros(3), jnp.zeros(())], []
    a, b = (params, ours.init(params)), (params, theirs.init(params))
    for batch in BATCHES:
        a, b = steps(a, b, *map(np.array, batch))
        assert_close(a, b)
        finite.append(bool(a[1].last_finite))
    assert finite == [True, True, False, True, False, False, False]
    assert a[0][0].tolist() == [-1, -2, np.inf]


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_of_a_pooled_gradient_counts(form):
    tx, table = FORMS[form](optax.apply_if_finite(jaxsparse.sgd(1.0), 9)), jnp.zeros((3, 2))

    @jax.jit
    def step(weights):
        grad = jaxsparse.grad(lambda t: 4 * jaxsparse.embedding_bag(t, [[0, 2]], weights).sum())(
            table
        )
        return take_step(tx, table, tx.init(table), grad)[0][:, 0]

    assert step(np.float32([[1, 2]])).tolist() == [-4, 0, -8]
    assert not step(np.float32([[1, BIG]])).any()
    assert not step(np.float32([[1, np.nan]])).any()


@pytest.mark.parametrize(
    ("backend", "run"), [("xla", jax.jit), ("native", lambda f: f)], indirect=["backend"]
)
def test_the_stock_wrapper_skips_bad_micro_batches(backend, run):
    steps = jaxsparse.MultiSteps(jaxsparse.sgd(1.0), 2, slots=1)
    tx = optax.apply_if_finite(optax.chain(jaxsparse.clip_by_global_norm(9.0), steps), 3)
    step, table = run(functools.partial(take_step, tx)), jnp.zeros(3)
    state = tx.init(table)
    for row, value in (0, 2.0), (1, np.nan), (2, 4.0):
        grad = SparseRows([row], [value], (3,))
        table, state = step(table, state, grad)
    assert table.tolist() == [-1, 0, -2]
    assert jax.tree.leaves(grad)[1].tolist() == [4.0]


def test_the_stock_wrapper_takes_updates_of_another_layout_than_the_gradient():
    tx, table = optax.apply_if_finite(jaxsparse.rowwise_adagrad(1.0), 3), jnp.zeros((2, 4))
    grad = SparseRows([[1, 3]], [2.0], (2, 4)).astype(jnp.bfloat16)
    assert_close(take_step(tx, table, tx.init(table), grad)[0], np.array([[0] * 4, [0, 0, 0, -2]]))


def compiled(tx, one_call):
    def step(table, state, ids):
        grad = jaxsparse.grad(lambda t: jnp.sin(t[ids].sum(1)).sum())(table)
        if one_call:
            return jaxsparse.apply_gradients(tx, grad, state, table)
        return take_step(tx, table, state, grad)

    arguments = TABLE, jax.eval_shape(tx.init, TABLE), jnp.zeros((8, 4), int)
    return compile_as_users_do(jax.jit(step, donate_argnums=(0, 1)).lower(*arguments))


@pytest.mark.parametrize(
    ("form", "one_call", "adds"), [("lifted", False, 0), ("stock", True, 0), ("stock", False, 1)]
)
def test_a_finite_gradient_is_summed_only_by_the_step(native, form, one_call, adds):
    step = compiled(FORMS[form](optax.apply_if_finite(jaxsparse.adam(0.1), 3)), one_call)
    assert ["adam"] in kernel_calls(step)
    assert extra_bytes(step) < 0.01 * TABLE_BYTES
    # The optimizer and the exact test are in branches, so a call outside them always runs.
    assert step.as_text().split("\nENTRY ")[1].count('call_target="jaxsparse_step"') == adds


def test_half_precision_needs_no_cast_once_the_wrapper_is_lifted():
    tx, bias = jaxsparse.lift(optax.apply_if_finite(optax.sgd(0.5), 3)), jnp.ones(2, jnp.bfloat16)
    assert take_step(tx, bias, tx.init(bias), bias)[0].tolist() == [0.5, 0.5]


def test_nothing_may_follow_exact_adamw_inside_the_wrapper():
    with pytest.raises(ValueError, match="must come last"):
        jaxsparse.chain(optax.apply_if_finite(jaxsparse.exact_adamw(0.1), 3), optax.scale(2.0))


@pytest.mark.four_devices
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axes", ["Auto", "Explicit", "Manual"])
def test_accumulating_finite_gradients_on_a_mesh(form, axes):
    steps = jaxsparse.MultiSteps(jaxsparse.adagrad(1.0, 0.0), 2, slots=4)
    tx = FORMS[form](optax.apply_if_finite(jaxsparse.freeze_rows(steps, np.arange(8) == 7), 3))
    kind = getattr(jax.sharding.AxisType, "Auto" if axes == "Manual" else axes)
    mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))

    def step(table, state, ids, values):
        grad = SparseRows(ids, values, table.shape)
        return take_step(tx, table, state, jaxsparse.psum(grad, "d") if axes == "Manual" else grad)

    whole, split = jax.P(), jax.P("d")
    if axes == "Manual":
        step = jax.shard_map(
            step, mesh=mesh, in_specs=(whole, whole, split, split), out_specs=whole
        )
    table = jax.device_put(
        jnp.zeros((8, 2)), jax.NamedSharding(mesh, whole if axes == "Manual" else split)
    )
    state, step = tx.init(table), jax.jit(step)
    for ids, value in ([0, 0, 5, 5], 1.0), ([1, 2, 3, 4], np.nan), ([7, 6, 7, 5], 1.0):
        table, state = step(table, state, np.array(ids), np.full((4, 2), value))
    assert_close(np.asarray(table)[:, 0], -1.0 * np.isin(np.arange(8), [0, 5, 6]))

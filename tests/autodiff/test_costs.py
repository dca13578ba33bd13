"""A sparse gradient costs the batch, or grad says that it does not."""

import gc
import inspect

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse
from jaxsparse import embedding_bag
from tests.autodiff.programs import WRAPPERS
from tests.helpers import (
    assert_close,
    compile_as_users_do,
    extra_bytes,
    take_step,
    temporaries,
    training_step,
)

TABLE, IDS = jax.ShapeDtypeStruct((100_000, 16), "float32"), np.arange(32)
TABLE_BYTES = 100_000 * 16 * 4
NO_GRADIENT = {
    "frozen": lambda t, i: lax.stop_gradient(t)[i],
    "frozen rows": lambda t, i: lax.stop_gradient(jnp.take(t, i, axis=0)),
    "frozen bags": lambda t, i: embedding_bag(lax.stop_gradient(t), i[None]),
    "frozen in a loop": lambda t, i: lax.map(lambda j: lax.stop_gradient(t)[j], i),
    "no ids": lambda t, i: t[i[:0]],
    "none taken": lambda t, i: jnp.take(t, i[:0], axis=0),
    "no bags": lambda t, i: embedding_bag(t, i[:0], offsets=[0, 0]),
}


def loss_of(f):
    return lambda t, i: jnp.sin(f(t, i)).sum()


@pytest.mark.parametrize("name", NO_GRADIENT)
def test_a_table_that_is_looked_up_but_gets_no_gradient_is_free_and_stays(name):
    tx, table = jaxsparse.adamw(0.1, weight_decay=0.5), jnp.ones((40, 4))
    step = training_step(loss_of(NO_GRADIENT[name]), tx)
    assert temporaries(step, tx, TABLE, IDS) < 0.01 * TABLE_BYTES
    assert (step(table, tx.init(table), IDS)[0] == 1).all()


def test_other_leaves_without_a_gradient_stay_dense():
    def loss(p):
        return (p["t"][IDS[:0]] @ lax.stop_gradient(p["frozen"])).sum()

    params = {
        "t": jnp.ones((9, 4)),
        "frozen": jnp.ones((4, 4)),
        "bias": jnp.ones(4),
        "w": jnp.ones((9, 3)),
    }
    grads = jax.eval_shape(jaxsparse.grad(loss), params)
    assert [name for name, grad in grads.items() if jaxsparse.is_sparse(grad)] == ["t"]


LOOKED_UP_LAST = {
    "stack": lambda t, i: jax.vmap(lambda f, j: t.reshape(4, -1, 16)[f][j])(i % 4, i),
    "columns": lambda t, i: t[:, jnp.array([0, 3, 5])][i],
    "permuted": lambda t, i: t[jnp.arange(100_000)[::-1]][i],
    "window": lambda t, i: lax.dynamic_slice(t, (i[0], 0), (50_000, 16))[i],
    "tanh": lambda t, i: jnp.tanh(t)[i],
    "softplus": lambda t, i: jax.nn.softplus(2 * t)[i],
}


@pytest.mark.parametrize("name", LOOKED_UP_LAST)
def test_table_sized_work_for_a_sparse_gradient_warns_once(name):
    # No lookup is moved inside a function that has a derivative of its own.
    opaque = WRAPPERS["custom_vjp"](LOOKED_UP_LAST[name])
    gradient = jaxsparse.grad(loss_of(opaque), sparse=True)
    with pytest.warns(UserWarning, match=r"cost follows the table.*test_costs.py:\d+") as caught:
        jax.eval_shape(lambda t: (gradient(t, IDS), gradient(t, IDS)), TABLE)
    assert len(caught) == 1


def cast_first(t, i):
    return t.astype("bfloat16"), i.reshape(4, 8)


BATCH_SIZED = {
    **LOOKED_UP_LAST,
    "unique first": lambda t, i: t[i[:8]][i % 8],
    "a few of a batch": lambda t, i: t[jnp.tile(i, 8)][i[:2]],
    "cast and pooled": lambda t, i: t.astype("bfloat16")[i.reshape(4, 8)].mean(1),
    "scaled and pooled": lambda t, i: (3 * t)[i.reshape(4, 8)].sum(1),
    "cast bags": lambda t, i: embedding_bag(*cast_first(t, i)),
    "bags from a stack": lambda t, i: embedding_bag(t.reshape(4, -1, 16)[1], i.reshape(4, 8)),
}


@pytest.mark.parametrize("name", BATCH_SIZED)
def test_what_costs_the_batch_is_quiet_and_builds_no_table(name):
    tx = jaxsparse.adam(0.1)
    step = training_step(loss_of(BATCH_SIZED[name]), tx)
    assert temporaries(step, tx, TABLE, IDS) < 0.01 * TABLE_BYTES


@pytest.mark.parametrize("differentiate", [lambda f: f, jaxsparse.grad], ids=["value", "grad"])
def test_a_table_that_is_cast_outside_the_loss_is_not_materialized(differentiate):
    run = jax.jit(lambda t, i: differentiate(loss_of(embedding_bag))(*cast_first(t, i)))
    assert extra_bytes(compile_as_users_do(run.lower(TABLE, IDS))) < 0.01 * TABLE_BYTES


@pytest.mark.parametrize(
    "f",
    [lambda t, i: jax.nn.one_hot(i, len(t)) @ t, lambda t, i: (t @ jnp.ones((16, 4)))[i],
     lambda t, i: t.sum(1)[i], lambda t, i: t.max(1)[i], lambda t, i: jnp.linalg.norm(t, axis=1)[i],
     lambda t, i: jnp.fft.rfft(t)[i].real, lambda t, i: jnp.where(t[:, :1] > 0, t, 0).sum(0)],
)  # fmt: skip
def test_a_table_that_is_only_used_whole_is_dense_and_quiet(f):
    assert jax.eval_shape(jaxsparse.grad(loss_of(f)), TABLE, IDS).size == TABLE.size


def test_too_many_rows_in_a_stack_are_refused():
    gradient = jaxsparse.grad(lambda t: t[jnp.array([0, 2]), jnp.array([5, 5])].sum(), sparse=True)
    with pytest.raises(ValueError, match=r"2\^31 - 1"):
        jax.eval_shape(gradient, jax.ShapeDtypeStruct((3, 2**30, 2), "float32"))
    assert jax.eval_shape(gradient, jax.ShapeDtypeStruct((2**30, 8), "float32")).dtype == "float32"


def test_a_ref_may_be_read_under_checkpoint():
    # Newer JAX must be told that the ref takes no gradient.
    options = {"grad": False} if "grad" in inspect.signature(jax.new_ref).parameters else {}
    ref = jax.new_ref(jnp.ones(()), **options)
    loss = jax.checkpoint(lambda t: jnp.sin(t[jnp.array([1])] * ref[...]).sum())
    assert_close(jaxsparse.grad(loss)(jnp.ones(3)), np.array([0, np.cos(1), 0]))


@pytest.mark.parametrize(
    "loss",
    [lambda t: lax.map(lambda j: t[j], jnp.arange(2)).sum(),
     lambda t: lax.cond(t[0] > 0, lambda: t[jnp.array([1])].sum(), lambda: 0.0)],
)  # fmt: skip
def test_eager_calls_leave_no_executables_behind(loss):
    def alive_after(calls):
        for _ in range(calls):
            gradient(jnp.ones(5))
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    gradient = jaxsparse.grad(jax.jit(loss))
    assert alive_after(2) >= alive_after(3)


def test_a_pooled_step_exports_without_its_kernels():
    tx, table = jaxsparse.adam(0.1), jnp.ones((40, 4))

    @jax.jit
    def step(table, ids):
        grad = jaxsparse.grad(loss_of(embedding_bag))(table, ids)
        return take_step(tx, table, tx.init(table), grad)[0]

    exported = jax.export.export(step)(table, IDS[None])
    assert "jaxsparse_s" not in exported.mlir_module()
    assert_close(exported.call(table, IDS[None]), step(table, IDS[None]))

"""Checks that inputs that are easy to misread give the right numbers, or an error with the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import jaxsparse
from jaxsparse import SparseRows
from tests.helpers import assert_close, assert_same_bits, take_step


def update(tx, grad, table):
    return tx.update(grad, tx.init(table), table)


@pytest.mark.parametrize(
    "build",
    [
        lambda: jaxsparse.sgd(1.0),
        lambda: jaxsparse.adam(1.0),
        lambda: jaxsparse.lift(optax.sgd(1.0)),
    ],
)
@pytest.mark.parametrize("stored", [1, 3])
def test_a_bcoo_gradient_for_a_dense_table_is_refused(build, stored):
    tx, table = build(), jnp.zeros(3)
    grad = BCOO((jnp.ones(stored), jnp.full((stored, 1), 2)), shape=(3,))
    for mistake in (
        lambda: tx.update(grad, tx.init(table)),
        lambda: jax.jit(tx.update)(grad, tx.init(table), table),
        lambda: jaxsparse.apply_updates(table, grad),
    ):
        with pytest.raises(TypeError, match="from_bcoo"):
            mistake()


def test_a_bcoo_gradient_that_does_not_fit_restored_state_is_refused():
    state = optax.adam(1.0).init(jnp.zeros(3))
    with pytest.raises(ValueError, match="from_bcoo"):
        jaxsparse.adam(1.0).update(SparseRows([2], [1.0], (3,)).to_bcoo(), state)


def test_a_dense_leaf_as_long_as_lifts_probe_keeps_its_state():
    tx, params = jaxsparse.lift(optax.sgd(1.0, 0.9)), {"f": jnp.zeros(4), "b": jnp.zeros(1_000_003)}

    @jax.jit
    def second_update(f):
        grads = {"f": f, "b": jnp.ones(1_000_003)}
        return tx.update(grads, update(tx, grads, params)[1], params)[0]["b"][0]

    for f in (None, SparseRows([1], [1.0], (4,))):
        assert_close(second_update(f), -1.9)


def counting(start):
    return optax.GradientTransformation(
        lambda p: jnp.full_like(p, start, start.dtype), lambda g, n, p=None: (-g, n + (g != 0))
    )


STARTS = [np.int32(2**24), np.uint8(7), np.False_]


@pytest.mark.parametrize("start", STARTS, ids=lambda x: x.dtype.name)
def test_lift_keeps_integer_and_boolean_state_exact(start, backend):
    tx, grad = jaxsparse.lift(counting(start)), SparseRows([1, 1, -1], np.ones(3), (6,))
    state = jax.jit(lambda: update(tx, grad, jnp.zeros(6))[1])()
    assert_same_bits(state, np.full(6, start) + (np.arange(6) == 1))


@pytest.mark.four_devices
@pytest.mark.parametrize("start", STARTS, ids=lambda x: x.dtype.name)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_lift_keeps_such_state_on_shards(start, kind):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), jax.P("d"))
    tx, table = jaxsparse.lift(counting(start)), jax.device_put(np.zeros(8, np.float32), rows)
    step = jax.jit(lambda n: tx.update(SparseRows([5, 5, -1], np.ones(3), (8,)), n, table)[1])
    state = step(jax.device_put(np.full(8, start), rows))
    assert_same_bits(state, np.full(8, start) + (np.arange(8) == 5))


def test_a_table_of_no_rows_steps_and_catches_up(backend):
    tx, table = jaxsparse.exact_adamw(0.1), jnp.zeros((0, 2))

    @jax.jit
    def run(ids):
        stepped = take_step(tx, table, tx.init(table), SparseRows(ids, jnp.ones((1, 2)), (0, 2)))
        return jaxsparse.catch_up(*jaxsparse.catch_up(*stepped, ids))[0]

    assert_same_bits(run(jnp.array([-1])), table)


TABLE, GRAD = np.ones(2, np.float32), lambda: SparseRows([1], [1.0], (2,))
FOLLOWERS = [
    jaxsparse.lift(optax.scale(0.5)),
    jaxsparse.scale_by_learning_rate(0.5),
    jaxsparse.clip_by_global_norm(0.01),
    jaxsparse.chain(optax.clip(0.01)),
]


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize("run", [lambda f: f(), jax.eval_shape], ids=["eager", "traced"])
def test_nothing_may_change_the_updates_of_exact_adamw_or_ftrl(follower, run):
    for build in (jaxsparse.exact_adamw, optax.inject_hyperparams(jaxsparse.exact_adamw)):
        with pytest.raises(ValueError, match="exact_adamw must come last"):
            run(lambda: update(optax.chain(build(0.1), follower), GRAD(), TABLE))  # noqa: B023
    with pytest.warns(UserWarning, match="ftrl must come last"):
        run(lambda: update(optax.chain(jaxsparse.ftrl(0.1), follower), GRAD(), TABLE))


def test_a_chain_warns_of_ftrl_before_its_end():
    with pytest.warns(UserWarning, match="ftrl must come last"):
        jaxsparse.chain(jaxsparse.ftrl(0.1, l1=100.0), optax.scale(0.5))


def test_what_passes_their_updates_on_may_follow_them():
    others = jaxsparse.lift(optax.masked(optax.sgd(0.5), [False, True]))
    for build, expected in [
        (jaxsparse.exact_adamw, -0.1),
        (lambda r: jaxsparse.ftrl(r, l1=99), -1),
    ]:
        tx = optax.chain(optax.masked(build(0.1), [True, False]), others)
        updates, _ = jax.jit(lambda tx=tx: update(tx, [GRAD(), TABLE], [TABLE, TABLE]))()
        assert_close(updates, [np.array([0, expected]), -TABLE / 2], atol=1e-4)

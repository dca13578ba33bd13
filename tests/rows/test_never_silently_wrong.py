"""Code that knows nothing of SparseRows gives the dense answer or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import SparseRows
from tests.helpers import assert_close, dense, normal
from tests.optim import stock

pytestmark = pytest.mark.usefixtures("backend")


def gradient(shape=(6, 2)):
    return SparseRows([1, 1, 4, -1, 0, 3], normal(0, 6, *shape[1:]), shape)


@pytest.mark.parametrize("name", stock.NAMES)
def test_a_stock_transformation_is_right_or_raises(name):
    # As many slots as rows, so that no shape error can hide a wrong answer.
    for shape in [(6, 2), (6,)]:
        tx, params, grads = (
            stock.build(name),
            {"t": jnp.asarray(normal(1, *shape))},
            {"t": gradient(shape)},
        )
        if name == "lookahead":
            params = optax.LookaheadParams.init_synced(params)
        state, extra = tx.init(params), stock.extra_arguments(name)
        try:
            updates, new = tx.update(grads, state, params, **extra)
            moved, new = optax.apply_updates(params, updates), dense(new)
        except (TypeError, ValueError, NotImplementedError, AttributeError):
            assert name not in ("identity", "set_to_zero", "freeze")
            continue
        expected, expected_state = tx.update(dense(grads), state, params, **extra)
        assert_close((moved, new), (optax.apply_updates(params, expected), expected_state))


@pytest.mark.parametrize("tx", [optax.sgd(0.1), optax.adam(0.1), optax.adagrad(0.1), optax.clip(1)])
def test_the_error_carries_the_fix(tx):
    with pytest.raises((TypeError, ValueError), match="jaxsparse.lift"):
        tx.update(gradient(), tx.init(jnp.zeros((6, 2))))


def test_norms_and_collectives_raise():
    x = SparseRows([1, 1, 4], np.ones((3, 2)), (6, 2))
    with pytest.raises((TypeError, NotImplementedError)):
        optax.tree.norm(x)
    assert_close(jaxsparse.global_norm(x), np.sqrt(10))
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), x)
    for collective in (jax.lax.psum, jax.lax.pmean):
        with pytest.raises(TypeError, match="jaxsparse"):
            jax.vmap(lambda x: collective(x, "i"), axis_name="i")(stack)  # noqa: B023


def test_concatenated_leaves_are_summed_again():
    x = gradient()
    both = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), x)
    assert_close(jaxsparse.global_norm(both), 2 * np.linalg.norm(x.to_dense()))
    assert_close(jnp.zeros((6, 2)) + both, 2 * x.to_dense())


def test_mapping_the_float_leaves_does_not_fill_padding():
    x = SparseRows([1, 1, -1], np.zeros(3), (6,))
    x = jax.tree.map(lambda leaf: leaf + 3 if leaf.dtype == jnp.float32 else leaf, x)
    assert jaxsparse.global_norm(x) == 3


def test_zeros_like_touches_nothing():
    zeros = optax.tree.zeros_like(gradient())
    assert (zeros.indices == 6).all()
    with pytest.raises(TypeError, match="overwritten"):
        optax.tree.zeros_like(gradient(), dtype=jnp.float32).to_dense()

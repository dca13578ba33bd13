"""Checks that code that is unaware of `SparseRows` either gives the dense answer or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import SparseRows
from tests.helpers import assert_close, dense, normal
from tests.optim import stock


def gradient(shape=(6, 2)):
    return SparseRows([1, 1, 4, -1, 0, 3], normal(0, 6, *shape[1:]), shape)


# These transformations do no arithmetic on the leaf that holds the indices.
HARMLESS = ["centralize", "freeze", "identity", "set_to_zero"]
# These start by taking each leaf's squared magnitude. JAX's error for that operation omits the
# dtype's tag, which holds the advice (see jaxsparse/_rows/guard.py).
TAKE_NORMS = {
    "adaptive_grad_clip", "chain", "clip_by_block_rms", "clip_by_global_norm", "monitor",
    "normalize_by_update_norm", "scale_by_polyak", "snapshot",
}  # fmt: skip
# The gradient has as many entries as these tables have rows, so that a shape mismatch cannot raise
# an error that hides a wrong answer.
SHAPES = [(6, 2), (6,)]


def stock_step(name, shape, prepare=lambda grads: grads):
    """Returns a function that takes one step with the stock optax transformation `name`.

    The set-up runs outside that function, so that an error in it cannot pass for the expected one.
    """
    tx, params = stock.build(name), {"t": jnp.asarray(normal(1, *shape))}
    grads, extra = prepare({"t": gradient(shape)}), stock.extra_arguments(name)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    if "linesearch" in name or name == "lbfgs":
        extra = {"value": 1.0, "grad": grads, "value_fn": lambda p: p["t"].sum()}
    state = tx.init(params)

    def step():
        updates, new = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), dense(new)

    return step


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_stock_transformation_is_right(name):
    for shape in SHAPES:
        assert_close(stock_step(name, shape)(), stock_step(name, shape, dense)())


@pytest.mark.parametrize("name", sorted(set(stock.NAMES) - set(HARMLESS)))
def test_any_other_stock_transformation_raises(name):
    message = "Cannot call abstract method (real|conj)" if name in TAKE_NORMS else "jaxsparse.lift"
    for shape in SHAPES:
        step = stock_step(name, shape)
        with pytest.raises(
            (TypeError, ValueError, NotImplementedError, AssertionError), match=message
        ):
            step()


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


def test_concatenated_leaves_are_summed_again(backend):
    x = gradient()
    both = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), x)
    assert_close(jaxsparse.global_norm(both), 2 * np.linalg.norm(x.to_dense()))
    assert_close(jnp.zeros((6, 2)) + both, 2 * x.to_dense())


def test_mapping_the_float_leaves_does_not_fill_padding(backend):
    x = SparseRows([1, 1, -1], np.zeros(3), (6,))
    x = jax.tree.map(lambda leaf: leaf + 3 if leaf.dtype == jnp.float32 else leaf, x)
    assert jaxsparse.global_norm(x) == 3


def test_zeros_like_touches_nothing(backend):
    zeros = optax.tree.zeros_like(gradient())
    assert (zeros.indices == 6).all()
    with pytest.raises(TypeError, match="overwritten"):
        optax.tree.zeros_like(gradient(), dtype=jnp.float32).to_dense()

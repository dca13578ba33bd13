"""Checks that dtypes which cannot train are refused, with the names of those that can."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxsparse

WORKING = "bfloat16, float16, float32 or float64"


@pytest.mark.parametrize("dtype", ["int8", "int32", bool, jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (lambda **x: jaxsparse.adam(0.1, **x), "mu_dtype"),
        (lambda **x: jaxsparse.adamw(0.1, per_row_count=True, **x), "mu_dtype"),
        (jaxsparse.scale_by_adam, "mu_dtype"),
        (lambda **x: jaxsparse.sgd(0.1, 0.9, **x), "accumulator_dtype"),
    ],
)
def test_state_that_is_no_wide_float_is_refused(build, argument, dtype):
    with pytest.raises(TypeError, match=WORKING):
        build(**{argument: dtype})


@pytest.mark.parametrize("gradient", ["sparse", "dense", "from grad"])
@pytest.mark.parametrize(
    "tx",
    [
        jaxsparse.sgd(0.1),
        jaxsparse.adam(0.1),
        jaxsparse.exact_adamw(0.1),
        jaxsparse.lift(optax.lion(0.1)),
        jaxsparse.chain(jaxsparse.clip_by_global_norm(1.0), jaxsparse.adagrad(0.1)),
    ],
)
def test_training_a_float8_table_is_refused(tx, gradient):
    def step(table):
        if gradient == "from grad":
            grad = jaxsparse.grad(lambda t: t[jnp.array([1])].astype(float).sum())(table)
        else:
            grad = (
                table
                if gradient == "dense"
                else jaxsparse.SparseRows([1], jnp.ones((1, 2)), (3, 2))
            )
        return jaxsparse.apply_gradients(tx, grad, tx.init(table), table)

    with pytest.raises(TypeError, match=f"float8_e4m3fn.*{WORKING}"):
        jax.eval_shape(step, jax.ShapeDtypeStruct((3, 2), jnp.float8_e4m3fn))


def test_a_float8_table_that_is_not_trained_may_be_looked_up(backend):
    def loss(head, table):
        return (table[jnp.array([[0, 2]])].astype(float).sum(1) @ head).sum()

    assert jaxsparse.grad(loss)(jnp.ones(2), jnp.ones((3, 2), jnp.float8_e4m3fn)).tolist() == [2, 2]

"""Checks that the messages that docs/errors.md quotes are the ones that a user sees."""

import pathlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxsparse

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "errors.md").read_text("utf-8")
TABLE = jnp.zeros((6, 2))


def update(tx, grad):
    return tx.update(grad, tx.init(TABLE), TABLE)


def mask_by_a_function(grad):
    tx = optax.masked(jaxsparse.sgd(0.1), lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    return tx.update(grad, tx.init(TABLE))[0].to_dense()


MISTAKES = [
    ("SparseRows indices are not numbers", lambda g: update(optax.scale(0.1), g)),
    ("wrap a stock optax transformation", lambda g: update(optax.adam(0.1), g)),
    ("wrap a stock optax transformation", lambda g: eqx.apply_updates([TABLE], [g])),
    ("Cannot call abstract method real", optax.tree.norm),
    ("Cannot call abstract method real", lambda g: update(optax.clip_by_global_norm(1), g)),
    ("was masked in parts", mask_by_a_function),
    (
        "cond branches must have equal output types",
        lambda _: update(optax.apply_if_finite(jaxsparse.adam(0.1), 3), TABLE.astype("bfloat16")),
    ),
    ("pytree node metadata does not match", lambda g: jax.lax.cond(True, lambda: g, lambda: g + g)),
    (
        "pytree node metadata does not match",
        lambda g: jax.lax.scan(lambda total, _: (total + g, None), g, length=2),
    ),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_a_mistake_gives_its_listed_message(message, mistake):
    assert message in PAGE
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=re.escape(message)):
        mistake(jaxsparse.SparseRows([1, 1, 4], jnp.ones((3, 2)), TABLE.shape))

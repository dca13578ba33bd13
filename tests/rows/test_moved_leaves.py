"""Checks that a `SparseRows` stays correct when generic pytree code moves its leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse
from jaxsparse import SparseRows
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("backend")


def exchanged(ids):
    """Returns a `SparseRows` of ones at `ids`, after `all_to_all` has exchanged its leaves."""
    return lax.all_to_all(SparseRows(ids, jnp.ones(2), (4,)), "d", 0, 0, tiled=True)


def test_all_to_all_keeps_repeats():
    ids, expected = jnp.array([[0, 3], [0, 3]]), np.array([[2, 0, 0, 0], [0, 0, 0, 2]])
    assert_close(jax.vmap(lambda i: exchanged(i).to_dense(), axis_name="d")(ids), expected)
    stack = jax.vmap(exchanged, axis_name="d")(ids)
    second = jax.tree.map(lambda leaf: leaf[1], stack)
    for norm in (jaxsparse.global_norm, jax.jit(jaxsparse.global_norm)):
        assert norm(second) == 2


@pytest.mark.four_devices
def test_all_to_all_keeps_rows_that_come_after_padding():
    add = jax.shard_map(
        lambda ids: jnp.zeros(4) + exchanged(ids),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("d",)),
        in_specs=jax.P("d"),
        out_specs=jax.P("d"),
    )
    assert jax.jit(add)(np.array([0, -1, 1, 2])).tolist() == [1, 1, 0, 0, 0, 0, 1, 0]


def test_reversed_leaves_are_the_same_array():
    x = SparseRows([0, 2, -1], [1.0, 2.0, 3.0], (4,)).astype(jnp.bfloat16)
    total = jax.jit(lambda x: jnp.zeros(4) + jax.tree.map(lambda leaf: leaf[::-1], x))(x)
    assert total.tolist() == [1, 0, 2, 0]


def test_padding_holds_no_uninitialized_memory_that_trips_debug_nans():
    tx, table = jaxsparse.adam(0.1), jnp.zeros((50, 4))
    for _ in range(10):
        # Leave NaNs in freed buffers of the sizes that the step is about to allocate.
        jax.block_until_ready([jnp.full((n, 4), jnp.nan) + 0 for n in (50, 64) * 25])
        with jax.debug_nans(True):
            grad = SparseRows(jnp.ones(64, int), jnp.ones((64, 4)), table.shape)
            updates, _ = tx.update(grad, tx.init(table))
        assert_close(updates.values.sum(), -0.4)

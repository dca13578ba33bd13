"""Lookups come first on a mesh too, and no device then needs the whole table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsparse
from tests.helpers import assert_close, compile_as_users_do, extra_bytes, normal

pytestmark = pytest.mark.four_devices
SPARSE_TABLE, IDS = {"t": True, "w": None}, np.int32([[3, -1], [3, 60], [17, 0], [-1, -1]])
KINDS = {"auto": (AxisType.Auto,) * 2, "explicit": (AxisType.Explicit,) * 2}


def small():
    return {"t": normal(0, 64, 8), "w": normal(1, 8, 8)}


def loss(p, ids, sharding=None):
    table = jax.nn.softplus(p["t"] + p["w"][0, 0]).astype("float16").astype("float32")
    table /= jnp.linalg.norm(table, axis=1, keepdims=True)
    table = jnp.dot(table, p["w"], out_sharding=sharding)
    rows = table.at[ids[:, 0]].get(out_sharding=sharding)
    return jnp.sin(jaxsparse.embedding_bag(table, ids) * rows).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_table_has_the_gradient_of_jax_and_costs_the_batch(kind):
    mesh, tx = jax.make_mesh((2, 2), ("x", "y"), KINDS[kind]), jaxsparse.sgd(1.0)
    places = {"t": jax.NamedSharding(mesh, P("x", "y")), "w": jax.NamedSharding(mesh, P())}
    sharding = None if kind == "auto" else P("x")

    def step(p, ids):
        grads = jaxsparse.grad(loss, sparse=SPARSE_TABLE)(p, ids, sharding)
        return jaxsparse.apply_gradients(tx, grads, tx.init(p), p)[0]

    expected = jax.tree.map(np.subtract, small(), jax.jit(jax.grad(loss))(small(), IDS))
    with jax.set_mesh(mesh):
        step, ids = jax.jit(step, donate_argnums=0), jax.device_put(IDS, P("x"))
        actual = step(jax.device_put(small(), places), ids)
        large = {
            "t": jax.ShapeDtypeStruct((1_000_000, 8), "float32", sharding=places["t"]),
            "w": actual["w"],
        }
        assert extra_bytes(compile_as_users_do(step.lower(large, ids))) < 0.01 * 32_000_000 / 4
    assert actual["t"].sharding.is_equivalent_to(places["t"], 2)
    assert_close(actual, expected, 1e-3, 1e-3)


def test_a_replicated_table_on_explicit_axes_is_looked_up_without_out_sharding():
    def plain(p, ids):
        return jnp.sin((jax.nn.relu(p["t"]) @ p["w"]).at[0].set(1)[ids]).sum()

    expected = jax.jit(jax.grad(plain))(small(), IDS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), KINDS["explicit"])):
        gradient = jax.jit(jaxsparse.grad(plain, sparse=SPARSE_TABLE))
        assert_close(gradient(jax.device_put(small(), P()), IDS), expected, 1e-4, 1e-5)


def test_rows_that_are_looked_up_on_explicit_axes_may_be_summed():
    def pooled(t, ids, sharding=None):
        return jnp.sin(t.at[ids].get(out_sharding=sharding).sum(1)).sum()

    expected = jax.jit(jax.grad(pooled))(small()["t"], IDS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), KINDS["explicit"])):
        gradient = jax.jit(jaxsparse.grad(lambda t, ids: pooled(t, ids, P("x"))))
        assert_close(gradient(*jax.device_put((small()["t"], IDS), P("x"))), expected, 1e-4, 1e-5)


def test_inside_shard_map_a_replicated_table_has_the_gradient_of_jax():
    def local(p, ids):
        grads = jaxsparse.grad(lambda p: lax.psum(loss(p, ids), "x"), sparse=SPARSE_TABLE)(p)
        return grads["t"].to_dense(), grads["w"]

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    run = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    assert_close(jax.jit(run)(small(), IDS), jax.jit(jax.grad(loss))(small(), IDS), 1e-3, 1e-3)

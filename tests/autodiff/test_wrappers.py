"""Every interpreter of a user's jaxpr sees through the same wrappers and placements.

The tests of the whole list only trace, since the form of each answer shows in its shapes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jaxsparse
from jaxsparse._check import traced
from jaxsparse._compat import is_stored
from tests.autodiff.programs import WRAPPERS
from tests.helpers import assert_close, normal, take_step

ROWS, WIDTH = 5000, 4
TABLE, IDS = jnp.ones((ROWS, WIDTH)), np.arange(6, dtype=np.int32)


def mesh_with(kind):
    return jax.make_mesh((1,), ("d",), (kind,), devices=jax.devices()[:1])


def replicated(kind):
    return jax.NamedSharding(mesh_with(kind), jax.P())


def per_device(f, out_axis="d"):
    """Runs `f(table, ids)` in a shard_map, with the table replicated and the ids sharded."""
    in_specs, out_specs = (jax.P(), jax.P("d")), jax.P(out_axis) if out_axis else jax.P()
    return jax.shard_map(f, mesh=mesh_with(AxisType.Auto), in_specs=in_specs, out_specs=out_specs)


def vary(x):
    return lax.pcast(x, "d", to="varying")


# Each returns its operand's values. `pvary` needs a shard_map around the whole program.
PLACEMENTS = {
    "sharding_constraint": lambda t: lax.with_sharding_constraint(t, replicated(AxisType.Auto)),
    "reshard": lambda t: jax.sharding.reshard(t, jax.P()),
    "pvary": vary,
    "name": lambda t: checkpoint_name(t, "table"),
}
NAMES = [*WRAPPERS, *PLACEMENTS]


def lookup(t, ids):
    return t[ids]


def loss_through(name, f=lookup):
    wrapped = WRAPPERS[name](f) if name in WRAPPERS else lambda t, i: f(PLACEMENTS[name](t), i)
    return lambda t, ids: jnp.sin(wrapped(t, ids)).sum()


def answer(name, question):
    """Returns what `question(table, ids)` returns while it is traced in the context `name` needs."""
    answers = []

    def ask(t, ids):
        answers.append(question(t, ids))
        return ids

    if name == "reshard":
        with jax.set_mesh(mesh_with(AxisType.Explicit)):
            table = jax.device_put(TABLE, replicated(AxisType.Explicit))
            jax.make_jaxpr(ask)(table, IDS)
    else:
        jax.make_jaxpr(per_device(ask) if name == "pvary" else ask)(TABLE, IDS)
    return answers[0]


def capacity(grad):
    assert jaxsparse.is_sparse(grad)
    return len(grad.values)


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_has_a_row_for_each_id_at_most(name):
    gradient = jaxsparse.grad(loss_through(name))
    assert 0 < answer(name, lambda t, ids: capacity(gradient(t, ids))) <= 2 * len(IDS)


@pytest.mark.parametrize("name", NAMES)
def test_a_table_under_stop_gradient_has_an_empty_gradient(name):
    gradient = jaxsparse.grad(lambda t, ids: loss_through(name)(lax.stop_gradient(t), ids))
    assert answer(name, lambda t, ids: capacity(gradient(t, ids))) == 0


@pytest.mark.parametrize("name", NAMES)
def test_rows_read_lists_a_row_for_each_id_at_most(name):
    rows = jaxsparse.rows_read(loss_through(name))
    assert 0 < answer(name, lambda t, ids: len(rows(t, ids))) <= 2 * len(IDS)


@pytest.mark.parametrize("name", NAMES)
def test_check_step_finds_the_lookup_and_no_pass_over_the_table(name):
    program = answer(name, jax.make_jaxpr(loss_through(name)))
    uses = traced.summarize(program).uses[0]
    assert uses.lookups
    assert (uses.passes, uses.whole_reads) == ([], [])


@pytest.mark.parametrize("name", PLACEMENTS)
def test_a_placed_table_is_materialized_if_the_table_is(name):
    place = PLACEMENTS[name]
    assert answer(name, lambda t, _: [is_stored(place(x)) for x in (t, 2 * t)]) == [True, False]


# `lift` runs a transformation on a few rows of the table, and has no rule for these primitives.
REFUSED_BY_LIFT = {
    "scan": "scan",
    "fori_loop": "scan",
    "sharding_constraint": "sharding_constraint",
    "reshard": "reshard",
    "pvary": "pvary",
}


@pytest.mark.parametrize("name", NAMES)
def test_lift_gives_a_row_for_each_id_or_names_what_it_refuses(name):
    norm = loss_through(name, lambda g, _: (g * g).sum())
    tx = jaxsparse.lift(optax.stateless(lambda g, _: g * norm(g, IDS)))

    def update_capacity(t, ids):
        return capacity(tx.update(jaxsparse.SparseRows(IDS, t[:6], t.shape), tx.init(t))[0])

    if name in REFUSED_BY_LIFT:
        with pytest.raises(ValueError, match=f"`{REFUSED_BY_LIFT[name]}`"):
            answer(name, update_capacity)
    else:
        assert answer(name, update_capacity) == len(IDS)


def in_a_while_loop(t, ids):
    return lax.while_loop(lambda total: total < 1, lambda total: total + t[ids].sum(), 0.0)


@pytest.mark.parametrize("f", [in_a_while_loop, per_device(lookup)], ids=["while", "shard_map"])
def test_a_frozen_table_is_followed_where_no_sparse_gradient_could_be(f):
    gradient = jaxsparse.grad(lambda t, ids: f(lax.stop_gradient(t), ids).sum())
    assert answer("", lambda t, ids: capacity(gradient(t, ids))) == 0


def test_inside_shard_map_adamw_leaves_a_table_under_stop_gradient_alone():
    tx = jaxsparse.adamw(0.1, weight_decay=0.5)

    def step(table, ids):
        grad = jaxsparse.grad(lambda t: lax.psum(lax.stop_gradient(t)[ids].sum(), "d"))(table)
        return take_step(tx, table, tx.init(table), grad)[0]

    np.testing.assert_array_equal(jax.jit(per_device(step, None))(TABLE, IDS), TABLE)


def test_pooling_across_a_change_of_varying_axes_gives_the_values_of_jax():
    def loss(t, ids):
        shared = vary(t[IDS.reshape(2, 3)]).sum(1) * ids[0]
        summed = lax.psum(t[ids.reshape(2, 3)], "d").sum(1)
        return lax.psum(jnp.sin(shared).sum(), "d") + jnp.sin(summed).sum()

    def both(t, ids):
        value, grad = jaxsparse.value_and_grad(loss)(t, ids)
        return (value, grad.to_dense()), jax.value_and_grad(loss)(t, ids)

    assert_close(*jax.jit(per_device(both, None))(normal(0, 9, WIDTH), IDS + 2))

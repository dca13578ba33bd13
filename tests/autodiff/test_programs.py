"""Each kind of lookup, inside each wrapper, has the gradient that JAX gives and steps in place."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxsparse
from tests.autodiff.programs import LOOKUPS, RESHAPED, WRAPPERS, model
from tests.helpers import TABLE, TABLE_BYTES, assert_close, normal, temporaries, training_step

# Their gradients list single entries. vmap turns a cond into a broadcast of the table, whose transpose
# looks like the gradient of a bias, and stays dense. docs/gradients.md states this limit.
BY_ENTRY = (
    "dynamic_slice dynamic_slices along_axis_entries listed_columns one_column rows_and_entries "
    "transposed flattened"
)


def check(lookup, *wrappers):
    loss, table = model(lookup, *wrappers), jnp.asarray(normal(0, 12, 4))
    batches_a_cond = "cond" in wrappers and "vmap" in wrappers[wrappers.index("cond") :]
    both = jax.jit(lambda *args: [d.value_and_grad(loss)(*args) for d in (jaxsparse, jax)])
    for ids in ([1, 7, 1, -1, 0], [5, 5, 11, 2, -3], [0, 3, 3, 9, 4]):
        actual, expected = both(table, jnp.array(ids))
        assert jaxsparse.is_sparse(actual[1]) != (lookup in BY_ENTRY.split() and batches_a_cond)
        # JAX sums duplicates in bfloat16, and jaxsparse sums them in float32.
        tolerance = 3e-2 if "bfloat16" in lookup else 1e-4
        assert_close(actual, expected, tolerance, tolerance * float(abs(expected[1]).max()))


@pytest.mark.parametrize("lookup", [*LOOKUPS, *RESHAPED])
def test_each_lookup_gives_the_gradient_of_jax(lookup):
    check(lookup)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_wrapper_gives_the_gradient_of_jax_alone_and_under_vmap(wrapper):
    check("twice", wrapper)
    check("scalar_id", wrapper, "vmap")


@settings(max_examples=25)
@example("dynamic_slice", ["cond", "vmap"])
@given(
    # This test also runs on the newest JAX, where nnx may not load. nnx looks rows up as linen does.
    st.sampled_from([name for name in [*LOOKUPS, *RESHAPED] if "nnx" not in name]),
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=3),
)
def test_generated_programs_give_the_gradient_of_jax(lookup, wrappers):
    check(lookup, *wrappers)


def assert_in_place(loss, has_aux=False, params=TABLE):
    tx = jaxsparse.adam(0.1)
    step = training_step(loss, tx, has_aux)
    assert temporaries(step, tx, params, jnp.zeros(1024, int)) < 0.05 * TABLE_BYTES


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_each_lookup_steps_in_place(backend, lookup):
    assert_in_place(model(lookup))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("lookup", ["index", "scalar_id"])
def test_each_wrapper_steps_in_place(backend, lookup, wrapper):
    assert_in_place(model(lookup, wrapper))


READS = {
    "linear": lambda p, ids: (p["t"][ids].sum(), None),
    "returns_rows": lambda p, ids: (p["t"][ids].sum(), p["t"][ids]),
    "returns_other_rows": lambda p, ids: ((p["t"][ids] ** 2).sum(), {"x": p["t"][ids + 1]}),
    "returns_one_row": lambda p, ids: (p["t"][ids[0]].sum(), p["t"][ids[0]]),
    "returns_a_static_row": lambda p, ids: (p["t"][ids].sum(), p["t"][7]),
    "head": lambda p, ids: ((p["t"][ids] @ p["w"]).sum(), None),
    "head_on_one_row": lambda p, ids: ((p["t"][ids[0]] * p["w"]).sum(), None),
    "learned_scale": lambda p, ids: (jnp.sin((p["t"] * p["w"][0])[ids]).sum(), None),
    "remat_head": lambda p, ids: (jax.checkpoint(lambda p: (p["t"][ids] @ p["w"]).sum())(p), None),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_that_the_gradient_does_not_need_costs_no_copy(backend, name):
    assert_in_place(READS[name], True, {"t": TABLE, "w": jnp.ones(64)})


@pytest.mark.parametrize("name", READS)
def test_such_a_read_gives_the_values_of_jax(name):
    params, ids = (
        {"t": jnp.asarray(normal(0, 12, 4)), "w": jnp.asarray(normal(1, 4))},
        jnp.array([1, 1, 5]),
    )
    ours, theirs = (d.value_and_grad(READS[name], has_aux=True) for d in (jaxsparse, jax))
    assert_close(ours(params, ids), jax.jit(theirs)(params, ids))

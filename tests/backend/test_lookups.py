"""Compares the pooling kernels and factored steps with float64 NumPy, on generated input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxsparse
from jaxsparse import _backend
from jaxsparse._backend import Bags, Entries, Job, RowDots
from tests.backend.test_kernels import draw_ids, each_instruction_set
from tests.helpers import assert_close, assert_same_bits, normal
from tests.rules import KERNEL_RULES

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("native")]


def rows_at(matrix, ids):
    inside = (ids >= 0) & (ids < len(matrix))
    return np.where(inside[:, None], matrix.astype(float)[np.where(inside, ids, 0)], 0)


def summed_by(rows, places, count):
    total, inside = np.zeros((count, rows.shape[1])), (places >= 0) & (places < count)
    np.add.at(total, places[inside], rows[inside])
    return total


def on_every_instruction_set(f, *args):
    results = [jax.block_until_ready(f(*args)) for _ in each_instruction_set()]
    assert_same_bits(results[1:], results[:-1])
    return results[0]


@given(
    width=st.integers(1, 300),
    bags=st.sampled_from([(1, 1), (3, 7), (700, 13), (2, 5_000)]),
    pattern=st.sampled_from(["uniform", "skewed", "wild"]),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    weighted=st.booleans(),
)
@example(width=3, bags=(700, 13), pattern="uniform", dtype="float32", weighted=True)
@example(width=13, bags=(3, 7), pattern="wild", dtype="float16", weighted=False)
@example(width=128, bags=(700, 13), pattern="skewed", dtype="float32", weighted=False)
@example(width=129, bags=(3, 7), pattern="uniform", dtype="float64", weighted=True)
def test_lookups_and_their_transposes(width, bags, pattern, dtype, weighted):
    (count, size), rng, rows = bags, np.random.default_rng(width), 900
    ids, n = draw_ids(rng, rows, count * size, pattern), count * size
    compute_dtype = "float64" if dtype == "float64" else "float32"
    table, grad = (
        normal(0, rows, width).astype(dtype),
        normal(1, count, width).astype(compute_dtype),
    )
    weights = normal(2, n).astype(compute_dtype) if weighted else None
    offsets = np.sort(rng.integers(0, n + 1, count + 1)).astype(np.int32)
    segments = draw_ids(rng, count, n, pattern)

    @jax.jit
    def run(table, grad, ids, weights, offsets, segments):
        stacked = jax.tree.map(lambda x: x.reshape(count, size), (ids, weights))
        entries = Entries(ids, grad, rows, False, segments, weights)
        jobs = (
            Job(entries, param=jnp.zeros((rows, width), compute_dtype), output="add"),
            Job(entries, output="squared_norms"),
        )
        added, norms = _backend.step(jobs)
        return (
            _backend.sum_bags(Bags(table, *stacked)),
            _backend.sum_bags(Bags(table, ids, weights, offsets, count=count)),
            _backend.sum_bags(Bags(table, ids, weights, segment_ids=segments, count=count)),
            _backend.run(RowDots(table, ids, grad, segments)),
            added.param,
            norms.update.values.sum(),
        )

    with jax.enable_x64(dtype == "float64"):
        actual = on_every_instruction_set(run, table, grad, ids, weights, offsets, segments)
    factors = weights[:, None] if weighted else 1
    looked_up, spread = rows_at(table, ids), rows_at(grad, segments)
    places = np.arange(n) // size, np.searchsorted(offsets, np.arange(n), "right") - 1, segments
    dense = summed_by(factors * spread, ids, rows)
    expected = [summed_by(factors * looked_up, bag_ids, count) for bag_ids in places]
    expected += [(looked_up * spread).sum(1), dense, (dense**2).sum()]
    tolerance = 1e-12 if dtype == "float64" else 2e-5 if size < 100 else 2e-4
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted, tolerance, tolerance * np.abs(wanted).max())


def test_wild_offsets_read_nothing_outside_the_arrays():
    table, ids = jnp.ones((5, 20)), jnp.zeros(3_000, jnp.int32)
    offsets = np.random.default_rng(0).choice([-(2**31), -1, 0, 7, 3_000, 3_001, 2**31 - 1], 601)
    sums = _backend.sum_bags(Bags(table, ids, None, jnp.array(offsets), count=600))
    np.testing.assert_array_equal(sums[:, 0], np.diff(offsets.clip(0, 3_000)).clip(0))


@pytest.mark.parametrize("name", KERNEL_RULES)
def test_every_rule_steps_a_factored_gradient_as_it_does_its_rows(name):
    rng, tx = np.random.default_rng(0), KERNEL_RULES[name].tx
    ids, source = draw_ids(rng, 900, 9_000, "skewed"), draw_ids(rng, 50, 9_000, "uniform")
    weights, tables, factored, expanded = normal(1, 9_000), [], [], []
    for width in 64, 21:  # The kernels have a loop specialized for the first width only.
        values = normal(0, 50, width)
        rows = weights[:, None] * rows_at(values, source).astype(np.float32)
        tables.append(normal(2, 900, width))
        factored.append(Entries(ids, values, 900, False, source, weights))
        expanded.append(Entries(ids, rows, 900, False))

    @jax.jit
    def step(tables, entries):
        shapes = [table.shape for table in tables]
        grads = list(map(jaxsparse.SparseRows._from_entries, entries, shapes))
        return jaxsparse.apply_gradients(tx, grads, tx.init(tables), tables)

    assert_same_bits(on_every_instruction_set(step, tables, factored), step(tables, expanded))

"""Checks the numbers of the back end for GPUs, on whatever device there is.

benchmarks/checks/gpu_compile.py checks its cost.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse
from jaxsparse import _backend
from jaxsparse._backend import MAX_ROWS, Entries, Job
from tests.conftest import use_backend
from tests.helpers import assert_close, assert_same_bits, normal, scatter
from tests.optim import reference
from tests.rules import KINDS_OF_STATE, RULES

SHAPES = [(40, 5), (7, 3), (3, 5), (30, 3)]  # Two widths, out of order, and fewer rows than ids.
BAGS = 4


@pytest.fixture(autouse=True)
def _gpu_form(monkeypatch):
    use_backend("xla_gpu", monkeypatch)


def make_step(tx):
    def loss(tables, ids, weights, slopes):
        pooled = map(jaxsparse.embedding_bag, tables[:3], ids, [None, weights, None])
        rows = tables[3][ids[3][:, 0] % 30]  # A gradient that is not factored.
        return sum((x * slope).sum() for x, slope in zip([*pooled, rows], slopes, strict=True))

    @jax.jit
    def step(tables, state, *batch):
        return jaxsparse.apply_gradients(tx, jaxsparse.grad(loss)(tables, *batch), state, tables)

    return step


def batch_and_gradients(seed):
    rng = np.random.default_rng(seed)
    ids = [rng.integers(-1, rows, (BAGS, 3)) for rows, _ in SHAPES]
    ids[2] = ids[2] if seed else np.full_like(ids[2], -1)
    weights, slopes = normal(seed, BAGS, 3), [normal(seed + 1, BAGS, width) for _, width in SHAPES]
    rows = [slope.repeat(3, axis=0) for slope in slopes[:3]]
    rows[1] = rows[1] * weights.reshape(-1, 1)
    sums = [scatter(i.ravel(), x, shape) for i, x, shape in zip(ids, rows, SHAPES, strict=False)]
    return (ids, weights, slopes), [*sums, scatter(ids[3][:, 0] % 30, slopes[3], SHAPES[3])]


def check(tx, rule, scale=lambda sums: 1):
    batches, sums = zip(*map(batch_and_gradients, range(3)), strict=True)
    sums = [[(g * scale(step), touched) for g, touched in step] for step in sums]
    first = [jnp.asarray(normal(9, *shape)) for shape in SHAPES]
    step, tables, state = make_step(tx), first, tx.init(first)
    for batch in batches:
        tables, state = step(tables, state, *batch)
    for table, start, grads in zip(tables, first, zip(*sums, strict=True), strict=True):
        assert_close(table, list(reference.run_lazily(rule, start, grads))[-1], atol=2e-5)
        absent = ~np.any([touched for _, touched in grads], axis=0)
        assert_same_bits(np.asarray(table)[absent], np.asarray(start)[absent])


@pytest.mark.parametrize("name", [*KINDS_OF_STATE, "rowwise_adagrad", "ftrl"])
def test_each_kind_of_rule_matches_its_reference_on_several_tables(name):
    check(RULES[name].tx, RULES[name].reference)


def test_with_clipping_and_decays_that_are_traced():
    tx = optax.chain(
        jaxsparse.clip_by_global_norm(1.0), optax.inject_hyperparams(jaxsparse.adam)(0.1)
    )
    check(tx, reference.adam(0.1), lambda sums: sum((g**2).sum() for g, _ in sums) ** -0.5)


def test_exact_adamw_matches_dense_adamw():
    results = []
    for tx in jaxsparse.exact_adamw(0.1, weight_decay=0.1), optax.adamw(0.1, weight_decay=0.1):
        tables = [jnp.asarray(normal(9, *shape)) for shape in SHAPES]
        step, state = make_step(tx), tx.init(tables)
        for batch, sums in map(batch_and_gradients, range(5)):
            if results:
                updates, state = tx.update([g.astype("f") for g, _ in sums], state, tables)
                tables = optax.apply_updates(tables, updates)
            else:
                tables, state = step(tables, state, *batch)
        results.append(tables if results else jax.jit(jaxsparse.catch_up)(tables, state)[0])
    assert_close(*results, atol=2e-5)


def test_all_tables_share_one_sort_on_a_gpu_without_being_asked(monkeypatch):
    use_backend("xla", monkeypatch)
    tx, tables = jaxsparse.adam(0.1), [jnp.zeros(shape) for shape in SHAPES]
    traced = make_step(tx).trace(tables, tx.init(tables), *batch_and_gradients(0)[0])
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.sort") == 1


def test_tables_with_more_rows_together_than_int32_counts():
    sizes, values = (MAX_ROWS, 2**30, 2**30 - 2, 5), jnp.array([1.0, 2.0, 4.0, jnp.nan])
    jobs = [
        Job(Entries(jnp.array([n - 1, 0, n - 1, -1]), values, n, False), output="cleared")
        for n in sizes
    ]
    for n, result in zip(sizes, _backend.step(jobs), strict=True):
        assert result.update.ids.tolist() == [0, n - 1, n, n]
        assert result.update.values.tolist() == [2, 5, 0, 0]


@pytest.mark.parametrize("size", [1, 9, 70])
def test_bags_of_any_length_and_between_offsets(size):
    table, weights = normal(0, 20, 3), normal(1, 4, size)
    ids = np.random.default_rng(0).integers(-1, 20, (4, size))
    expected = np.einsum("bk,bkd->bd", weights * (ids >= 0), table[ids].astype(float))
    pool = jax.jit(lambda *args, **options: jaxsparse.embedding_bag(*args, **options))
    assert_close(pool(table, ids, weights), expected, atol=1e-5)
    offsets = np.arange(5) * size
    assert_close(pool(table, ids.ravel(), weights.ravel(), offsets=offsets), expected, atol=1e-5)


@pytest.mark.parametrize("size", [31, 61])
def test_long_bags_are_summed_in_pieces(size):
    table, weights = normal(0, 9, 3), normal(1, 2, 2, size)
    ids = np.random.default_rng(0).integers(-1, 9, weights.shape, np.int32)
    expected = (table[ids] * (weights * (ids >= 0))[..., None]).sum(2)
    assert_close(jax.jit(jaxsparse.embedding_bag)(table, ids, weights), expected, 1e-5, 1e-5)

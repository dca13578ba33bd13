"""Checks each kernel once against NumPy, with few programs to compile.

This is the sample that runs on ARM under qemu, and on each wheel, where the whole suite would be slow.
"""

import jax
import numpy as np
import pytest

import jaxsparse
from tests.helpers import assert_close, normal, scatter
from tests.optim import reference
from tests.rules import RULES

pytestmark = pytest.mark.usefixtures("native")
ROWS = 300


def test_every_rule_takes_a_pooled_step_on_several_threads():
    ids = (np.random.default_rng(0).zipf(1.3, (1_000, 10)) % (ROWS + 1) - 1).astype(np.int32)
    table, slopes = normal(0, ROWS, 19), normal(1, 1_000, 19) / 8

    @jax.jit
    def steps(table, ids, slopes):
        loss = lambda table: (jaxsparse.embedding_bag(table, ids) * slopes).sum()  # noqa: E731
        grad = jaxsparse.grad(loss)(table)
        rules = (rule.tx for rule in RULES.values())
        return [jaxsparse.apply_gradients(tx, grad, tx.init(table), table)[0] for tx in rules]

    grads = [scatter(ids.ravel(), slopes.repeat(10, axis=0), table.shape)]
    for stepped, rule in zip(steps(table, ids, slopes), RULES.values(), strict=True):
        assert_close(stepped, next(reference.run_lazily(rule.reference, table, grads)), 1e-4, 1e-4)


def test_lookups_and_sums_in_every_precision():
    ids = np.random.default_rng(0).integers(0, ROWS, (40, 6), np.int32)
    tables = [normal(0, ROWS, 64).astype(dtype) for dtype in ("float32", "bfloat16", "float16")]

    @jax.jit
    def pool_and_double(tables, ids):
        rows = np.arange(ROWS)
        doubled = [x + jaxsparse.SparseRows(rows, x, x.shape) for x in tables]
        return [jaxsparse.embedding_bag(x, ids) for x in tables], doubled

    for table, sums, doubled in zip(tables, *pool_and_double(tables, ids), strict=True):
        assert_close(sums, table.astype(float)[ids].sum(1), 2**-8, 1e-5)
        assert_close(doubled, 2 * table.astype(float), 0, 0)


def test_an_id_map_gives_each_id_one_row():
    raw = np.random.default_rng(0).integers(0, 2**62, 50)[np.arange(200) % 50]

    @jax.jit
    def assign_and_look_up(keys):
        rows, _, id_map = jaxsparse.IdMap(1_024).assign(keys)
        return rows, id_map.lookup(keys)

    rows, found = map(np.asarray, assign_and_look_up(jaxsparse.encode_ids(raw)))
    assert len(set(rows[:50])) == 50 and rows.min() >= 0
    assert rows.tolist() == found.tolist() == rows[:50].tolist() * 4

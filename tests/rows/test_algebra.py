"""Checks the operators of `SparseRows` against NumPy on the dense equivalents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

from jaxsparse import SparseRows, is_sparse, sparse_mask
from tests.helpers import assert_close, normal, random_entries, scatter

SHAPE = (6, 3, 4)


def random_sparse(seed, k, nnz=9):
    """Returns a random `SparseRows` with k sparse dimensions, its dense form and its touched mask."""
    entries = random_entries(np.random.default_rng(seed), SHAPE, nnz, k)
    return SparseRows(*entries, SHAPE), *scatter(*entries, SHAPE)


def touched(x):
    """Returns a dense mask of the elements that lie in rows that `x` lists."""
    return np.asarray(jax.jit(lambda x: x.map(jnp.ones_like).to_dense())(x)) == 1


@pytest.mark.parametrize(("j", "k", "nnz"), [(1, 1, 4), (1, 2, 9), (3, 1, 4), (2, 2, 0)])
def test_two_sparse_operands_act_as_their_dense_equivalents(backend, j, k, nnz):
    (x, a, in_x), (y, b, in_y) = random_sparse(0, j), random_sparse(1, k, nnz)
    results = jax.jit(lambda x, y: (x + y, x - y, x * y, x.map(lambda x, y: x + y + 1, y)))(x, y)
    assert all(map(is_sparse, results))
    assert_close(results, (a + b, a - b, a * b, np.where(in_x, a + b + 1, 0)))
    assert (touched(results[0]) == in_x | in_y).all()
    assert (touched(results[2]) == in_x & in_y).all()


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_dense_and_scalar_operands(backend, array, k):
    x, a, mask = random_sparse(0, k)
    d, column, two = array(normal(0, *SHAPE)), array(normal(1, 3, 1)), array(np.float32(2))
    sparse = -x, two * x, x * 3, x / two, x * d, d * x, x * column, sparse_mask(d, x)
    assert all(map(is_sparse, sparse))
    assert_close(sparse, (-a, 2 * a, 3 * a, a / 2, a * d, a * d, a * np.asarray(column), mask * d))
    w = array(normal(2, 4, 5))
    assert_close((d + x, d - x, x @ w, x @ w[:, 0]), (d + a, d - a, a @ w, a @ w[:, 0]))
    assert_close(x.map(lambda g, d, c: g / d + c, d, 1.0), np.where(mask, a / d + 1, 0))


def test_padding_stays_zero_whatever_is_done_to_values(backend):
    x = SparseRows([1, 1, -1], np.ones((3, 2)), (4, 2))
    for y in (x * jnp.inf, x / 0.0, x.map(jnp.cos), x * jnp.full((4, 2), jnp.nan)):
        assert not np.asarray(y.values)[np.asarray(y.indices) == 4].any()


def test_a_dense_sum_keeps_the_dense_dtype_and_rounds_once(backend):
    x = SparseRows([0] * 8, np.full(8, 2.0**-10), (2,))
    result = jnp.ones(2, jnp.bfloat16) + x
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [1 + 2**-7, 1])
    assert x.astype(jnp.float16).dtype == jnp.float16


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x: x + 1, "x.map"),
        (lambda x: 1 - x, "x.map"),
        (lambda x: x + jnp.ones(SHAPE), r"dense \+ x"),
        (lambda x: x - np.ones(SHAPE), "sparse_mask"),
        (lambda x: x / x, "x.map"),
        (lambda x: 1 / x, "x.map"),
        (lambda x: x @ x, "to_dense"),
        (lambda x: x @ jnp.ones(3), "4 rows"),
        (lambda x: x * jnp.ones((9, 3, 4)), "whole table"),
        (lambda x: jnp.ones((7, 3, 4)) + x, "shape of its table"),
        (lambda x: jnp.ones(SHAPE, int) + x, "Cast"),
        (lambda x: x + SparseRows([1], [1.0], (6,)), "do not combine"),
        (lambda x: x.map(jnp.sum), "keeps the shape"),
        (lambda x: x.astype(int), "floats"),
        (np.asarray, "to_dense"),
        (jnp.sum, "SparseRows"),
    ],
)
def test_an_unsupported_operation_raises_and_names_the_fix(operation, message):
    with pytest.raises((TypeError, ValueError), match=message):
        operation(random_sparse(0, 1)[0])


@pytest.mark.parametrize("k", [1, 2, 3])
def test_bcoo_converts_both_ways(backend, k):
    x, a, _ = random_sparse(0, k)
    assert_close(jax.jit(BCOO.todense)(x.to_bcoo()), a)
    assert_close(SparseRows.from_bcoo(x.to_bcoo()), a)
    layout = {"n_batch": k - 1, "n_dense": 3 - k, "nse": SHAPE[k - 1]}
    batched = jax.jit(lambda a: BCOO.fromdense(a, **layout))(np.float32(a))
    assert_close(SparseRows.from_bcoo(batched), a)


def test_from_bcoo_keeps_the_meaning_of_odd_indices(backend):
    matrix = BCOO((jnp.arange(1.0, 5), jnp.array([[-1, 0], [1, 1], [1, 1], [3, 0]])), shape=(3, 2))
    assert_close(SparseRows.from_bcoo(matrix), matrix.todense())

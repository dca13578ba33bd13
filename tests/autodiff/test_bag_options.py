"""embedding_bag's offsets and padding_id, its edges, and JAX's own transformations of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse
from jaxsparse import embedding_bag
from tests.helpers import assert_close, normal

RAMP = np.arange(10, dtype=np.float32)[:, None] * np.ones(4, np.float32)
IDS = np.array([9, 1, 2, 3, -1, 2, 4, 0, 0])


def touched(grad):
    return sorted(set(grad.indices.tolist()) - {grad.shape[0]})


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn", "max"])
def test_offsets_give_what_padded_bags_give(backend, combiner):
    places = np.array([[1, -1, -1, -1, -1], [-1] * 5, [2, 3, 4, 5, 6]])

    def loss(table, weights, offsets):
        if offsets is None:
            bags = np.where(places < 0, -1, IDS[places]), weights[places]
            return jnp.sin(embedding_bag(table, *bags, combiner=combiner)).sum()
        return jnp.sin(embedding_bag(table, IDS, weights, combiner=combiner, offsets=offsets)).sum()

    args = normal(0, 10, 4), 1 + normal(1, 9) ** 2
    actual = jax.jit(jaxsparse.value_and_grad(loss, (0, 1)))(*args, np.array([1, 2, 2, 7]))
    assert_close(actual, jax.jit(jax.value_and_grad(loss, (0, 1)))(*args, None))
    assert touched(actual[1][0]) == [1, 2, 3, 4]


def test_ids_past_the_last_offset_are_padding():
    bags = embedding_bag(RAMP, [1, 2, 3, 4, 0, 0], combiner="mean", offsets=[0, 1, 4])
    assert bags[:, 0].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([0, 5, 3], "falls from 5 to 3"), ([0, 2, 10], "holds 10.*9 ids"), ([-1, 2, 3], "holds -1"),
     ([0, 2**31 - 1, 9], "holds 2147483647"), ([9, -(2**31), 9], "holds -2147483648")],
)  # fmt: skip
def test_bad_offsets_raise_on_the_host_and_give_nan_when_traced(backend, offsets, message):
    for known in (offsets, jnp.array(offsets)):
        with pytest.raises(ValueError, match=message):
            embedding_bag(RAMP, IDS, offsets=known)
    assert np.isnan(BAGS_BY_BACKEND[backend](np.array(offsets))).all()


BAGS_BY_BACKEND = {
    name: jax.jit(lambda offsets: embedding_bag(RAMP, IDS, offsets=offsets))
    for name in ("native", "xla")
}


@pytest.mark.parametrize("padding_id", [0, 10, -5, 2**31 - 1])
@pytest.mark.parametrize("traced", [False, True])
def test_a_padding_id_is_neither_counted_nor_touched(padding_id, traced):
    def loss(table, ids):
        return embedding_bag(table, ids, combiner="mean", padding_id=padding_id).sum()

    ids, both = np.array([[2, padding_id, 4, -1]]), jaxsparse.value_and_grad(loss)
    value, grad = (jax.jit(both) if traced else both)(RAMP, ids)
    assert (value, touched(grad)) == (12, [2, 4])


def test_a_padding_id_that_the_ids_cannot_hold_matches_none():
    assert embedding_bag(RAMP, jnp.array([1, 2], "uint8"), padding_id=257)[0] == 3


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_extreme_weights(size):
    table, weights = jnp.arange(4.0)[:, None], jnp.full((1, 2), size)
    assert_close(embedding_bag(table, [[1, 3]], weights, combiner="sqrtn")[0, 0], 8**0.5)
    slopes = jax.grad(lambda w: embedding_bag(table, [[1, 3]], w, combiner="mean").sum())(weights)
    assert_close(slopes * size, np.array([[-0.5, 0.5]]))


@pytest.mark.parametrize("combiner", ["sum", "mean", "max"])
def test_nothing_to_pool_gives_zeros(combiner):
    def pooled(table, ids, **options):
        return embedding_bag(table, np.array(ids, int), combiner=combiner, **options)

    assert pooled(jnp.zeros((0, 2)), [[-1]]).tolist() == [[0, 0]]
    assert pooled(RAMP[:, :2], [[]]).tolist() == [[0, 0]]
    assert pooled(RAMP[:, :2], [], offsets=[0, 0]).tolist() == [[0, 0]]
    assert pooled(RAMP, [1], offsets=[0], weights=[1.0]).shape == (0, 4)


def test_jvp_vmap_and_second_derivatives_are_those_of_indexing():
    ids, args = IDS[:8].reshape(2, 4) % 10, (normal(0, 10, 4), normal(1, 2, 4))

    @jax.jit
    def transformed(args):
        def of(pool):
            def loss(args):
                return jnp.sin(pool(*args)).sum()

            stacked = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), args)
            curvature = jax.jvp(jax.grad(loss), (args,), (args,))
            return jax.jvp(pool, args, args), jax.vmap(jax.grad(loss))(stacked), curvature

        return of(lambda t, w: embedding_bag(t, ids, w)), of(
            lambda t, w: (t[ids] * w[..., None]).sum(1)
        )

    assert_close(*transformed(args), atol=2e-5)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (IDS, {"offsets": [0, 1], "segment_ids": IDS}, "one or the other"),
        (IDS[None], {"offsets": [0, 1]}, "flat"),
        (IDS, {"offsets": []}, "one offset more"),
        (IDS, {"offsets": [0.0, 1.0]}, "integers"),
        (IDS, {"padding_id": 0.5}, "integer"),
    ],
)
def test_mistakes_say_what_to_do(ids, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        embedding_bag(RAMP, ids, **options)


@pytest.mark.parametrize(
    "weights", [[7, -3, -4], [1, 2, -3], [7 * 2.0**100, -3 * 2.0**100, -(2.0**102)]]
)
def test_a_mean_whose_weights_cancel_is_zero(backend, weights):
    table, weights = jnp.arange(7.0)[:, None], np.float32(weights)
    for layout in {}, {"offsets": [0, 3]}, {"segment_ids": [0, 0, 0]}:
        assert not jaxsparse.embedding_bag(
            table, [0, 1, 2], weights, combiner="mean", **layout
        ).any()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int8"])
def test_segments_and_offsets_of_any_integer_type_give_the_bags(backend, dtype):
    table, ids = jnp.arange(4.0)[:, None], np.array([1, 2, 3], dtype)
    for convert in np.array, jnp.array:
        for layout in {"segment_ids": [0, 2, 2]}, {"offsets": [0, 1, 1, 3]}:
            layout = {name: convert(x, dtype) for name, x in layout.items()}
            assert jaxsparse.embedding_bag(table, ids, **layout).tolist() == [[1], [0], [5]]
    assert jaxsparse.embedding_bag(table, ids[:0], segment_ids=ids[:0]).shape == (0, 1)


def test_a_table_of_integers_is_told_apart_from_swapped_arguments():
    integers = jnp.zeros((3, 2), jnp.int8)
    with pytest.raises(TypeError, match=r"int8\[3, 2\].*Tables must be floats"):
        jaxsparse.embedding_bag(integers, [[0, 1]])
    with pytest.raises(TypeError, match="The order is"):
        jaxsparse.embedding_bag(integers, jnp.zeros((3, 2)))

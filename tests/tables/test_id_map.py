import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsparse
from jaxsparse import IdMap, encode_ids
from tests.backend.test_kernels import each_instruction_set
from tests.helpers import assert_same_bits, compile_as_users_do, extra_bytes, zipf_batches
from tests.tables.model import Model


@functools.cache
def compiled_assign(backend):
    return jax.jit(lambda id_map, keys, where: id_map.assign(keys, where))


def random_ids(rng, count):
    return rng.integers(0, 2**64, count, np.uint64)


VOCABULARIES = {
    "small": lambda rng, count: np.arange(count, dtype=np.uint64),
    "high bits": lambda rng, count: np.arange(count, dtype=np.uint64) << np.uint64(50),
    "high words": lambda rng, count: (
        np.arange(count, dtype=np.uint64) << np.uint64(32) | np.uint64(5)
    ),
    "top": lambda rng, count: ~np.arange(count, dtype=np.uint64),
    "random": random_ids,
}


@pytest.mark.kernels
@pytest.mark.parametrize(("capacity", "min_count"), [(1, 1), (37, 1), (500, 1), (100, 3)])
@given(st.sampled_from(list(VOCABULARIES)), st.sampled_from([3, 40, 400, 1500]), st.integers(0, 99))
def test_rows_are_those_of_a_plain_model(backend, capacity, min_count, kind, size, seed):
    rng = np.random.default_rng(seed)
    vocabulary = VOCABULARIES[kind](rng, size)
    id_map, model = IdMap(capacity, min_count=min_count), Model(capacity, min_count)
    held, evictions = {}, 0
    for _ in range(8):
        ids = rng.choice(vocabulary, 600)
        where = rng.random(600) < rng.choice([0.02, 0.2, 1.0])
        rows, fresh, id_map = compiled_assign(backend)(id_map, encode_ids(ids), where)
        rows, fresh = rows.tolist(), fresh.tolist()
        batch = [x if wanted else None for x, wanted in zip(ids.tolist(), where, strict=True)]
        assert (rows, fresh) == model.assign(batch)

        # The promises themselves, from the results alone.
        new = [(x, row) for x, row in zip(batch, fresh, strict=True) if row >= 0]
        given_rows = {row for _, row in new}
        assert len(given_rows) == len(new) == len({x for x, _ in new} - held.keys())
        evicted = {x for x, row in held.items() if row in given_rows}
        assert evicted.isdisjoint(batch)
        held = {x: row for x, row in held.items() if x not in evicted} | dict(new)
        evictions += len(evicted)
        assert rows == [held.get(x, -1) for x in batch]
        assert len(set(held.values())) == len(held) and set(held.values()) <= set(range(capacity))
        assert (int(id_map.size), int(id_map.evictions)) == (len(held), evictions)
    everything = np.resize(vocabulary, 1500)
    found = id_map.lookup(encode_ids(everything))
    assert found.tolist() == [held.get(x, -1) for x in everything.tolist()]


@functools.cache
def compiled_remove(backend):
    return jax.jit(lambda id_map, keys: id_map.remove(keys))


def held_by(id_map):
    keys, rows = id_map.items()
    assert rows.tolist() == sorted(rows.tolist()) and len(rows) == id_map.size
    return dict(zip(keys.view(np.uint64)[:, 0].tolist(), rows.tolist(), strict=True))


@pytest.mark.kernels
@pytest.mark.parametrize(("capacities", "min_count"), [((37, 500, 37), 1), ((100, 100), 3)])
@given(st.sampled_from(list(VOCABULARIES)), st.sampled_from([3, 40, 400, 1500]), st.integers(0, 99))
def test_items_remove_and_resize_follow_the_plain_model(
    backend, capacities, min_count, kind, size, seed
):
    rng = np.random.default_rng(seed)
    vocabulary = VOCABULARIES[kind](rng, size)
    id_map, model = IdMap(capacities[0], min_count=min_count), Model(capacities[0], min_count)
    for capacity in capacities:
        id_map, old_rows = id_map.resize(capacity)
        model, expected = model.resized(capacity)
        assert old_rows.tolist() == expected and held_by(id_map) == model.row_of
        for share in 0.2, 1.0, 0.02:
            removed = np.resize(rng.choice(vocabulary, 1 + size // 8), 200)
            id_map = compiled_remove(backend)(id_map, encode_ids(removed))
            model.remove(removed.tolist())
            ids, where = rng.choice(vocabulary, 600), rng.random(600) < share
            rows, fresh, id_map = compiled_assign(backend)(id_map, encode_ids(ids), where)
            batch = [x if wanted else None for x, wanted in zip(ids.tolist(), where, strict=True)]
            assert (rows.tolist(), fresh.tolist()) == model.assign(batch)
            assert held_by(id_map) == model.row_of and id_map.evictions == model.evictions


def full_map(capacity):
    keys = encode_ids(random_ids(np.random.default_rng(0), 2 * capacity))
    return compiled_assign("native")(IdMap(capacity), keys, True)[2]


@pytest.mark.parametrize(("capacity", "grown"), [(150_000, 300_000), (500, 750), (500, 512)])
def test_a_full_map_grows_with_no_id_lost(native, capacity, grown):
    id_map = full_map(capacity)
    (keys, rows), (larger, old_rows) = id_map.items(), id_map.resize(grown)
    assert (larger.capacity, larger.size, larger.evictions) == (grown, capacity, id_map.evictions)
    moved = np.asarray(larger.lookup(keys))
    assert moved.min() >= 0 and np.array_equal(old_rows[moved], rows)
    assert old_rows.shape == (grown,) and np.sum(old_rows >= 0) == capacity


def test_growing_too_little_is_refused_with_a_capacity_that_works(native):
    id_map = full_map(5000)
    with pytest.raises(ValueError, match=r"no room for \d+ of the 5000 ids.*resize\(7500\)"):
        id_map.resize(5020)
    assert id_map.resize(7500)[0].size == 5000


def with_clock(id_map, clock):
    def set_clock(path, leaf):
        return jnp.uint32(clock) if path[0].name == "clock" else leaf

    return jax.tree.map_with_path(set_clock, id_map)


@pytest.mark.parametrize("clock", [0, 2**32 - 3])
def test_shrinking_drops_the_stalest(clock):
    id_map = with_clock(IdMap(20), clock)
    for id_ in 0, 1, 2, 3, 4, 0:
        _, _, id_map = id_map.assign(encode_ids([id_]))
    smaller, _ = id_map.resize(3)
    assert (held_by(smaller), smaller.evictions) == ({0: 0, 4: 1, 3: 2}, 2)
    assert smaller.assign(encode_ids([9]))[0] == 2


def test_waiting_ids_keep_their_counts_when_their_table_grows(native):
    keys, assign = encode_ids(np.arange(600)), compiled_assign(native)
    _, _, id_map = assign(IdMap(100, min_count=3), keys, np.full(600, True))
    _, _, id_map = assign(id_map, keys, np.arange(600) % 2 == 0)
    rows, _, _ = assign(id_map.resize(20_000)[0], keys, np.full(600, True))
    assert (rows >= 0).tolist() == [True, False] * 300


def test_removing_is_in_place(backend):
    id_map = jax.eval_shape(lambda: IdMap(4_000_000, min_count=2))
    remove = jax.jit(lambda id_map, keys: id_map.remove(keys), donate_argnums=0)
    assert extra_bytes(compile_as_users_do(remove.lower(id_map, KEYS))) < 10_000


def test_an_empty_map_lists_removes_and_resizes():
    id_map, old_rows = IdMap(4).remove(encode_ids([])).remove(encode_ids(0)).resize(20)
    assert held_by(id_map) == {} and old_rows.tolist() == [-1] * 20


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_map_on_a_mesh_stays_there(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    keys = jax.device_put(encode_ids(np.arange(8) // 2), jax.NamedSharding(mesh, jax.P("x")))

    @jax.jit
    def fill(id_map, keys):
        return id_map.assign(keys)[2].remove(keys // 2)

    id_map, _ = fill(IdMap(8, min_count=2), keys).resize(40)
    assert held_by(id_map).keys() == {2, 3}
    for leaf in jax.tree.leaves(id_map):
        assert leaf.sharding.is_fully_replicated and len(leaf.devices()) == 4


@pytest.mark.kernels
def test_a_large_map_has_the_same_bits_on_both_back_ends(native, monkeypatch):
    batches = random_ids(np.random.default_rng(0), 200_000)[zipf_batches(4, 30_000, 200_000)]

    def run():
        id_map, results = IdMap(10_007), []
        for ids in batches:
            *given, id_map = id_map.assign(encode_ids(ids))
            results.append(given)
        return results, id_map

    on_kernels = [run() for _ in each_instruction_set()]
    assert on_kernels[0][1].evictions > 5000
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
    assert_same_bits([run()] * len(on_kernels), on_kernels)


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_a_map_that_is_80_percent_full_has_evicted_almost_nothing(kind):
    ids, id_map = VOCABULARIES[kind](np.random.default_rng(0), 16_000), IdMap(20_000)
    for batch in ids.reshape(-1, 400):
        rows, _, id_map = id_map.assign(encode_ids(batch))
        assert np.min(rows) >= 0
    assert id_map.evictions < 0.005 * len(ids)
    assert id_map.size + id_map.evictions == len(ids)


def test_the_stalest_id_goes_and_a_lookup_is_no_use():
    id_map = IdMap(3)
    for id_ in "a", "b", "c", "a":
        _, _, id_map = id_map.assign(encode_ids(id_))
    assert id_map.lookup(encode_ids("b")) == 1
    row, fresh, id_map = id_map.assign(encode_ids("d"))
    assert (row.shape, row, fresh) == ((), 1, 1)
    assert id_map.lookup(encode_ids([["a", "b"], ["c", "d"]])).tolist() == [[0, -1], [2, 1]]


def test_ids_beyond_the_room_get_no_row_and_harm_none(backend):
    _, _, id_map = IdMap(3).assign(encode_ids([7]))
    rows, fresh, id_map = id_map.assign(encode_ids([1, 2, 3, 4, 3, 1, 7]))
    assert rows.tolist() == [1, 2, -1, -1, -1, 1, 0]
    assert fresh.tolist() == [1, 2, -1, -1, -1, -1, -1]
    assert (id_map.size, id_map.evictions) == (3, 0)


def test_the_clock_can_wrap(backend):
    id_map, rows = with_clock(IdMap(3), 2**32 - 3), []
    for id_ in range(7):
        row, _, id_map = id_map.assign(encode_ids([id_]))
        rows += row.tolist()
    assert rows == [0, 1, 2, 0, 1, 2, 0]
    assert (id_map.size, id_map.evictions) == (3, 4)


def test_counts_fade_and_are_not_inherited():
    id_map = IdMap(10, min_count=2)
    for first in range(0, 60_000, 6000):  # Over three times what the counts have room for.
        rows, _, id_map = id_map.assign(encode_ids(np.arange(first, first + 6000)))
        assert np.max(rows) == -1
    rows, _, id_map = id_map.assign(encode_ids(np.arange(6000) + 10**6 * (np.arange(6000) > 4)))
    assert np.max(rows) == -1


def test_an_id_past_32_bits_has_a_row_of_its_own():
    rows, _, _ = jax.jit(IdMap.assign)(IdMap(10), encode_ids(np.array([[5, 2**32 + 5]])))
    assert rows.tolist() == [[0, 1]]


def test_empty_batches_broadcast_masks_and_vmap():
    rows, fresh, id_map = IdMap(4, min_count=2).assign(encode_ids(np.zeros((0, 3), int)))
    assert rows.shape == fresh.shape == (0, 3) and id_map.size == 0
    keys = encode_ids([[1, 2], [3, 4]])
    rows, _, id_map = IdMap(4).assign(keys, where=np.array([[False], [True]]))
    assert rows.tolist() == jax.vmap(id_map.lookup)(keys).tolist() == [[-1, -1], [0, 1]]


def streaming_step(tx):
    def step(table, state, id_map, keys):
        rows, fresh, id_map = id_map.assign(keys)
        table, state = jaxsparse.reset_rows(tx, table, state, fresh, 0.0)
        grad = jaxsparse.grad(lambda t: ((jaxsparse.embedding_bag(t, rows) - 1) ** 2).sum())(table)
        return *jaxsparse.apply_gradients(tx, grad, state, table), id_map

    return jax.jit(step, donate_argnums=(0, 1, 2))


@pytest.mark.parametrize("min_count", [1, 2])
def test_the_step_is_in_place(backend, default_emitters, min_count):
    tx, table = jaxsparse.adam(0.1), jax.ShapeDtypeStruct((4_000_000, 8), jnp.float32)
    id_map = jax.eval_shape(lambda: IdMap(len(table), min_count=min_count))
    operands = table, jax.eval_shape(tx.init, table), id_map, encode_ids(np.zeros((32, 8), int))
    step = streaming_step(tx)
    assert extra_bytes(compile_as_users_do(step.lower(*operands))) < len(table) // 4
    assert not jaxsparse.check_step(step, *operands).problems


def test_a_resumed_run_equals_one_that_never_stopped(tmp_path):
    tx = jaxsparse.adam(0.1, per_row_count=True)
    batches = encode_ids(zipf_batches(12, 64, 500).reshape(12, 8, 8) << 33)
    step = streaming_step(tx)

    def start():
        return jnp.zeros((40, 4)), tx.init(jnp.zeros((40, 4))), IdMap(40, min_count=2)

    def run(carry, batches):
        return functools.reduce(lambda carry, keys: step(*carry, keys), batches, carry)

    whole, half = run(start(), batches), run(start(), batches[:6])
    assert 0 < half[2].evictions < whole[2].evictions
    pickled = pickle.dumps(half)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", half)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", start())
    assert_same_bits(run(restored, batches[6:]), whole)
    assert_same_bits(run(pickle.loads(pickled), batches[6:]), whole)


KEYS = encode_ids([1, 2, 3])


def with_arrays_of(other):
    return jax.tree.unflatten(jax.tree.structure(IdMap(4)), jax.tree.leaves(other))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: IdMap(0), ValueError, "capacity is 0"),
        (lambda: IdMap(2**31), ValueError, "from 1 to"),
        (lambda: IdMap(1e6), TypeError, "must be an integer"),
        (lambda: IdMap(4, min_count=0), ValueError, "min_count is 0"),
        (lambda: IdMap(4).assign(np.array([[1, 2]])), TypeError, "not int64.*encode_ids"),
        (lambda: IdMap(4).lookup(["a"]), TypeError, "not a list.*encode_ids"),
        (lambda: IdMap(4).lookup(jnp.zeros(3, jnp.uint32)), TypeError, "encode_ids"),
        (lambda: IdMap(4).assign(KEYS, where=np.ones(3)), TypeError, "must be booleans"),
        (lambda: IdMap(4).assign(KEYS, where=KEYS > 0), ValueError, "one boolean an id"),
        (lambda: with_arrays_of(IdMap(99)).lookup(KEYS), ValueError, "that it was saved with"),
        (lambda: with_arrays_of(IdMap(99)).resize(200), ValueError, "that it was saved with"),
        (lambda: IdMap(4).remove([1]), TypeError, "not a list.*encode_ids"),
        (lambda: IdMap(4).resize(0), ValueError, "capacity is 0"),
        (lambda: IdMap(4).resize(4 * 1.5), TypeError, "must be an integer"),
        (lambda: jax.jit(IdMap.items)(IdMap(4)), TypeError, "items was called under jit"),
        (lambda: jax.jit(functools.partial(IdMap(4).resize, 8))(), TypeError, "resize was called"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()

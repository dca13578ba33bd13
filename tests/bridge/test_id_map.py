"""Tests `IdMap` for torch against the plain model, which also defines the rows that JAX gives."""

import concurrent.futures
import copy
import pickle
import types

import jax
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel

import jaxsparse
import jaxsparse_torch
from jaxsparse_torch import IdMap
from tests.backend.test_kernels import each_instruction_set
from tests.tables.model import Model
from tests.tables.test_id_map import VOCABULARIES

IDS = torch.tensor([[2**40, -5], [0, 2**40]])


def listed(result):
    assert all(x.dtype is torch.int64 for x in result)
    return [x.tolist() for x in result]


def filled(min_count=1):
    id_map = IdMap(8, min_count=min_count)
    id_map(IDS)
    return id_map


def contents(id_map):
    return {name: x.tolist() for name, x in id_map.state_dict().items()}


def check_against_the_model(capacity, min_count, vocabulary, lengths, rng):
    id_map, model = IdMap(capacity, min_count=min_count), Model(capacity, min_count)
    for length in lengths:
        ids = rng.choice(vocabulary, length)
        tensor = torch.from_numpy(ids.view(np.int64))
        known = [model.row_of.get(x, capacity) for x in ids.tolist()]
        assert listed(id_map.eval()(tensor)) == [known, []]
        rows, fresh = model.assign(ids.tolist())
        expected = [[capacity if x < 0 else x for x in rows], [x for x in fresh if x >= 0]]
        assert listed(id_map.train()(tensor)) == expected
        assert (id_map.size, id_map.evictions) == (len(model.row_of), model.evictions)


@pytest.mark.kernels
@pytest.mark.parametrize("min_count", [1, 3])
@given(
    st.sampled_from([1, 15, 16, 17, 37, 500]),
    st.sampled_from(list(VOCABULARIES)),
    st.sampled_from([3, 40, 1500]),
    st.lists(st.sampled_from([0, 1, 63, 65, 600, 1025, 1089]), min_size=3, max_size=6),
)
def test_the_kernels_give_the_models_rows(native, min_count, capacity, kind, size, lengths):
    rng = np.random.default_rng(size)
    check_against_the_model(capacity, min_count, VOCABULARIES[kind](rng, size), lengths, rng)


@pytest.mark.parametrize("min_count", [1, 2])
def test_xla_gives_the_models_rows(min_count, monkeypatch):
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
    rng = np.random.default_rng(0)
    check_against_the_model(37, min_count, VOCABULARIES["small"](rng, 90), [9, 0, 64, 60, 50], rng)


@pytest.mark.kernels
def test_a_large_map_has_the_bits_of_jaxs_on_any_number_of_threads(native):
    batches = np.random.default_rng(0).integers(-30_000, 30_000, (3, 30_000)) << 20
    theirs, assign, expected = jaxsparse.IdMap(10_007, min_count=2), jaxsparse.IdMap.assign, []
    for ids in batches:
        rows, _, theirs = jax.jit(assign)(theirs, jaxsparse.encode_ids(ids))
        expected.append(np.asarray(rows) % 10_008)
    assert theirs.evictions > 0
    threads = torch.get_num_threads()
    try:
        for count, _ in enumerate(each_instruction_set(), 2):
            torch.set_num_threads(count)
            ours = IdMap(10_007, min_count=2)
            np.testing.assert_array_equal([ours(torch.tensor(x))[0] for x in batches], expected)
            for (key,), array in jax.tree.leaves_with_path(theirs):
                assert getattr(ours, key.name).numpy().tobytes() == np.asarray(array).tobytes()
    finally:
        torch.set_num_threads(threads)


@pytest.mark.kernels
@given(st.integers(0, 99), st.sampled_from([1, 17, 40]))
def test_a_corrupt_state_gives_no_row_outside_the_table(native, seed, capacity):
    id_map, generator = IdMap(capacity, min_count=2), torch.Generator().manual_seed(seed)
    for buffer in id_map.buffers():
        buffer.random_(-2, 2, generator=generator)
    rows, fresh = id_map(torch.randint(-9, 9, (200,), generator=generator))
    assert set(rows.tolist()) <= set(range(capacity + 1)) and (fresh < capacity).all()


def test_the_clock_can_wrap():
    id_map = IdMap(3)
    id_map.clock.fill_(-3)
    assert [id_map(torch.tensor(x))[0].item() for x in range(7)] == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(
    "ids",
    [
        torch.tensor([[-3, 7], [9, -3]]).T,
        torch.tensor([-3, 7], dtype=torch.int32).expand(2, 2),
        torch.tensor([200, 7], dtype=torch.uint8),
        torch.tensor([2**64 - 3, 7], dtype=torch.uint64),
        torch.arange(9)[1::3],
        torch.tensor(7),
        torch.zeros(0, 3, dtype=torch.int64),
    ],
)
def test_ids_count_by_value_in_any_layout_and_integer_dtype(ids):
    id_map, model = IdMap(8), Model(8, 1)
    id_map(torch.tensor([7, -3])), model.assign([7, 2**64 - 3])
    rows, _ = id_map(ids)
    assert rows.shape == ids.shape
    assert rows.flatten().tolist() == model.assign([x % 2**64 for x in ids.flatten().tolist()])[0]
    assert ids.untyped_storage().resizable()


def freed():
    ids = torch.arange(4)
    ids.untyped_storage().resize_(0)
    return ids


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [1, 2], TypeError, "input of IdMap is a list"),
        (lambda: IDS.float(), TypeError, "input of IdMap has dtype torch.float32"),
        (lambda: IDS > 0, TypeError, "input of IdMap has dtype torch.bool"),
        (IDS.to_sparse, TypeError, "input of IdMap is a torch.sparse_coo"),
        (lambda: IDS.to("meta"), RuntimeError, "input of IdMap has no memory"),
        (lambda: FakeTensorMode().from_tensor(IDS), TypeError, "input of IdMap is a FakeTensor"),
        (freed, RuntimeError, "input of IdMap.*freed"),
    ],
)
def test_bad_ids_are_named_and_change_nothing(make, error, message):
    id_map = filled()
    with pytest.raises(error, match=message):
        id_map(make())
    assert contents(id_map) == contents(filled())


def test_bad_settings_and_replaced_buffers_are_named():
    with pytest.raises(ValueError, match="capacity is 0"):
        IdMap(0)
    with pytest.raises(TypeError, match="min_count is 1.5"):
        IdMap(4, min_count=1.5)
    good = IdMap(40).stamps
    for bad in good[:1], good.float(), good.to("meta"), good[:1].expand(3, 16), None:
        id_map = IdMap(40)
        id_map.stamps = bad
        with pytest.raises(RuntimeError, match=r"needs stamps as a plain, contiguous int32\[3, 16"):
            id_map(IDS)


def loaded(id_map, **options):
    model = torch.nn.ModuleDict({"map": IdMap(8, min_count=2)})
    state = copy.deepcopy(torch.nn.ModuleDict({"map": id_map}).state_dict())
    model.load_state_dict(state, **options)
    return model["map"]


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda id_map: pickle.loads(pickle.dumps(id_map)),
        loaded,
        lambda id_map: loaded(id_map, assign=True),
    ],
)
def test_a_copy_continues_alike_and_alone(duplicate):
    id_map = filled(min_count=2)
    other = duplicate(id_map)
    assert listed(other(IDS)) == [[[0, 1], [2, 0]], [1, 2]]
    assert contents(id_map) == contents(filled(min_count=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: IdMap(9).state_dict(), "capacity is 9"),
        (lambda _: IdMap(8, min_count=2).state_dict(), "counts is present"),
        (lambda state: {k: x.float() for k, x in state.items()}, "keys is a Tensor of float32"),
        (lambda state: {k: x for k, x in state.items() if k != "stamps"}, "stamps is missing"),
        (lambda state: {k: x for k, x in state.items() if k != "capacity"}, "capacity is missing"),
    ],
)
def test_the_state_of_another_map_is_refused_whole(change, message):
    id_map = filled()
    with pytest.raises(RuntimeError, match=f"{message}.*that it was saved with"):
        id_map.load_state_dict(change(IdMap(8).state_dict()), strict=False)
    assert contents(id_map) == contents(filled())


def test_a_state_without_the_map_lacks_its_keys():
    assert "stamps" in filled().load_state_dict({}, strict=False).missing_keys


def test_the_map_stays_on_the_cpu_and_keeps_its_dtype():
    with torch.device("meta"):
        id_map = IdMap(8)
        assert listed(id_map(IDS)) == [[[0, 1], [2, 0]], [0, 1, 2]]
    torch.nn.Sequential(id_map).half().type(torch.float32).to("meta").share_memory()
    assert id_map.stamps.is_shared() and listed(id_map(IDS)) == [[[0, 1], [2, 0]], []]
    id_map.to_empty(device="cpu").reset_parameters()
    assert contents(id_map) == contents(IdMap(8))


def test_results_are_on_the_device_of_the_ids(device):
    ids = torch.tensor([4, 5])
    assert [x.device for x in IdMap(8).to(ids.device)(ids)] == [ids.device] * 2


def test_inference_mode_and_compile_give_the_same_rows():
    id_map = IdMap(8)
    with torch.inference_mode():
        assert listed(id_map(IDS[0])) == [[0, 1], [0, 1]]
    compiled = torch.compile(lambda ids: [x * 2 for x in id_map(ids + 0)], backend="eager")
    assert listed(compiled(IDS[1])) == [[4, 0], [4]]
    assert listed(compiled(IDS[1])) == [[4, 0], []]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_counts_each_id_once(use_reentrant):
    id_map, table = IdMap(8, min_count=2), torch.ones(9, requires_grad=True)

    def loss(table):
        return table[id_map(IDS)[0]].square().sum()

    torch.utils.checkpoint.checkpoint(loss, table, use_reentrant=use_reentrant).backward()
    assert table.grad.tolist() == [4, 0, 0, 0, 0, 0, 0, 0, 4]
    assert contents(id_map) == contents(filled(min_count=2))


def under_fake_mode(id_map):
    with FakeTensorMode(allow_non_fake_inputs=True):
        id_map(IDS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        under_fake_mode,
        lambda id_map: torch.export.export(id_map.eval(), (IDS,)),
        lambda id_map: torch.jit.trace(id_map, IDS),
        lambda id_map: torch.vmap(id_map)(IDS),
        torch.jit.script,
        torch.fx.symbolic_trace,
    ],
)
def test_tracing_is_refused_by_name(trace):
    id_map = IdMap(8)
    with pytest.raises(RuntimeError, match="IdMap.*Call the map first"):
        trace(id_map)
    assert contents(id_map) == contents(IdMap(8))


def test_copies_in_several_processes_may_look_up_but_not_assign(monkeypatch):
    id_map, group = filled(), types.SimpleNamespace(size=lambda: 2)
    wrapper = types.SimpleNamespace(process_group=group)
    monkeypatch.setattr(DistributedDataParallel, "_active_ddp_module", wrapper)
    with pytest.raises(RuntimeError, match="inside DistributedDataParallel.*all_gather"):
        id_map(IDS)
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    with pytest.raises(RuntimeError, match="in a DataLoader worker"):
        id_map(IDS)
    assert id_map.eval()(IDS)[0].tolist() == [[0, 1], [2, 0]]


def test_threads_never_give_one_row_to_two_ids():
    id_map, batches = IdMap(100_000), torch.arange(40_000).view(40, -1)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        rows = torch.cat([rows for rows, _ in threads.map(id_map, batches)])
    assert len(rows.unique()) == id_map.size == 40_000 and id_map.clock == 40


def test_an_id_in_a_reused_row_trains_as_in_a_new_table():
    def train(batches):
        id_map, bag = IdMap(2), jaxsparse_torch.EmbeddingBag(3, 4, mode="sum", padding_idx=2)
        optimizer = jaxsparse_torch.Adagrad(bag.parameters(), lr=0.1)
        for ids in batches:
            rows, fresh = id_map(torch.tensor([ids]))
            with torch.no_grad():
                bag.weight[fresh] = 1.0
            optimizer.reset_rows(bag.weight, fresh)
            optimizer.zero_grad()
            bag(rows).square().sum().backward()
            optimizer.step()
        return bag.weight.detach()

    table = train([[10, 11], [10, 11], [20, 21, 22]])
    assert torch.equal(table, train([[20, 21]]))
    torch.testing.assert_close(table[:, 0], torch.tensor([0.9, 0.9, 0]))

"""Compares EmbeddingBagCollection with torch's layers, one for each table."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from jaxsparse._backend.kernels.dlpack import HostRuntime
from tests.bridge.helpers import assert_equal
from tests.bridge.layers import (
    BATCH,
    FEATURES,
    Oracle,
    batch,
    collection,
    gradients,
    loss_of,
    tables,
    weights_of,
)
from tests.helpers import EXAMPLES

close = torch.testing.assert_close
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16


def generated(rng, dtype):
    weighted = rng.random() < 0.3
    layers = {
        f"t{i}": rng.choice([nn, ours]).EmbeddingBag(
            rng.choice([1, 7, 3_000]),
            rng.choice([1, 3, 12, 16, 32, 40, 64, 100, 140]),
            mode="sum" if weighted else rng.choice(["sum", "mean"]),
            padding_idx=rng.choice([None, 0, -1]),
            dtype=dtype,
        )
        for i in range(rng.randint(1, 4))
    }
    names = [*layers, *rng.choices(list(layers), k=rng.randint(0, 3))]
    rng.shuffle(names)
    return ours.EmbeddingBagCollection(layers, {f"f{i}": t for i, t in enumerate(names)}), weighted


@pytest.mark.kernels
@pytest.mark.parametrize("fused", [False, True])
def test_generated_collections_take_the_step_of_torchs_layers(native, fused):
    for number in range(6 * EXAMPLES):
        rng = random.Random(number)
        torch.manual_seed(number)
        dtype = rng.choice(DTYPES)
        bags, weighted = generated(rng, dtype)
        oracle = Oracle(bags, torch.float64)
        optimizers = (
            ours.SGD(bags.parameters(), lr=0.5),
            torch.optim.SGD(oracle.parameters(), lr=0.5),
        )
        if fused:
            optimizers[0].fuse(bags)
        results = [], []
        for seed in range(rng.choice([1, 2])):
            size, ids_dtype = rng.choice([1, 5, 300]), rng.choice([torch.int32, torch.int64])
            ids, offsets = batch(bags, number + seed, size, rng.choice([1, 9]), ids_dtype)
            factors = torch.randn(len(ids)).to(dtype)
            for model, found, kind in zip(
                (bags, oracle), results, (dtype, torch.float64), strict=True
            ):
                weights = factors.to(kind, copy=True).requires_grad_() if weighted else None
                pooled = model(ids, offsets, weights)
                loss_of(pooled).backward()
                found += [pooled.detach(), *([weights.grad] if weighted else [])]
        for optimizer, model, found in zip(optimizers, (bags, oracle), results, strict=True):
            optimizer.step()
            found += weights_of(model)
        for actual, expected in zip(*results, strict=True):
            assert actual.dtype == dtype, number
            error = torch.finfo(dtype).eps * (3 if dtype.itemsize == 2 else 100)
            scale = max(expected.abs().max() if expected.numel() else 0, 30)
            close(
                actual.double(), expected, rtol=0, atol=float(error * scale), msg=f"case {number}"
            )


def test_a_gradient_is_an_ordinary_coo_tensor_that_lists_each_row_once(native):
    bags = collection()
    ids, offsets = batch(bags)
    loss_of(bags(ids, offsets)).backward()
    grad = bags.embedding_bags["item"].weight.grad
    read = [ids[offsets[i * BATCH] : offsets[(i + 1) * BATCH]] for i in (0, 2)]
    assert type(grad) is torch.Tensor
    assert grad._indices()[0].tolist() == torch.cat(read).unique().tolist()


@pytest.mark.parametrize("fused", [False, True])
def test_all_tables_take_one_node_and_one_kernel_call_each_way(native, fused, monkeypatch):
    bags, calls, run = collection(), [], HostRuntime._run
    optimizer = ours.RowWiseAdagrad(bags.parameters())
    if fused:
        optimizer.fuse(bags)
    monkeypatch.setattr(HostRuntime, "_run", lambda *a: calls.append(a[1].__name__) or run(*a))
    for _ in range(2):
        calls.clear()
        optimizer.zero_grad()
        pooled = bags(*batch(bags))
        loss_of(pooled).backward()
        optimizer.step()
    expected = ["pool", "step"] if fused else ["pool", "table_gradients", "step"]
    assert [name.removeprefix("jaxsparse_dlpack_") for name in calls] == expected
    assert {type(node).__name__ for node, _ in pooled.grad_fn.next_functions} == {"AccumulateGrad"}


def test_every_form_of_input_gives_the_same_bags(backend):
    bags = collection()
    cube = torch.randint(5, (len(FEATURES), BATCH, 3))
    offsets = torch.arange(0, cube.numel() + 1, 3)
    expected = Oracle(bags)(cube.flatten(), offsets)
    by_name = dict(reversed(list(zip(FEATURES, cube, strict=True)))) | {"unused": cube[0] + 99}
    strided = cube.transpose(1, 2).contiguous().transpose(1, 2)
    for args in (cube,), (strided,), (cube.flatten(), offsets.int()), (by_name,):
        close(bags(*args), expected)


def test_a_dict_may_mix_bag_sizes_and_weigh_some_features(backend):
    bags = collection()
    ids = {name: torch.randint(5, (BATCH, 1 + i)) for i, name in enumerate(FEATURES)}
    weights = {"bought": torch.rand(BATCH, 3)}
    layers = Oracle(bags).embedding_bags
    expected = torch.cat([layers[t](ids[f], None, weights.get(f)) for f, t in FEATURES.items()], 1)
    pooled = bags(ids, None, weights)
    close(pooled, expected)
    loss_of(pooled).backward(), loss_of(expected).backward()
    close(gradients(bags), gradients(layers))


class Doubling(nn.EmbeddingBag):
    def forward(self, *args):
        return 2 * super().forward(*args)


def hooked(layer):
    layer.register_forward_hook(lambda _, __, pooled: pooled + 1)
    return layer


def strided(layer):
    layer.weight.data = layer.weight.data.T.contiguous().T
    return layer


UNCOVERED = {
    "max": lambda: nn.EmbeddingBag(5, 3, mode="max"),
    "max_norm": lambda: nn.EmbeddingBag(5, 3, max_norm=0.5),
    "dense": lambda: ours.EmbeddingBag(5, 3, sparse=False),
    "float64": lambda: nn.EmbeddingBag(5, 3, dtype=torch.float64),
    "bfloat16": lambda: nn.EmbeddingBag(5, 3, mode="sum", dtype=torch.bfloat16),
    "frozen": lambda: nn.EmbeddingBag.from_pretrained(torch.randn(5, 3)),
    "subclass": lambda: Doubling(5, 3, include_last_offset=True),
    "hooked": lambda: hooked(nn.EmbeddingBag(5, 3)),
    "strided": lambda: strided(nn.EmbeddingBag(5, 3)),
}


@pytest.mark.parametrize("name", UNCOVERED)
def test_one_unusual_table_among_ordinary_ones_acts_as_its_layer(backend, name):
    bags = ours.EmbeddingBagCollection(tables() | {"tag": UNCOVERED[name]()}, FEATURES)
    oracle, args = Oracle(bags), batch(bags)
    pooled, expected = bags(*args), oracle(*args)
    close(pooled, expected, rtol=0.01, atol=0.01) if name == "bfloat16" else close(pooled, expected)
    loss_of(pooled).backward(), loss_of(expected).backward()
    close(gradients(bags), gradients(oracle))
    layouts = [p.grad.is_sparse for p in bags.parameters() if p.requires_grad]
    assert all(layouts) == (name not in ("max", "dense"))


def test_changing_a_layer_between_calls_is_seen(native):
    bags = collection()
    args, tag = batch(bags), bags.embedding_bags["tag"]
    changes = [
        lambda: setattr(tag, "mode", "sum"),
        lambda: setattr(tag, "padding_idx", -2),
        lambda: setattr(tag.weight, "data", torch.randn(5, 3)),
        lambda: setattr(tag, "weight", nn.Parameter(torch.randn(8, 7))),
        bags.double,
    ]
    for change in changes:
        bags(*args), change()
        close(bags(*args), Oracle(bags)(*args))


def test_empty_batches_and_bags_give_zeros(backend):
    bags, none = collection(), torch.zeros(0, dtype=torch.int64)
    assert_equal(bags(none, torch.zeros(9, dtype=torch.int64)), torch.zeros(2, 59))
    assert bags(none, torch.zeros(1, dtype=torch.int64)).shape == (0, 59)


def with_item(tensor, place, value):
    return tensor.index_fill(0, torch.tensor([place]), value)


IDS, OFFSETS = torch.tensor([29, 1, 2, 3, 4, 5, 6, 899]), torch.arange(9)
BY_NAME = dict.fromkeys(FEATURES, IDS[None] % 5)
BAD = {
    "id of another table": ((with_item(IDS, 3, 5), OFFSETS), IndexError, "id 5 in feature 'tag'.*5 rows"),
    "negative id": ((with_item(IDS, 4, -1), OFFSETS), IndexError, "id -1 in feature 'bought'"),
    "huge id": ((with_item(IDS, 7, 2**32), OFFSETS), IndexError, "4294967296 in feature 'word'"),
    "falling offsets": ((IDS, with_item(OFFSETS, 4, 2)), ValueError, "feature 'tag'.*never decrease"),
    "huge offset": ((IDS, with_item(OFFSETS, 1, 2**32)), ValueError, "feature 'clicked'"),
    "late start": ((IDS, with_item(OFFSETS, 0, 1)), ValueError, "feature 'clicked'.*start at 0"),
    "no last offset": ((IDS, OFFSETS[:-1]), ValueError, "8 offsets.*4 × batch \\+ 1"),
    "ids left over": ((IDS, OFFSETS[:5]), ValueError, "ends at 4, but there are 8 ids"),
    "no offsets": ((IDS,), ValueError, "flat ids with offsets"),
    "too few features": ((IDS.view(2, 2, 2),), ValueError, "need \\[4, batch, size\\]"),
    "missing feature": (({"tag": IDS[None]},), ValueError, "lacks the features \\['clicked'"),
    "flat feature": ((dict.fromkeys(FEATURES, IDS),), ValueError, "'clicked' has shape"),
    "float ids": ((IDS.float(), OFFSETS), TypeError, "int32 or int64"),
    "float offsets": ((IDS, OFFSETS.float()), TypeError, "offsets is a tensor of torch.float32"),
    "offsets for a matrix": ((IDS.view(2, 4), OFFSETS), ValueError, "must be flat"),
    "integer weights": ((IDS, OFFSETS, IDS), TypeError, "Pass a float tensor"),
    "flat weights for a dict": ((BY_NAME, None, torch.ones(8)), TypeError, "must be a dict"),
    "weights for no feature": ((BY_NAME, None, {"x": torch.ones(1, 8)}), ValueError, "has \\['x'\\]"),
    "list": (([IDS],), TypeError, "input is a list"),
    "weights on a mean": ((IDS, OFFSETS, torch.ones(8)), ValueError, "'tag' has weights"),
    "too few weights": ((IDS, OFFSETS, torch.ones(7)), ValueError, "one weight for each id"),
}  # fmt: skip


@pytest.mark.kernels
@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named(backend, name):
    args, error, message = BAD[name]
    with pytest.raises(error, match=message):
        collection()(*args)


@pytest.mark.kernels
def test_generated_ids_and_offsets_are_pooled_or_refused(native):
    bags, refused = collection(), 0
    oracle = Oracle(bags)
    for number in range(20 * EXAMPLES):
        rng = random.Random(number)
        ids, offsets = batch(bags, number, rng.choice([1, 40, 700]))
        target = rng.choice([ids, offsets]) if len(ids) else offsets
        target[rng.randrange(len(target))] = rng.choice([-(2**40), -1, 0, 3, 31, 2**31, 2**62])
        try:
            pooled = bags(ids, offsets)
        except (IndexError, ValueError) as error:
            assert "feature" in str(error), number
            refused += 1
        else:
            close(pooled, oracle(ids, offsets))
    assert 0 < refused < 20 * EXAMPLES


@pytest.mark.kernels
def test_a_freed_table_is_named(native):
    bags = collection()
    args = batch(bags)
    bags(*args)
    bags.embedding_bags["tag"].weight.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="table 'tag'.*freed or cut short"):
        bags(*args)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([nn.EmbeddingBag(2, 2)],), TypeError, "dict from name"),
        (({},), ValueError, "at least one"),
        (({"a": nn.Embedding(2, 2)},), TypeError, "'a' is a Embedding"),
        (({"a": nn.EmbeddingBag(2, 2)}, {"f": "b"}), ValueError, "'f' reads the table 'b'"),
    ],
)
def test_bad_arguments_are_named(args, error, message):
    with pytest.raises(error, match=message):
        ours.EmbeddingBagCollection(*args)


def test_it_is_saved_under_torchrecs_keys_and_can_be_copied():
    bags = collection()
    args = batch(bags)
    assert list(bags.state_dict()) == [f"embedding_bags.{name}.weight" for name in tables()]
    for twin in copy.deepcopy(bags), pickle.loads(pickle.dumps(bags)):
        assert_equal(twin(*args), bags(*args))


def test_the_batch_may_be_refilled_before_backward(backend):
    bags = collection()
    oracle, (ids, offsets) = Oracle(bags), batch(bags)
    loss_of(oracle(ids.clone(), offsets)).backward()
    loss = loss_of(bags(ids, offsets))
    ids.fill_(2**40), offsets.fill_(-1), loss.backward()
    close(gradients(bags), gradients(oracle))


def test_a_penalty_on_the_gradient_of_means_is_differentiated(native):
    layer = nn.EmbeddingBag.from_pretrained(torch.ones(3, 1), freeze=False, padding_idx=2)
    slope = torch.tensor([[4.0], [3.0]], requires_grad=True)
    pooled = ours.EmbeddingBagCollection({"t": layer})(torch.tensor([[[0, 1], [0, 2]]]))
    (grad,) = torch.autograd.grad(pooled, layer.weight, slope, create_graph=True)
    assert grad.to_dense().flatten().tolist() == [5, 2, 0]
    assert torch.autograd.grad(grad.to_dense().square().sum(), slope)[0].tolist() == [[7], [10]]


def test_a_penalty_on_the_gradient_is_differentiated(native):
    def penalised(model, args, slope, weights):
        value = (model(*args, weights) * slope).sum()
        found = torch.autograd.grad(value, [*model.parameters(), weights], create_graph=True)
        return torch.autograd.grad(sum(g.to_dense().square().sum() for g in found), slope)

    def dense(ids, offsets, weights):
        owners = torch.repeat_interleave(offsets.diff())
        rows = layer.weight[ids] * (weights * (ids != 0))[:, None]
        return (
            rows.new_zeros(2 * BATCH, 3)
            .index_add(0, owners, rows)
            .view(2, BATCH, 3)
            .permute(1, 0, 2)
            .flatten(1)
        )

    layer = nn.EmbeddingBag(5, 3, mode="sum", padding_idx=0)
    bags = ours.EmbeddingBagCollection({"t": layer}, {"a": "t", "b": "t"})
    args, dense.parameters = batch(bags), bags.parameters
    slope = torch.randn(BATCH, 6, requires_grad=True)
    weights = torch.randn(len(args[0]), requires_grad=True)
    close(penalised(bags, args, slope, weights), penalised(dense, args, slope, weights))

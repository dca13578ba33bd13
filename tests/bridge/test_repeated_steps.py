"""Checks that a step which repeats the last one costs little for each table, and misses no change."""

import collections
import copy
import sys

import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_equal, coo, snapshot, table
from tests.bridge.layers import backward, batch, collection, loss_of, weights_of

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("native")]
close = torch.testing.assert_close
IDS = torch.tensor([[1, 1, 4], [0, 2, 9]])


def cost_of_a_step(tables, fuse):
    """Returns the Python calls of a collection's third step, and its calls of torch's operators."""
    bags = ours.EmbeddingBagCollection({str(i): ours.EmbeddingBag(9, 2) for i in range(tables)})
    optimizer = ours.RowWiseAdagrad(bags.parameters())
    if fuse:
        optimizer.fuse(bags)
    args, events = (torch.arange(tables) % 9, torch.arange(tables + 1)), collections.Counter()

    def step():
        optimizer.zero_grad(), bags(*args).square().sum().backward(), optimizer.step()

    step(), step(), step()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.update([event]))
    try:
        step()
    finally:
        sys.setprofile(previous)
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        step()
    return events["call"], sum(event.name.startswith("aten::") for event in profile.function_events)


def test_a_fused_table_adds_four_python_calls_and_no_operator():
    (calls, operators), (more_calls, more_operators) = (cost_of_a_step(n, True) for n in (2, 22))
    assert round((more_calls - calls) / 20) <= 4
    assert more_operators == operators > 0


@pytest.mark.parametrize("build", [ours.Adagrad, ours.SparseAdam, ours.SGD])
def test_tables_may_differ_in_their_counts_and_kinds_of_gradient(build):
    def train(repeats):
        bags, words = collection(torch.bfloat16), nn.Embedding(10, 4, sparse=True)
        first, *others = bags.parameters()
        params = [first, words.weight, *others]
        optimizer = build(params, lr=0.1, stochastic_rounding=True)
        optimizer._REPEATS = repeats
        optimizer.fuse(bags)
        for seed in range(6):
            optimizer.zero_grad(), backward(bags, seed), loss_of(words(IDS)).backward()
            if seed == 0:
                others[-1].grad = None
            optimizer.step()
        assert (optimizer._memory is not None) == repeats
        return params, optimizer.state_dict()["state"]

    assert_equal(train(repeats=True), train(repeats=False))


@pytest.mark.parametrize("bad", [-1, 10, 2**32 + 1])
def test_an_id_outside_its_table_is_named_and_nothing_is_stepped(bad):
    params = [table(), table()]
    optimizer = ours.Adagrad(params)
    for _ in range(2):
        for param in params:
            param.grad = coo([1, 3], 1.0, param)
        optimizer.step()
    params[1].grad._indices()[0, 1] = bad
    before = snapshot(optimizer)
    with pytest.raises(IndexError, match=f"has id {bad}, but .* 10 rows"):
        optimizer.step()
    assert_equal(snapshot(optimizer), before)


@pytest.mark.parametrize("edit", ["in place", "new memory", "float64"])
def test_an_edited_count_is_used_and_advanced(edit):
    params = [table(fill=1), table(fill=1)]
    optimizers = [
        module.Adagrad([param], lr_decay=0.5)
        for module, param in zip((ours, torch.optim), params, strict=True)
    ]
    for i in range(5):
        for param, optimizer in zip(params, optimizers, strict=True):
            count = optimizer.state[param]["step"]
            if i == 3 and edit == "in place":
                count.fill_(7)
            elif i == 3:
                count.data = torch.tensor(7.0, dtype=torch.float64 if edit == "float64" else None)
            param.grad = coo([1, 3], 1.0, param)
            optimizer.step()
    close(*params)
    assert optimizers[0].state[params[0]]["step"] == 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_fused_lookup_returns_the_tables_bits(dtype):
    weights = torch.randn(300, 20).to(dtype)
    weights[:, 0], weights[:, 1] = -0.0, torch.finfo(dtype).tiny / 2
    layer = ours.Embedding.from_pretrained(weights, freeze=False, padding_idx=4)
    ours.SGD(layer.parameters()).fuse(layer)
    for ids in IDS.T, IDS[0].int(), torch.arange(9000).view(3, 30, 100) % 300:
        assert_equal(layer(ids).view(torch.int16), weights[ids].view(torch.int16))
    with pytest.raises(IndexError, match="id 300"):
        layer(IDS + 291)


CHANGES = {
    "padding": lambda layer: setattr(layer, "padding_idx", 1),
    "max_norm": lambda layer: setattr(layer, "max_norm", 0.5),
    "memory": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "strides": lambda layer: setattr(layer.weight, "data", layer.weight.data.T.contiguous().T),
    "a hook": lambda layer: layer.register_forward_hook(lambda _, args, rows: 3 * rows),
    "a pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, args: 9 - args[0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_an_embedding_between_two_lookups_is_seen(name):
    layer, query = ours.Embedding(10, 4), torch.randn(2, 4)
    oracle = ours.revert(copy.deepcopy(layer))
    optimizers = ours.SGD(layer.parameters(), lr=0.1), torch.optim.SGD(oracle.parameters(), lr=0.1)
    optimizers[0].fuse(layer)
    for i in range(3):
        if i == 2:
            CHANGES[name](layer), CHANGES[name](oracle)
        scores = layer.score(query, IDS), (oracle(IDS) * query[:, None]).sum(-1)
        for own, found, optimizer in zip((layer, oracle), scores, optimizers, strict=True):
            optimizer.zero_grad()
            (loss_of(found) + loss_of(own(IDS))).backward()
            optimizer.step()
        close(*scores)
    close(weights_of(layer), weights_of(oracle))


@pytest.mark.parametrize("scored", [False, True])
def test_the_gradient_of_a_fused_embeddings_output_may_be_refilled(scored):
    layer = ours.Embedding.from_pretrained(torch.zeros(10, 1), freeze=False)
    optimizer = ours.SGD(layer.parameters(), lr=1)
    optimizer.fuse(layer)
    output = layer.score(torch.ones(2, 1), IDS) if scored else layer(IDS)
    output.backward(slope := torch.ones_like(output))
    slope.fill_(9), optimizer.step()
    assert layer.weight.flatten().tolist() == [-1, -2, -1, 0, -1, 0, 0, 0, 0, -1]


def test_the_gradient_of_a_query_reads_a_table_that_has_moved():
    layer, query = ours.Embedding(10, 4), torch.ones(2, 4, requires_grad=True)
    scores = layer.score(query, IDS)
    old, layer.weight.data = layer.weight.data, layer.weight.data.T.contiguous().T
    old.fill_(9), scores.sum().backward()
    close(query.grad, layer.weight[IDS].sum(1))


def test_a_gradient_that_a_hook_has_resized_is_refused():
    bags, layer = collection(), ours.Embedding(10, 4)
    ours.SGD(layer.parameters()).fuse(layer)
    for output in bags(*batch(bags)), layer(IDS), layer.score(torch.ones(2, 4), IDS):
        output.register_hook(lambda grad: setattr(grad, "data", torch.ones(1)))
        with pytest.raises(RuntimeError, match="must not resize or move a gradient"):
            loss_of(output).backward()


def test_the_last_of_strided_offsets_is_checked():
    bags = collection()
    ids, offsets = batch(bags)
    close(bags(ids, offsets.repeat_interleave(2)[::2]), bags(ids, offsets))
    with pytest.raises(ValueError, match="must be the number of ids"):
        bags(torch.cat([ids, ids[:1]]), offsets.repeat_interleave(2)[::2])

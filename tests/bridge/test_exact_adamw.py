import copy

import numpy as np
import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_close, assert_equal, coo, step, table
from tests.helpers import longest_gap, zipf_batches

pytestmark = pytest.mark.usefixtures("backend", "device")


def start(exact, dtype=torch.float64, bag=False, rows=300, **options):
    torch.manual_seed(0)
    layer = (nn.EmbeddingBag if bag else nn.Embedding)(rows, 4, sparse=exact)
    model = nn.Sequential(layer, nn.Linear(4, 4)).to(dtype)
    options = {"lr": 0.01, "weight_decay": 0.1, **options}
    return model, (ours.ExactAdamW if exact else torch.optim.AdamW)(model.parameters(), **options)


def run(model, optimizer, ids, scheduler=None, seed=0):
    noise = torch.tensor(np.random.default_rng(seed).normal(size=(*ids.shape, 4)))
    for batch, targets in zip(torch.tensor(ids), noise.to(model[1].weight.dtype), strict=True):
        optimizer.zero_grad()
        rows = model[0](batch[:, None]).flatten(1)
        ((rows + 0.1 * model[1](rows) - targets).square().sum() / 2).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def distance(model, expected):
    origin = start(False, model[1].weight.dtype, rows=len(model[0].weight))[0][0].weight
    actual, wanted = model.state_dict()["0.weight"], expected[0].weight
    return ((actual - wanted).norm() / (wanted - origin).norm()).item()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.float64, 1e-6)])
def test_two_thousand_steps_under_one_cycle_match_dense_adamw(dtype, bound):
    ids, models = zipf_batches(2000, 8, 1000), []
    assert longest_gap(ids) > 1000
    for exact in (True, False):
        model, optimizer = start(exact, dtype, rows=1000)
        if exact:
            optimizer.attach(model)
        run(model, optimizer, ids, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 2000))
        models.append(model)
    assert distance(*models) < bound


def test_a_gap_longer_than_the_history(backend):
    param, twin = table(dtype=torch.float64), table(dtype=torch.float64)
    pairs = (ours.ExactAdamW([param], 1e-3), param), (torch.optim.AdamW([twin], 1e-3), twin)
    grads = [coo([1, 7], 1, param), *[coo([], 0, param)] * 4200, coo([7], 1, param)]
    step(*pairs[0], *grads)
    pairs[0][0].catch_up()
    assert_close(param.detach(), step(*pairs[1], *(g.to_dense() for g in grads)), 1e-7)


@pytest.mark.parametrize(
    "options", [{"bag": True}, {"weight_decay": 0}, {"betas": (0.0, 0.9)}, {"maximize": True}]
)
def test_edges_and_dense_steps_in_between(options):
    ids, (model, optimizer), dense = (
        zipf_batches(30, 4, 300),
        start(True, **options),
        start(False, **options),
    )
    optimizer.attach(model)
    for pair in ((model, optimizer), dense):
        run(*pair, ids)
        pair[1].zero_grad()
        step(pair[1], pair[0][0].weight, torch.ones_like(pair[0][0].weight))
        run(*pair, ids[::-1].copy())
    assert distance(model, dense[0]) < 1e-6


def test_a_checkpoint_with_rows_behind_resumes_exactly():
    ids, (model, optimizer), (resumed, fresh) = zipf_batches(40, 4, 300), start(True), start(True)
    with optimizer.attach(model):
        run(model, optimizer, ids[:20])
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    assert saved[1]["state"][0]["lagging"] == 20
    optimizer.attach(model), fresh.attach(resumed)
    fresh.load_state_dict(saved[1]), resumed.load_state_dict(saved[0])
    run(model, optimizer, ids[20:]), run(resumed, fresh, ids[20:])
    assert_equal(resumed.state_dict(), model.state_dict())


def test_saving_the_optimizer_first_and_loading_weights_alone_are_safe():
    ids, (model, optimizer) = zipf_batches(10, 4, 300), start(True)
    optimizer.attach(model)
    run(model, optimizer, ids)
    assert optimizer.state_dict()["state"][0]["lagging"] == 0
    best = copy.deepcopy(model.state_dict())
    run(model, optimizer, ids)
    model.load_state_dict(best)
    assert_equal(model.state_dict(), best)


def test_two_lookups_in_one_graph_and_a_copy_of_the_model():
    model, optimizer = start(True, bag=True)
    optimizer.attach(model)
    run(model, optimizer, zipf_batches(5, 4, 300))
    sum(model(torch.tensor([[i, 9]])).sum() for i in (7, 8)).backward()
    twin = copy.deepcopy(model)
    twin.state_dict()
    assert optimizer.state[model[0].weight]["lagging"] == 5
    with pytest.raises(IndexError, match="300 rows"):
        model(torch.tensor([[300]]))

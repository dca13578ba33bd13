"""Checks what happens to a sparse gradient between backward() and the step."""

import concurrent.futures
import gc
import io
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from jaxsparse_torch._optimizer.accumulation import guard
from tests.bridge.helpers import BUILDERS, assert_close, embedding

IDS, SCALES = [1, 3], [1.0, 2.0]


def refill_and_step(layer, optimizer):
    """Returns the rows that train when row 2 is read and the ids are then changed to 3."""
    ids, before = torch.tensor([2]), layer.weight.detach().clone()
    optimizer.zero_grad()
    (layer(ids) * 2).sum().backward()
    ids[0] = 3
    optimizer.step()
    return (layer.weight != before).any(1).nonzero().flatten().tolist()


def test_values_that_two_tables_share_are_unscaled_once():
    first, second, ids = embedding(0.0), embedding(0.0), torch.tensor(IDS)
    optimizer, scaler = ours.SGD([first.weight, second.weight], lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(((first(ids) + second(ids)) * torch.tensor(SCALES)).sum()).backward()
    scaler.step(optimizer)
    assert first.weight[1].tolist() == second.weight[1].tolist() == [-1, -2]


def test_buffers_of_the_callers_may_be_refilled():
    layer, ids, upstream = embedding(0.0), np.array(IDS), np.ones((2, 2), np.float32)
    optimizer = ours.SGD(layer.parameters(), lr=1)
    layer(torch.from_numpy(ids)).backward(torch.from_numpy(upstream))
    ids[:], upstream[:] = 0, 9
    optimizer.step()
    assert layer.weight[:, 0].tolist() == [0, -1, 0, -1, 0]


@pytest.mark.parametrize("ids_are_shared", [False, True])
def test_values_of_its_own_are_not_copied(ids_are_shared):
    param, ids, addresses = embedding().weight, torch.tensor([IDS]), []

    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weights):
            return weights[IDS]

        @staticmethod
        def backward(ctx, grad):
            own_ids, values = ids.view(1, 2) if ids_are_shared else ids.clone(), grad * 2
            addresses.extend([own_ids.data_ptr(), values.data_ptr()])
            return torch.sparse_coo_tensor(own_ids, values, (5, 2), check_invariants=False)

    ours.SGD([param])
    Lookup.apply(param).sum().backward()
    assert (param.grad._indices().data_ptr() != addresses[0]) == ids_are_shared
    assert param.grad._values().data_ptr() == addresses[1]


def test_a_gradient_that_is_copied_stays_coalesced():
    param, ids = embedding().weight, torch.tensor([IDS])
    shared = torch.sparse_coo_tensor(
        ids, torch.ones(2, 2), (5, 2), is_coalesced=True, check_invariants=True
    )
    with torch.no_grad():
        grad = guard(param)(shared)
    ids[:] = 0
    assert grad.is_coalesced()
    assert grad.indices().tolist() == [IDS]


def test_a_dense_gradient_is_not_copied():
    param, addresses = torch.ones(3, requires_grad=True), []
    ours.SGD([param])
    (same := param + 0).register_hook(lambda grad: addresses.append(grad.data_ptr()))
    same.square().sum().backward()
    assert [param.grad.data_ptr()] == addresses


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize(
    "kind", ["torch's", "ours", "fused", "ours and torch's", "fused and torch's"]
)
def test_backward_passes_on_several_threads_all_arrive(kind, name, dtype):
    build = getattr(nn if kind == "torch's" else ours, name).from_pretrained
    layer = build(torch.zeros(4, 8, dtype=dtype), freeze=False, sparse=True)
    optimizer = ours.SGD(layer.parameters(), lr=1.0)
    if "fused" in kind:
        optimizer.fuse(layer)

    def work(row):
        for i in range(40):
            ids = torch.tensor([[row]])
            if "and" in kind and i % 2:
                nn.functional.embedding(ids, layer.weight, sparse=True).sum().backward()
            else:
                layer(ids).sum().backward()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    optimizer.step()
    assert layer.weight.tolist() == [[-40] * 8] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_hooks_see_each_gradient_of_our_layer(dtype):
    layer, before, after = ours.EmbeddingBag(5, 1, mode="sum", dtype=dtype), [], []
    ours.SGD(layer.parameters())
    layer.weight.register_hook(before.append)
    layer.weight.register_post_accumulate_grad_hook(lambda p: after.append(p.grad.to_dense()))
    for _ in range(2):
        layer(torch.tensor([[1]])).sum().backward()
    assert [grad.to_dense()[1].item() for grad in (*before, *after)] == [1, 1, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_the_caller_gives_stays_the_callers(dtype):
    param = torch.zeros(3, 1, dtype=dtype, requires_grad=True)
    ours.SGD([param])
    param.backward(given := torch.ones(3, 1, dtype=dtype).to_sparse(1))
    given._values().fill_(9)
    assert param.grad.to_dense().flatten().tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [5, 5000])
def test_half_precision_gradients_accumulate_without_rounding(dtype, rows):
    layer = nn.Embedding.from_pretrained(torch.zeros(rows, 2), freeze=False, sparse=True)
    optimizer = ours.SGD(layer.parameters(), lr=1)
    layer.to(dtype)
    for _ in range(1000):
        (layer(torch.tensor([1])) * torch.ones(2, dtype=dtype)).sum().backward()
    assert layer.weight.grad.dtype == dtype
    assert layer.weight.grad._nnz() <= 4 * rows
    optimizer.step()
    assert layer.weight[:3, 0].tolist() == [0, -1000, 0]


def test_half_precision_accumulation_leaves_other_uses_alone():
    param, ids = torch.zeros(5, 2, dtype=torch.bfloat16, requires_grad=True), torch.tensor([1])
    ours.SGD([param])

    def loss():
        return nn.functional.embedding(ids, param, sparse=True).sum()

    for _ in range(2):
        loss().backward()
    (alone,) = torch.autograd.grad(loss(), param)
    assert alone.to_dense()[1, 0] == 1
    assert param.grad.to_dense()[1, 0] == 2
    param.sum().backward()
    loss().backward()
    assert param.grad[:2, 0].tolist() == [1, 4]
    torch.save(param, io.BytesIO())  # It warns of hooks that it does not expect.


@pytest.mark.parametrize("name", ["SGD", "OptaxOptimizer"])
def test_a_parameter_put_in_anothers_place_is_guarded_once_it_is_met(name):
    layer = embedding()
    optimizer = BUILDERS[name](layer.parameters(), lr=0.1)
    assert refill_and_step(layer, optimizer) == [2]
    layer.weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(6, 2))
    refill_and_step(layer, optimizer)
    assert refill_and_step(layer, optimizer) == [2]


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "ExactAdamW"])
def test_a_swapped_parameter_trains_on_and_is_guarded_again(name, swapping):
    layer = embedding()
    optimizer = BUILDERS[name](layer.parameters(), lr=0.1)
    for swap in (
        lambda: torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.ones(5, 2))),
        lambda: layer.double().float(),
        lambda: layer.load_state_dict(embedding().state_dict()),
    ):
        optimizer.zero_grad()
        swap()
        optimizer.step()
        assert refill_and_step(layer, optimizer) == [2]


def test_optimizers_may_step_inside_backward():
    layer = embedding(0.0)
    layer.weight.register_post_accumulate_grad_hook(lambda p: ours.SGD([p], lr=1).step())
    layer(torch.tensor([1])).sum().backward()
    assert layer.weight[:2, 0].tolist() == [0, -1]


def test_backward_may_be_called_from_a_compiled_function():
    layer, ids = embedding(0.0).bfloat16(), torch.tensor([1])
    optimizer = ours.SGD(layer.parameters(), lr=1)
    backward = torch.compile(lambda: (layer(ids) * 2).sum().backward(), backend="eager")
    for _ in range(3):
        backward()
        ids += 1
    optimizer.step()
    assert_close(layer.weight.detach()[:, 0], [0, -2, -2, -2, 0])


def test_the_hooks_keep_no_table_alive():
    layer = embedding().bfloat16()
    optimizer = ours.SGD(layer.parameters())
    for _ in range(3):
        layer(torch.tensor([1])).sum().backward()
    table = weakref.ref(layer.weight)
    del layer, optimizer
    gc.collect()
    assert table() is None

"""Checks that tensors whose memory cannot be used are refused before any pointer is taken."""

import sys

import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from jaxsparse_torch._tensors.checks import FLOATS, check_tensor, is_understood
from tests.bridge.helpers import BUILDERS, assert_close, assert_equal, coo, snapshot, step, table
from tests.docs.test_docs import blocks
from tests.helpers import ROOT, each_name

pytestmark = pytest.mark.kernels
each_optimizer = pytest.mark.parametrize("name", BUILDERS)


def free(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def sharded_ones(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(torch.ones(10, 4), mesh, [Shard(0)])


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "SparseAdam"])
def test_a_fully_sharded_layer_takes_the_plain_step_or_is_refused(name, mesh):
    from torch.distributed.fsdp import fully_shard

    def run(wrap):
        torch.manual_seed(0)
        layer = wrap(nn.Linear(4, 2))
        optimizer = BUILDERS[name](layer.parameters(), lr=0.1)
        for _ in range(2):
            layer(torch.ones(1, 4)).sum().backward()
            optimizer.step()
        return layer.weight.detach()

    if "RowWise" in name or name in ("Ftrl", "OptaxOptimizer"):
        with pytest.raises(TypeError, match="DTensor"):
            run(lambda layer: fully_shard(layer, mesh=mesh))
    else:
        sharded = run(lambda layer: fully_shard(layer, mesh=mesh))
        assert_close(sharded.full_tensor(), run(lambda layer: layer))


@pytest.mark.parametrize("module", [nn, ours])
def test_the_manuals_recipe_shards_all_but_the_sparse_tables(module, mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    def build(module, sparse):
        torch.manual_seed(0)
        return nn.Sequential(module.EmbeddingBag(9, 4, sparse=sparse), nn.Linear(4, 2))

    recipe, ids = {"torch": torch}, torch.tensor([[1, 1], [3, 8]])
    exec(next(block for block in blocks(ROOT / "docs/torch.md") if "fully_shard" in block), recipe)
    model, dense = build(module, True), build(nn, False)
    tables = recipe["shard_all_but_tables"](model, mesh)
    optimizers = ours.Adagrad(model.parameters()), torch.optim.Adagrad(dense.parameters())
    for i in range(3):
        for own, optimizer in zip((model, dense), optimizers, strict=True):
            optimizer.zero_grad()
            own(ids - i % 2).square().sum().backward()
        recipe["average_gradients"](tables)
        for optimizer in optimizers:
            optimizer.step()
    assert model[0].weight.grad.is_sparse and isinstance(model[1].weight, DTensor)
    assert_close(model[0].weight, dense[0].weight)
    assert_close(model[1].weight.full_tensor(), dense[1].weight)
    with pytest.raises(NotImplementedError, match="chunk_cat"):
        fully_shard(build(module, True), mesh=mesh)(ids).sum().backward()


@each_optimizer
def test_a_dtensor_with_a_sparse_gradient_is_refused(name, mesh):
    param = nn.Parameter(sharded_ones(mesh))
    with pytest.raises(TypeError, match="DTensor"):
        step(BUILDERS[name]([param], lr=0.1), param, torch.ones(10, 4).to_sparse(1))


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "SparseAdam"])
def test_a_dtensor_gradient_for_a_plain_parameter_is_refused(name, mesh):
    params = [table(), table()]
    optimizer = BUILDERS[name](params, lr=0.1)
    params[0].grad, params[1].grad = coo([1], 1, params[0]), sharded_ones(mesh)
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match="DTensor"):
        optimizer.step()
    assert_equal(snapshot(optimizer), before)


def test_to_jax_refuses_a_dtensor(mesh):
    with pytest.raises(TypeError, match="DTensor.*to_local"):
        ours.to_jax(sharded_ones(mesh))


@each_name(BUILDERS, on_xla=["SparseAdam", "Adam"])
@pytest.mark.parametrize("part", ["weights", "half of the weights", "ids", "values", "dense"])
def test_freed_storage_is_refused(name, part, backend):
    healthy, param = table(), table()
    optimizer = BUILDERS[name]([healthy, param], lr=0.1)
    step(optimizer, param, coo([9], 1, param))
    healthy.grad = coo([1], 1, healthy)
    if part == "dense":
        param.grad = free(torch.ones(10, 4))
    elif part in ("ids", "values"):
        free(param.grad._indices() if part == "ids" else param.grad._values())
    else:
        free(param, 0 if part == "weights" else 80)
    with pytest.raises(RuntimeError, match="storage is freed"):
        optimizer.step()
    assert_equal(healthy, table())


@pytest.mark.parametrize("key", ["exp_avg", "owed", "history"])
@pytest.mark.parametrize("then", ["sparse", "dense", "catch_up"])
def test_freed_state_is_refused(key, then):
    param = table()
    optimizer = ours.ExactAdamW([param])
    before = step(optimizer, param, coo([9], 1, param)).clone()
    free(optimizer.state[param][key])
    if then == "dense":
        param.grad = param.grad.to_dense()
    with pytest.raises(RuntimeError, match="storage is freed"):
        optimizer.catch_up() if then == "catch_up" else optimizer.step()
    assert_equal(param.detach(), before)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("exp_avg", lambda: torch.zeros(10, 4).numpy(), "ndarray"),
        ("exp_avg", lambda: free(torch.zeros(10, 4, dtype=torch.float64)), "storage is freed"),
        ("exp_avg", lambda: torch.zeros(4).expand(10, 4), "expanded"),
        ("exp_avg", lambda: torch._efficientzerotensor(10, 4), "no memory"),
        ("history", lambda: torch.zeros(3, 5), "leave it as it was"),
    ],
)
def test_state_that_was_replaced_by_something_unusable_is_refused(key, value, message):
    param = table()
    optimizer = ours.ExactAdamW([param])
    before = step(optimizer, param, coo([9], 1, param)).clone()
    optimizer.state[param][key] = value()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        optimizer.step()
    assert_equal(param.detach(), before)


@pytest.mark.parametrize("read", [ours.to_jax, ours.get_total_norm])
@pytest.mark.parametrize("part", ["dense", "strided", "_indices", "_values", "csr"])
@pytest.mark.filterwarnings("ignore:.*beta state")
def test_freed_storage_is_not_read(read, part):
    tensor = torch.ones(10, 4)
    if part == "csr":
        free((tensor := tensor.to_sparse_csr()).col_indices())
    elif part.startswith("_"):
        free(getattr(tensor := tensor.to_sparse(1), part)())
    else:
        tensor = free(tensor.T if part == "strided" else tensor)
    with pytest.raises(RuntimeError, match="storage is freed"):
        read(tensor)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("dense", [False, True])
def test_an_unknown_dtype_is_refused_and_nothing_is_written(name, dtype, dense):
    memory = torch.zeros(400, dtype=torch.uint8)
    param, grad = memory[:40].view(dtype).view(10, 4), torch.ones(10, 4).to(dtype)
    if not dense:
        grad = torch.sparse_coo_tensor([[9]], grad[:1], (10, 4), check_invariants=True)
    message = "dense gradients" if dense and name == "SparseAdam" else str(dtype)
    with pytest.raises((TypeError, RuntimeError), match=message):
        step(BUILDERS[name]([param], lr=1.0), param, grad)
    assert not memory.any()


def test_a_gradient_with_more_sparse_dimensions_than_its_table_is_refused():
    param = table(4, 4)
    param.grad = coo([[1], [2]], 1, param)
    param.data = torch.zeros(4)
    with pytest.raises(ValueError, match="2 sparse dimensions"):
        ours.SGD([param]).step()


@pytest.mark.filterwarnings("ignore:.*prototype stage")
def test_what_is_understood():
    class Tagged(torch.Tensor):
        pass

    ones = torch.ones(4, 3)
    for tensor in ones, ones.T[1:], ones[:0], ones.long(), ones.as_subclass(Tagged), table():
        assert is_understood(tensor)
    refused = {
        "dtype torch.int64": ones.long(),
        "no memory": ones.to("meta")[1:],
        "torch.sparse_coo": ones.to_sparse(),
        "nested": torch.nested.nested_tensor([ones]),
        "resolve_neg": torch._neg_view(ones),
        "uninitialized": nn.UninitializedParameter(),
        "freed": free(ones.clone()[2:], 47),
    }
    for message, tensor in refused.items():
        assert not is_understood(tensor, FLOATS)
        with pytest.raises((TypeError, ValueError, RuntimeError), match=f"The table.*{message}"):
            check_tensor(tensor, "The table", FLOATS)
    assert torch.vmap(lambda row: row * is_understood(row))(ones).sum() == 0

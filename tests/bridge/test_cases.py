"""Checks inputs that fail with torch's own optimizers."""

import copy
import io

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.masked import masked_tensor

import jaxsparse
import jaxsparse_torch as ours
from tests.bridge.helpers import (
    BUILDERS,
    assert_close,
    assert_equal,
    coo,
    on_both_back_ends,
    random_gradient,
    step,
    table,
    train,
)

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)"),
]
each_optimizer = pytest.mark.parametrize("name", BUILDERS)


def test_adam_trains_a_tied_table_and_a_linear_layer_on_one_state(backend):
    def run(build, sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(10, 4, sparse=sparse), nn.Linear(4, 4))
        optimizer = build(model.parameters(), lr=0.1)
        for tied in (False, True, False):
            optimizer.zero_grad()
            hidden = model(torch.arange(10))
            (hidden @ model[0].weight.T if tied else hidden).sin().sum().backward()
            assert model[0].weight.grad.is_sparse == (sparse and not tied)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(run(ours.Adam, True), run(torch.optim.Adam, False))


def test_sparse_adam_refuses_a_dense_gradient_and_names_adam():
    param = table()
    with pytest.raises(RuntimeError, match="jaxsparse_torch.Adam"):
        step(ours.SparseAdam([param]), param, torch.ones(10, 4))


ORACLES = {"SparseAdam": "Adam", "ExactAdamW": "AdamW", "OptaxOptimizer": "Adam"}


@on_both_back_ends(["Adam", "AdamW", "Adagrad", *ORACLES])
@pytest.mark.parametrize("layout", ["coo", "csr", "unsorted", "repeated"])
def test_a_sparse_parameter_trains_its_stored_values(backend, name, layout):
    indices, values = torch.tensor([[2, 0, 1, 2], [1, 3, 0, 1]]), torch.tensor([1.0, -2, 3, 4])
    count = 4 if layout == "repeated" else 3
    matrix = torch.sparse_coo_tensor(
        indices[:, :count], values[:count], (3, 4), check_invariants=True
    )
    dense = nn.Parameter(matrix.to_dense())
    mask, x = dense != 0, table(4, 2).detach()
    param = nn.Parameter(
        {"coo": matrix.coalesce(), "csr": matrix.to_sparse_csr()}.get(layout, matrix)
    )
    oracle = getattr(torch.optim, ORACLES.get(name, name))
    optimizers = BUILDERS[name]([param], lr=0.1), oracle([dense], lr=0.1)
    for _ in range(3):
        for optimizer, product in zip(
            optimizers, (torch.sparse.mm(param, x), dense * mask @ x), strict=True
        ):
            optimizer.zero_grad()
            product.sin().sum().backward()
            optimizer.step()
    assert_close(param.detach().to_dense(), dense.detach())
    state = optimizers[0].state_dict()["state"][0]
    assert {len(v) for k, v in state.items() if k != "history" and getattr(v, "ndim", 0)} == {3}
    assert param._nnz() == 3


def test_a_huge_csr_parameter_has_state_for_its_entries_alone():
    size, places = 1_000_000, torch.arange(100) * 9_973
    matrix = torch.sparse_coo_tensor(
        places.expand(2, -1), torch.ones(100), (size, size), check_invariants=True
    )
    param = nn.Parameter(matrix.to_sparse_csr())
    optimizer = ours.Adam([param], lr=0.1)
    torch.sparse.mm(param, torch.ones(size, 1)).sum().backward()
    optimizer.step()
    assert_close(param.detach().values(), 0.9)
    assert optimizer.state[param]["exp_avg"].shape == (100,)


def test_a_sparse_parameter_reads_any_gradient_at_its_own_pattern(backend):
    param = nn.Parameter(torch.eye(3).to_sparse())
    optimizer = ours.SGD([param], lr=1.0)
    torch.mm(param, torch.eye(3)).sum().backward()
    assert param.grad.layout == torch.strided
    optimizer.step()
    step(optimizer, param, coo([[0, 0, 0, 2], [0, 0, 1, 1]], 1, param))
    assert_close(param.detach().to_dense(), torch.diag(torch.tensor([-2.0, 0, 0])))


@on_both_back_ends(["SparseAdam", "Adam", "AdamW", "Adagrad", "SGD", "OptaxOptimizer"])
def test_a_masked_gradient_changes_only_unmasked_entries(backend, name):
    param, twin = table(), table()
    optimizer, oracle = BUILDERS[name]([param], lr=0.1), BUILDERS[name]([twin], lr=0.1)
    for mask in (param > 0, param > 1):
        before = param.detach().clone()
        step(optimizer, param, masked_tensor(torch.where(mask, 2.0, torch.nan), mask))
        step(oracle, twin, coo(mask.nonzero().T, 2, twin))
        assert_equal(param != before, mask)
    assert_equal(optimizer.state_dict()["state"], oracle.state_dict()["state"])
    assert_close(ours.clip_grad_norm_(param, 1), 2 * mask.sum() ** 0.5)
    assert_close(ours.get_total_norm(param.grad), 1)


@pytest.mark.parametrize(
    ("name", "expected"), [("SGD", 0.95), ("Adagrad", 0.9), ("Adam", 0.9), ("AdamW", 0.95)]
)
def test_weight_decay_acts_on_touched_rows(backend, name, expected):
    param = table(fill=1)
    step(getattr(ours, name)([param], lr=0.1, weight_decay=0.5), param, coo([3], 0, param))
    assert_close(param.detach()[:, 0], [1, 1, 1, expected, 1, 1, 1, 1, 1, 1])


def test_sparse_adam_warns_that_it_does_not_decay():
    param = table(fill=1)
    with pytest.warns(UserWarning, match="AdamW"):
        optimizer = ours.SparseAdam([{"params": [param], "weight_decay": 0.5}])
    assert_close(step(optimizer, param, coo([3], 0, param)), 1)


def test_clipping_sums_repeated_ids_first(backend):
    param = table()
    param.grad = coo([3] * 100, 1, param)
    assert ours.clip_grad_norm_([param], 1e9) == 200
    ours.clip_grad_value_([param], 0.5)
    assert_equal(param.grad.to_dense(), coo([3], 0.5, param).to_dense())


def test_momentum_is_no_larger_than_the_table():
    param = table(100, 4)
    optimizer = ours.SGD([param], momentum=0.9)
    train(optimizer, param, range(30))  # These list 360 rows in all.
    buffer = optimizer.state[param]["momentum_buffer"]
    assert (buffer.layout, buffer.shape) == (torch.strided, param.shape)


@pytest.mark.parametrize(
    ("name", "small"),
    [("SparseAdam", 1e-3), ("Adagrad", 1e-4), ("Adam", 1e-4), ("OptaxOptimizer", 1e-3)],
)
def test_float16_stays_finite(backend, name, small):
    param = table(fill=0, dtype=torch.float16)
    grad = coo([1, 2], [[small], [0]], param)
    moved = step(
        BUILDERS[name]([param], lr=0.1), param, grad.to_dense() if name == "Adam" else grad
    )
    assert_close(moved[:3, 0], [0, -0.1, 0], 1e-3)


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_bfloat16_is_summed_in_float32(backend, grad_dtype):
    param = table(fill=0, dtype=torch.bfloat16)
    param.grad_dtype = grad_dtype
    assert (
        step(ours.SGD([param], lr=1), param, coo([3] * 2000, 1, param).to(grad_dtype))[3, 0]
        == -2000
    )


@each_optimizer
def test_state_of_a_bfloat16_table_keeps_its_dtype_and_bits(name):
    param, file = table(dtype=torch.bfloat16), io.BytesIO()
    optimizer, fresh = BUILDERS[name]([param], lr=0.1), BUILDERS[name]([param], lr=0.1)
    train(optimizer, param, range(3))
    torch.save(optimizer.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    state = fresh.state_dict()["state"]
    assert_equal(state, optimizer.state_dict()["state"])
    dtypes = {key: v.dtype for key, v in state[0].items() if getattr(v, "ndim", 0)}
    assert dtypes.pop("row_count", torch.int32) == torch.int32
    assert set(dtypes.values()) == {torch.float32}


@pytest.mark.parametrize(
    ("name", "dense"),
    [("SparseAdam", False), ("Adam", True), ("OptaxOptimizer", False), ("OptaxOptimizer", True)],
)
def test_stochastic_rounding_lets_small_steps_add_up(backend, name, dense):
    for stochastic, expected in ((False, -1.0), (True, -1.1)):
        param = table(10, 256, fill=-1, dtype=torch.bfloat16)
        optimizer, grad = (
            BUILDERS[name]([param], lr=1e-3, stochastic_rounding=stochastic),
            coo([3], 1, param),
        )
        moved = step(optimizer, param, *[grad.to_dense() if dense else grad] * 100)
        assert moved[3].float().mean().item() == pytest.approx(expected, abs=0.007)
        assert (moved[4] == -1).all()


def test_a_huge_gradient_leaves_the_weight_finite(backend):
    param = table(fill=0)
    assert (
        step(ours.SparseAdam([param], lr=0.1), param, coo([1], 1e20, param), coo([1], 1, param))
        .isfinite()
        .all()
    )


@on_both_back_ends()
def test_a_rate_of_zero_is_accepted(backend, name):
    param = table()
    assert_equal(train(BUILDERS[name]([param], lr=0.0), param, range(2)), table().detach())


@on_both_back_ends()
@pytest.mark.parametrize("wild", [10, -1, 2**32 + 5])
def test_an_id_outside_the_table_raises_and_nothing_changes(backend, name, wild):
    params = [table(), table(3), table(), table()]
    params[2].data = params[2].data.T.contiguous().T if name != "OptaxOptimizer" else params[2].data
    optimizer = BUILDERS[name]([{"params": params[:2]}, {"params": params[2:]}], lr=0.1)
    for _ in range(2):  # Before it has any state, and after.
        for param in params:
            param.grad = coo([1], 1, param)
        if name != "SparseAdam":
            params[1].grad = torch.ones(3)
        params[3].grad = coo([1, wild], 1, params[3])
        before = copy.deepcopy(([p.data for p in params], optimizer.state_dict()["state"]))
        with pytest.raises(IndexError, match=f"id {wild}.*10 rows"):
            optimizer.step()
        assert_equal(([p.data for p in params], optimizer.state_dict()["state"]), before)
        step(optimizer, params[3], None)


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_refilling_the_ids_does_not_change_which_rows_train(frozen_at_first):
    layer = nn.Embedding.from_pretrained(torch.zeros(10, 4), freeze=frozen_at_first, sparse=True)
    layer, optimizer = copy.deepcopy((layer, ours.SGD(layer.parameters(), lr=0.5)))
    layer.requires_grad_(True)
    ids = torch.tensor([1])
    for _ in range(2):
        (layer(ids) * 2).sum().backward()
        ids += 2
    optimizer.step()
    assert layer.weight[:, 0].tolist() == [0, -1, 0, -1, 0, 0, 0, 0, 0, 0]


def test_a_group_sets_its_own_initial_accumulator():
    param = table(fill=0)
    optimizer = ours.Adagrad([{"params": [param], "initial_accumulator_value": 3.0}], lr=0.1)
    assert_close(step(optimizer, param, coo([1], 1, param))[1], -0.05)


VIEWS = {
    "transposed": lambda: torch.zeros(4, 10).T,
    "sliced": lambda: torch.zeros(20, 9)[::2, 1:5],
    "unaligned": lambda: torch.zeros(41)[1:].view(10, 4),
}


@on_both_back_ends()
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.filterwarnings("ignore:.*OptaxOptimizer copies it")
def test_any_layout_is_stepped_in_its_own_memory(backend, name, view):
    memory, twin, ids = VIEWS[view](), table(fill=0), torch.tensor([1, 1, 7])
    param = nn.Parameter(memory)
    (grad,) = torch.autograd.grad(nn.functional.embedding(ids, param, sparse=True).sum(), param)
    assert 0 in grad._values().stride()
    step(BUILDERS[name]([param], lr=0.1), param, grad, random_gradient(0, param))
    step(BUILDERS[name]([twin], lr=0.1), twin, coo(ids, 1, twin), random_gradient(0, twin))
    assert_close(memory, twin.detach(), 1e-6)


def test_two_views_of_one_tensor_both_take_their_steps(backend):
    memory = torch.zeros(3000, 64)
    params = [nn.Parameter(memory[:2000]), nn.Parameter(memory[1000:])]
    optimizer = ours.SGD(params, lr=1)
    for param in params:
        param.grad = coo(range(2000), 1, param)
    optimizer.step()
    assert memory.sum(1)[::1000].tolist() == [-64, -128, -64]


def test_tensors_cross_both_ways(backend):
    param = table(5, 3, 2)
    for k in (1, 2):
        grad = random_gradient(0, param, k=k)
        rows = ours.to_jax(grad)
        assert jaxsparse.is_sparse(rows)
        np.testing.assert_allclose(rows.to_dense(), grad.to_dense().cpu(), atol=1e-6)
        back = ours.to_torch(rows)
        assert back.is_coalesced()
        torch.testing.assert_close(back, grad.coalesce())
    assert ours.to_torch(ours.to_jax(param)).data_ptr() == param.data_ptr()
    for odd in (param.detach()[::2], torch.ones(1).expand(3), param.detach().bfloat16()):
        assert_equal(ours.to_torch(ours.to_jax(odd)), odd)


def test_crossing_never_narrows_silently():
    wide = torch.tensor([1 + 2**-40], dtype=torch.float64)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        ours.to_jax(wide)
    with pytest.raises(OverflowError, match=str(2**32 + 5)):
        ours.to_jax(torch.tensor([2**32 + 5]))
    with pytest.raises(IndexError, match=str(2**32 + 5)):
        ours.to_jax(coo([2**32 + 5], 1, table()))
    with jax.enable_x64():
        assert_equal(ours.to_torch(ours.to_jax(wide)), wide)

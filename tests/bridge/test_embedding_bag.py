"""Compares EmbeddingBag with torch's."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_close, assert_equal, table
from tests.helpers import EXAMPLES

IDS = torch.tensor([[1, 1, 4], [0, 2, 9]])


def pair(weight, **options):
    return [
        module.EmbeddingBag.from_pretrained(
            weight.detach().clone(), freeze=False, **{"sparse": True, **options}
        )
        for module in (ours, nn)
    ]


def passes(layer, ids, offsets=None, weights=None):
    weights = (
        None if weights is None else weights.to(layer.weight.dtype, copy=True).requires_grad_()
    )
    pooled = layer(ids, offsets, weights)
    # Eighths add up exactly, where thousands of one rounded number would drift in float32.
    slopes = (8 * torch.arange(pooled.numel()).cos()).round() / 8
    (pooled * slopes.view_as(pooled).to(pooled.dtype)).sum().backward()
    results = [pooled.detach(), layer.weight.grad.to_dense()]
    return results if weights is None else [*results, weights.grad]


@pytest.mark.kernels
@pytest.mark.usefixtures("native")
@settings(max_examples=15 * EXAMPLES)
@given(
    width=st.integers(1, 140),
    shape=st.sampled_from([(5, 3), (1, 1), (300, 40)]),
    mode=st.sampled_from(["sum", "mean", "weighted"]),
    layout=st.sampled_from(["2-D", "strided", "offsets", "last offset"]),
    padding_idx=st.sampled_from([None, 0, -1]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    ids_dtype=st.sampled_from([torch.int64, torch.int32]),
    rows=st.sampled_from([1, 7, 5_000]),
)
def test_both_passes_match_torch(width, shape, mode, layout, padding_idx, dtype, ids_dtype, rows):
    torch.manual_seed(width)
    ids, offsets = torch.randint(rows, shape, dtype=ids_dtype), None
    if layout == "strided":
        ids = ids.T
    elif layout != "2-D":
        cuts = torch.randint(ids.numel() + 1, (shape[0] - 1,)).sort().values.tolist()
        ends = [ids.numel()] * (layout == "last offset")
        ids, offsets = ids.flatten(), torch.tensor([0, *cuts, *ends], dtype=ids_dtype)
    weights = torch.randn(ids.shape).to(dtype) if mode == "weighted" else None
    layer, oracle = pair(
        table(rows, width, dtype=dtype),
        mode=mode.replace("weighted", "sum"),
        padding_idx=padding_idx,
        include_last_offset=layout == "last offset",
    )
    actual, expected = (passes(own, ids, offsets, weights) for own in (layer, oracle.double()))
    for found, wanted in zip(actual, expected, strict=True):
        assert found.dtype == dtype
        # Rounding errors grow with what is summed, and a half type's result is rounded once.
        error = 3 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 100 * torch.finfo(dtype).eps
        assert (found - wanted).abs().max() <= error * max(wanted.abs().max(), ids.numel() ** 0.5)
    listed = ids[ids != layer.padding_idx] if padding_idx is not None else ids
    assert layer.weight.grad._indices()[0].tolist() == listed.unique().tolist()


@pytest.mark.parametrize(
    "options",
    [{"mode": "max", "sparse": False}, {"max_norm": 1.0}, {"sparse": False},
     {"scale_grad_by_freq": True, "sparse": False}, {}],
)  # fmt: skip
def test_what_the_kernels_do_not_cover_is_torchs(backend, options):
    layers = pair(table(), **options)
    for actual, expected in zip(*(passes(layer, IDS) for layer in layers), strict=True):
        assert_close(actual, expected)
    assert layers[0].weight.grad.layout == layers[1].weight.grad.layout


def test_odd_tables_and_inputs_are_torchs_too():
    layer, oracle = pair(table())
    nested = torch.nested.nested_tensor([IDS[0], IDS[1, :2]], layout=torch.jagged)
    empty = IDS[0, :0], torch.tensor([0, 0])
    for args in ((nested,), empty):
        assert_equal(layer(*args), oracle(*args))
    assert_close(torch.compile(layer, backend="eager")(IDS), oracle(IDS))
    layer.weight.data = layer.weight.data.T.contiguous().T
    assert_close(layer(IDS), oracle(IDS))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((IDS + 1,), IndexError, "id 10.*10 rows"),
        ((IDS - 1,), IndexError, "id -1.*padding_idx"),
        ((IDS + 2**32,), IndexError, "id 4294967297"),
        ((IDS[0], torch.tensor([1, 2])), ValueError, "start at 0"),
        ((IDS[0], torch.tensor([0, 2, 1])), ValueError, "never decrease"),
        ((IDS[0], torch.tensor([0, 2**32])), ValueError, "the 3 ids"),
        ((IDS[0],), ValueError, "offsets"),
        ((IDS, torch.tensor([0])), ValueError, "offsets has to be None"),
        ((IDS, None, torch.ones(2, 2)), ValueError, "same shape"),
    ],
)
def test_bad_input_raises(native, args, error, message):
    with pytest.raises(error, match=message):
        pair(table(), mode="sum")[0](*args)


def test_the_batch_may_be_refilled_before_backward(native):
    layer, ids, offsets = pair(table(), mode="sum")[0], IDS[0].int(), torch.tensor([0, 2]).int()
    pooled = layer(ids, offsets)
    ids.fill_(2**31 - 1), offsets.fill_(7)
    pooled[0].sum().backward()
    assert layer.weight.grad.to_dense()[:, 0].tolist() == [0, 2, *[0] * 8]


@pytest.mark.kernels
def test_resizing_a_table_before_the_gradient_of_its_weights_is_refused(native):
    layer = pair(table(), mode="sum")[0]
    pooled = layer(IDS, None, torch.ones(2, 3, requires_grad=True))
    layer.weight.data = torch.ones(1, 4)
    with pytest.raises(RuntimeError, match="changed or moved before backward"):
        pooled.sum().backward()


def test_the_gradient_of_the_bags_may_be_sparse(native):
    layer = pair(table(), mode="sum")[0]
    nn.functional.embedding(torch.tensor([0]), layer(IDS), sparse=True).sum().backward()
    assert layer.weight.grad.to_dense()[:, 0].tolist() == [0, 2, 0, 0, 1, 0, 0, 0, 0, 0]


def test_it_is_sparse_by_default_and_is_saved_as_torchs():
    layer, theirs = ours.EmbeddingBag(10, 4, padding_idx=1), nn.EmbeddingBag(10, 4, padding_idx=1)
    theirs.load_state_dict(layer.state_dict())
    assert layer.sparse
    assert ours.EmbeddingBag.from_pretrained(torch.ones(2, 2)).sparse
    assert_close(pickle.loads(pickle.dumps(layer))(IDS), theirs(IDS))


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_it_trains_under_a_scaler_with_clipping_and_either_sides_optimizer(name):
    def train(layer, module):
        layer, scaler = copy.deepcopy(layer), torch.amp.GradScaler("cpu")
        optimizer = getattr(module, name)(layer.parameters(), lr=0.1)
        for i in range(3):
            optimizer.zero_grad()
            scaler.scale((layer(IDS) * layer((IDS + i) % 10)).sum()).backward()
            scaler.unscale_(optimizer)
            ours.clip_grad_norm_(layer.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        return layer.weight.detach()

    layer, oracle = pair(table())
    for module in (ours, torch.optim):
        assert_close(train(layer, module), train(oracle, torch.optim))


def test_a_half_table_may_have_a_float32_gradient(native):
    layer = pair(table(fill=0, dtype=torch.bfloat16), mode="sum")[0]
    layer.weight.grad_dtype = torch.float32
    layer(torch.ones(1_001, 1, dtype=torch.int64)).sum().backward()
    assert layer.weight.grad._values().tolist() == [[1_001] * 4]


def column(*rows, **options):
    table = torch.tensor(rows, dtype=options.pop("dtype", torch.float32))[:, None]
    return ours.EmbeddingBag.from_pretrained(table, freeze=False, **options)


@pytest.mark.parametrize(
    ("options", "pooled", "grad"),
    [
        ({}, 1.5, [0.5, 0.5, 0]),
        ({"max_norm": 99}, 1.5, [0.5, 0.5, 0]),
        ({"mode": "max"}, 2, [0, 1, 0]),
    ],
)
@pytest.mark.parametrize("mode", ["eager", "compile", "export"])
def test_ids_after_the_last_offset_are_in_no_bag(backend, options, pooled, grad, mode):
    layer = column(1, 2, 50, include_last_offset=True, **options)
    args = torch.tensor([0, 1, 2, 2]), torch.tensor([0, 2])
    run = torch.compile(layer, backend="eager") if mode == "compile" else layer
    result = (torch.export.export(layer, args).module() if mode == "export" else run)(*args)
    result.backward()
    assert (result.item(), layer.weight.grad.to_dense().flatten().tolist()) == (pooled, grad)


def test_a_negative_padding_idx_may_be_set_later(backend):
    layer = column(1, 2, 50)
    layer.padding_idx = -2
    assert layer(torch.tensor([[0, 1]])).item() == 1


def test_a_penalty_on_the_gradient_is_differentiated(native):
    layer, q = column(2, 2), torch.tensor([3.0], requires_grad=True)
    y = (layer(torch.tensor([[0, 0]])) @ q).sum()
    (grad,) = torch.autograd.grad(y, layer.weight, create_graph=True)
    assert torch.autograd.grad(y + grad.to_dense().square().sum(), q)[0].item() == 8


@pytest.mark.parametrize("fused", [False, True])
def test_a_rows_sum_may_exceed_float16(native, fused):
    layer = column(1, 1, mode="sum", dtype=torch.float16)
    optimizer = ours.RowWiseAdagrad(layer.parameters(), lr=0.1)
    if fused:
        optimizer.fuse(layer)
    (1024 * layer(torch.zeros(100, 1, dtype=torch.int64)).float()).sum().backward()
    optimizer.step()
    assert_close(layer.weight.detach().flatten(), [0.9, 1], 1e-3)
    assert_close(optimizer.state[layer.weight]["sum"].sqrt(), [102_400, 0], 1e-3)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_weights_of_another_dtype_are_pooled_in_float32(backend, dtypes):
    layer = column(256, 1, 9, mode="sum", padding_idx=2, dtype=dtypes[0])
    weights = torch.ones(1, 3, dtype=dtypes[1], requires_grad=True)
    pooled = layer(torch.tensor([[0, 1, 2]]), None, weights)
    pooled.backward()
    assert (pooled.dtype, pooled.item(), weights.grad.tolist()) == (
        torch.float32,
        257,
        [[256, 1, 0]],
    )
    assert layer.weight.grad.to_dense().flatten().tolist() == [1, 1, 0]


def test_a_bad_id_or_offset_is_also_torchs_runtime_error(backend):
    for args in (IDS + 1,), (IDS[0], torch.tensor([0, 4])):
        with pytest.raises(RuntimeError, match="id 10|offsets must"):
            pair(table())[0](*args)

"""Compares Embedding, its scores, `convert` and `revert` with torch's own layers."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.ao import quantization

import jaxsparse_torch as ours
from tests.bridge.helpers import assert_equal
from tests.bridge.layers import batch, collection, loss_of
from tests.helpers import EXAMPLES

close = torch.testing.assert_close
IDS = torch.tensor([[1, 1, 4], [0, 2, 9]])


def einsum(layer, query, ids):
    return torch.einsum("...d,...kd->...k", query, layer(ids))


@pytest.mark.kernels
@pytest.mark.parametrize("fused", [False, True])
def test_generated_lookups_and_scores_take_torchs_step(native, fused):
    for number in range(6 * EXAMPLES):
        rng = random.Random(number)
        torch.manual_seed(number)
        dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
        rows, width = rng.choice([1, 7, 3_000]), rng.choice([1, 5, 16, 40, 64, 100, 128])
        layer = ours.Embedding(rows, width, rng.choice([None, 0]), dtype=dtype)
        nn.init.normal_(layer.weight, std=width**-0.5)  # The padding row too, which is still read.
        oracle = ours.revert(copy.deepcopy(layer)).double()
        shapes = [
            ((), ()),
            ((9,), (9,)),
            ((300,), (300,)),
            ((2, 3), (2, 3)),
            ((4, 1), (3,)),
            ((5,), ()),
        ]
        first, second = rng.choice(shapes)
        centres = torch.randint(rows, first, dtype=rng.choice([torch.int32, torch.int64]))
        ids = torch.randint(rows, (*second, rng.choice([1, 2, 20])))
        optimizers = [
            module.SGD(x.parameters(), lr=0.5)
            for module, x in ((ours, layer), (torch.optim, oracle))
        ]
        if fused:
            optimizers[0].fuse(layer)
        else:  # torch would add the two lookups' gradients in half precision.
            layer.weight.grad_dtype = torch.promote_types(dtype, torch.float32)
        results = layer.score(layer(centres), ids), einsum(oracle, oracle(centres[None])[0], ids)
        for scores, optimizer in zip(results, optimizers, strict=True):
            loss_of(scores).backward(), optimizer.step()
        error = torch.finfo(dtype).eps * (3 if dtype.itemsize == 2 else 100)
        for actual, expected in results, (layer.weight, oracle.weight):
            assert actual.dtype == dtype
            scale = max(float(expected.detach().abs().max()), ids.numel() ** 0.5)
            close(actual.double(), expected, rtol=0, atol=error * scale, msg=f"case {number}")


@pytest.mark.parametrize(
    "options", [{}, {"sparse": False}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}]
)
def test_scores_are_torchs_with_any_option(backend, options):
    layer = ours.Embedding(10, 4, **options)
    oracle, found = ours.revert(copy.deepcopy(layer)), []
    for own, score in (layer, ours.Embedding.score), (oracle, einsum):
        query = torch.arange(8.0).view(4, 2).T.requires_grad_()
        loss_of(scores := score(own, query, IDS)).backward()
        found.append((scores, query.grad, own.weight.grad.to_dense(), own.weight.grad.layout))
    close(found[0][:3], found[1][:3])
    assert found[0][3] == found[1][3]


def test_scoring_stores_no_row_for_an_id(native):
    layer = ours.Embedding(50, 64)
    query, ids = torch.randn(100, 64, requires_grad=True), torch.randint(50, (100, 40))
    with torch.profiler.profile(profile_memory=True) as profile:
        layer.score(query, ids).square().sum().backward()
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert query.nbytes <= largest < ids.numel() * 64 * 4 / 5


def test_a_fused_query_and_ids_may_be_refilled_after_backward(native):
    layer = ours.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
    optimizer, query, ids = (
        ours.SGD(layer.parameters(), lr=1),
        torch.tensor([[2.0]]),
        torch.tensor([[0, 2]]),
    )
    optimizer.fuse(layer)
    slope = torch.ones(1, 2, 1)
    layer.score(query, ids).sum().backward(), layer(ids).backward(slope)
    query.fill_(9), ids.fill_(1), slope.fill_(9), optimizer.step()
    assert layer.weight.flatten().tolist() == [-3, 0, -3]


@pytest.mark.parametrize("fused", [False, True])
def test_a_penalty_on_the_gradient_of_scores_is_differentiated(native, fused):
    layer = ours.Embedding(10, 4, padding_idx=1)
    oracle, found = ours.revert(copy.deepcopy(layer)), []
    oracle.sparse = False
    if fused:
        ours.SGD(layer.parameters()).fuse(layer)
    for own, score in (layer, ours.Embedding.score), (oracle, einsum):
        shift = torch.ones(2, 4, requires_grad=True)
        value = score(own, own(IDS[:, 2]) * shift, IDS).square().sum()
        (grad,) = torch.autograd.grad(value, own.weight, create_graph=True)
        found.append(torch.autograd.grad(grad.to_dense().square().sum(), shift))
    close(*found)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.ones(2, 4), IDS + 1), IndexError, "id 10.*10 rows"),
        ((torch.ones(2, 4), IDS - 2**32), IndexError, "id -4294967295"),
        ((torch.ones(2, 5), IDS), ValueError, "needs \\[..., 4\\]"),
        ((torch.ones(3, 4), IDS), ValueError, "broadcast"),
        ((IDS, torch.ones(2, 4)), TypeError, "The order is"),
    ],
)
def test_bad_scores_are_named(backend, args, error, message):
    with pytest.raises(error, match=message):
        ours.Embedding(10, 4).score(*args)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_a_layer_can_skip_its_initialization_and_be_traced(name):
    layer = nn.utils.skip_init(getattr(ours, name), 10, 4)
    nn.init.normal_(layer.weight)
    expected = ours.revert(copy.deepcopy(layer))(IDS)
    model = nn.Sequential(layer)
    close(torch.jit.trace(model, IDS)(IDS), expected)
    close(torch.fx.symbolic_trace(model)(IDS), expected)
    assert model[0] is layer
    assert type(layer) is getattr(ours, name) and layer.sparse


@pytest.mark.parametrize("build", ["constructor", "from_pretrained", "convert"])
@pytest.mark.parametrize(
    ("name", "options", "sparse"),
    [
        ("Embedding", {}, True),
        ("Embedding", {"scale_grad_by_freq": True}, False),
        ("EmbeddingBag", {}, True),
        ("EmbeddingBag", {"scale_grad_by_freq": True}, False),
        ("EmbeddingBag", {"mode": "max"}, False),
    ],
)
def test_a_gradient_is_sparse_wherever_torch_allows(build, name, options, sparse):
    layer = {
        "constructor": lambda: getattr(ours, name)(10, 4, **options),
        "from_pretrained": lambda: getattr(ours, name).from_pretrained(
            torch.ones(10, 4), False, **options
        ),
        "convert": lambda: ours.convert(getattr(nn, name)(10, 4, **options)),
    }[build]()
    layer(IDS).sum().backward()
    assert layer.sparse is layer.weight.grad.is_sparse is sparse


@pytest.mark.kernels
@pytest.mark.parametrize("changed", ["query", "table"])
def test_resizing_what_was_scored_before_backward_is_refused(native, changed):
    layer, query = ours.Embedding(10, 4), torch.ones(2, 4, requires_grad=True)
    scores = layer.score(query, IDS)
    (query if changed == "query" else layer.weight).data = torch.ones(1, 4)
    with pytest.raises(RuntimeError, match=f"The {changed} was changed or moved"):
        scores.sum().backward()


def test_a_backward_pass_under_fake_tensors_is_refused_after_a_real_forward_pass(native):
    scores, slope = ours.Embedding(10, 4).score(torch.ones(2, 4), IDS), torch.ones(2, 3)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        pytest.raises(RuntimeError, match="same torch mode"),
    ):
        scores.backward(slope)


def test_a_fused_lookups_gradient_can_be_differentiated(native):
    layer, slope = ours.Embedding(10, 1, padding_idx=4), torch.ones(2, 3, 1, requires_grad=True)
    ours.SGD(layer.parameters()).fuse(layer)
    (grad,) = torch.autograd.grad(layer(IDS), layer.weight, slope, create_graph=True)
    (found,) = torch.autograd.grad(grad.to_dense().square().sum(), slope)
    assert found.flatten().tolist() == [4, 4, 0, 2, 2, 2]


def test_scores_may_be_changed_in_place_and_honour_a_patched_forward(native):
    layer, query = ours.Embedding(10, 4), torch.ones(2, 4)
    scores = layer.score(query, IDS)
    scores /= 2
    scores.sum().backward()
    assert layer.weight.grad.to_dense()[:3, 0].tolist() == [0.5, 1, 0.5]
    layer.forward = lambda ids: torch.ones(*ids.shape, 4)
    assert layer.score(query, IDS).tolist() == [[4] * 3] * 2


def test_a_fused_layer_trains_on_after_revert(native):
    layer = ours.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
    optimizer = ours.SGD(layer.parameters(), lr=1)
    optimizer.fuse(layer)
    layer(torch.tensor([1])).sum().backward()
    ours.revert(layer)(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert layer.weight.flatten().tolist() == [0, -2]


def test_weights_and_offsets_can_be_traced_symbolically():
    layer = ours.EmbeddingBag(10, 4, mode="sum", include_last_offset=True)
    args = IDS.flatten(), torch.tensor([0, 2, 6]), torch.rand(6)
    close(torch.fx.symbolic_trace(layer)(*args), layer(*args))
    close(torch.jit.script(layer)(*args), layer(*args))


class Initialised(nn.Embedding):
    def width(self):
        return self.embedding_dim


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def third_party():
    shared = nn.Embedding(10, 4)
    layers = {
        "shared": shared,
        "again": nn.Sequential(shared),
        "bag": nn.EmbeddingBag(10, 4, sparse=True),
        "max": nn.EmbeddingBag(10, 4, mode="max"),
        "subclass": Initialised(10, 4),
        "own forward": Scaled(10, 4),
    }
    return nn.ModuleDict(layers)


def test_convert_and_revert_keep_parameters_outputs_and_subclasses():
    model = third_party()
    params, before = list(model.parameters()), copy.deepcopy(model)
    assert ours.convert(ours.convert(model)) is model
    for own in model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        converted = {n for n, x in own.items() if isinstance(x, ours.Embedding | ours.EmbeddingBag)}
        assert converted == {"shared", "bag", "max", "subclass"}
        assert own["again"][0] is own["shared"] and own["subclass"].width() == 4
        for name, layer in own.items():
            close(result := layer(IDS), before[name](IDS))
            result.sum().backward()
        assert [p.grad.is_sparse for p in own.parameters()] == [True, True, False, True, False]
    assert ours.revert(model) is model
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert repr(model) == repr(before)
    assert [type(x) for x in model.modules()] == [type(x) for x in before.modules()]
    assert_equal(model.state_dict(), before.state_dict())


def test_convert_and_revert_take_only_a_module_and_leave_a_parametrized_layer():
    layer = nn.Embedding(10, 4)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    assert not isinstance(ours.convert(layer), ours.Embedding) and not layer.sparse
    for swap in ours.convert, ours.revert:
        with pytest.raises(TypeError, match="is a list. Pass an nn.Module"):
            swap([layer])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantizing_in_two_stages_names_revert():
    model = nn.Sequential(ours.EmbeddingBag(10, 8, mode="sum"))
    model.qconfig = quantization.float_qparams_weight_only_qconfig
    with pytest.warns(UserWarning, match="EmbeddingBag unquantized.*revert"):
        quantization.convert(quantization.prepare(model))


def quantized(model):
    config = quantization.float_qparams_weight_only_qconfig
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        return quantization.quantize_dynamic(model, {nn.EmbeddingBag: config})


def test_quantizing_names_revert_and_works_after_it():
    model = ours.convert(
        nn.Sequential(nn.EmbeddingBag(10, 8, mode="sum", include_last_offset=True))
    )
    with pytest.warns(UserWarning, match="EmbeddingBag unquantized.*revert"):
        quantized(model)
    layer = quantized(ours.revert(model))[0]
    args = IDS.flatten(), torch.tensor([0, 3, 6])
    assert layer.weight().is_quantized
    close(layer(*args), model[0](*args), rtol=0, atol=0.05)


def test_a_collection_serves_its_quantized_layers():
    layers = {name: ours.EmbeddingBag(9, 8, mode="sum", include_last_offset=True) for name in "ab"}
    bags = ours.EmbeddingBagCollection(layers)
    served, args = quantized(ours.revert(bags)), batch(bags)
    assert not list(served.parameters())
    close(served(*args), bags(*args), rtol=0, atol=0.05)


def test_a_reverted_collection_keeps_its_numbers():
    bags = ours.convert(collection())
    args = batch(bags)
    assert_equal(bags(*args), ours.revert(bags)(*args))

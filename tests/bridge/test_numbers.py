"""Compares the bridge's optimizers with torch's own."""

import copy
import functools

import numpy as np
import optax
import pytest
import torch
from torch import nn

import jaxsparse
import jaxsparse_torch as ours
from tests.bridge.helpers import (
    BUILDERS,
    assert_close,
    assert_equal,
    coo,
    random_gradient,
    step,
    table,
    train,
)
from tests.optim import reference

pytestmark = pytest.mark.usefixtures("backend", "device")
DROP_INS = [
    ("SparseAdam", {}),
    ("SparseAdam", {"betas": (0.7, 0.9), "eps": 1e-2, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-2, "maximize": True}),
]


def both(name, *shape, dtype=torch.float32, **options):
    tables = table(*shape, dtype=dtype), table(*shape, dtype=dtype)
    modules = ours, torch.optim
    return [
        (getattr(m, name)([t], lr=0.01, **options), t) for m, t in zip(modules, tables, strict=True)
    ]


@pytest.mark.parametrize(("name", "options"), DROP_INS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
def test_a_hundred_steps_match_torch(name, options, dtype, tolerance):
    pairs = both(name, 30, 19, dtype=dtype, **options)
    assert_close(*(train(*pair, range(100)) for pair in pairs), tolerance)
    saved, expected = (optimizer.state_dict() for optimizer, _ in pairs)
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(
        saved["state"], expected["state"], rtol=5 * tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
def test_a_run_may_switch_optimizers_midway(name, first, dtype, tolerance):
    pairs, unbroken = both(name, dtype=dtype), both(name, dtype=dtype)[1]
    (before, start), (after, end) = pairs[first], pairs[1 - first]
    end.data.copy_(train(before, start, range(10)))
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    assert_close(train(after, end, range(10, 20)), train(*unbroken, range(20)), tolerance)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
@pytest.mark.parametrize(
    ("shape", "k"), [((9,), 1), ((4, 3, 5), 1), ((4, 3, 5), 2), ((4, 3, 5), 3)]
)
def test_any_number_of_sparse_dimensions(name, shape, k):
    assert_close(*(train(*pair, range(5), k=k) for pair in both(name, *shape)))


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_an_empty_gradient_advances_the_count_and_none_does_not(name):
    pairs = both(name)
    for optimizer, param in pairs:
        step(optimizer, param, None, coo([], 0, param), None, coo([1], 1, param))
        assert optimizer.state[param]["step"] == 2
    assert_close(*(param.detach() for _, param in pairs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"weight_decay": 0.1, "maximize": True}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}),
        ("Adam", {"fused": True}),
        ("AdamW", {"weight_decay": 0.5, "foreach": True}),
        ("Adagrad", {"weight_decay": 0.1, "lr_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
    ],
)
@pytest.mark.parametrize("sparse_first", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_gradient_on_every_row_gives_the_dense_step(name, options, sparse_first, dtype):
    (optimizer, param), (oracle, expected) = both(name, dtype=dtype, **options)
    # torch fuses no complex step. Sparse steps are never fused, so only the dense ones are refused.
    refused = dtype.is_complex and options.get("fused")
    if refused:
        oracle.param_groups[0]["fused"] = False
    for seed in range(6):
        grad = coo([*range(10), 3], 0.01, param) + random_gradient(seed, param) * (
            1j if dtype.is_complex else 1
        )
        given = grad if (seed % 3 < 2) == sparse_first else grad.to_dense()
        if refused and not given.is_sparse:
            with pytest.raises(RuntimeError, match="complex64.*fused=True"):
                step(optimizer, param, given)
            continue
        assert_close(step(optimizer, param, given), step(oracle, expected, grad.to_dense()))
        assert_equal(param.grad.to_dense(), grad.to_dense())
    if refused:
        oracle.param_groups[0]["fused"] = True
    assert optimizer.state[param].keys() == oracle.state[expected].keys()
    assert optimizer.state_dict()["param_groups"] == oracle.state_dict()["param_groups"]


@pytest.mark.parametrize("name", BUILDERS)
def test_untouched_rows_keep_every_bit(name):
    param = table()
    optimizer = BUILDERS[name]([param], lr=0.1)
    before = step(optimizer, param, coo([1, 2], 1, param)).clone()
    after = step(optimizer, param, coo([2, 2], 1, param))
    assert (after != before).any(1).nonzero().flatten().tolist() == [2]


@pytest.mark.parametrize(
    ("shape", "k"), [((9,), 1), ((9, 5), 1), ((4, 3, 5), 1), ((9, 5), 2), ((9, 5), 0)]
)
def test_row_wise_adagrad_matches_the_reference(shape, k):
    param = table(*shape)
    optimizer = ours.RowWiseAdagrad(
        [param], 0.1, initial_accumulator_value=0.2, weight_decay=0.3, maximize=True
    )
    rule, state = reference.rowwise_adagrad(0.1, 0.2)
    for seed in range(4):
        grad, w = (
            random_gradient(seed, param, 5, k or 1),
            param.detach().cpu().numpy().astype(float),
        )
        g = grad.to_dense().cpu().numpy()
        touched = (g != 0).any(-1, keepdims=True) | (k == 0) if g.ndim > 1 else g != 0
        expected, state = rule(w, np.where(touched, 0.3 * w - g, 0), state, seed)
        assert_close(step(optimizer, param, grad if k else grad.to_dense()), expected)
    assert optimizer.state[param]["sum"].shape == (shape[:-1] or shape)


def test_row_wise_adagrad_resumes_from_the_state_of_torchrec():
    param, sums = table(), torch.arange(10.0).view(-1, 1)
    group = {"lr": 0.3, "lr_decay": 0.5, "eps": 1e-10, "weight_decay": 0.0, "maximize": False}
    saved = {
        "state": {0: {"step": torch.tensor(4.0), "sum": sums.clone()}},
        "param_groups": [group | {"initial_accumulator_value": 0.0, "params": [0]}],
    }
    optimizer = ours.RowWiseAdagrad([param])
    optimizer.load_state_dict(saved)
    assert saved["state"][0]["sum"].shape == (10, 1)
    assert_equal(optimizer.state[param]["sum"], sums[:, 0])
    expected = param.detach().clone()
    expected[5] -= 0.3 / (1 + 4 * 0.5) * 2 / (5 + 2**2) ** 0.5
    assert_close(step(optimizer, param, coo([5], 2, param)), expected)


RULES = {
    "PartialRowWiseAdam": (
        {"betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.3},
        reference.partial_rowwise_adam(0.1, b1=0.7, b2=0.9, eps=1e-2, weight_decay=0.3),
    ),
    "RowWiseRMSprop": (
        {"alpha": 0.9, "eps": 1e-2, "weight_decay": 0.3},
        reference.rowwise_rmsprop(0.1, 0.9, 1e-2, 0.3),
    ),
    "Ftrl": (
        {"l1": 0.6, "l2": 0.2, "beta": 0.4, "initial_accumulator_value": 0.3},
        reference.ftrl(0.1, l1=0.6, l2=0.2, beta=0.4, initial=0.3),
    ),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("shape", "k", "dtype", "tolerance"),
    [
        ((9,), 1, torch.float32, 1e-5),
        ((9, 5), 0, torch.float32, 1e-5),
        ((9, 5), 1, torch.float32, 1e-5),
        ((9, 5), 2, torch.float32, 1e-5),
        ((9, 5), 1, torch.float64, 1e-12),
        ((9, 5), 1, torch.bfloat16, 2**-8),
        ((9, 5), 1, torch.float16, 2**-11),
    ],
)
def test_rules_that_torch_lacks_match_the_reference(name, shape, k, dtype, tolerance):
    """Compares each step from the stored weights, so half precision may err by one rounding."""
    param, (options, (rule, state)) = table(*shape, dtype=dtype), RULES[name]
    optimizer = getattr(ours, name)([param], 0.1, maximize=True, **options)
    for count in range(1, 5):
        grad = random_gradient(count, param, 5, k or 1)
        w, g = (x.cpu().numpy() for x in (param.detach().double(), grad.double().to_dense()))
        touched = (g != 0) | (k == 0)
        if g.ndim > 1 and "RowWise" in name:
            touched = touched.any(-1, keepdims=True)
        new, new_state = rule(w, -g, state, count)
        state = [np.where(touched, *pair) for pair in zip(new_state, state, strict=True)]
        expected = np.where(touched, new, w)
        actual = step(optimizer, param, grad if k else grad.to_dense()).double()
        assert_close(actual, expected, tolerance)
        np.testing.assert_array_equal(actual.cpu() == 0, expected == 0)
    assert name != "Ftrl" or len(shape) == 1 or (expected == 0).any()


@pytest.mark.parametrize("bag", [False, True])
def test_embedding_layers_with_padding_and_weights(bag):
    def run(module):
        torch.manual_seed(0)
        layer = (functools.partial(nn.EmbeddingBag, mode="sum") if bag else nn.Embedding)(
            9, 3, padding_idx=0, sparse=True
        )
        optimizer = module.SparseAdam(layer.parameters(), lr=0.1)
        for dtype in (torch.int64, torch.int32) * 3:
            ids, weights = torch.randint(9, (4, 5), dtype=dtype), torch.rand(4, 5)
            optimizer.zero_grad()
            (layer(ids, per_sample_weights=weights) if bag else layer(ids)).sin().sum().backward()
            optimizer.step()
        return layer.weight.detach()

    actual = run(ours)
    assert_close(actual, run(torch.optim))
    assert not actual[0].any()


def test_optax_optimizer_gives_tables_and_layers_their_own_rules():
    def build(lr):
        rules = {"table": jaxsparse.rowwise_adagrad(lr), "rest": optax.adam(lr)}
        return optax.partition(
            rules, lambda p: {n: "table" if n == "0.weight" else "rest" for n in p}
        )

    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)).double()
    twin = copy.deepcopy(model)
    optimizers = [
        ours.OptaxOptimizer(model.named_parameters(), build, lr=0.1),
        ours.RowWiseAdagrad(twin[0].parameters(), lr=0.1),
        torch.optim.Adam(twin[1].parameters(), lr=0.1),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.7) for o in optimizers]
    for i in range(5):
        for own in (model, twin):
            own.zero_grad()
            own(torch.tensor([i, 1, 1])).square().sum().backward()
        for stepper in optimizers + schedulers:
            stepper.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-10)


def test_optax_optimizer_runs_a_chain_once_for_each_group():
    tables, tx = (
        [table(fill=0) for _ in range(4)],
        jaxsparse.chain(optax.clip_by_global_norm(1), jaxsparse.sgd(1)),
    )
    optimizer = ours.OptaxOptimizer([{"params": tables[:3]}, {"params": tables[3:]}], tx)
    for own in (tables[0], tables[1], tables[3]):
        own.grad = coo([1], 1, own)
    optimizer.step()
    assert_close(torch.stack(tables).detach()[:, 1, 0], [-(8**-0.5), -(8**-0.5), 0, -0.5])


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, "inf", "-inf"])
def test_clipping_matches_torch_on_dense_equivalents(norm_type):
    params, twins = [table(), table(3), table()], [table(), table(3)]
    params[0].grad, params[1].grad = random_gradient(0, params[0], 7), torch.full((3,), 2.0)
    for param, twin in zip(params, twins, strict=False):
        twin.grad = param.grad.to_dense().clone()
    total = ours.get_total_norm([p.grad for p in params[:2]], norm_type)
    assert_close(ours.clip_grad_norm_(params, 0.5, norm_type), total)
    assert_close(total, nn.utils.clip_grad_norm_(twins, 0.5, norm_type))
    ours.clip_grad_value_(params, 0.1)
    nn.utils.clip_grad_value_(twins, 0.1)
    for param, twin in zip(params, twins, strict=False):
        assert_close(param.grad.to_dense(), twin.grad)
    assert params[0].grad.is_sparse


def test_clipping_scales_shared_values_once_and_reports_nan():
    layers, ids = [nn.Embedding(5, 1, sparse=True) for _ in range(2)], torch.tensor([1, 2])
    ((layers[0](ids) + layers[1](ids)) * 3).sum().backward()
    params = [layer.weight for layer in layers]
    assert_close(ours.clip_grad_norm_(params, 3), 6)
    assert_close(ours.get_total_norm(p.grad for p in params), 3)
    params[0].grad = coo([1], float("nan"), params[0])
    with pytest.raises(RuntimeError, match="non-finite"):
        ours.clip_grad_norm_(params, 3, error_if_nonfinite=True)

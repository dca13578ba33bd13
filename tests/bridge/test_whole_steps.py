"""Checks that a step, or a load, happens whole or not at all."""

import concurrent.futures
import copy
import itertools
import os
import signal
import sys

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
    embedding,
    look_up_and_step,
    snapshot,
    step,
    table,
    train,
)

each_optimizer = pytest.mark.parametrize("name", BUILDERS)


@pytest.fixture
def ctrl_c():
    """Restores Python's handler, since a test run in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(action, line):
    """Presses Ctrl-C at the bridge's line of that number. Returns False if `action` has fewer."""
    lines, folder = itertools.count(), os.path.dirname(ours.__file__)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(folder) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(lines) <= line, "the Ctrl-C was swallowed"
    return False


def same(first, second):
    try:
        assert_equal(first, second)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "step") for name in ("SparseAdam", "AdamW", "ExactAdamW", "OptaxOptimizer")),
     ("ExactAdamW", "catch_up")],
)  # fmt: skip
def test_ctrl_c_leaves_all_of_it_or_none(name, method, ctrl_c):
    params = [table(), table(3)]
    optimizer = BUILDERS[name](params, lr=0.1)
    params[1].grad = coo([1], 1, params[1]) if name == "SparseAdam" else torch.ones(3)
    step(optimizer, params[0], coo([0], 1, params[0]), coo([1], 1, params[0]))
    start, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    getattr(optimizer, method)()
    whole, outcomes = snapshot(optimizer), set()
    for line in itertools.count(0, 3):
        optimizer.load_state_dict(copy.deepcopy(saved))
        for param, values in zip(params, start[0], strict=True):
            param.data.copy_(values)
        if not interrupt(getattr(optimizer, method), line):
            break
        now = snapshot(optimizer)
        outcomes.add("whole" if same(now, whole) else "none" if same(now, start) else line)
        assert torch.is_grad_enabled()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert outcomes == {"whole", "none"}


def test_the_programs_own_handler_sees_a_finished_step(ctrl_c):
    param, seen = table(fill=0), []
    optimizer, param.grad = ours.SGD([param], lr=1), coo([1], 1, param)
    signal.signal(signal.SIGINT, lambda *_: seen.append(param[1, 0].item()))
    with pytest.raises(AssertionError, match="swallowed"):
        interrupt(optimizer.step, 40)
    assert seen == [-1]


def test_another_thread_can_step(ctrl_c):
    param = table(fill=0)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(step, ours.SGD([param], lr=1), param, coo([1], 1, param)).result()
    assert_close(param.detach()[1], -1)


def made_for_inference():
    with torch.inference_mode():
        return torch.ones(3)


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "SGD", "ExactAdamW"])
@pytest.mark.parametrize(
    ("later", "options", "message"),
    [
        (lambda: torch.ones(3, dtype=torch.complex64), {"fused": True}, "complex64.*fused=True"),
        (lambda: torch.ones(1).expand(3), {}, "expanded"),
        (made_for_inference, {}, "inference_mode"),
    ],
)
def test_a_dense_parameter_that_torch_cannot_step_changes_nothing(name, later, options, message):
    params = [table(), table(3), later()]
    optimizer = BUILDERS[name](params, lr=0.1, **options)
    params[0].grad, params[1].grad = coo([1], 1, params[0]), torch.ones(3)
    params[2].grad = torch.ones(3, dtype=params[2].dtype)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_equal(snapshot(optimizer), before)


def test_an_update_of_the_wrong_shape_changes_nothing():
    def update(grads, state, params):
        return [grads[0], grads[1][None]], state

    params = [table(), table(3)]
    tx = optax.GradientTransformation(lambda _: (), update)
    optimizer, params[0].grad = ours.OptaxOptimizer(params, tx), torch.ones(10, 4)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"update of shape \(1, 3\)"):
        step(optimizer, params[1], torch.ones(3))
    assert_equal(snapshot(optimizer), before)


@each_optimizer
def test_a_parameter_listed_twice_is_stepped_once(name):
    param, twin = table(), table()
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = BUILDERS[name]([param, param], lr=0.1)
    expected = train(BUILDERS[name]([twin], lr=0.1), twin, range(2))
    assert_equal(train(optimizer, param, range(2)), expected)


def trained(build):
    layer = embedding()
    optimizer = build(layer.parameters(), lr=0.1)
    look_up_and_step(layer, optimizer, 1)
    return optimizer


def assert_refused(optimizer, saved, message):
    before, rate = snapshot(optimizer), optimizer.param_groups[0]["lr"]
    saved["param_groups"][0]["lr"] = 7.0
    with pytest.raises(ValueError, match=f"cannot load.*{message}"):
        optimizer.load_state_dict(saved)
    assert_equal(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (torch.optim.Adagrad, "SparseAdam", "exp_avg"),
        (torch.optim.SparseAdam, "Adagrad", "'sum'"),
        (torch.optim.SparseAdam, "SGD", "dampening"),
        (torch.optim.SparseAdam, "OptaxOptimizer", r"optax\[0\]\.mu"),
        (torch.optim.Adagrad, "RowWiseAdagrad", r"shape \(5, 2\)"),
        (ours.RowWiseAdagrad, "Adagrad", r"shape \(5,\)"),
        (torch.optim.SparseAdam, "PartialRowWiseAdam", r"shape \(5, 2\)"),
        (ours.PartialRowWiseAdam, "Adam", r"shape \(5,\)"),
        (torch.optim.Adagrad, "Ftrl", "linear"),
        (ours.Ftrl, "Adagrad", "'sum'"),
        (ours.ExactAdamW, "AdamW", "catch_up"),
        (BUILDERS["OptaxOptimizer"], "Adam", "exp_avg"),
        (BUILDERS["SGD"], "Adam", "exp_avg"),
    ],
)
def test_another_optimizers_state_is_refused(source, name, message):
    assert_refused(trained(BUILDERS[name]), trained(source).state_dict(), message)


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "SGD"])
def test_state_that_lacks_any_key_is_refused(name):
    optimizer = trained(BUILDERS[name])
    keys = list(optimizer.state_dict()["state"][0])
    if name == "OptaxOptimizer":
        keys.remove("step")  # Only the random bits depend on it.
    assert len(keys) > 1
    for key in keys:
        saved = copy.deepcopy(optimizer.state_dict())
        del saved["state"][0][key]
        assert_refused(optimizer, saved, f"lacks ..{key.replace('[', '.').replace(']', '.')}")


def test_state_is_refused_by_a_transformation_that_keeps_none():
    saved = trained(BUILDERS["OptaxOptimizer"]).state_dict()
    optimizer = ours.OptaxOptimizer([table(5, 2)], lambda lr: jaxsparse.sgd(lr), lr=0.1)
    assert_refused(optimizer, saved, "keeps no state")


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {"amsgrad": True}), ("AdamW", {}), ("ExactAdamW", {}), ("Adagrad", {}),
     ("SGD", {}), ("SGD", {"momentum": 0.9})],
)  # fmt: skip
@pytest.mark.parametrize("steps", [0, 2])
def test_what_torch_saved_loads_though_some_parameters_have_no_state(name, options, steps):
    params, twins = [table(), table(3)], [table(), table(3)]
    oracle = getattr(torch.optim, name.removeprefix("Exact"))(twins, lr=0.1, **options)
    params[0].data.copy_(step(oracle, twins[0], *[torch.ones(10, 4)] * steps))
    optimizer = getattr(ours, name)(params)
    optimizer.load_state_dict(copy.deepcopy(oracle.state_dict()))
    grad = coo(range(10), 0.5, params[0])
    assert_close(step(optimizer, params[0], grad), step(oracle, twins[0], grad.to_dense()))


def test_a_users_hook_may_mend_state_before_it_is_checked():
    optimizer, saved = trained(ours.Adam), trained(ours.Adam).state_dict()
    moment = saved["state"][0].pop("exp_avg") * 2
    optimizer.register_load_state_dict_pre_hook(lambda _, s: s["state"][0].update(exp_avg=moment))
    optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"][0]["exp_avg"], moment)


def test_an_optax_optimizer_saved_before_its_lazy_layer_ran_loads():
    build, layer = BUILDERS["OptaxOptimizer"], nn.Linear(4, 10)
    saved = build(nn.LazyLinear(10).parameters(), lr=0.1).state_dict()
    optimizer, before = build(layer.parameters(), lr=0.5), layer.weight.detach().clone()
    optimizer.load_state_dict(saved)
    assert_close(step(optimizer, layer.weight, torch.ones(10, 4)), before - 0.1)

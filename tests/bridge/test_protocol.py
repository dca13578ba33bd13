"""Checks what users of torch.optim rely on."""

import copy
import doctest
import inspect
import pickle

import jax
import optax
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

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

each_optimizer = pytest.mark.parametrize("name", BUILDERS)


@pytest.mark.parametrize("name", ours.__all__)
def test_every_public_name_has_an_example_that_runs(name):
    names = {"torch": torch, "optax": optax, "jaxsparse": jaxsparse, "jaxsparse_torch": ours}
    runner = doctest.DocTestRunner()
    runner.run(
        doctest.DocTestParser().get_doctest(getattr(ours, name).__doc__, names, name, None, 0)
    )
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize(
    "name",
    [
        "SparseAdam",
        "Adagrad",
        "Adam",
        "AdamW",
        "SGD",
        "clip_grad_norm_",
        "clip_grad_value_",
        "clip_grads_with_norm_",
        "get_total_norm",
    ],
)
def test_signatures_are_those_of_torch(name):
    def arguments(f):
        listed = inspect.signature(f).parameters.values()
        return [
            (p.name, p.kind, p.default)
            for p in listed
            if p.name not in ("stochastic_rounding", "per_row_count")
        ]

    theirs = getattr(torch.optim, name, None) or getattr(nn.utils, name)
    assert arguments(getattr(ours, name)) == arguments(theirs)


@each_optimizer
def test_groups_closures_hooks_and_schedulers(name):
    first, second, twin, events = table(), table(), table(), []
    optimizer = BUILDERS[name]([first], lr=torch.tensor(0.5))
    optimizer.add_param_group({"params": [second], "lr": 0.2})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    optimizer.register_step_post_hook(lambda *_: events.append("post"))
    oracle = BUILDERS[name]([twin], lr=1.0)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        for ids in ([1, 2], [2]):  # Accumulated.
            nn.functional.embedding(torch.tensor(ids), second, sparse=True).sum().backward()
        return 7

    for rate in (0.2, 0.1):
        assert optimizer.step(closure) == 7
        scheduler.step()
        oracle.param_groups[0]["lr"] = rate
        step(oracle, twin, coo([1, 2, 2], 1, twin))
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert events == ["pre", "post"] * 2
    assert_close(second.detach(), twin.detach())
    assert_equal(first, table())


@each_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(name, clone):
    param = table()
    optimizer = BUILDERS[name]([param], lr=0.1)
    train(optimizer, param, range(2))
    param.grad = None
    twin = clone((optimizer, param))
    assert_equal(train(optimizer, param, range(2, 5)), train(*twin, range(2, 5)))


@each_optimizer
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_resuming_through_distributed_checkpoint(name, tmp_path):
    def start():
        model = nn.Sequential(nn.Embedding(10, 4, sparse=True, dtype=torch.bfloat16))
        return model, BUILDERS[name](model.parameters(), lr=0.1, stochastic_rounding=True)

    def snapshot(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    (model, optimizer), (resumed, fresh) = start(), start()
    train(optimizer, model[0].weight, range(3))
    dcp.save(snapshot(model, optimizer), checkpoint_id=tmp_path)
    loaded = snapshot(resumed, fresh)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        resumed, fresh, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    assert_equal(
        train(fresh, resumed[0].weight, range(3, 6)), train(optimizer, model[0].weight, range(3, 6))
    )


@each_optimizer
def test_a_gradient_scaler_unscales_and_skips(name):
    param, twin, ids = table(), table(), torch.tensor([1, 1, 4])
    optimizer, scaler = BUILDERS[name]([param], lr=0.1), torch.amp.GradScaler("cpu")
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = (nn.functional.embedding(ids, param, sparse=True) @ torch.eye(4)).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(param.detach(), step(BUILDERS[name]([twin], lr=0.1), twin, coo(ids, 1, twin)))


@each_optimizer
def test_a_step_invalidates_graphs_that_saved_the_table(name):
    param = table()
    loss = param.square().sum()
    train(BUILDERS[name]([param], lr=0.1), param, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_and_parameters_may_be_edited_or_replaced_between_steps():
    def run(module):
        param = table()
        optimizer = module.SparseAdam([param], lr=0.1)
        train(optimizer, param, range(2))
        state = optimizer.state[param]
        state["exp_avg"][3], state["exp_avg_sq"], state["step"] = 0, torch.ones(10, 4), 40
        param.data = param.data * 2
        train(optimizer, param, range(2))
        del optimizer.state[param]
        return train(optimizer, param, range(2))

    assert_close(run(ours), run(torch.optim))


@pytest.mark.parametrize(
    "register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
)
def test_hooks_on_all_optimizers_run(register):
    optimizer, seen = ours.SGD([table()]), []
    with register(lambda own, *_: seen.append(own)):
        optimizer.step()
    assert seen == [optimizer]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_a_step():
    optimizer = ours.SGD([table()])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]


def test_sgd_without_momentum_keeps_no_state():
    param = table()
    optimizer = ours.SGD([param])
    step(optimizer, param, coo([1], 1, param), torch.ones(10, 4))
    assert optimizer.state_dict()["state"] == {}


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "SparseAdam"])
def test_a_lazy_layer_trains_once_it_has_run(name):
    lazy, twin, x = nn.LazyLinear(2), nn.Linear(3, 2), torch.ones(1, 3)
    optimizer = BUILDERS[name](lazy.parameters(), lr=0.1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    lazy(x)
    twin.load_state_dict(lazy.state_dict())
    for layer, own in ((lazy, optimizer), (twin, BUILDERS[name](twin.parameters(), lr=0.1))):
        before = layer.weight.detach().clone()
        for _ in range(2):
            layer(x).sum().backward()
            own.step()
        assert (layer.weight < before).all()
    assert_equal(lazy.state_dict(), twin.state_dict())


def test_sparse_adam_takes_a_table_that_is_made_later():
    param = nn.UninitializedParameter()
    optimizer = ours.SparseAdam([param], lr=0.1)
    param.materialize((10, 4))
    param.data.zero_()
    assert_close(step(optimizer, param, coo([1], 1, param))[:2, 0], [0, -0.1])


def test_state_of_the_wrong_size_is_refused():
    param = table()
    optimizer = ours.Adagrad([param])
    optimizer.state[param]["sum"] = torch.zeros(5, 4)
    with pytest.raises(ValueError, match=r"'sum' of shape \(10, 4\).*resize"):
        train(optimizer, param, [0])


def test_a_sparse_momentum_buffer_from_torch_loads():
    param = table(fill=0)
    theirs, optimizer = (m.SGD([param], lr=1.0, momentum=0.5) for m in (torch.optim, ours))
    step(theirs, param, coo([1, 1], 1, param))
    optimizer.load_state_dict(theirs.state_dict())
    assert_close(step(optimizer, param, coo([1], 1, param))[1], -4)


def test_a_compiled_training_step_falls_back_for_the_optimizer():
    param, twin = table(), table()
    optimizer = ours.Adam([param], lr=0.1)
    param.grad = random_gradient(0, param)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_equal(param.detach(), train(ours.Adam([twin], lr=0.1), twin, [0]))


def test_clipping_runs_inside_a_compiled_function():
    param = table(5, 2)
    param.grad = coo([1, 1], 1, param)

    @torch.compile(backend="eager")
    def clip():
        norm = ours.clip_grad_norm_([param], 1.0)
        ours.clip_grad_value_([param], 0.5)
        return norm, ours.get_total_norm([param.grad])

    assert_close(torch.stack(clip()), [8**0.5, 0.5**0.5])


def test_tensors_cross_inside_a_compiled_function():
    cross = torch.compile(lambda x: ours.to_torch(ours.to_jax(x + 1)) * 2, backend="eager")
    assert cross(torch.ones(2)).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: ours.Adam(p, lr=-1), "lr: -1"),
        (lambda p: ours.Adam([{"params": p, "betas": (0.9, 1.0)}]), r"betas\[1\]: 1.0"),
        (lambda p: ours.Adam(p, lr=torch.ones(2)), "one element"),
        (lambda p: ours.Adagrad(p, differentiable=True), "differentiable"),
        (lambda p: ours.AdamW(p, capturable=True), "capturable"),
        (lambda p: ours.SGD(p, nesterov=True), "momentum"),
        (lambda p: ours.RowWiseRMSprop(p, alpha=1.0), "alpha: 1.0"),
        (lambda p: ours.RowWiseRMSprop([{"params": p, "momentum": 0.9}]), "momentum=0.9"),
        (lambda p: ours.PartialRowWiseAdam(p, betas=(1.0, 0.9)), r"betas\[0\]: 1.0"),
        (lambda p: ours.PartialRowWiseAdam([{"params": p, "amsgrad": True}]), "amsgrad"),
        (lambda p: ours.PartialRowWiseAdam([{"params": p, "per_row_count": True}]), "per_row"),
        (lambda p: ours.Ftrl(p, l1=-1), "l1: -1"),
        (lambda p: ours.Ftrl(p, l2=-1), "l2: -1"),
        (lambda p: ours.Ftrl(p, beta=-1), "beta: -1"),
        (lambda p: ours.Ftrl([{"params": p, "weight_decay": 0.1}]), "Set l2"),
        (lambda p: ours.ExactAdamW(p, betas=(0.9, 0.8)), "b1² < b2"),
        (lambda p: ours.ExactAdamW(p, amsgrad=True), "amsgrad"),
        (lambda p: ours.OptaxOptimizer(p, jaxsparse.adam(0.1), lr=0.2), "would ignore lr"),
        (
            lambda p: ours.OptaxOptimizer([{"params": p, "lr": 0.2}], jaxsparse.adam(0.1)),
            "would ignore",
        ),
        (lambda p: ours.OptaxOptimizer(p, jaxsparse.exact_adamw(0.1)), "ExactAdamW"),
    ],
)
def test_bad_options_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build([table()])


def test_a_transformation_that_fails_on_the_second_group_changes_nothing():
    params = [table(), table()]
    optimizer = ours.OptaxOptimizer([{"params": [p]} for p in params], optax.adam(0.1))
    params[0].grad, before = torch.ones(10, 4), optimizer.state_dict()["state"]
    with pytest.raises((TypeError, ValueError), match="jaxsparse.lift"):
        train(optimizer, params[1], [0])
    assert_equal((params, optimizer.state_dict()["state"]), ([table(), table()], before))


def test_a_cuda_tensor_without_a_gpu_back_end_says_what_to_install():
    if jax.default_backend() == "gpu":
        pytest.skip("JAX has a GPU here")
    with (
        torch._subclasses.FakeTensorMode(),
        pytest.raises(RuntimeError, match=r"pip install .jax\[cuda"),
    ):
        ours.to_jax(torch.empty(3, device="cuda"))


@pytest.mark.parametrize(
    ("name", "backend"),
    [("SparseAdam", "native"), ("SparseAdam", "xla"), ("OptaxOptimizer", "native")],
    indirect=["backend"],
)
def test_two_hundred_sizes_compile_few_programs_and_hold_no_memory(name, backend):
    compiled = []

    def listen(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    param = table(50_000, 4)
    optimizer, address = BUILDERS[name]([param], lr=0.1), param.data_ptr()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for i in range(200):
            train(optimizer, param, [i], nnz=1 + 35 * i)
            if i == 10:
                arrays = len(jax.live_arrays())
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled or name == "SparseAdam"  # On the kernels it compiles nothing.
    assert sum(compiled) <= 24
    assert len(jax.live_arrays()) <= arrays
    assert param.data_ptr() == address

"""Compares the optimizers' moving average with a dense one in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import jaxsparse_torch as ours
from tests.bridge import layers
from tests.bridge.helpers import assert_close, assert_equal, coo, snapshot, step, table
from tests.bridge.tracking import DenseAverage, Run, assert_same, each_run, through_a_file


def followed(run, *seeds, dense=None):
    """Trains `run`, and returns the dense average that has followed it."""
    dense = dense or DenseAverage(run.model.parameters())
    for seed in seeds:
        run.train(seed)
        dense.update()
    return dense


@each_run
def test_the_average_is_the_dense_one(backend, name):
    run = Run(name).tracking()
    dense = followed(run, 0, 5, 9)
    dense.check(run.optimizer)
    followed(run, 0, 20, 5, 5, 30, dense=dense).check(run.optimizer)


def test_tracking_leaves_the_weights_as_they_would_be():
    run = Run().tracking().train(0, 5)
    run.average(), run.optimizer.take_changes()
    assert_equal(run.train(0, 9).weights(), Run().train(0, 5, 0, 9).weights())


@pytest.mark.parametrize(
    ("backend", "decay"), [("native", 0.999), ("xla", 0.9999)], indirect=["backend"]
)
def test_the_average_holds_over_two_thousand_steps_with_long_gaps(backend, decay):
    param = table(6, 4)
    optimizer, dense = ours.SparseAdam([param], lr=0.05), DenseAverage([param], decay)
    optimizer.track_average(decay)
    rare = {3: coo([1, 2, 2], 1, param), 1200: coo([1, 3], 1, param), 1999: coo([2], 1, param)}
    usual = coo([0], 1, param), coo([0], -1, param)
    period = 1 if backend == "native" else 20  # A step through XLA takes milliseconds.
    for count in range(2000):
        grad = None if count % period else usual[count // 300 % 2]
        step(optimizer, param, rare.get(count, grad))
        dense.update()
    with optimizer.averaged():
        assert (param - dense.values[0]).abs().max() < 1e-4
    assert (param - dense.values[0])[:4].abs().min() > 1e-3


@pytest.mark.parametrize("decay", [0, 0.5])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((), torch.float32),
        ((5,), torch.float64),
        ((5, 2, 3), torch.float32),
        ((5, 2), torch.cfloat),
    ],
)
def test_any_parameter_may_have_any_kind_of_gradient(shape, dtype, decay):
    param = nn.Parameter(torch.ones(shape, dtype=dtype))
    optimizer, dense = ours.SGD([param], lr=0.5), DenseAverage([param], decay)
    optimizer.track_average(decay)
    grads = [torch.ones_like(param), None]
    if shape:
        grads += [coo([1, 1], 1, param), coo([[3]] + [[1]] * (len(shape) - 1), 1, param)]
        grads += [coo([[]], 1, param)]
    for grad in grads * 2:
        step(optimizer, param, grad)
        dense.update()
    dense.check(optimizer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_average_of_half_precision_is_kept_in_float32(dtype):
    param = table(2, 4, fill=1, dtype=dtype)
    optimizer = ours.SGD([param], lr=1.0)
    optimizer.track_average(0.9999)  # One step would not move an average in half precision.
    step(optimizer, param, coo([0], -1, param), *[coo([0], 0, param)] * 199)
    with optimizer.averaged():
        assert_equal(param.detach()[:, 0], torch.tensor([2 - 0.9999**200, 1], dtype=dtype))


def test_a_table_in_another_memory_order_or_dtype_is_followed():
    param = nn.Parameter(table(4, 10).detach().T)
    optimizer, dense = ours.SGD([param], lr=0.5), DenseAverage([param])
    optimizer.track_average(0.75)
    for row, dtype in zip([1, 2, 1], [torch.float32, torch.float32, torch.float64], strict=True):
        param.grad, param.data = None, param.data.to(dtype)
        step(optimizer, param, coo([row], 1, param))
        dense.update()
    dense.check(optimizer)


def test_a_fused_collection_is_averaged_and_stays_fused(native):
    (bags, optimizer), (others, untracked) = layers.fused(), layers.fused()
    optimizer.track_average(0.75)
    dense = DenseAverage(bags.parameters())
    for seed in range(4):
        for model, stepper in (bags, optimizer), (others, untracked):
            stepper.zero_grad()
            layers.backward(model, seed)
            layers.backward(model, seed + 9)
            stepper.step()
        assert_equal(snapshot(optimizer), snapshot(untracked))
        assert all(param.grad.factored.parts for param in bags.parameters())
        dense.update()
        dense.check(optimizer)


@pytest.mark.parametrize("name", ["Adam", "torch's SparseAdam"])
def test_the_weights_return_after_an_exception_and_nothing_may_use_the_average(name):
    run = Run(name, torch.bfloat16).tracking().train(0, 5)
    optimizer, before, first = run.optimizer, run.everything(), run.optimizer.take_changes()
    refused = [
        optimizer.step,
        optimizer.take_changes,
        lambda: optimizer.apply_changes(first),
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
        lambda: optimizer.reset_rows(run.model[1].weight, [0]),
        lambda: copy.deepcopy(optimizer),
    ]
    with pytest.raises(ZeroDivisionError), torch.inference_mode(), optimizer.averaged():
        assert_equal(run.average(), before[1])  # A block may be nested.
        for call in refused:
            with pytest.raises(RuntimeError, match=r"refused inside optimizer.averaged\(\)"):
                call()
        assert_equal(run.weights(), before[1])
        run.table.zero_()
        raise ZeroDivisionError
    assert not torch.equal(before[0][0], before[1][0])
    assert_equal(run.everything(), before)
    assert_same(run.train(9), Run(name, torch.bfloat16).tracking().train(0, 5, 9))


@pytest.mark.parametrize("write_first", [False, True])
def test_reset_and_added_rows_start_at_their_weights(write_first):
    run = Run("SparseAdam").tracking()
    dense = followed(run, 0, 5)
    calls = [lambda: run.optimizer.reset_rows(run.table, [5]), lambda: run.table.data[5].fill_(7)]
    for call in calls[:: -1 if write_first else 1]:
        call()
    run.grow(2)
    dense.values[0] = torch.cat([dense.values[0], torch.ones(2, 4)])
    dense.values[0][5] = 7
    followed(run, 9, 5, 40, 9, dense=dense).check(run.optimizer)


def test_a_table_that_shrinks_starts_again_with_a_warning():
    param = table()
    optimizer = ours.SGD([param], lr=1.0)
    optimizer.track_average(0.75)
    step(optimizer, param, coo([0], 1, param))
    param.data = param.data[:3]
    with pytest.warns(UserWarning, match=r"\(10, 4\) now has shape \(3, 4\)"):
        DenseAverage([param]).check(optimizer)


@pytest.mark.parametrize("name", ["Adam", "SparseAdam"])
def test_closures_schedulers_new_groups_and_skipped_steps(name):
    run, extra = Run(name).tracking(), table(3, fill=1)
    optimizer, scaler = run.optimizer, torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    dense = DenseAverage([*run.model.parameters(), extra])
    for row in 0, 5:
        optimizer.step(lambda row=row: run.backward(row))
        scheduler.step()
        dense.update()
    optimizer.add_param_group({"params": [extra]})
    for overflows in False, True, False:
        optimizer.zero_grad()
        scaler.scale(run.model(torch.tensor([9])).sum() + extra.sum()).backward()
        if overflows:
            extra.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            dense.update()
    dense.check(optimizer)


@pytest.mark.parametrize("bad", [-1, 40])
def test_a_step_that_raises_is_not_counted(bad):
    run = Run().tracking()
    dense = followed(run, 0, 5)
    run.table.grad = coo([0, bad], 1, run.table)
    with pytest.raises(IndexError, match=f"has id {bad}"):
        run.optimizer.step()
    followed(run, 9, dense=dense).check(run.optimizer)


@pytest.mark.parametrize("name", ["Adam", "torch's SparseAdam", "OptaxOptimizer"])
@pytest.mark.parametrize("track_first", [False, True])
def test_a_state_dict_resumes_the_average_to_the_bit(name, track_first):
    run, resumed = Run(name).tracking().train(0, 5, 9), Run(name, seed=1)
    if track_first:
        resumed.tracking(0.5)  # As with any option, the saved decay wins.
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    resumed.model.load_state_dict(run.model.state_dict())
    if name != "OptaxOptimizer":  # Each instance compiles a step of its own.
        run.train(5, 20), resumed.tracking().train(5, 20)
    assert_same(resumed, run)


@pytest.mark.parametrize("name", ["Adam", "torch's SparseAdam"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_trackers_of_its_own(name, clone):
    run = Run(name).tracking()
    first = run.optimizer.take_changes()
    other, restored = clone(run.train(0, 5)), Run(name, seed=1)
    assert_same(other.train(9, 0), run.train(9, 0))
    for changes in first, other.optimizer.take_changes():
        restored.optimizer.apply_changes(changes)
    assert_same(restored, run)


@pytest.mark.parametrize("name", ["Adam", "torch's SparseAdam"])
def test_a_state_without_an_average_starts_it_again_with_a_warning(name):
    run, source = Run(name).tracking().train(0), Run(name, seed=1).train(5)
    with pytest.warns(UserWarning, match="state_dict has no average"):
        run.optimizer.load_state_dict(source.optimizer.state_dict())
    run.model.load_state_dict(source.model.state_dict())
    followed(run, 0, 9).check(run.optimizer)


def test_a_refused_state_dict_leaves_every_members_average():
    run = Run("SparseAdam").tracking().train(0, 5)
    saved, before = Run("SparseAdam").tracking().train(9).optimizer.state_dict(), run.everything()
    saved["extras"][1]["moving_average"]["params"][0]["steps"] = torch.zeros(7)
    with pytest.raises(ValueError, match="saved average of parameter 0"):
        run.optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="group that doesn't match the size"):
        run.optimizer.optimizers[0].load_state_dict(run.optimizer.optimizers[1].state_dict())
    assert_equal(run.everything(), before)


def test_torchs_optimizer_and_exact_adamw_load_a_state_that_has_an_average():
    run = Run("AdamW").tracking().train(0)
    for build in torch.optim.AdamW, ours.ExactAdamW:
        other = build(run.model.parameters())
        other.load_state_dict(run.optimizer.state_dict())
        assert other.state_dict().keys() == {"state", "param_groups"}
        assert_close(other.state[run.table]["exp_avg"], run.optimizer.state[run.table]["exp_avg"])


def test_a_foreign_member_may_move_a_parameter_that_has_no_gradient():
    run = Run("a subclass").tracking()
    dense = followed(run, 0)
    for _ in range(2):
        run.optimizer.zero_grad()
        run.optimizer.step()
        dense.update()
    dense.check(run.optimizer)


def test_torchs_member_cannot_step_behind_the_trackers_back():
    run = Run("SparseAdam").tracking().train(0)
    with pytest.raises(RuntimeError, match=r"This Adam .* Call step\(\) on the CombinedOptimizer"):
        run.optimizer.optimizers[1].step()


@pytest.mark.parametrize(
    "call",
    [
        lambda own: own.track_average(0.9),
        lambda own: own.track_changes(),
        lambda own: own.take_changes(),
        lambda own: own.apply_changes({}),
        lambda own: own.averaged().__enter__(),
    ],
)
def test_exact_adamw_is_refused_by_name(call):
    exact, other = ours.ExactAdamW([table()]), ours.SGD([table()])
    for optimizer in exact, ours.CombinedOptimizer([other, exact]):
        with pytest.raises(ValueError, match="with ExactAdamW, under which every row moves"):
            call(optimizer)
    assert other.state_dict().keys() == {"state", "param_groups"}


def test_mistakes_are_refused():
    optimizer = ours.SGD([table()])
    with pytest.raises(RuntimeError, match="Call optimizer.track_average first"):
        optimizer.averaged().__enter__()
    for decay in -0.1, 1, float("nan"):
        with pytest.raises(ValueError, match="must be at least 0 and below 1"):
            optimizer.track_average(decay)
    with pytest.raises(TypeError, match="decay is a function"):
        optimizer.track_average(lambda count: 0.9)
    optimizer.track_average(0.9)
    with pytest.raises(ValueError, match="already keeps an average with decay 0.9, but got 0.5"):
        optimizer.track_average(0.5)
    with pytest.raises(TypeError, match="track_average needs plain.*sparse_coo"):
        ours.SGD([nn.Parameter(torch.eye(3).to_sparse())]).track_average(0.9)

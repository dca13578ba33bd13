"""Compares a CombinedOptimizer with the same optimizers stepped one by one, or with torch's own."""

import collections
import copy
import io
import pickle
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import jaxsparse_torch as ours
from tests.bridge.helpers import BUILDERS, assert_close, assert_equal, coo, snapshot, table


def start(tables=ours.RowWiseAdagrad, rest=torch.optim.Adam, dtype=torch.float32, sparse=True):
    """Returns a model, and optimizers for its table and for its linear layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 2)).to(dtype)
    return model, [tables(model[0].parameters(), lr=0.5), rest(model[1].parameters(), lr=0.1)]


def combined(*builders, **options):
    model, members = start(*builders, **options)
    return model, ours.CombinedOptimizer(members)


def loss_of(model, seed=0):
    return model(torch.tensor([seed % 9, 1, 1])).sin().sum()


def train(model, steppers, seeds):
    """Steps each optimizer and scheduler of `steppers` for each seed, and returns the weights."""
    for seed in seeds:
        model.zero_grad()
        loss_of(model, seed).backward()
        for stepper in steppers:
            stepper.step()
    return model.state_dict()


def trained(*builders, **options):
    model, optimizer = combined(*builders, **options)
    train(model, [optimizer], range(2))
    return model, optimizer


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_has_the_members_groups(optimizer):
    groups = [group for member in optimizer.optimizers for group in member.param_groups]
    assert list(map(id, optimizer.param_groups)) == list(map(id, groups))


SCHEDULERS = {
    "exponential": lambda own, _: lr_scheduler.ExponentialLR(own, 0.5),
    "one cycle": lambda own, peaks: lr_scheduler.OneCycleLR(
        own, peaks, total_steps=8, cycle_momentum="betas" in own.defaults
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("tables", [ours.RowWiseAdagrad, ours.PartialRowWiseAdam])
def test_a_scheduler_drives_every_member_also_after_a_load(tables, schedule):
    (model, optimizer), (twin, members) = combined(tables), start(tables)
    steppers = [optimizer, schedule(optimizer, [0.5, 0.1])]
    if tables is ours.RowWiseAdagrad:  # Momentum is cycled only if every member has it.
        del members[1].defaults["betas"]
    separate = [*members, *map(schedule, members, (0.5, 0.1))]
    for seeds in range(3), range(3, 6):
        assert_equal(train(model, steppers, seeds), train(twin, separate, seeds))
        optimizer.load_state_dict(optimizer.state_dict())
        assert_has_the_members_groups(optimizer)


def test_cycling_momentum_that_a_member_lacks_is_refused_by_the_scheduler():
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(combined()[1], 0.1, total_steps=8)


def test_the_state_dict_is_that_of_one_torch_optimizer_with_the_same_groups():
    model, optimizer = trained(torch.optim.Adam, sparse=False)
    twin, _ = start(sparse=False)
    groups = [{"params": twin[0].parameters(), "lr": 0.5}, {"params": twin[1].parameters()}]
    oracle = torch.optim.Adam(groups, lr=0.1)
    assert_equal(model.state_dict(), train(twin, [oracle], range(2)))
    saved, expected = optimizer.state_dict(), oracle.state_dict()
    assert saved.keys() == expected.keys()
    assert saved["param_groups"] == expected["param_groups"]
    assert_equal(saved["state"], expected["state"])


@pytest.mark.parametrize("name", ["RowWiseAdagrad", "Ftrl", "ExactAdamW", "OptaxOptimizer"])
@pytest.mark.filterwarnings("ignore:.*ExactAdamW")
def test_a_half_precision_run_resumes_to_the_bit(name):
    model, optimizer = trained(BUILDERS[name], ours.Adam, dtype=torch.bfloat16)
    resumed, fresh = combined(BUILDERS[name], ours.Adam, dtype=torch.bfloat16)
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal(snapshot(fresh), snapshot(optimizer))
    assert_equal(train(resumed, [fresh], [1, 1]), train(model, [optimizer], [1, 1]))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_members_resume_through_distributed_checkpoint(tmp_path):
    def both(model, optimizer):
        return dict(zip(("m", "o"), get_state_dict(model, optimizer.optimizers), strict=True))

    (model, optimizer), (resumed, fresh) = trained(), combined()
    dcp.save(both(model, optimizer), checkpoint_id=tmp_path)
    dcp.load(loaded := both(resumed, fresh), checkpoint_id=tmp_path)
    set_state_dict(resumed, fresh, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    assert_equal(train(resumed, [fresh], range(2, 4)), train(model, [optimizer], range(2, 4)))


def test_what_a_member_saves_beside_its_parameters_state_comes_back():
    (_, optimizer), (_, fresh), seen = trained(), combined(), []
    optimizer.optimizers[1].state["calls"] = 2
    optimizer.optimizers[1].register_state_dict_post_hook(lambda _, saved: saved | {"epoch": 3})
    fresh.optimizers[1].register_load_state_dict_pre_hook(lambda _, s: seen.append(s["epoch"]))
    saved = through_a_file(optimizer.state_dict())
    fresh.load_state_dict(saved)
    assert (fresh.optimizers[1].state["calls"], seen) == (2, [3])
    assert "calls" not in fresh.optimizers[0].state
    with pytest.raises(ValueError, match="saved from 1 optimizers, not 2"):
        fresh.load_state_dict(saved | {"extras": saved["extras"][1:]})


@pytest.mark.parametrize(
    ("builders", "source", "message"),
    [
        ((), lambda: {"state": {}}, r"lacks \['param_groups'\]"),
        ((), lambda: start()[1][0].state_dict(), r"\[1\] parameters, where \[1, 2\]"),
        ((), (ours.Adagrad, torch.optim.Adam), r"RowWiseAdagrad cannot load(?s:.*)optimizers\[0\]"),
        ((), (ours.RowWiseAdagrad, torch.optim.Adagrad), r"\[1\] \(Adam\) lacks \['betas'\]"),
        ((ours.Ftrl, ours.Adam), (ours.Ftrl, ours.Adagrad), "Adam cannot load"),
        ((ours.ExactAdamW, ours.Adam), (ours.AdamW, ours.Adagrad), "Adam cannot load"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ExactAdamW")
def test_a_bad_state_leaves_every_member_unchanged(builders, source, message):
    model, optimizer = trained(*builders)
    train(model, [optimizer], [5])
    saved = source() if callable(source) else trained(*source)[1].state_dict()
    before, groups = snapshot(optimizer), optimizer.param_groups
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(snapshot(optimizer), before)
    assert list(map(id, optimizer.param_groups)) == list(map(id, groups))


def test_state_reads_and_writes_the_state_of_the_members():
    model, optimizer = combined()
    (tables, rest), (weight, matrix, bias) = optimizer.optimizers, model.parameters()
    state, given = optimizer.state, {}
    assert state[weight] is tables.state[weight]
    assert (matrix in state, state.get(matrix), state.pop(matrix, 7)) == (False, None, 7)
    assert len(state) == 1
    assert state[matrix] is rest.state.get(matrix)
    assert state.setdefault(bias, given) is given is rest.state.get(bias)
    with pytest.raises(KeyError, match="not one of the optimizer's parameters"):
        state[table()]
    optimizer.load_state_dict(trained()[1].state_dict())
    assert [own["step"] for own in state.values()] == [2, 2, 2]
    state[weight] = given
    del state[matrix]
    assert tables.state[weight] is given
    assert state.pop(bias)["step"] == 2
    assert not rest.state
    optimizer.state = collections.defaultdict(dict, {bias: given})
    assert not tables.state
    assert rest.state[bias] is given
    assert_equal(train(model, [optimizer], range(2)), train(*start(), range(2)))


def test_a_closure_runs_once_between_the_hooks():
    (model, optimizer), events = combined(), []
    for own, name in zip((optimizer, *optimizer.optimizers), ("all", "0", "1"), strict=True):
        own.register_step_pre_hook(lambda *_, name=name: events.append(f"before {name}"))
        own.register_step_post_hook(lambda *_, name=name: events.append(f"after {name}"))

    def closure():
        events.append("closure")
        loss_of(model).backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    members = ["before 0", "after 0", "before 1", "after 1"]
    assert events == ["before all", "closure", *members, "after all"]
    assert_equal(model.state_dict(), train(*start(), [0]))


def test_the_hooks_of_saving_and_loading_run():
    (_, optimizer), events = combined(), []
    optimizer.register_state_dict_pre_hook(lambda _: events.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(
        lambda own: events.append(own.param_groups[1]["lr"])
    )
    saved = optimizer.state_dict()
    saved["wrapped"]["param_groups"][1]["lr"] = 7.0
    optimizer.load_state_dict(saved)
    assert events == ["saving", 7.0]


def test_zero_grad_reaches_every_member():
    model, optimizer = trained()
    optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.to_dense().any() for param in model.parameters())
    optimizer.zero_grad()
    assert [param.grad for param in model.parameters()] == [None] * 3


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_unscales_for_all_members_and_skips_them_together(fused):
    builders = ours.SGD, lambda params, lr: torch.optim.SGD(params, lr, fused=fused)
    (model, optimizer), scaler = combined(*builders), torch.amp.GradScaler("cpu")
    for overflows in True, False:
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if overflows:
            model[1].bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.state_dict(), train(*start(*builders), [0]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(clone):
    model, optimizer = trained()
    lr_scheduler.ExponentialLR(optimizer, 0.5)  # It replaces `step`, which the copy must not share.
    twin, other = clone((model, optimizer))
    assert_has_the_members_groups(other)
    assert_equal(train(twin, [other], range(2, 4)), train(model, [optimizer], range(2, 4)))


def test_a_compiled_step_gives_the_same_weights():
    model, optimizer = combined()
    loss_of(model).backward()
    torch.compile(lambda: (optimizer.step(), optimizer.zero_grad()), backend="eager")()
    assert_equal(model.state_dict(), train(*start(), [0]))
    assert model[0].weight.grad is None


def test_an_id_outside_its_table_stops_torchs_members_too():
    model, members = start()
    optimizer = ours.CombinedOptimizer(members[::-1])
    loss_of(model).backward()
    model[0].weight.grad, before = coo([9], 1, model[0].weight), snapshot(optimizer)
    with pytest.raises(IndexError, match="id 9"):
        optimizer.step()
    assert_equal(snapshot(optimizer), before)


def test_ctrl_c_between_two_members_waits_for_both():
    model, optimizer = combined()
    optimizer.optimizers[0].register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(model, [optimizer], [0])
    finally:
        signal.signal(signal.SIGINT, before)
    assert_equal(model.state_dict(), train(*start(), [0]))


def test_a_new_group_joins_the_last_member_or_the_chosen_one():
    (_, optimizer), dense, sparse = combined(), table(3, fill=0), table(fill=0)
    optimizer.add_param_group({"params": iter([dense]), "lr": 0.2})
    optimizer.add_param_group({"params": sparse}, member=0)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5, 0.1, 0.2]
    dense.grad, sparse.grad = torch.ones(3), coo([1], 1, sparse)
    optimizer.step()
    assert_close(dense.detach(), -0.2)
    assert_close(sparse.detach()[:2, 0], [0, -0.5])


def test_assigned_groups_go_to_the_members_that_have_their_parameters():
    model, optimizer = combined()
    groups = [group | {"lr": 7.0} for group in optimizer.param_groups]
    optimizer.param_groups = [*groups, groups[1] | {"params": [table()], "lr": 8.0}]
    rates = [[group["lr"] for group in own.param_groups] for own in optimizer.optimizers]
    assert rates == [[7.0], [7.0, 8.0]]
    with pytest.raises(ValueError, match=r"optimizers \[0, 1\].*Split"):
        optimizer.param_groups = [{"params": list(model.parameters())}]
    assert len(optimizer.param_groups) == 3


def test_a_parameter_in_two_members_is_refused():
    model, optimizer = combined()
    message = r"\[0\] \(RowWiseAdagrad\) and optimizers\[1\] \(Adam\) would both step"
    with pytest.raises(ValueError, match=message):
        ours.CombinedOptimizer([optimizer.optimizers[0], torch.optim.Adam(model.parameters())])
    for params in model[0].weight, model[0].parameters(), model[0].named_parameters():
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": params})
    assert len(optimizer.param_groups) == 2
    optimizer.optimizers[1].add_param_group({"params": model[0].weight})
    with pytest.raises(ValueError, match=message):
        optimizer.step()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (list, "is empty"),
        (lambda: ours.SGD([table()]), "one SGD. Pass a list"),
        (lambda: [table()], r"optimizers\[0\] is a Parameter"),
        (lambda: [combined()[1]], "List its members"),
        (lambda: [torch.optim.LBFGS([table()])], "calls the closure many times"),
        (lambda: [ours.SGD([table()])] * 2, "would both step"),
    ],
)
def test_bad_members_are_refused(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours.CombinedOptimizer(members())


def test_reset_rows_reaches_the_member_that_has_the_table():
    model, optimizer = trained()
    expected = snapshot(optimizer)
    assert expected[1][0]["sum"][1] > 0
    expected[1][0]["sum"][1] = 0
    optimizer.reset_rows(model[0].weight, [1])
    with pytest.raises(TypeError, match=r"\(Adam\), which has no reset_rows"):
        optimizer.reset_rows(model[1].weight, [1])
    with pytest.raises(ValueError, match="not one of the optimizer's"):
        optimizer.reset_rows(table(), [1])
    assert_equal(snapshot(optimizer), expected)

import copy
import warnings

import optax
import pytest
import torch

import jaxsparse
import jaxsparse_torch as ours
from jaxsparse._optim.exact_adamw.skipped_steps import PERIOD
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

ALL = BUILDERS | {
    "amsgrad": lambda params, lr: ours.Adam(params, lr, amsgrad=True),
    "per_row_count": lambda params, lr: ours.Adam(params, lr, per_row_count=True),
    "started Adagrad": lambda params, lr: ours.Adagrad(params, lr, initial_accumulator_value=0.5),
    "started Ftrl": lambda params, lr: ours.Ftrl(params, lr, initial_accumulator_value=0.5),
    "lifted": lambda params, lr: ours.OptaxOptimizer(params, jaxsparse.lift(optax.yogi(lr))),
}


def weights(optimizer, param):
    if isinstance(optimizer, ours.ExactAdamW):
        optimizer.catch_up()
    return param.detach()


def lengthen(param, count):
    longer = torch.cat([param.detach(), param.new_ones(count, *param.shape[1:])])
    torch.utils.swap_tensors(param, torch.nn.Parameter(longer))


@pytest.mark.parametrize("name", ALL)
def test_reset_and_added_rows_go_on_like_rows_that_were_never_touched(name):
    found, expected = table(), table(12, 4)
    used, unused = ALL[name]([found], lr=0.1), ALL[name]([expected], lr=0.1)
    for value in 1.0, -3.0, 2.0:
        step(used, found, coo([3, 5], value, found))
        step(unused, expected, coo([5], value, expected))
    weights(unused, expected)[[3, 10, 11]] = 1
    found.data[3] = 1
    used.reset_rows(found, torch.tensor([[3], [3]]))
    lengthen(found, 2)
    used.reset_rows(found, range(10, 12))
    for ids in [5], [3, 5, 11]:
        step(used, found, coo(ids, -1.0, found))
        step(unused, expected, coo(ids, -1.0, expected))
    assert_close(weights(used, found), weights(unused, expected))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.complex64, (6, 2)), (torch.bfloat16, (6,)), (torch.float64, (6, 2, 2))],
)
def test_only_the_given_rows_of_the_given_table_are_reset(dtype, shape):
    params = [table(*shape, dtype=dtype) for _ in range(2)]
    optimizer = ours.Adagrad(params, initial_accumulator_value=0.5)
    fresh = optimizer.state[params[0]]["sum"].clone()
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    expected = snapshot(optimizer)
    expected[1][1]["sum"][[0, 4]] = fresh[[0, 4]]
    optimizer.reset_rows(params[1], [4, 0])
    assert_equal(snapshot(optimizer), expected)


def test_optax_finds_the_table_by_its_group_and_name():
    params = {name: table() for name in "abc"}
    groups = [{"params": [(name, params[name]) for name in names]} for names in ("a", "cb")]
    optimizer = BUILDERS["OptaxOptimizer"](groups, lr=0.1)
    for param in params.values():
        param.grad = coo([3, 5], 1.0, param)
    optimizer.step()
    expected = snapshot(optimizer)
    for moment in "mu", "nu":
        expected[1][1][f"optax[0].{moment}['b']"][3] = 0
    optimizer.reset_rows(params["b"], [3])
    assert_equal(snapshot(optimizer), expected)


def test_exact_adamw_charges_a_new_row_for_no_earlier_step_and_does_not_warn():
    layer = embedding()
    optimizer = ours.ExactAdamW(layer.parameters(), lr=0.1, weight_decay=0.1)
    optimizer.attach(layer)
    with warnings.catch_warnings(action="error"):
        look_up_and_step(layer, optimizer, *[3] * 5, *[1] * 20)
        layer.weight.data[3] = 2
        optimizer.reset_rows(layer.weight, [3])
        lengthen(layer.weight, 2)
        optimizer.reset_rows(layer.weight, [5, 6])
        look_up_and_step(layer, optimizer, 1)
        optimizer.catch_up()
    assert_close(layer.weight[[0, 3, 6], 0].detach(), [0.99**26, 2 * 0.99, 0.99])


def test_growing_leaves_no_record_of_exact_adamw_older_than_its_next_turn_allows():
    param = table(PERIOD, 1)
    optimizer = ours.ExactAdamW([param], lr=0.1)
    train(optimizer, param, range(3))
    lengthen(param, 1)
    optimizer.reset_rows(param, [])
    assert_equal(optimizer.state[param]["owed"][:, -1], torch.full([PERIOD + 1], 3.0))


@pytest.mark.parametrize("name", ["Adam", "SGD", "ExactAdamW"])
def test_before_the_first_step_there_is_nothing_to_reset(name):
    optimizer = BUILDERS[name]([param := table()], lr=0.1)
    optimizer.reset_rows(param, [1])
    assert not optimizer.state


@pytest.mark.parametrize("name", ["Adam", "ExactAdamW", "OptaxOptimizer"])
def test_a_bad_call_names_its_fault_and_changes_nothing(name):
    param, scalar = table(), torch.nn.Parameter(torch.ones(()))
    optimizer = BUILDERS[name]([param, scalar], lr=0.1)
    train(optimizer, param, [0])
    before = snapshot(optimizer)
    for error, message, target, ids in [
        (IndexError, r"has -1.*ids\[ids >= 0\]", param, [1, -1]),
        (IndexError, "has 10, but the table has 10 rows", param, [1, 10]),
        (TypeError, "must be integers", param, [1.0]),
        (TypeError, "For a mask", param, torch.ones(10, dtype=torch.bool)),
        (TypeError, "tuple of tensors", param, (torch.tensor([1]), torch.tensor([2]))),
        (TypeError, "a scalar", scalar, [0]),
        (ValueError, "not one of the optimizer's", copy.deepcopy(param), [1]),
    ]:
        with pytest.raises(error, match=message):
            optimizer.reset_rows(target, ids)
    torch.utils.swap_tensors(param, table(8, 4))
    with pytest.raises(ValueError, match=r"shape \(8, 4\)"):
        optimizer.reset_rows(param, [1])
    assert_equal(snapshot(optimizer)[1], before[1])

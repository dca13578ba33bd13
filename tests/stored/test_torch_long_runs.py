"""Pins what the trackers of torch's optimizers save. A change here needs a migration, and a test of it.

The saved values are written out, for a table of ones under Adagrad with a rate of 1 and an average
with a decay of 0.5. Its first step moves row 2, and its second moves row 0.
"""

import zlib

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jaxsparse_torch as ours  # noqa: E402
from tests.bridge.helpers import assert_equal, coo, step, table  # noqa: E402


def column(*numbers):
    return torch.tensor(numbers, dtype=torch.float32)[:, None]


def steps(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


# An option that a saved group lacks takes the optimizer's default.
GROUPS = [{"lr": 1.0, "eps": 0.0, "initial_accumulator_value": 0, "params": [0]}]

FIRST = zlib.crc32(np.float32([1, 1, 1]).tobytes())
SECOND = zlib.crc32(np.int64([0, 2]).tobytes() + np.float32([0, 0]).tobytes(), FIRST)
BASE = {
    "number": 0,
    "follows": 0,
    "fingerprint": FIRST,
    "params": [
        {
            "shape": [3, 1],
            "rows": None,
            "weights": column(1, 1, 1),
            "average": None,
            "state": {"step": torch.tensor(0.0), "sum": column(0, 0, 0)},
            "row_state": {},
        }
    ],
    "average": {"decay": 0.5, "count": 0},
    "other_state": {},
}
AFTER_TWO_STEPS = {
    "number": 1,
    "follows": FIRST,
    "fingerprint": SECOND,
    "params": [
        {
            "shape": [3, 1],
            "rows": torch.tensor([0, 2]),
            "weights": column(0, 0),
            "average": {"values": column(1, 1), "steps": steps(1, 0)},
            "state": {"step": torch.tensor(2.0)},
            "row_state": {"sum": {"table": 0, "values": column(4, 4), "fill": None}},
        }
    ],
    "average": {"decay": 0.5, "count": 2},
    "other_state": {},
}
MOVING_AVERAGE = {
    "decay": 0.5,
    "count": 2,
    "params": {0: {"values": column(1, 0, 1), "steps": steps(1, -1, 0)}},
}


def start(fill):
    param = table(3, 1, fill=fill)
    return param, ours.Adagrad([param], lr=1.0, eps=0.0)


def test_what_is_saved_keeps_its_layout():
    param, optimizer = start(1)
    optimizer.track_average(0.5)
    optimizer.track_changes()
    sets = [optimizer.take_changes()]
    step(optimizer, param, coo([2], 2, param), coo([0], 2, param))
    sets.append(optimizer.take_changes())
    for changes, expected in zip(sets, [BASE, AFTER_TWO_STEPS], strict=True):
        (taken,) = changes.pop("optimizers")
        assert (changes, taken.pop("optimizer")) == ({}, "Adagrad")
        assert taken.pop("param_groups") == optimizer.state_dict()["param_groups"]
        assert_equal(taken, expected)
    assert optimizer.state_dict().keys() == {"state", "param_groups", "moving_average"}
    assert_equal(optimizer.state_dict()["moving_average"], MOVING_AVERAGE)


@pytest.mark.parametrize("from_changes", [False, True])
def test_what_was_saved_keeps_its_meaning(from_changes):
    param, optimizer = start(9)
    if from_changes:
        for taken in BASE, AFTER_TWO_STEPS:
            named = taken | {"optimizer": "Adagrad", "param_groups": GROUPS}
            optimizer.apply_changes({"optimizers": [named]})
    else:
        param.data = column(0, 1, 0)
        state = {0: {"step": torch.tensor(2.0), "sum": column(4, 0, 4)}}
        saved = {"state": state, "param_groups": GROUPS, "moving_average": MOVING_AVERAGE}
        optimizer.load_state_dict(saved)
    assert_equal(step(optimizer, param, coo([1], 2, param)), column(0, 0, 0))
    assert_equal(optimizer.state[param]["sum"], column(4, 4, 4))
    with optimizer.averaged():
        torch.testing.assert_close(param.detach(), column(0.25, 0.5, 0.125))

"""Defines the runs on which the trackers are tested, and the dense average that is their oracle."""

import copy
import io

import torch
from torch import nn

import jaxsparse
import jaxsparse_torch as ours
from tests.bridge.helpers import BUILDERS, assert_close, assert_equal
from tests.helpers import each_name

ROWS = 40
SLOTS = {"0.weight": 64, "1.weight": None, "1.bias": None}


def combined(tables, rest=torch.optim.Adam):
    return lambda model: ours.CombinedOptimizer(
        [tables(model[0].parameters(), lr=0.1), rest(model[1].parameters(), lr=0.1)]
    )


def whole(build, **options):
    return lambda model: build(model.parameters(), lr=0.1, **options)


def fused(model):
    optimizer = combined(ours.RowWiseAdagrad)(ours.convert(model))
    optimizer.fuse(model)
    return optimizer


class Shrinking(torch.optim.SparseAdam):
    """Moves every row, although its base class does not."""

    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data.mul_(0.9)
        self.state["calls"] = self.state.get("calls", 0) + 1


# These change only the touched rows of the table.
LAZY = {
    **{
        name: whole(build)
        for name, build in BUILDERS.items()
        if name not in ("SparseAdam", "ExactAdamW", "OptaxOptimizer")
    },
    "SparseAdam": combined(ours.SparseAdam),
    "per_row_count": whole(ours.Adam, per_row_count=True),
    "rounded": whole(ours.Adagrad, initial_accumulator_value=0.5, stochastic_rounding=True),
    "fused": fused,
    "torch's SparseAdam": combined(torch.optim.SparseAdam, ours.Adam),
    "torch's Adagrad": combined(torch.optim.Adagrad),
    "torch's SGD": combined(torch.optim.SGD),
    # The state is stored with the first parameter, but the table is the last, and the first by name.
    "OptaxOptimizer": lambda model: ours.OptaxOptimizer(
        [*model.named_parameters()][::-1], jaxsparse.MultiSteps(jaxsparse.adam(0.1), 2, slots=SLOTS)
    ),
}
RUNS = LAZY | {
    "torch's momentum": combined(lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9)),
    "a subclass": combined(Shrinking),
}

# Without the kernels, a step writes its rows through other code, and `fuse` leaves a COO gradient.
each_run = each_name(RUNS, on_xla=["SparseAdam", "fused"])


class Run:
    """Holds a model of a table and a linear layer, with its optimizer."""

    def __init__(self, name="Adam", dtype=torch.float32, seed=0, rows=ROWS, width=4):
        torch.manual_seed(seed)
        layers = nn.Embedding(rows, width, sparse=True), nn.Linear(width, 2)
        self.model = nn.Sequential(*layers).to(dtype)
        self.table, self.optimizer = self.model[0].weight, RUNS[name](self.model)

    def tracking(self, decay=0.75):
        self.optimizer.track_average(decay)
        self.optimizer.track_changes()
        return self

    def backward(self, *ids):
        self.optimizer.zero_grad()
        self.model(torch.tensor(ids)).sin().sum().backward()

    def train(self, *seeds):
        """Takes a step for each seed, on the rows `seed` and `seed + 1`."""
        for seed in seeds:
            self.backward(seed, seed + 1, seed)
            self.optimizer.step()
        return self

    def grow(self, count):
        rows = len(self.table)
        self.table.grad = None
        self.table.data = torch.cat([self.table.data, self.table.new_ones(count, 4)])
        self.optimizer.reset_rows(self.table, range(rows, rows + count))

    def weights(self):
        return [param.detach().clone() for param in self.model.parameters()]

    def average(self):
        with self.optimizer.averaged():
            return self.weights()

    def everything(self):
        """Returns the weights, the average, the state and the rates."""
        saved = self.optimizer.state_dict()
        rates = [group.get("lr", 0) for group in saved["param_groups"]]
        return self.weights(), self.average(), copy.deepcopy(saved["state"]), rates


class DenseAverage:
    """Averages all of some parameters in float64."""

    def __init__(self, params, decay=0.75):
        self.params, self.decay = list(params), decay
        self.values = [self.wide(param).clone() for param in self.params]

    def update(self):
        for value, param in zip(self.values, self.params, strict=True):
            value.mul_(self.decay).add_((1 - self.decay) * self.wide(param))

    def check(self, optimizer, tolerance=1e-5):
        with optimizer.averaged():
            for value, param in zip(self.values, self.params, strict=True):
                assert_close(param.detach(), value, tolerance)

    @staticmethod
    def wide(param):
        return param.detach().to(torch.promote_types(param.dtype, torch.float64))


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(run, other):
    assert_equal(run.everything(), other.everything())

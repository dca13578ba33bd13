"""Restores runs from their sets of changes, and compares them with the runs themselves."""

import doctest
import io

import jax.numpy as jnp
import optax
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import jaxsparse
import jaxsparse_torch as ours
from tests.bridge import layers
from tests.bridge.helpers import assert_equal, coo, snapshot, step, table
from tests.bridge.tracking import LAZY, Run, assert_same, each_run, through_a_file
from tests.helpers import kill_once_trained


def take(run):
    return through_a_file(run.optimizer.take_changes())


def restored(sets, *args, **options):
    run = Run(*args, **{"seed": 1} | options)
    for changes in sets:
        run.optimizer.apply_changes(changes)
    return run


def table_rows(changes):
    """Returns the ids of the table's rows that a set holds, or None for all of them."""
    (entry,) = [x for x in changes["optimizers"][0]["params"] if x["shape"][0] > 2]
    return None if entry["rows"] is None else entry["rows"].tolist()


def size(changes):
    torch.save(changes, file := io.BytesIO())
    return file.tell()


@each_run
def test_a_restored_run_resumes_to_the_bit(backend, name):
    check_restoring(name, torch.float32)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("rounded", torch.bfloat16), ("Adam", torch.half), ("fused", torch.bfloat16)],
)
def test_a_restored_run_in_half_precision_resumes_to_the_bit(name, dtype):
    check_restoring(name, dtype)


def check_restoring(name, dtype):
    run = Run(name, dtype).tracking()
    sets = [take(run), take(run.train(0, 5, 9)), take(run)]
    for group in run.optimizer.param_groups if name != "OptaxOptimizer" else ():
        group["lr"] /= 2
    sets.append(take(run.train(20, 5)))
    if name in LAZY:
        # MultiSteps moves rows 9 and 10 a step after their gradient.
        late = [9, 10] * (name == "OptaxOptimizer")
        assert [*map(table_rows, sets)] == [None, [0, 1, 5, 6, 9, 10], [], [5, 6, *late, 20, 21]]
        held = [x for changes in sets[1:] for x in changes["optimizers"][0]["params"]]
        assert not any(
            getattr(v, "shape", ())[:1] == (40,) for x in held for v in x["state"].values()
        )
    resumed = restored(sets, name, dtype)
    assert_same(resumed, run)
    assert_same(resumed.train(0, 30, 20), run.train(0, 30, 20))
    assert_same(restored([*sets, take(resumed)], name, dtype, seed=2), run)


KILLED_RUN = """
import sys, torch
from tests.bridge.tracking import Run

run = Run("fused").tracking()
for number in range(4):
    torch.save(run.optimizer.take_changes(), f"{sys.argv[1]}/{number}.pt")
    run.train(3 * number, 30 - number)
print("trained", flush=True)
input()
"""


def test_a_killed_run_ends_with_the_bits_of_one_that_was_not(tmp_path):
    kill_once_trained(KILLED_RUN, tmp_path)
    sets = [torch.load(tmp_path / f"{number}.pt", weights_only=True) for number in range(4)]
    unbroken = Run("fused").tracking().train(0, 30, 3, 29, 6, 28, 9, 27, 0)
    assert_same(restored(sets, "fused").train(9, 27, 0), unbroken)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_fused_collection_changes_the_rows_that_it_reads(native, is_ragged):
    (bags, optimizer), (_, resumed) = layers.fused(), layers.fused()
    optimizer.track_changes()
    resumed.apply_changes(optimizer.take_changes())
    # The features are clicked, tag, bought and word. Tag 0 and word 899 are padding.
    ids = torch.tensor([[[7, 2], [2, 2]], [[0, 3], [0, 0]], [[29, 7], [1, 1]], [[899, 5], [5, 6]]])
    for _ in range(2):  # The second step repeats the first one's plan.
        optimizer.zero_grad()
        inputs = (ids.flatten(), torch.tensor([0, 1, 4, 4, 8, 11, 12, 14, 16]))
        layers.loss_of(bags(*inputs) if is_ragged else bags(ids)).backward()
        optimizer.step()
        assert all(param.grad.factored.parts for param in bags.parameters())
        resumed.apply_changes(changes := through_a_file(optimizer.take_changes()))
        rows = [entry["rows"].tolist() for entry in changes["optimizers"][0]["params"]]
        assert rows == [[1, 2, 7, 29], [3], [5, 6]]
        assert_equal(snapshot(resumed), snapshot(optimizer))


def test_a_set_is_a_copy_that_can_be_applied_twice():
    run = Run().tracking().train(0)
    sets = [run.optimizer.take_changes(), run.train(5).optimizer.take_changes()]
    expected = run.everything()
    run.train(0, 5), restored(sets).train(0, 5)
    assert_equal(restored(sets).everything(), expected)


class LargestNewTensor(TorchDispatchMode):
    """Records the bytes of the largest dense tensor that an operator allocates."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not any(x.alias_info for x in func._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and not result.is_sparse:
            self.most = max(self.most, result.nbytes)
        return result


def test_a_step_and_a_set_cost_the_changed_rows():
    param = table(20_000, 32, fill=1)
    optimizer = ours.SparseAdam([param])
    optimizer.track_average(0.9)
    optimizer.track_changes()
    optimizer.take_changes()
    grad = coo(range(0, 20_000, 100), 1, param)
    step(optimizer, param, grad)
    first_step = optimizer.take_changes()  # The state was created since the first set.
    with LargestNewTensor() as largest:
        step(optimizer, param, grad)
        changes = optimizer.take_changes()
    assert largest.most < param.nbytes / 50
    assert max(size(first_step), size(changes)) < 0.02 * 4 * param.nbytes


@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam", "OptaxOptimizer"])
def test_reset_and_added_rows_have_changed(name):
    run = Run(name).tracking().train(0, 5)
    sets = [take(run)]
    run.optimizer.reset_rows(run.table, [5])
    run.table.data[5] = 7
    run.grow(2)
    sets.append(take(run))
    assert table_rows(sets[1]) == [5, 40, 41]
    assert any(entry["row_state"] for entry in sets[1]["optimizers"][0]["params"])
    for rows in 7, 50:
        assert_same(restored(sets, name, rows=rows), run)


def test_state_that_is_lengthened_after_its_tables_growth_was_taken_is_stored():
    run = Run("rounded").tracking().train(0)
    run.table.grad, run.table.data = None, torch.ones(43, 4)
    sets = [take(run)]
    run.optimizer.reset_rows(run.table, [40])
    resumed = restored([*sets, take(run)], "rounded")
    assert_equal(resumed.optimizer.state[resumed.table]["sum"][40:], torch.full((3, 4), 0.5))
    assert_same(resumed, run)


def test_state_that_is_replaced_or_cleared_is_stored_again():
    run = Run().tracking().train(0)
    sets, state = [take(run)], run.optimizer.state
    state[run.table]["exp_avg"] = torch.rand(40, 4)
    sets.append(take(run.train(5)))
    assert_same(restored(sets), run)
    state.clear()
    assert_same(restored([*sets, take(run.train(9))]), run)


def test_dense_gradients_scalars_frozen_tables_and_new_groups():
    def start(fill):
        params = [table(fill=fill), table(fill=fill), torch.nn.Parameter(torch.tensor(fill))]
        return params, ours.Adam(params[:2], lr=0.1)

    (params, optimizer), (others, resumed) = start(1.0), start(2.0)
    optimizer.track_changes()
    resumed.apply_changes(optimizer.take_changes())
    optimizer.add_param_group({"params": params[2:], "lr": 0.5})
    optimizer.track_average(0.5)
    params[2].grad = torch.tensor(1.0)
    step(optimizer, params[0], coo([1], 1, params[0]), torch.ones(10, 4))
    changes = through_a_file(optimizer.take_changes())
    assert [len(x["weights"]) for x in changes["optimizers"][0]["params"]] == [10, 0, 1]
    with pytest.raises(ValueError, match=r"groups have \[2, 1\] parameters, where \[2\]"):
        resumed.apply_changes(changes)
    resumed.add_param_group({"params": others[2:]})
    resumed.apply_changes(changes)
    resumed.apply_changes(through_a_file(optimizer.take_changes()))
    assert_equal(others, params)
    assert resumed.param_groups[1]["lr"] == 0.5
    with optimizer.averaged(), resumed.averaged():
        assert_equal(others, params)


def summing_outer_products():
    """Returns a transformation whose state, like Shampoo's, is not laid out by row."""

    def update(grads, state, _=None):
        grad = grads["matrix"]
        return grads, state if grad is None else state + grad @ grad.T

    return optax.GradientTransformation(lambda x: jnp.eye(len(x["matrix"])), update)


@pytest.mark.parametrize(
    "tx",
    [
        jaxsparse.chain(jaxsparse.clip_by_global_norm(1.0), jaxsparse.lift(optax.lion(0.1))),
        jaxsparse.MultiSteps(jaxsparse.adam(0.1), 2, slots={"table": 16, "matrix": None}),
        optax.partition(
            {"rows": jaxsparse.adam(0.1), "whole": summing_outer_products()},
            {"table": "rows", "matrix": "whole"},
        ),
    ],
    ids=["chain", "MultiSteps", "partition"],
)
def test_a_transformation_is_restored_although_a_gradient_comes_and_goes(tx):
    def start(fill):
        params = {"table": table(fill=fill), "matrix": table(3, 2, fill=fill)}
        return *params.values(), ours.OptaxOptimizer(params.items(), tx)

    (rows, matrix, optimizer), (*_, resumed) = start(1), start(2)
    optimizer.track_changes()
    resumed.apply_changes(optimizer.take_changes())
    for row, grad in enumerate([torch.ones(3, 2), None]):
        matrix.grad = grad
        step(optimizer, rows, coo([row], 1, rows))
        resumed.apply_changes(changes := through_a_file(optimizer.take_changes()))
        assert_equal(snapshot(resumed), snapshot(optimizer))
        assert changes["optimizers"][0]["params"][0]["row_state"]


def test_a_set_out_of_order_is_refused():
    run = Run("SparseAdam").tracking()
    sets = [take(run), take(run.train(0)), take(run.train(5))]
    fork = restored(sets[:1], "SparseAdam")
    take(fork.train(9))
    for target, changes, message in [
        (Run("SparseAdam").tracking(), sets[1], "set 1 of their run, but set 0 is next"),
        (restored(sets[:1], "SparseAdam"), sets[2], "set 2 of their run, but set 1 is next"),
        (restored(sets, "SparseAdam"), sets[2], "set 2 of their run, but set 3 is next"),
        (fork, sets[2], "set 2 of another run"),
        (restored(sets[:2], "SparseAdam").train(9), sets[2], "rows have changed since set 1"),
    ]:
        before = target.everything()
        with pytest.raises(ValueError, match=message):
            target.optimizer.apply_changes(changes)
        assert_equal(target.everything(), before)
        for one in sets:  # The first set applies whatever came before.
            target.optimizer.apply_changes(one)
        assert_same(target, run)


UNKNOWN_STATE = {"table": 0, "values": torch.ones(2), "fill": None}


def changed(path, value):
    def change(changes):
        holder = changes["optimizers"]
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        return changes

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: take(Run("SparseAdam", width=3).tracking()), r"\(40, 3\), but .* \(40, 4\)"),
        (lambda _: take(Run("SparseAdam", torch.half).tracking()), "float16 .* but .*float32"),
        (lambda _: take(Run("Adam").tracking()), "for 1 optimizers, not 2"),
        (lambda _: take(Run("fused").tracking()), "for RowWiseAdagrad, not SparseAdam"),
        (lambda changes: [changes], "one result of take_changes, but got <class 'list'>"),
        (lambda _: Run().optimizer.state_dict(), "load a state_dict with load_state_dict"),
        (changed([0, "params", 0, "row_state", "x"], UNKNOWN_STATE), "array that this .* lacks"),
        (changed([1, "params", 1, "weights"], torch.ones(3)), r"\(3,\), where .* \(2,\)"),
        (changed([0, "params", 0, "rows"], torch.tensor([5, 40])), "not all rows of a table of 40"),
    ],
)
def test_a_set_for_another_model_is_refused_before_anything_is_written(change, message):
    run = Run("SparseAdam").tracking().train(0)
    target = restored([take(run)], "SparseAdam")
    before, changes = target.everything(), run.train(5).optimizer.take_changes()
    with pytest.raises(ValueError, match=message):
        target.optimizer.apply_changes(change(through_a_file(changes)))
    assert_equal(target.everything(), before)
    target.optimizer.apply_changes(changes)
    assert_same(target, run)


def test_a_set_for_other_names_or_other_state_is_refused():
    def tracking(name, tx):
        optimizer = ours.OptaxOptimizer([(name, table())], tx)
        optimizer.track_changes()
        return optimizer

    changes = tracking("items", jaxsparse.sgd(0.1)).take_changes()
    with pytest.raises(ValueError, match=r"are \['items'\], but this optimizer's are \['users'\]"):
        tracking("users", jaxsparse.sgd(0.1)).apply_changes(changes)
    with pytest.raises(ValueError, match="lacks .*sum_of_squares"):
        tracking("items", jaxsparse.adagrad(0.1)).apply_changes(changes)


@pytest.mark.parametrize("name", ["Adam", "torch's SparseAdam"])
@pytest.mark.parametrize("loads", [False, True])
def test_a_load_or_a_second_call_starts_a_new_series(name, loads):
    run = Run(name).tracking().train(0)
    saved = through_a_file([run.model.state_dict(), run.optimizer.state_dict()])
    take(run.train(20))
    if loads:
        run.model.load_state_dict(saved[0])
        run.optimizer.load_state_dict(saved[1])
    else:
        run.optimizer.track_changes()
    sets = [take(run.train(9)), take(run.train(5))]
    assert [*map(table_rows, sets)] == [None, [5, 6]]
    assert_same(restored(sets, name), run)


def test_sets_may_be_taken_and_applied_in_inference_mode():
    run = Run().tracking().train(0)
    with torch.inference_mode():
        sets = [run.optimizer.take_changes()]
    sets.append(take(run.train(5)))
    resumed = Run(seed=1)
    with torch.inference_mode():
        for changes in sets:
            resumed.optimizer.apply_changes(changes)
    assert_same(resumed.train(9), run.train(9))


def test_changes_must_be_tracked_to_be_taken():
    with pytest.raises(RuntimeError, match="Call optimizer.track_changes first"):
        Run().optimizer.take_changes()


@pytest.mark.parametrize("method", [ours.SGD.track_average, ours.SGD.track_changes])
def test_the_examples_in_the_docstrings_run(method):
    names, runner = {"torch": torch, "jaxsparse_torch": ours}, doctest.DocTestRunner()
    runner.run(doctest.DocTestParser().get_doctest(method.__doc__, names, "example", None, 0))
    assert (runner.failures, runner.tries > 0) == (0, True)

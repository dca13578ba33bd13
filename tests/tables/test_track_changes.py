import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxsparse
from jaxsparse import (
    SparseRows,
    apply_changes,
    averaged_params,
    take_changes,
    track_average,
    track_changes,
)
from jaxsparse._tables.tracking import change_set, checkpoints
from tests.helpers import (
    TABLE,
    assert_close,
    assert_same_bits,
    compile_as_users_do,
    extra_bytes,
    kill_once_trained,
    normal,
)
from tests.tables.optimizers import LABELS, OPTIMIZERS, only
from tests.tables.tracking import DECAY, as_float64, blend, both, start, train

ADAM, SLOTS = jaxsparse.adam(0.1), only(items=4, users=4)
TRACKED = track_changes(ADAM)


def replayed(tx, params, sets):
    state = tx.init(params)
    for changes in sets:
        params, state = apply_changes(tx, params, state, changes)
    return params, state


def size_of(changes):
    return sum(x.nbytes for x in changes.values())


def frozen(tx):
    return jaxsparse.freeze_rows(tx, only(items=np.arange(10) < 3, bias=np.arange(10) < 3))


RUNS = {
    **{name: both(OPTIMIZERS[name]) for name in ("ftrl", "from_params", "chain", "partition")},
    "average_outside": track_average(track_changes(jaxsparse.rowwise_rmsprop(0.1)), DECAY),
    "around_multi_steps": both(jaxsparse.MultiSteps(ADAM, 3, slots=SLOTS)),
    "inside_multi_steps": track_average(jaxsparse.MultiSteps(TRACKED, 3, slots=SLOTS), DECAY),
    "inside_freeze_rows": frozen(both(ADAM)),
    "two_trackers": track_average(
        optax.partition({"table": TRACKED, "rest": TRACKED}, LABELS), DECAY
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_each_set_restores_the_run_and_its_exact_average(name):
    tx, params, copy = RUNS[name], start(), start(seed=1)
    state, restored, average = tx.init(params), (copy, tx.init(copy)), as_float64(params)
    for step in range(8):
        params, state = train(tx, params, state, [step])
        average = blend(average, params)
        if step < 2:  # The first set follows the first accumulated step.
            continue
        changes, state = take_changes(tx, params, state)
        restored = apply_changes(tx, *restored, changes)
        assert_same_bits(restored, (params, state))
        assert ("rows_1" in changes) == (
            step > 2 and (name != "inside_multi_steps" or step % 3 == 2)
        )
    assert_close(averaged_params(params, state), average)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_run_whose_rows_are_edited_resumes_through_orbax_with_the_same_bits(tmp_path, dtype):
    tx, order = both(ADAM), np.array([0, 1, 3, 2, 4, 4, -1, 11, 8, 9])
    edits = [
        lambda *run: train(tx, *run, range(2)),
        lambda *run: train(tx, *run, [2]),
        lambda *run: jaxsparse.reset_rows(tx, *run, only(items=np.array([9])), 3.0),
        lambda *run: jaxsparse.grow(tx, *run, only(items=np.full((2, 4), 5.0))),
        lambda *run: jaxsparse.select_rows(tx, *run, only(items=order), 9.0),
        lambda *run: run,
    ]
    params, taken = start(dtype), []
    state = tx.init(params)
    for edit in edits:
        params, state = edit(params, state)
        changes, state = take_changes(tx, params, state)
        taken.append(changes)
    assert [x["rows_1"].tolist() for x in taken[2:5]] == [[9], [10, 11], [2, 3, 5, 6, 7]]
    assert not any(key.startswith("rows") for key in taken[5])
    # The sets are saved only after more steps, which must not write to them.
    expected = train(tx, params, state, range(3, 6))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "sets", taken)
        checkpointer.wait_until_finished()
        sets = checkpointer.restore(tmp_path / "sets")
    resumed = replayed(tx, start(dtype, rows=12, seed=1), sets)
    assert_same_bits(train(tx, *resumed, range(3, 6)), expected)
    assert_same_bits(sets, taken)


KILLED_RUN = """
import sys, jaxsparse, numpy as np
import tests.conftest  # Compiles as the tests do, so that the bits agree.
from tests.tables.tracking import start, train

tx = jaxsparse.track_changes(jaxsparse.adam(0.1))
params = start()
state = tx.init(params)
for step in range(5):
    params, state = train(tx, params, state, [step])
    if step < 3:
        changes, state = jaxsparse.take_changes(tx, params, state)
        np.savez(f"{sys.argv[1]}/{step}.npz", **changes)
print("trained", flush=True)
input()
"""


def test_a_killed_run_ends_with_the_bits_of_one_that_was_not(tmp_path):
    kill_once_trained(KILLED_RUN, tmp_path)
    sets = []
    for step in range(3):
        with np.load(tmp_path / f"{step}.npz") as saved:
            sets.append(dict(saved))
    assert all("rows_1" in changes for changes in sets[1:])
    params, state = train(TRACKED, *replayed(TRACKED, start(seed=1), sets), range(3, 8))
    expected, unbroken = train(TRACKED, start(), TRACKED.init(start()), range(8))
    assert_same_bits((params, state.inner_state), (expected, unbroken.inner_state))


def test_one_percent_of_the_rows_is_under_two_percent_of_a_checkpoint(tmp_path):
    table = jnp.asarray(normal(0, 20_000, 16).astype(jnp.bfloat16))
    whole, state = take_changes(TRACKED, table, TRACKED.init(table))

    @jax.jit
    def step(table, state):
        grad = SparseRows(jnp.arange(0, 20_000, 100), jnp.ones((200, 16)), table.shape)
        return jaxsparse.apply_gradients(TRACKED, grad, state, table)

    new, state = step(table, state)
    changes, _ = take_changes(TRACKED, new, state)
    assert size_of(whole) / 100 < size_of(changes) < size_of(whole) / 50
    np.savez(tmp_path / "changes", **changes)
    with np.load(tmp_path / "changes.npz") as saved:
        assert_same_bits(replayed(TRACKED, table, [whole, saved])[0], new)


@pytest.mark.parametrize(("shape", "k"), [(TABLE.shape, 1), ((1000, 1000, 64), 2)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_reading_the_changed_rows_copies_no_table(shape, k, dtype):
    table, ids = jax.ShapeDtypeStruct(shape, dtype), np.zeros(16_384, np.int32)
    compiled = compile_as_users_do(checkpoints._read.lower(table, ids, k))
    assert extra_bytes(compiled) < 3 * len(ids) * 64 * 4


def test_every_kind_of_leaf_is_restored():
    noise = optax.GradientTransformation(lambda _: jax.random.key(1), lambda g, key, _: (g, key))
    tx = optax.chain(noise, track_changes(jaxsparse.sgd(1.0, 0.9)))
    shapes = {"cube": (3, 2, 4), "entries": (3, 4), "scalar": (), "empty": (0, 2), "mean": (3,)}
    params = {name: normal(0, *shape) for name, shape in {**shapes, "frozen": (5000, 1)}.items()}
    first, state = take_changes(tx, params, jax.jit(tx.init)(params))

    @jax.jit
    def step(params, state):
        grads = dict.fromkeys(params) | {"scalar": 1.0}
        grads["cube"] = SparseRows([[2, 1]], np.ones((1, 4)), shapes["cube"])
        grads["entries"] = SparseRows([[1, 3]], [1.0], shapes["entries"])
        params, state = jaxsparse.apply_gradients(tx, grads, state, params)
        return {**params, "mean": params["mean"] + 1}, (jax.random.key(2), state[1])

    new, state = step(params, state)
    changes, state = take_changes(tx, new, state)
    assert (changes["rows_0"].tolist(), changes["rows_2"].tolist()) == ([5], [1])
    assert size_of(changes) < 5000
    restored, (key, rest) = replayed(tx, params, [first, changes])
    assert_same_bits((restored, rest), (new, state[1]))
    assert key == state[0]


@pytest.fixture(scope="module")
def sets():
    """Returns a run's first three sets, and the second set of a run with other weights."""
    taken = []
    for seed, steps in (0, 3), (1, 2):
        params = start(seed=seed)
        state = TRACKED.init(params)
        for step in range(steps):
            params, state = train(TRACKED, params, state, [step])
            changes, state = take_changes(TRACKED, params, state)
            taken.append(changes)
    return [*taken[:3], taken[4]]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([1], "set 1, but the next one for this state is set 0"),
        ([0, 2], "set 2, but the next one for this state is set 1"),
        ([0, 1, 1], "set 1, but the next one for this state is set 2"),
        ([0, 3], "another run"),
    ],
)
def test_a_set_out_of_order_is_refused_and_nothing_is_written(sets, order, message):
    run = replayed(TRACKED, start(), [sets[i] for i in order[:-1]])
    before = jax.tree.map(np.array, run)
    with pytest.raises(ValueError, match=message):
        apply_changes(TRACKED, *run, sets[order[-1]])
    assert_same_bits(run, before)


def test_only_the_first_set_applies_after_more_training(sets):
    trained = train(TRACKED, *replayed(TRACKED, start(), sets[:1]), [5])
    with pytest.raises(ValueError, match="rows have changed since"):
        apply_changes(TRACKED, *trained, sets[1])
    assert_same_bits(
        apply_changes(TRACKED, *trained, sets[0]), replayed(TRACKED, start(), sets[:1])
    )


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (TRACKED, {**start(), "more": np.ones(10, np.float32)}, r"only one .* params\['more'\]"),
        (track_changes(jaxsparse.sgd(0.1)), start(), "another tree or optimizer"),
        (TRACKED, start(width=5), r"\['items'\] as float32\[10, 4\], but it is float32\[10, 5\]"),
        (TRACKED, start(jnp.bfloat16), "but it is bfloat16"),
        (ADAM, start(), "holds nothing from track_changes"),
        (track_changes(jaxsparse.exact_adamw(0.1)), start(), "with exact_adamw"),
    ],
)
def test_a_set_for_another_model_is_refused(sets, tx, params, message):
    with pytest.raises(ValueError, match=message):
        replayed(tx, params, sets[:1])


def test_a_set_for_state_of_another_size_is_refused():
    three, two = (track_changes(jaxsparse.MultiSteps(ADAM, k, slots=SLOTS)) for k in (3, 2))
    with pytest.raises(ValueError, match=r"acc_ids\['items'\] has shape \(3, 4\)"):
        replayed(two, start(), take_changes(three, start(), three.init(start()))[:1])


def test_a_set_of_a_later_format_is_refused(sets, monkeypatch):
    monkeypatch.setattr(change_set, "_FORMAT", 0)
    with pytest.raises(ValueError, match="a later version"):
        replayed(TRACKED, start(), sets[:1])


def test_misuse_is_named(sets):
    params, state = replayed(TRACKED, start(), sets[:1])
    damaged = {key: x for key, x in sets[1].items() if key != "rows_1"}
    with pytest.raises(ValueError, match="do not match their checksum"):
        apply_changes(TRACKED, params, state, damaged)
    with pytest.raises(ValueError, match="one set in each call"):
        apply_changes(TRACKED, params, state, sets)
    with pytest.raises(TypeError, match="The order is"):
        take_changes(params, state, TRACKED)
    with pytest.raises(TypeError, match="outside it"):
        jax.eval_shape(lambda *run: take_changes(TRACKED, *run), params, state)
    with pytest.raises(ValueError, match="jaxsparse.grow"):
        take_changes(TRACKED, start(rows=12), state)

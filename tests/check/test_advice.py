"""check_step's advice fits the cause, its hints name other costs, and it raises no false alarms."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxsparse
from tests.check.test_check_step import (
    ALL_ARE_COSTLY,
    IDS,
    PARAMS,
    ROWS,
    WIDTH,
    array,
    check,
    line_of,
    only_problem,
    plain,
    training,
)
from tests.helpers import compile_as_users_do, extra_bytes

pytestmark = [
    pytest.mark.usefixtures("default_emitters"),
    pytest.mark.filterwarnings("ignore:The gradient of"),
]

STEP, TX = training(tx=jaxsparse.sgd(0.1))
STATE = jax.eval_shape(TX.init, PARAMS)


def scanned(step):
    def steps(params, state, batches):
        return lax.scan(lambda carry, ids: (step(*carry, ids), None), (params, state), batches)[0]

    return steps


def penalized(p, i):
    return plain(p, i) + 1e-4 * (p["t"] ** 2).sum()


def test_a_scan_of_many_steps_is_judged_by_one_step():
    batches = array(2000, 512, dtype=jnp.int32)  # Ten times the table's rows in all.
    report = check(scanned(training(penalized, TX)[0]), TX, ids=batches)
    assert f"used whole at {line_of(penalized)}" in only_problem(report)
    assert check(scanned(STEP), TX, ids=batches).problems == []


@pytest.mark.parametrize(("steps", "problems"), [(2, 1), (2000, 0)])
def test_one_pass_after_a_scan_is_weighed_against_all_its_steps(steps, problems):
    def epoch(*arguments):
        params, state = scanned(STEP)(*arguments)
        return params, state, jnp.linalg.norm(params["t"])

    assert len(check(epoch, TX, ids=array(steps, 512, dtype=jnp.int32)).problems) == problems


def test_a_copy_inside_a_long_scan_is_found():
    batches = array(2000, 512, dtype=jnp.int32)
    if problem := problem_if_copied(scanned(skip_first), PARAMS, STATE, batches, size=ROWS * WIDTH):
        assert "order of the branches" in problem


def test_the_lookups_of_a_loop_inside_one_step_are_one_batch():
    def loss(p, batches):
        return lax.map(functools.partial(plain, p), batches).sum() + (p["t"] ** 2).sum()

    assert check(*training(loss, TX), ids=array(200, 512, dtype=jnp.int32)).problems == []


def problem_if_copied(step, *args, size):
    """Returns the step's problem, or None if this XLA makes no copy, for which there must be none."""
    step = jax.jit(step, donate_argnums=(0, 1))
    report = jaxsparse.check_step(step, *args)
    if ALL_ARE_COSTLY or extra_bytes(compile_as_users_do(step.lower(*args))) >= size:
        return only_problem(report)
    assert report.problems == []
    return None


def skip_first(params, state, ids):
    return lax.cond(ids[0] < 0, lambda: (params, state), lambda: STEP(params, state, ids))


def either_step(params, state, ids):
    return lax.cond(
        ids[0] < 9, lambda: STEP(params, state, ids + 1), lambda: STEP(params, state, ids)
    )


@pytest.mark.parametrize("step", [skip_first, either_step])
def test_a_cond_that_copies_is_named(step):
    if problem := problem_if_copied(step, PARAMS, STATE, IDS, size=ROWS * WIDTH):
        assert f"order of the branches at {line_of(step)} (`cond`)" in problem


def test_the_advised_order_of_branches_is_healthy():
    def step(params, state, ids):
        return lax.cond(~(ids[0] < 0), lambda: STEP(params, state, ids), lambda: (params, state))

    assert check(step, TX).problems == []


ID_MAP, KEYS = jax.eval_shape(lambda: jaxsparse.IdMap(ROWS)), array(2, 32, 2, dtype=jnp.uint32)


def test_an_id_map_that_is_read_before_it_is_assigned_is_named():
    def step(id_map, _, keys):
        return id_map.lookup(keys[0]), id_map.assign(keys[1])

    if problem := problem_if_copied(step, ID_MAP, None, KEYS, size=ROWS):
        assert problem.startswith("id_map is donated") and "Call assign first" in problem


def test_an_id_map_that_is_assigned_first_needs_only_donating():
    def step(held, keys):
        rows, _, id_map = held["ids"].assign(keys[1])
        return rows, id_map.lookup(keys[0]), id_map

    report = jaxsparse.check_step(jax.jit(step, donate_argnums=0), {"ids": ID_MAP}, KEYS)
    assert report.problems == []
    assert str(report).startswith("held['ids']: IdMap, in place, ")
    report = jaxsparse.check_step(jax.jit(step), {"ids": ID_MAP}, KEYS)
    assert only_problem(report).startswith("held['ids'] is not donated")


def editing(t, i):
    return t.at[i // 2].mul(t[i // 3], unique_indices=True)[i]


def test_an_edit_before_the_lookup_is_named():
    problem = only_problem(jaxsparse.check_step(jax.jit(editing), PARAMS["t"], IDS))
    assert f"copied, to be edited at {line_of(editing)}" in problem
    assert "Edit the rows that are looked up" in problem


def adapted(p, i):
    return jnp.sin((p["base"] + p["t"] @ p["w"])[i]).sum()


def summed(p, i):
    return jnp.sin(p["t"].sum(1)[i]).sum()


def zeroed(p, i):
    return jnp.sin(p["t"].at[0].set(0)[i]).sum()


def normalized(p, i):
    return jnp.sin((p["t"] / jnp.linalg.norm(p["t"], axis=1, keepdims=True))[i]).sum()


def centered(p, i):
    return jnp.sin((p["t"] - p["t"].mean(0))[i]).sum()


def with_a_frozen_base(loss, **options):
    def step(params, base, ids):
        grads = jaxsparse.grad(lambda p: loss({**p, "base": base}, ids), **options)(params)
        return jaxsparse.apply_gradients(TX, grads, STATE, params)[0]

    return jaxsparse.check_step(jax.jit(step, donate_argnums=0), PARAMS, array(ROWS, 4), IDS)


@pytest.mark.parametrize("loss", [adapted, summed, zeroed, normalized])
def test_a_gradient_that_is_dense_by_default_is_cured_as_advised(loss):
    problem = only_problem(with_a_frozen_base(loss))
    assert problem.startswith("The gradient of params['t'] is dense")
    assert line_of(loss) in problem and "Pass sparse=True for this leaf" in problem
    assert with_a_frozen_base(loss, sparse={"t": True, "w": None}).problems == []


def test_both_tables_of_an_adapter_are_found_under_jax_grad():
    def step(params, ids):
        return jax.tree.map(jnp.subtract, params, jax.grad(adapted)(params, ids))

    params = {**PARAMS, "base": array(ROWS, 4)}
    report = jaxsparse.check_step(jax.jit(step, donate_argnums=0), params, IDS)
    assert len(report.problems) == 2 and all("by jax.grad" in x for x in report.problems)


def test_work_that_is_needed_whole_and_so_stays_before_the_lookup_is_named():
    def loss(p, i):
        projected = p["t"] @ p["w"]
        return jnp.sin(projected[i]).sum(), projected

    def step(params, ids):
        grads, projected = jaxsparse.grad(loss, has_aux=True)(params, ids)
        return jaxsparse.apply_gradients(TX, grads, STATE, params)[0], projected

    problem = only_problem(jaxsparse.check_step(jax.jit(step, donate_argnums=0), PARAMS, IDS))
    assert f"work on all rows at {line_of(loss)} (`dot_general`)" in problem


def test_work_that_mixes_rows_before_the_lookup_is_a_dense_use():
    assert f"used whole at {line_of(centered)}" in only_problem(with_a_frozen_base(centered))


@pytest.mark.parametrize("batched", [False, True])
def test_an_output_layer_whose_logits_are_indexed_is_no_table(batched):
    def loss(p, label):
        return -jax.nn.log_softmax(p["t"] @ p["w"][:, label % 4])[label]

    def total(p, i):
        return jax.vmap(loss, (None, 0))(p, i).sum() if batched else loss(p, i[0])

    report = check(*training(total, TX))
    assert report.problems == [] and "params['t']" not in str(report)


def moving_average(new, old):
    return optax.incremental_update(new, old, 0.01)


@pytest.mark.parametrize("reads_average", [False, True])
def test_a_moving_average_is_named(reads_average):
    def step(params, average, ids):
        ids += plain(average, ids).astype(int) if reads_average else 0
        params, _ = STEP(params, STATE, ids)
        return params, moving_average(params, average)

    report = jaxsparse.check_step(jax.jit(step, donate_argnums=(0, 1)), PARAMS, PARAMS, IDS)
    assert len(report.problems) == 1 + reads_average
    for problem in report.problems:
        assert line_of(moving_average) in problem and "jaxsparse.track_average" in problem


def test_the_advised_moving_average_is_healthy():
    report = check(*training(tx=jaxsparse.track_average(TX, 0.99)))
    assert report.problems == [] and str(report).count("gradient") == 1


@pytest.mark.parametrize(("ids", "labels"), [(32, (1024,)), (2048, (2048, 100))])
def test_labels_that_are_indexed_and_used_whole_are_no_problem(ids, labels):
    def loss(p, batch):
        i, y = batch
        return plain(p, i) * jnp.exp(y).sum() / y[jnp.argmax(y, 0)].sum()

    batch = array(ids, dtype=jnp.int32), array(*labels)
    assert check(*training(loss, TX), ids=batch).problems == []


def test_a_frozen_table_that_is_used_whole_is_still_a_problem():
    report = jaxsparse.check_step(jax.jit(lambda t, i: t[i] @ t.T), PARAMS["t"], IDS)
    assert only_problem(report).startswith("t takes table-sized work")


@pytest.mark.parametrize("wrapper", ["jit", "remat"])
def test_an_nnx_transform_inside_the_loss_is_no_problem(wrapper):
    from flax import nnx  # Only here, as the other tests also run where nnx cannot load.

    model = nnx.Embed(5000, 4, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    call = getattr(nnx, wrapper)(lambda model, ids: model(ids))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        optimizer.update(model, jaxsparse.nnx.grad(lambda m: jnp.sin(call(m, ids)).sum())(model))

    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    assert jaxsparse.check_step(step, model, optimizer, jnp.arange(8)).problems == []


def test_a_table_that_the_loss_returns_is_not_passed_over():
    def step(table, ids):
        grad, table = jaxsparse.grad(lambda t: (jnp.sin(t[ids]).sum(), t), has_aux=True)(table)
        return jaxsparse.apply_updates(table, grad)

    assert jaxsparse.check_step(jax.jit(step, donate_argnums=0), PARAMS["t"], IDS).problems == []


def test_the_buffers_of_accumulation_inside_a_conditional_step_are_no_tables(native):
    tx = optax.apply_if_finite(jaxsparse.MultiSteps(TX, 2, slots={"t": 32, "w": None}), 3)
    report = check(*training(tx=tx, apply=jaxsparse.apply_gradients))
    table, verdict = str(report).splitlines()
    assert table.startswith("params['t']") and "sparse gradient, in place" in table
    assert verdict == "No problems."


def test_a_step_off_the_kernels_gets_a_hint(native, monkeypatch):
    report = check(
        *training(tx=jaxsparse.adam(0.1, eps=jnp.ones(WIDTH))),
        {"t": PARAMS["t"], "w": array(WIDTH)},
    )
    (hint,) = report.hints
    assert hint.startswith("The step of params['t'] runs in XLA") and "hyperparameter" in hint
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
    report = check(*training(tx=TX))
    (hint,) = report.hints
    assert "Unset JAXSPARSE_CPU_BACKEND" in hint
    assert str(report).endswith(f"No problems. Hint: {hint}")
    assert report.problems == []

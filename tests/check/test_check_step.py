"""check_step is quiet on healthy steps, and names the cause in slow ones."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxsparse
from tests.helpers import compile_as_users_do, extra_bytes

pytestmark = [
    pytest.mark.usefixtures("default_emitters"),
    pytest.mark.filterwarnings("ignore:The gradient of"),  # grad's own, of the same faults.
]

ROWS, WIDTH = 100_000, 16
IDS = jax.ShapeDtypeStruct((32,), jnp.int32)


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


PARAMS = {"t": array(ROWS, WIDTH), "w": array(WIDTH, 4)}


def plain(p, i):
    return jnp.sin(p["t"][i] @ p["w"]).sum()


def of_table(lookup):
    return lambda p, i: jnp.sin(lookup(p["t"], i)).sum().astype(jnp.float32)


def two_calls(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return jaxsparse.apply_updates(params, updates), state


def training(loss=plain, tx=None, grad=jaxsparse.grad, apply=two_calls):
    tx = tx or jaxsparse.adam(0.1)

    def step(params, state, ids):
        return apply(tx, grad(loss)(params, ids), state, params)

    return step, tx


def check(step, tx, params=PARAMS, ids=IDS, donate=(0, 1)):
    state = jax.eval_shape(tx.init, params)
    return jaxsparse.check_step(jax.jit(step, donate_argnums=donate), params, state, ids)


def only_problem(report):
    (problem,) = report.problems
    assert problem in str(report)
    return problem


def line_of(function):
    return f"{inspect.getfile(function)}:{inspect.getsourcelines(function)[1] + 1}"


def test_every_optimizer_is_healthy(backend):
    rules = {
        "adamw": jaxsparse.adamw(0.1, per_row_count=True),
        "adagrad": jaxsparse.adagrad(0.1),
        "sgd": jaxsparse.sgd(0.1, 0.9),
        "rowwise": jaxsparse.rowwise_adagrad(0.1),
        "partial": jaxsparse.partial_rowwise_adam(0.1),
        "ftrl": jaxsparse.ftrl(0.1),
        "lion": jaxsparse.lift(optax.lion(0.1)),
        "frozen": jaxsparse.lift(optax.set_to_zero()),
    }
    labels = {name: name for name in rules}
    tx = optax.chain(jaxsparse.clip_by_global_norm(1.0), optax.partition(rules, labels))
    step = training(lambda p, i: jnp.sin(sum(t[i] for t in p.values())).sum(), tx)
    report = check(*step, dict.fromkeys(rules, PARAMS["t"]))
    assert report.problems == []
    assert len(report.hints) == (backend == "xla" and jax.default_backend() == "cpu")
    assert str(report).count("sparse gradient, in place, state in place") == len(rules) - 1
    assert (
        "params['adamw']: float32[100000, 16], sparse gradient, in place, state in place, "
        f"{backend if jax.default_backend() == 'cpu' else 'xla'} back end"
    ) in str(report).splitlines()


def test_pooling_small_tables_and_dense_layers_of_a_tables_shape_are_healthy(backend):
    def loss(p, ids):
        pooled = jaxsparse.embedding_bag(p["bags"], ids, combiner="mean") + p["t"][ids].sum(1)
        hidden = pooled + p["small"][ids % 5].mean(1) + p["positions"][:8].sum(0) + p["bias"]
        return jax.nn.logsumexp(hidden @ p["output"].T)

    params = dict.fromkeys(["bags", "t", "output"], PARAMS["t"])
    params |= {"small": array(5, WIDTH), "positions": array(9, WIDTH), "bias": array(WIDTH)}
    step = training(loss, apply=jaxsparse.apply_gradients)
    report = check(*step, params, array(64, 8, dtype=jnp.int32))
    assert report.problems == []
    tables = [line.split(":")[0] for line in str(report).splitlines()[:-1]]
    assert tables == ["params['bags']", "params['small']", "params['t']"]


def test_exact_adamw_is_healthy_until_it_catches_every_row_up(backend):
    inner, tx = training(tx=jaxsparse.exact_adamw(0.1))
    params = {**PARAMS, "t": array(8192, WIDTH)}  # As long as the history, which is rewritten.

    def step(params, state, ids):
        rows = jaxsparse.rows_read(plain)(params, ids)
        return inner(*jaxsparse.catch_up(params, state, rows), ids)

    assert check(step, tx, params).problems == []
    eager = check(lambda params, *rest: jaxsparse.catch_up(*inner(params, *rest)), tx, params)
    assert "params['t'] takes table-sized work" in only_problem(eager)
    inner = training(tx=tx, grad=jax.grad)[0]
    assert "by jax.grad" in only_problem(check(functools.partial(step), tx, params))


def test_state_that_reset_rows_reads_is_no_table():
    inner, tx = training(tx=jaxsparse.exact_adamw(0.1))

    def step(params, state, ids):
        params, state = jaxsparse.reset_rows(tx, params, state, {"t": ids[:4], "w": None}, 0.0)
        rows = jaxsparse.rows_read(plain)(params, ids)
        return inner(*jaxsparse.catch_up(params, state, rows), ids)

    table, verdict = str(check(step, tx)).splitlines()
    assert table.startswith("params['t']: float32[100000, 16], sparse gradient, in place, state in")
    assert verdict == "No problems."


def test_skipping_steps_with_apply_if_finite_is_healthy():
    assert check(*training(tx=optax.apply_if_finite(jaxsparse.adam(0.1), 3))).problems == []


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shards_are_healthy_if_they_are_donated(kind, backend):
    mesh = jax.make_mesh((4,), ("d",), (kind,))

    def placed(x):
        sharding = jax.NamedSharding(mesh, jax.P("d") if x.shape[:1] == (ROWS,) else jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    step, tx = training(of_table(lambda t, i: jaxsparse.embedding_bag(t, i.reshape(8, 4))))
    args = jax.tree.map(placed, (PARAMS, jax.eval_shape(tx.init, PARAMS), IDS))
    assert jaxsparse.check_step(jax.jit(step, donate_argnums=(0, 1)), *args).problems == []
    assert "not donated" in only_problem(jaxsparse.check_step(jax.jit(step), *args))


def test_a_missing_donation_is_named():
    report = check(*training(), donate=())
    assert only_problem(report).startswith("params['t'] is not donated")
    assert "sparse gradient, copied, state copied" in str(report)
    problem = only_problem(check(*training(), donate=0))
    assert problem.startswith("The state of params['t'] is not donated")
    assert "donate_argnums that cover state[0].mu['t'], state[0].nu['t']," in problem


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_jax_grad_is_named(wrap):
    report = check(*training(wrap(plain), grad=jax.grad))
    assert f"{line_of(plain)} (`gather`) is differentiated by jax.grad" in only_problem(report)
    assert "dense gradient" in str(report)


def test_jax_grad_of_a_bag_is_named():
    loss = of_table(lambda t, i: jaxsparse.embedding_bag(t, i[None]))
    assert "by jax.grad" in only_problem(check(*training(loss, optax.adam(0.1), jax.grad)))


def test_a_dense_use_is_named():
    def tied(p, i):
        return jnp.sin(p["t"][i] @ p["t"].T).sum()

    problem = only_problem(check(*training(tied)))
    assert f"used whole at {line_of(tied)}" in problem
    assert "separate weights or sampled rows" in problem


def test_a_dense_carry_is_named():
    def summing(loss):
        def add(params, total, ids):
            return total + jaxsparse.grad(loss)(params, ids)["t"], None

        def grad(params, ids):
            start = jnp.zeros_like(params["t"])
            total, _ = lax.scan(functools.partial(add, params), start, ids.reshape(4, 8))
            return {"t": total, "w": None}

        return grad

    problem = only_problem(check(*training(grad=summing)))
    assert f"SparseRows are made dense at {__file__}" in problem


def choose_by_where(tx, grads, state, params):
    new, state = two_calls(tx, grads, state, params)
    return jax.tree.map(
        lambda x, y: jnp.where(jnp.isfinite(grads["w"].sum()), x, y), new, params
    ), state


def log_the_norm(tx, grads, state, params):
    new, state = two_calls(tx, grads, state, params)
    return new, state, jnp.linalg.norm(new["t"])


def read_on_the_side(tx, grads, state, params):
    return *two_calls(tx, grads, state, params), params["t"][jnp.array([1, 5])]


def cast_twice(t, i):
    return t.astype(jnp.bfloat16)[i] * t.astype(jnp.bfloat16)[i + 1]


def reordered(t, i):
    return t[jnp.arange(ROWS)[::-1]][i]


def in_a_loop(t, i):
    return lax.map(lambda j: jnp.sin(t[j]).sum(), i.reshape(4, 8))


def cast_before_a_loop(t, i):
    return in_a_loop(t.astype(jnp.float16), i)


def reordered_before_a_loop(t, i):
    return in_a_loop(t[jnp.arange(ROWS)[::-1]], i)


def freezing(freezer):
    return optax.partition({"t": freezer, "w": jaxsparse.adam(0.1)}, {"t": "t", "w": "w"})


# Each of these makes XLA allocate a table-sized temporary on the CPU in JAX 0.10. Another compiler may
# avoid some, and the report must then be empty. None can avoid a gradient that has every row.
ALL_ARE_COSTLY = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
ALWAYS_COSTLY = {"member"}
MEMBERS = {"t": array(4, ROWS // 4, WIDTH)}
COSTLY = {
    "where": (training(apply=choose_by_where), PARAMS, "optax.apply_if_finite"),
    "side_read": (training(apply=read_on_the_side), PARAMS, "Read rows only inside the loss"),
    "half_loop": (
        training(of_table(in_a_loop)),
        {"t": array(ROWS, WIDTH, dtype="bfloat16")},
        "loop",
    ),
    "frozen": (training(tx=freezing(optax.set_to_zero())), PARAMS, "jaxsparse.lift"),
    "member": (
        training(of_table(lambda t, i: jax.nn.standardize(t[i[0] % 4], axis=0)[i])),
        MEMBERS,
        "because the model selects that much",
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_table_sized_temporary_is_named(name):
    (step, tx), params, expected = COSTLY[name]
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), IDS
    )
    report = check(step, tx, params)
    has_temporary = extra_bytes(compile_as_users_do(lowered)) >= 0.05 * ROWS * WIDTH * 4
    if ALL_ARE_COSTLY or name in ALWAYS_COSTLY:
        assert has_temporary
    if has_temporary:
        assert only_problem(report).startswith("params['t']")
        assert expected in only_problem(report)
    else:
        assert report.problems == []


MOVED = {
    "cast": (cast_twice, PARAMS),
    "reordered": (reordered, PARAMS),
    "columns": (lambda t, i: t[:, jnp.array([0, 3, 5])][i], PARAMS),
    "members": (lambda t, i: jax.vmap(lambda f, j: t[f][j])(i % 4, i), MEMBERS),
    "tanh": (lambda t, i: jnp.tanh(t)[i], PARAMS),
}


@pytest.mark.parametrize("name", MOVED)
def test_work_that_grad_moves_behind_the_lookup_is_healthy(name):
    lookup, params = MOVED[name]
    report = check(*training(of_table(lookup), jaxsparse.sgd(0.1)), params)
    assert report.problems == [] and "sparse gradient, in place" in str(report)


OUTSIDE_GRAD = {
    "cast": (cast_before_a_loop, "table[ids].astype"),
    "reordered": (reordered_before_a_loop, "table[order[ids]]"),
    "fused": (reordered, "table[order[ids]]"),
}


@pytest.mark.parametrize("name", OUTSIDE_GRAD)
def test_the_same_work_outside_grad_is_named_if_xla_stores_its_result(name):
    lookup, fix = OUTSIDE_GRAD[name]
    step = jax.jit(lookup)
    report = jaxsparse.check_step(step, PARAMS["t"], IDS)
    is_stored = extra_bytes(compile_as_users_do(step.lower(PARAMS["t"], IDS))) >= ROWS * WIDTH
    if ALL_ARE_COSTLY:
        assert is_stored == (name != "fused")
    assert [line_of(lookup) in x and fix in x for x in report.problems] == [True] * is_stored


def test_a_pass_that_needs_no_memory_is_named():
    problem = only_problem(check(*training(apply=log_the_norm)))
    assert f"table-sized work: it is passed over whole at {__file__}" in problem
    assert "outside the step" in problem


def test_static_unused_and_keyword_arguments_and_gradients_from_outside():
    @functools.partial(jax.jit, static_argnames="rate")
    def step(unused, rate, *, grad, table):
        return jaxsparse.apply_updates(table, rate * grad)

    table, grad = jnp.ones((50, 2)), jaxsparse.SparseRows([1, 2], jnp.ones((2, 2)), (50, 2))
    report = jaxsparse.check_step(step, jnp.ones(3), 0.5, grad=grad, table=table)
    assert only_problem(report).startswith("table is not donated")


def test_nothing_is_run_or_donated(capsys):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(x):
        jax.debug.print("ran")
        return x + 1

    x = jnp.ones(3)
    assert str(jaxsparse.check_step(step, x)).startswith("The step looks up rows in no argument.")
    assert (x.is_deleted(), capsys.readouterr().out) == (False, "")


def test_a_step_that_is_not_jitted_is_refused():
    with pytest.raises(TypeError, match=r"jax.jit\(step, donate_argnums"):
        jaxsparse.check_step(training()[0], PARAMS)


def test_a_stack_of_tables_owns_its_row_wise_state():
    step = training(of_table(lambda t, i: t[i % 4, i]), jaxsparse.rowwise_adagrad(0.1))
    problem = only_problem(check(*step, {"t": array(4, ROWS, WIDTH)}, donate=0))
    assert problem.startswith("The state of params['t'] is not donated")


def test_a_step_made_by_nnx_jit_is_checked():
    from flax import nnx  # Only here, as the other tests also run where nnx cannot load.

    model = nnx.Embed(2000, 4, rngs=nnx.Rngs(0))

    @nnx.jit
    def step(model, ids):
        model.embedding[...] -= nnx.grad(lambda m: m(ids).sum())(model).embedding[...]

    causes = jaxsparse.check_step(step, model, jnp.arange(3)).problems
    assert ["not donated" in causes[0], "by jax.grad" in causes[1]] == [True, True]

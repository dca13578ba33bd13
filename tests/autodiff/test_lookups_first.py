"""A lookup is moved ahead of work that keeps rows apart, and the gradient stays that of JAX."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxsparse
from jaxsparse import embedding_bag, is_sparse
from tests.autodiff.programs import WRAPPERS
from tests.autodiff.transforms import KEEP_ROWS_APART, MIX_ROWS
from tests.helpers import EXAMPLES, assert_close, compile_as_users_do, extra_bytes, normal

IDS = np.array([1, 7, 1, -1, 0, 40], np.int32)
SPARSE_TABLE = {"t": True, "w": None}
LARGE = {
    "t": jax.ShapeDtypeStruct((1_000_000, 16), "float32"),
    "w": jax.ShapeDtypeStruct((16, 16), "float32"),
}
LARGE_BYTES, MANY_IDS = 1_000_000 * 16 * 4, np.arange(256, dtype=np.int32)

LOOKUPS = {
    "index": lambda t, i: t[i],
    "fill": lambda t, i: t.at[i * 3 - 30].get(mode="fill", fill_value=2.0),
    "clip": lambda t, i: jnp.take(t, i * 3 - 9, axis=0, mode="clip"),
    "bag": lambda t, i: embedding_bag(t, jnp.minimum(i, 2).reshape(2, -1), combiner="mean"),
    "scalar_id": lambda t, i: t[i[-1]],
    "windows": lambda t, i: jax.vmap(lambda j: lax.dynamic_slice(t, (j, j), (2, 3)))(i),
    "entries": lambda t, i: t[i, i % 4],
    "along_axis": lambda t, i: jnp.take_along_axis(t, i[:, None] % 3, axis=0),
    "with_static_row": lambda t, i: t[i] * t[1:2],
    "row_sums": lambda t, i: t.sum(1)[i],
}


def small():
    return {"t": normal(0, 24, 4), "w": normal(1, 4, 4)}


def loss_of(*transforms, lookup=LOOKUPS["index"]):
    def loss(p, ids):
        table = p["t"]
        for transform in transforms:
            table = transform(table, p["w"], ids)
        return jnp.sin(lookup(table, ids)).sum()

    return loss


def checked_gradient(loss, sparse=SPARSE_TABLE, params=None, ids=IDS):
    """Returns jaxsparse's gradient, having compared it and the loss with JAX's."""
    ours, theirs = jaxsparse.value_and_grad(loss, sparse=sparse), jax.value_and_grad(loss)
    actual, expected = jax.jit(lambda *x: (ours(*x), theirs(*x)))(params or small(), ids)
    scale = max(float(abs(x).max()) for x in jax.tree.leaves(expected[1]))
    assert_close(actual, expected, 1e-3, 1e-3 * scale)
    return actual[1]


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def table_sized_work(loss, sparse=SPARSE_TABLE, params=LARGE, ids=MANY_IDS, **options):
    """Lists the primitives of a gradient that make an array of over 100,000 entries."""
    program = jax.make_jaxpr(jaxsparse.value_and_grad(loss, sparse=sparse, **options))(params, ids)
    large = (e for e in equations(program.jaxpr) if any(x.aval.size > 1e5 for x in e.outvars))
    return [eqn.primitive.name for eqn in large if eqn.primitive.name != "optimization_barrier"]


def touched(grad):
    return set(np.asarray(grad.indices).tolist()) - {grad.shape[0]}


@pytest.mark.parametrize("name", KEEP_ROWS_APART)
def test_work_that_keeps_rows_apart_has_the_gradient_of_jax_and_costs_the_batch(name):
    loss = loss_of(KEEP_ROWS_APART[name])
    assert is_sparse(checked_gradient(loss)["t"])
    assert table_sized_work(loss) == []


@pytest.mark.parametrize("name", MIX_ROWS)
def test_work_that_mixes_rows_has_the_dense_gradient_of_jax_or_is_refused(name):
    loss = loss_of(KEEP_ROWS_APART["tanh"], MIX_ROWS[name], KEEP_ROWS_APART["projected"])
    assert not is_sparse(checked_gradient(loss, None)["t"])
    with pytest.raises(ValueError, match=r"\['t'\], but that leaf is used whole"):
        jax.eval_shape(jaxsparse.grad(loss, sparse=SPARSE_TABLE), small(), IDS)


@pytest.mark.parametrize("name", LOOKUPS)
def test_each_lookup_is_moved_with_its_meaning_for_ids_out_of_range(name):
    loss = loss_of(KEEP_ROWS_APART["normalized"], KEEP_ROWS_APART["lora"], lookup=LOOKUPS[name])
    assert is_sparse(checked_gradient(loss)["t"])
    assert table_sized_work(loss) == []


@pytest.mark.parametrize("name", ["jit", "vmap", "scan", "fori_loop", "cond", "remat"])
def test_a_lookup_inside_a_wrapper_is_moved_ahead_of_work_outside_it(name):
    def bags(t, i):
        return embedding_bag(jnp.tanh(t), i[None] % len(t)) * embedding_bag(t, i[None] % len(t))

    loss = loss_of(KEEP_ROWS_APART["projected"], lookup=WRAPPERS[name](bags))
    assert is_sparse(checked_gradient(loss)["t"])
    assert table_sized_work(loss) == []


@settings(max_examples=EXAMPLES)
@given(
    st.lists(st.sampled_from([*KEEP_ROWS_APART, *list(MIX_ROWS)[::2]]), min_size=2, max_size=3),
    st.sampled_from(list(LOOKUPS)),
    st.sampled_from([None, *WRAPPERS]),
)
def test_generated_programs_have_the_gradient_of_jax(names, lookup, wrapper):
    lookup = WRAPPERS[wrapper](LOOKUPS[lookup]) if wrapper else LOOKUPS[lookup]
    loss = loss_of(*({**KEEP_ROWS_APART, **MIX_ROWS}[name] for name in names), lookup=lookup)
    if set(names) & set(MIX_ROWS) or "custom" in str(wrapper):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The gradient of .* is dense")
            checked_gradient(loss, None)
    else:
        assert is_sparse(checked_gradient(loss)["t"])


SECTIONS = {
    "entrywise": lambda t, w, i: jnp.tanh(t)[i],
    "cast_in_scan": lambda t, w, i: lax.map(lambda j: t.astype("bfloat16")[j], i.reshape(4, -1)),
    "before_bags": lambda t, w, i: embedding_bag(jnp.tanh(t), i.reshape(4, -1)),
    "normalized": lambda t, w, i: KEEP_ROWS_APART["normalized"](t, w, i)[i],
    "projected": lambda t, w, i: jnp.take(t @ w, i, axis=0),
    "moved": lambda t, w, i: KEEP_ROWS_APART["permuted"](t.at[0].set(0), w, i)[i],
}


@pytest.mark.parametrize("name", SECTIONS)
def test_a_step_on_a_million_rows_needs_under_a_hundredth_of_the_table(name):
    tx = jaxsparse.sgd(0.1)

    def step(p, ids):
        grad = jaxsparse.grad(
            lambda p: jnp.sin(SECTIONS[name](p["t"], p["w"], ids)).sum(), sparse=SPARSE_TABLE
        )
        return jaxsparse.apply_gradients(tx, grad(p), tx.init(p), p)[0]

    compiled = compile_as_users_do(jax.jit(step, donate_argnums=0).lower(LARGE, MANY_IDS))
    assert extra_bytes(compiled) < 0.01 * LARGE_BYTES


@pytest.mark.parametrize("f", [lambda t: 3 * t, lambda t: t[:, 4:], lambda t: t.astype("bfloat16")])
def test_the_gradient_of_a_pooled_lookup_keeps_one_row_for_each_bag(f):
    def step(t, ids):
        grad = jaxsparse.grad(lambda t: jnp.sin(f(t)[ids].mean(1)).sum())(t)
        return jaxsparse.apply_gradients(jaxsparse.sgd(0.1), grad, jaxsparse.sgd(0.1).init(t), t)[0]

    program = jax.make_jaxpr(step)(LARGE["t"], MANY_IDS.reshape(8, 32))
    assert (8, 16) in [x.aval.shape for x in program.eqns[-1].invars]


def test_lora_costs_the_batch_whether_its_base_is_closed_over_or_an_argument():
    def loss(p, base, ids):
        return jnp.sin(jnp.take(base + p["t"] @ p["w"], ids, axis=0)).sum()

    base, gradient = normal(2, 24, 4), jaxsparse.grad(loss, sparse=SPARSE_TABLE)
    assert is_sparse(checked_gradient(lambda p, i: loss(p, base, i % 24))["t"])
    program = jax.make_jaxpr(gradient)(LARGE, LARGE["t"], MANY_IDS)
    assert all(x.aval.size < 1e5 for eqn in equations(program.jaxpr) for x in eqn.outvars)


@pytest.mark.parametrize("name", ["projected", "normalized", "layer_norm"])
def test_a_gradient_that_is_dense_as_written_stays_dense_by_default(name):
    loss = loss_of(KEEP_ROWS_APART[name])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The gradient of \['t'\] is dense.*sparse=True")
        assert not any(map(is_sparse, jax.eval_shape(jaxsparse.grad(loss), LARGE, IDS).values()))


def test_the_warning_for_a_row_that_is_set_names_the_line_and_the_fix():
    gradient = jaxsparse.grad(lambda t: t.at[0].set(0)[IDS].sum())
    with pytest.warns(UserWarning, match=r"dense.*test_lookups_first.py:\d+.*Pass sparse=True"):
        assert not is_sparse(jax.eval_shape(gradient, small()["t"]))


def test_sparse_true_moves_a_lookup_of_more_ids_than_rows():
    loss = loss_of(KEEP_ROWS_APART["projected"])
    assert is_sparse(
        jax.eval_shape(jaxsparse.grad(loss, sparse=SPARSE_TABLE), small(), MANY_IDS)["t"]
    )


def test_padding_touches_no_row_and_gives_no_nan():
    def loss(p, ids):
        table = p["t"] / jnp.linalg.norm(p["t"], axis=1, keepdims=True) @ p["w"]
        return jnp.sin(embedding_bag(table, ids)).sum()

    def by_hand(p):
        rows = p["t"][np.array([3, 5])]
        return jnp.sin((rows / jnp.linalg.norm(rows, axis=1, keepdims=True) @ p["w"]).sum(0)).sum()

    params = small()
    params["t"][[0, -1]] = 0  # The rows that padding would read, if it were clipped or wrapped.
    grads = jax.jit(jaxsparse.grad(loss, sparse=SPARSE_TABLE))(params, np.array([[-1, 3, 5]]))
    assert touched(grads["t"]) == {3, 5}
    assert_close(grads, jax.jit(jax.grad(by_hand))(params))


TOUCHED = {
    "row_set": {1, 7, 23},  # Row 0 is replaced, and id 40 gets no gradient.
    "permuted": {19, 13, 21, 20},
    "joined": {0, 6, 2},
}


@pytest.mark.parametrize("name", TOUCHED)
def test_only_the_rows_that_reach_the_loss_are_touched(name):
    ids = np.array([1, 7, 1, -1, 0, 99], np.int32)
    gradient = jaxsparse.grad(loss_of(KEEP_ROWS_APART[name]), sparse=SPARSE_TABLE)
    assert touched(jax.jit(gradient)(small(), ids)["t"]) == TOUCHED[name]


def test_dropout_on_a_whole_table_keeps_its_random_bits():
    def dropout(t, w, i):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, t.shape), t, 0) @ w

    assert is_sparse(checked_gradient(loss_of(dropout))["t"])


def test_a_table_that_is_also_returned_or_read_whole_keeps_its_values():
    def loss(p, ids):
        table = p["t"] @ p["w"]
        return (table[ids] @ lax.stop_gradient(table).T).sum(), {"table": table, "note": "kept"}

    grads, aux = jaxsparse.grad(loss, has_aux=True, sparse=SPARSE_TABLE)(small(), IDS)
    assert (is_sparse(grads["t"]), aux["note"]) == (True, "kept")
    expected = jax.jit(jax.grad(lambda p: loss(p, IDS)[0]))(small())
    assert_close((grads, aux["table"]), (expected, small()["t"] @ small()["w"]), 1e-4, 1e-4)


NOT_WORTH_MOVING = {
    "used_whole": lambda h, i: h[i].sum() + h.sum(),
    "attended_to": lambda h, i: (h + jax.nn.softmax(h @ h.T) @ h)[i].sum(),
    "read_often": lambda h, i: sum(h[i + shift].sum() for shift in range(5)),
    "read_in_a_loop": lambda h, i: lax.map(lambda shift: h[i + shift], jnp.arange(5)).sum(),
}


@pytest.mark.parametrize("name", NOT_WORTH_MOVING)
def test_work_is_not_repeated_on_rows_where_that_would_cost_more(name):
    gradient = jaxsparse.value_and_grad(
        lambda p: NOT_WORTH_MOVING[name](jnp.tanh(p["t"] @ p["w"]), IDS), sparse=False
    )
    program = jax.make_jaxpr(gradient)(small())
    assert [eqn.primitive.name for eqn in equations(program.jaxpr)].count("tanh") == 1


def test_a_loss_with_nothing_to_move_is_called_once():
    calls = []

    def loss(p):
        calls.append(None)
        logits = jax.nn.log_softmax(p["t"][IDS] @ p["w"])
        return (
            jnp.take_along_axis(logits, IDS[:, None] % 4, 1).sum() + logits[np.arange(6), 0].sum()
        )

    jax.eval_shape(jaxsparse.grad(loss), small())
    assert len(calls) == 1


def test_the_rewrite_leaks_no_tracer():
    loss = loss_of(KEEP_ROWS_APART["projected"], lookup=WRAPPERS["scan"](LOOKUPS["index"]))
    with jax.checking_leaks():
        grads = jax.eval_shape(jaxsparse.grad(loss, sparse=SPARSE_TABLE), small(), IDS)
    assert is_sparse(grads["t"])


def test_side_effects_happen_once():
    seen = []

    def loss(p, ids):
        table = p["t"] @ p["w"]
        jax.debug.callback(seen.append, table.sum())
        return table[ids].sum()

    jax.block_until_ready(jax.jit(jaxsparse.grad(loss, sparse=SPARSE_TABLE))(small(), IDS))
    jax.effects_barrier()
    assert_close(seen, [(small()["t"] @ small()["w"]).sum()], 1e-4)


def test_a_custom_gradient_may_close_over_a_value_of_the_loss():
    def loss(p, ids):
        scale = jnp.cos(ids.sum() * 1.0)
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        return jnp.sin(scaled(jnp.tanh(p["t"])[ids])).sum()

    assert is_sparse(checked_gradient(loss)["t"])


def test_single_entries_are_cut_from_rows_that_were_regrouped():
    transforms = (KEEP_ROWS_APART[name] for name in ("projected", "heads"))
    assert is_sparse(checked_gradient(loss_of(*transforms, lookup=LOOKUPS["entries"]))["t"])


def test_a_custom_rule_gives_the_value_too():
    def rescaled(t, w, i):
        f = jax.custom_vjp(lambda t: t)
        f.defvjp(lambda t: (2 * t, None), lambda _, g: (g,))
        return f(t) @ w

    assert is_sparse(checked_gradient(loss_of(rescaled))["t"])


def test_a_loss_that_cannot_be_called_twice_is_differentiated_as_written():
    batches = iter([IDS])
    grad = jax.eval_shape(jaxsparse.grad(lambda t: jnp.tanh(t)[next(batches)].sum()), small()["t"])
    assert is_sparse(grad)


def test_rows_read_lists_only_the_rows_that_a_moved_lookup_reads():
    loss = loss_of(*(KEEP_ROWS_APART[name] for name in ("normalized", "permuted", "projected")))
    rows = jax.jit(jaxsparse.rows_read(loss))(small(), IDS[:4])
    assert (rows["t"].tolist(), rows["w"].tolist()) == ([19, 13, 19, 21], [0, 1, 2, 3])


def test_second_derivatives_are_those_of_jax():
    loss = loss_of(KEEP_ROWS_APART["custom_jvp"], KEEP_ROWS_APART["projected"])

    def both(p):
        ours = jax.grad(
            lambda p: jaxsparse.global_norm(jaxsparse.grad(loss, sparse=SPARSE_TABLE)(p, ids))
        )
        return ours(p), jax.grad(lambda p: jaxsparse.global_norm(jax.grad(loss)(p, ids)))(p)

    ids = IDS % 24
    assert_close(*jax.jit(both)(small()), 1e-3, 1e-3)

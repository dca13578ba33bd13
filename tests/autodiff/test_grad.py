"""grad gives JAX's values, and gives each leaf the form that its use calls for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse
from jaxsparse import is_sparse
from tests.helpers import assert_close, normal

IDS = np.array([1, 1, 4])


def table():
    return jnp.asarray(normal(0, 12, 4))


def tied(p):
    return (p["t"][IDS] @ p["t"].T).sum()


DENSE_USES = {
    "tied": tied,
    "penalised": lambda p: p["t"][IDS].sum() + (p["t"] ** 2).sum(),
    "most_rows": lambda p: p["t"][IDS].sum() + p["t"][1:].sum(),
    "one_column": lambda p: p["t"][IDS].sum() + p["t"][:, 0].sum(),
    "unknown_primitive": lambda p: jnp.cumsum(p["t"], 0)[IDS].sum(),
    "overwritten": lambda p: p["t"].at[1].set(0)[IDS].sum(),
    "in_one_branch": lambda p: lax.cond(True, lambda: p["t"][IDS].sum(), lambda: p["t"].sum()),
    "in_a_loop": lambda p: lax.map(lambda i: p["t"][i].sum() * p["t"].sum(), jnp.array(IDS)).sum(),
    "decaying_carry": lambda p: lax.scan(lambda t, i: (t / 2, t[i]), p["t"], jnp.array(IDS))[
        1
    ].sum(),
    "swapping_carry": lambda p: lax.scan(
        lambda c, i: (c[::-1], c[0][i]), (p["t"], p["t"] * 2), jnp.array(IDS)
    )[1].sum(),
}


@pytest.mark.parametrize("name", DENSE_USES)
def test_a_table_used_whole_is_dense_and_warns_once(name):
    loss, params = DENSE_USES[name], {"t": table()}
    gradient = jaxsparse.grad(loss)
    with pytest.warns(UserWarning, match=r"\['t'\] is dense.*test_grad.py:\d+") as caught:
        grads = gradient(params), gradient(params)
    assert len(caught) == 1
    assert not is_sparse(grads[0]["t"])
    assert_close(grads[0], jax.jit(jax.grad(loss))(params))
    assert_close(jax.jit(jaxsparse.grad(loss, sparse=False))(params), grads[0])


def test_sparse_true_names_the_leaf_and_the_line():
    with pytest.raises(
        ValueError, match=rf"\['t'\].*test_grad.py:{tied.__code__.co_firstlineno + 1}"
    ):
        jaxsparse.grad(tied, sparse={"t": True})({"t": table()})


@pytest.mark.parametrize(
    "loss",
    [lambda t: 1.0, lambda t: t[3].sum() + t[-1, 2], lambda t: t[2:8:3, 1:].sum(),
     lambda t: lax.dynamic_slice(t, (2, 0), (2, 4)).sum(), lambda t: lax.stop_gradient(t).sum()],
)  # fmt: skip
def test_unused_and_statically_sliced_leaves_are_sparse_only_on_request(loss):
    default, asked = (jaxsparse.grad(loss, sparse=wish)(table()) for wish in (None, True))
    assert (is_sparse(default), is_sparse(asked)) == (False, True)
    assert_close((default, asked), (jax.jit(jax.grad(loss))(table()),) * 2)


def test_dense_layers_stay_dense_and_quiet_when_their_outputs_are_indexed():
    def loss(p):
        values = jnp.eye(4) @ p["w"] + p["b"][None, :]
        labels = jnp.array([0, 2, 2, 1])
        return values[jnp.arange(4), labels].sum() + jax.nn.log_softmax(values)[0, labels].sum()

    params = {"w": table()[:4], "b": table()[0]}
    for f in (loss, lambda p: (jnp.eye(4) @ p["w"] + p["b"][None, :])[IDS % 4, IDS % 3].sum()):
        grads = jax.jit(jaxsparse.grad(f))(params)
        assert not any(map(is_sparse, grads.values()))
        assert_close(grads, jax.jit(jax.grad(f))(params))


def test_arguments_and_auxiliary_output_are_those_of_jax():
    def loss(a, mode, b, *, scale):
        assert mode == "train"
        return scale * (a[IDS] * b["t"][IDS]).sum(), {"rows": a[IDS], "note": mode, "n": 3}

    args, wish = (table(), "train", {"t": table() + 1}), lambda p: (True, {"t": False})
    (value, aux), grads = jaxsparse.value_and_grad(loss, (0, -1), True, sparse=wish)(*args, scale=2)
    expected = jax.value_and_grad(lambda a, b: loss(a, "train", b, scale=2)[0], (0, 1))(*args[::2])
    assert_close((value, grads), expected)
    assert (is_sparse(grads[0]), is_sparse(grads[1]["t"])) == (True, False)
    assert (aux["note"], aux["n"], aux["rows"].shape) == ("train", 3, (3, 4))


def test_only_rows_that_were_read_are_touched(backend):
    def loss(t, taken):
        return 0 * t[jnp.array([-1])].sum() + lax.cond(taken, lambda: t[IDS].sum(), lambda: 0.0)

    for taken, rows in ((False, {11}), (True, {1, 4, 11})):
        assert set(jaxsparse.grad(loss)(table(), taken).indices.tolist()) - {12} == rows


def test_a_loss_that_is_not_finite_still_gives_its_gradient():
    value, grad = jaxsparse.value_and_grad(lambda t: t[IDS].sum() + jnp.nan)(table())
    assert np.isnan(value)
    assert grad.to_dense().sum() == 12


def test_no_ids_give_an_empty_gradient(backend):
    grad = jaxsparse.grad(lambda t: t[jnp.zeros(0, int)].sum(), sparse=True)(table())
    assert grad.values.shape == (0, 4)


def test_it_composes_with_vmap_and_with_itself(backend):
    def loss(t, ids):
        return jnp.sin(t[ids]).sum()

    ids = jnp.array([[1, 1], [2, 3]])
    each = jax.vmap(lambda i: jaxsparse.grad(loss)(table(), i).to_dense())(ids)
    assert_close(each, jax.vmap(jax.grad(loss), (None, 0))(table(), ids))
    curvature = jax.grad(lambda t: jaxsparse.global_norm(jaxsparse.grad(loss)(t, IDS)))(table())
    assert_close(curvature, jax.grad(lambda t: jnp.linalg.norm(jax.grad(loss)(t, IDS)))(table()))


def test_no_table_sized_gradient_is_traced_even_without_jit():
    def loss(t):
        return lax.map(lambda i: jnp.take(t, i, axis=0), jnp.array(IDS)).sum()

    text = str(jax.make_jaxpr(jaxsparse.grad(loss))(jnp.ones((1234, 4))))
    assert "f32[1234,4] =" not in text
    assert "f32[1234,4] =" in str(jax.make_jaxpr(jax.grad(loss))(jnp.ones((1234, 4))))


def test_remat_keeps_its_barrier():
    loss = jax.checkpoint(lambda t: jnp.sin(t[IDS]).sum())
    assert "optimization_barrier" in jax.jit(jaxsparse.grad(loss)).lower(table()).as_text()


def test_mistakes_say_what_to_do():
    with pytest.raises(ValueError, match="tree of booleans"):
        jaxsparse.grad(tied, sparse={"u": True})({"t": table()})
    with pytest.raises(TypeError, match="pair"):
        jaxsparse.grad(tied, has_aux=True)({"t": table()})
    with pytest.raises(TypeError, match="by position"):
        jaxsparse.grad(tied, 1)({"t": table()})

"""rows_read follows a lookup back through whatever only moves a table's entries, and does no more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxsparse
from tests.helpers import normal

IDS = np.array([1, 7, 1, -1, 0, 12], np.int32)
LOOKUPS = {
    "columns": lambda t, i: t[:, :4][i],
    "tail": lambda t, i: t[1:][i],
    "strided": lambda t, i: t[2::3, 1::2][i],
    "transposed": lambda t, i: t.T[:, i],
    "split_columns": lambda t, i: jnp.split(t, 2, 1)[1][i],
    "split_rows": lambda t, i: jnp.split(t, 2)[1][i],
    "joined_rows": lambda t, i: jnp.concatenate([jnp.ones((2, 6)), t, jnp.ones((1, 6))])[i],
    "joined_columns": lambda t, i: jnp.concatenate([jnp.ones((len(t), 1)), t], 1)[i],
    "stacked": lambda t, i: jnp.stack([jnp.ones_like(t), t])[i % 2, i],
    "unstacked": lambda t, i: jnp.unstack(t.reshape(3, -1, 6))[2][i],
    "flat": lambda t, i: t.reshape(-1)[5 * i],
    "narrower": lambda t, i: t.reshape(-1, 2)[i],
    "new_axes": lambda t, i: t[None, :, None][0, i],
    "static_member": lambda t, i: t.reshape(4, -1, 6)[1][i],
    "dynamic_member": lambda t, i: t.reshape(4, -1, 6)[i[1] % 4][i],
    "every_member": lambda t, i: t.reshape(4, -1, 6)[:, i],
    "scanned_members": lambda t, i: lax.map(lambda t: t[i], t.reshape(4, -1, 6)),
    "window": lambda t, i: lax.dynamic_slice(t, (i[1], 0), (60, 6))[i],
    "carried": lambda t, i: lax.scan(lambda t, j: (t, t[j]), t, i)[1],
    "returned": lambda t, i: jnp.tanh(jax.jit(lambda t: t[3:].T)(t)).T[i],
}


def listed(ids):
    return set(np.asarray(ids).tolist()) - {-1}


def listed_and_needed(lookup):
    """A row is needed if the dense gradient of a sum has it."""

    def loss(t, i):
        return lookup(t, i).sum()

    both = jax.jit(lambda *args: (jaxsparse.rows_read(loss)(*args), jax.grad(loss)(*args)))
    ids, grad = both(normal(0, 120, 6), IDS)
    return listed(ids), listed(np.flatnonzero(np.asarray(grad).any(1)))


@pytest.mark.parametrize("name", LOOKUPS)
def test_just_the_rows_that_are_needed_are_listed(name):
    found, needed = listed_and_needed(LOOKUPS[name])
    assert found == needed


@pytest.mark.parametrize("width", [4, 9, 12])
def test_a_lookup_that_straddles_rows_lists_them_all(width):
    found, needed = listed_and_needed(lambda t, i: t.reshape(-1, width)[i])
    assert needed <= found
    assert len(found) <= 2 * len(IDS)


def test_a_member_of_a_stack_gives_ids_for_both_dimensions():
    members, rows = jaxsparse.rows_read(lambda t: t[1][IDS].sum())(jnp.ones((3, 20, 2)))
    assert (members.tolist(), rows.tolist()) == ([1] * 6, (IDS % 20).tolist())


def test_joined_tables_each_get_their_own_rows():
    rows = jaxsparse.rows_read(lambda p: jnp.concatenate(p)[IDS].sum())([jnp.ones((7, 2))] * 2)
    assert list(map(listed, rows)) == [{0, 1}, {0, 5, 6}]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: lambda i: lax.map(f, i),
        lambda f: lambda i: lax.cond(i[0] > 0, f, jnp.zeros_like, i),
    ],
    ids=["plain", "jit", "scan", "cond"],
)
def test_nothing_is_printed_called_back_or_written(wrap, capsys):
    calls, count = [], jax.new_ref(jnp.zeros(()))

    def noisy(i):
        jax.debug.print("hi")
        io_callback(lambda: calls.append(1), None)
        count[...] += 1
        return i + 1

    ids = jaxsparse.rows_read(lambda t: t[wrap(noisy)(jnp.array([1, 2]))].sum())(jnp.ones((5, 2)))
    jax.effects_barrier()
    assert (ids.tolist(), calls, count[...], capsys.readouterr().out) == ([2, 3], [], 0, "")


def test_ids_that_need_a_side_effect_give_every_row():
    place, table = jax.new_ref(jnp.array([1])), jnp.ones((3, 2))

    def advancing(t):
        place[...] += 1
        return t[place[...]].sum()

    assert listed(jaxsparse.rows_read(advancing)(table)) == {0, 1, 2}
    assert listed(jaxsparse.rows_read(lambda t: t[place[...]].sum())(table)) == {1}

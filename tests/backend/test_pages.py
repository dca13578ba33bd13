import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse
from jaxsparse._backend import pages

MIB = 1 << 20
TABLE = jax.ShapeDtypeStruct((100_000, 32), jnp.float32)


@pytest.fixture
def advised(monkeypatch):
    calls = []
    monkeypatch.setattr(pages, "_madvise", lambda: lambda *call: calls.append(call[:2]))
    return calls


@pytest.mark.parametrize(
    ("address", "size", "expected"),
    [
        (2 * MIB, 8 * MIB, [(2 * MIB, 8 * MIB)]),
        (2 * MIB + 64, 9 * MIB, [(4 * MIB, 6 * MIB)]),
        (2 * MIB, 8 * MIB - 1, []),
    ],
)
def test_only_whole_pages_inside_a_large_table_are_moved(advised, address, size, expected):
    pages.prefer_huge_pages(address, size)
    assert advised == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The state is not in the CPU's memory.")
def test_init_moves_the_table_and_each_large_table_of_state(advised):
    table = jnp.zeros(TABLE.shape)
    state = jaxsparse.adam(0.1).init([table, jnp.zeros(5)])[0]
    firsts = [state.mu[0].unsafe_buffer_pointer(), state.nu[0].unsafe_buffer_pointer()]
    assert [start for start, _ in advised[-2:]] == [x + -x % (2 * MIB) for x in firsts]
    first = table.unsafe_buffer_pointer()
    inside = range(first + -first % (2 * MIB), first + table.nbytes - 2 * MIB, 2 * MIB)
    assert set(inside) <= {start for start, _ in advised} and len(inside) >= 5


def test_a_traced_init_moves_nothing(advised):
    jax.eval_shape(jaxsparse.adam(0.1).init, TABLE)
    assert not advised


def test_moved_state_keeps_its_values_and_can_be_donated():
    state = jaxsparse.adagrad(0.1, 0.25).init(jnp.zeros(TABLE.shape))[0].sum_of_squares
    address = state.unsafe_buffer_pointer()
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(state)
    assert doubled.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(doubled, 0.5)


@pytest.mark.parametrize("setting", ["always madvise [never]", "[always] madvise never", None])
def test_the_systems_own_choice_stands(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_SETTING", tmp_path / "enabled")
    if setting:
        pages._SETTING.write_text(setting)
    assert pages._madvise.__wrapped__() is None

"""Compares the kernels with the XLA form. CI also runs this file under the sanitizers."""

import concurrent.futures
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsparse
from jaxsparse import SparseRows
from jaxsparse._backend.kernels import library
from jaxsparse._backend.kernels.abi import INSTRUCTION_SETS
from tests.helpers import EXAMPLES, assert_close, assert_same_bits, normal
from tests.rules import KERNEL_RULES, KINDS_OF_STATE

pytestmark = pytest.mark.usefixtures("native")


def each_instruction_set():
    """Switches the kernels to each instruction set that the processor has, and yields its name.

    The best one comes last, so the kernels are left as they were found.
    """
    for number, name in enumerate(INSTRUCTION_SETS):
        if library().jaxsparse_use_instruction_set(number):
            yield name


def program(name):
    def step(table, state, ids, values):
        if name == "exact":
            table, state = jaxsparse.catch_up(table, state, ids // 2)
        updates, state = KERNEL_RULES[name].tx.update(
            SparseRows(ids, values, table.shape), state, table
        )
        return jaxsparse.apply_updates(table, updates, key=jax.random.key(0)), state, updates.values

    return jax.jit(step)


def draw_ids(rng, rows, count, pattern):
    ids = {
        "uniform": rng.integers(-1, rows + 1, count),
        "skewed": rng.zipf(1.2, count) % rows,
        "last_row": np.full(count, rows - 1),
        "wild": rng.choice([-(2**31), 2**31 - 1, rows, -1, 0], count),
    }
    return ids[pattern].astype(np.int32)


@pytest.mark.parametrize("name", KERNEL_RULES)
def test_every_rule_matches_xla_on_every_instruction_set(name):
    check_against_xla(name, (9_000, 9_001), (19,), "uniform", "float32")


@settings(max_examples=2 * EXAMPLES)
@given(
    name=st.sampled_from(list(KERNEL_RULES)),
    size=st.sampled_from([(9_000, 9_001), (3, 1), (50_000, 300), (40, 9_001)]),
    row=st.one_of(st.sampled_from([(19,), (), (2, 17)]), st.tuples(st.integers(1, 70))),
    pattern=st.sampled_from(["uniform", "skewed", "last_row", "wild"]),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
)
def test_generated_steps_match_xla_on_every_instruction_set(name, size, row, pattern, dtype):
    check_against_xla(name, size, row, pattern, dtype)


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        *((name, 32, "bfloat16") for name in KERNEL_RULES),
        *itertools.product([*KINDS_OF_STATE, "exact"], [16, 64], ["float32"]),
    ],
)
def test_widths_with_specialized_loops(name, width, dtype):
    check_against_xla(name, (900, 2_000), (width,), "skewed", dtype)


@pytest.mark.parametrize(
    "name", ["rowwise_adagrad", "partial_rowwise_adam", "rowwise_rmsprop", "per_row_adam", "exact"]
)
def test_several_runs_that_add_up_to_such_a_width(name):
    check_against_xla(name, (900, 2_000), (2, 16), "uniform", "float32")


def check_against_xla(name, size, row, pattern, dtype):
    (rows, count), rng = size, np.random.default_rng(0)
    with jax.enable_x64(dtype == "float64"):
        table, step = jnp.array(normal(0, rows, *row).astype(dtype)), program(name)
        batches = [
            (draw_ids(rng, rows, count, pattern), normal(i, count, *row).astype(dtype))
            for i in (1, 2)
        ]
        operands = *step(table, KERNEL_RULES[name].tx.init(table), *batches[0])[:2], *batches[1]
        results = [jax.block_until_ready(step(*operands)) for _ in each_instruction_set()]
        # Without its kernel, XLA's rule would be compared with itself.
        assert f'rules = "{KERNEL_RULES[name].kernel}"' in step.lower(*operands).as_text()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
            expected = program(name)(*operands)
    assert_same_bits(results[1:], results[:-1])
    for actual, wanted in zip(jax.tree.leaves(results[0]), jax.tree.leaves(expected), strict=True):
        # A float32 rounding error can tip a half-precision result to its neighbour.
        half = "16" in actual.dtype.name or (name == "exact" and "16" in dtype)
        tolerance = 2**-7 if half else 1e-11 if dtype == "float64" else 1e-4
        assert_close(actual, wanted, tolerance, tolerance / 10)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("stochastic", [False, True])
def test_every_half_precision_number_is_rounded_as_xla_rounds_it(dtype, stochastic, monkeypatch):
    table = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(256, 256)
    with np.errstate(all="ignore"):
        widened = table.astype(np.float32)
        gap = float(jnp.finfo(dtype).eps) * 2 ** np.floor(np.log2(np.abs(widened)))
        changes = [np.nan_to_num(gap * factor, posinf=0) for factor in (0, 0.5, 0.3, -1.5)]
    changes += [normal(0, 256, 256) * scale for scale in (1e-7, 1e4)]

    def moved():
        key = jax.random.key(0) if stochastic else None
        updates = (SparseRows(np.arange(256), change, table.shape) for change in changes)
        return np.array(
            [jaxsparse.apply_updates(table, u, key=key).astype("float32") for u in updates]
        )

    results = [moved() for _ in each_instruction_set()]
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
    expected = moved()
    for result in results:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("rows", [1, 100, 70_000, 2**31 - 1])
@pytest.mark.parametrize("pattern", ["uniform", "skewed", "last_row", "wild"])
def test_grouping_in_parallel_finds_every_row(rows, pattern):
    ids, values = draw_ids(np.random.default_rng(0), rows, 40_000, pattern), np.arange(40_000) % 7
    x = SparseRows(jnp.array(ids), values.astype(np.float32), (rows,))
    inside = (ids >= 0) & (ids < rows)
    expected, places = np.unique(ids[inside], return_inverse=True)
    padding = len(x.indices) - len(expected)
    np.testing.assert_array_equal(x.indices, np.pad(expected, (0, padding), constant_values=rows))
    np.testing.assert_array_equal(
        x.values, np.pad(np.bincount(places, values[inside]), (0, padding))
    )


def test_python_threads_do_not_disturb_each_other():
    step = program("nadamw")

    def train(seed):
        rng, table = np.random.default_rng(seed), jnp.zeros((5_000, 16))
        state = KERNEL_RULES["nadamw"].tx.init(table)
        for i in range(8):
            table, state, _ = step(
                table, state, draw_ids(rng, 5_000, 10_000, "uniform"), normal(i, 10_000, 16)
            )
        return np.array(table)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_same_bits(list(pool.map(train, range(6))), list(map(train, range(6))))

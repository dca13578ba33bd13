"""Checks that dividing work for many threads changes no bit, and that a CPU quota is found."""

import ctypes

import jax
import numpy as np
import pytest

from jaxsparse import _backend
from jaxsparse._backend import Entries, Job, Overwrite
from jaxsparse._backend.kernels import library, threads
from tests.helpers import assert_close, assert_same_bits, normal

COUNT = 300_000


@pytest.fixture
def for_each_thread_count(native):
    """Returns a function that runs a program as for several thread counts, and compares the bits."""

    def run(program, *operands):
        results = []
        for count in 1, 2, 5, 16, 64:
            library().jaxsparse_simulate_threads(ctypes.c_int64(count))
            results.append(jax.block_until_ready(program(*operands)))
        assert_same_bits(results[1:], results[:-1])
        return results[0]

    yield run
    library().jaxsparse_simulate_threads(ctypes.c_int64(0))


def each_pattern(rows):
    rng = np.random.default_rng(0)
    patterns = (
        (rng.zipf(1.3, COUNT) * 7919) % (rows + 2) - 1,
        rng.integers(-1, rows + 1, COUNT),
        np.full(COUNT, rows - 1),
        rng.choice([-(2**31), 2**31 - 1, rows, -1, 0], COUNT),
        np.full(COUNT, -1),
    )
    return (ids.astype(np.int32) for ids in patterns)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "factors", "dtype"),
    [(3, 0, "float64"), (50_000, 0, "bfloat16"), (50_000, 1, "float32"), (900, 2, "float16")],
)
def test_sums_do_not_depend_on_the_thread_count(for_each_thread_count, rows, factors, dtype):
    @jax.jit
    def sum_and_add(grad):
        jobs = Job(grad, output="cleared"), Job(grad, param=np.zeros((rows, 5), "f"), output="add")
        summed, added = _backend.step(jobs if dtype != "float64" else jobs[:1] * 2)
        return summed.update, added.output

    values = normal(0, 50 if factors else COUNT, 5).astype(dtype)
    source = np.arange(COUNT, dtype=np.int32) % 50 if factors else None
    weights = normal(1, COUNT) if factors == 2 else None
    terms = values.astype(float)[slice(None) if source is None else source]
    terms = terms if weights is None else terms * weights[:, None]
    for ids in each_pattern(rows):
        with jax.enable_x64(dtype == "float64"):
            grad = Entries(ids, values, rows, False, source, weights)
            summed, added = for_each_thread_count(sum_and_add, grad)
        real = (ids >= 0) & (ids < rows)
        expected = np.stack([np.bincount(ids[real], x, rows) for x in terms[real].T], axis=1)
        touched = np.unique(ids[real])
        assert np.asarray(summed.ids).tolist() == [*touched, *[rows] * (rows - len(touched))]
        assert_close(np.asarray(summed.values)[: len(touched)], expected[touched], 1e-4, 0.02)
        if dtype != "float64":
            assert_close(added, expected, 1e-4, 0.02)


@pytest.mark.kernels
def test_overwritten_rows_do_not_depend_on_the_thread_count(for_each_thread_count):
    table, values = normal(0, 5_000, 4), normal(1, COUNT, 4)
    overwrite = jax.jit(_backend.overwrite)
    for ids in each_pattern(len(table)):
        expected, real = table.copy(), (ids >= 0) & (ids < len(table))
        expected[ids[real]] = values[real]
        assert_same_bits(for_each_thread_count(overwrite, Overwrite(table, ids, values)), expected)


@pytest.mark.kernels
def test_marks_are_set_only_inside_their_table(native):
    marks, mark = np.zeros(5_000, bool), np.ones(1, bool)
    overwrite = jax.jit(_backend.overwrite)
    for ids in each_pattern(len(marks)):
        assert_same_bits(overwrite(Overwrite(marks, ids, mark)), np.isin(range(5_000), ids))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_lookup_widens_every_half_precision_number_exactly(native, dtype):
    table = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 32)
    wide = np.asarray(
        jax.jit(_backend.sum_bags)(_backend.Bags(table, np.int32(range(2048))[:, None]))
    )
    with np.errstate(invalid="ignore"):
        expected = table.astype("f")
        expected[np.abs(expected) < np.finfo("f").tiny] = 0  # Kernels flush these, as XLA does.
        np.testing.assert_array_equal(
            np.where(np.abs(wide) < np.finfo("f").tiny, 0, wide), expected
        )


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ("0::/the/name/on/the/host", {"cpu.max": "5000 100000"}, 1),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (None, {}, None),
    ],
)
def test_the_tightest_quota_of_a_control_group_is_found(
    groups, files, cores, tmp_path, monkeypatch
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "ROOT", tmp_path)
    assert threads.cpu_quota() == cores

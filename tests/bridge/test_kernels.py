"""Compares the kernel that steps tensors in place with the portable form, also under sanitizers."""

import concurrent.futures

import pytest
import torch

from tests.backend.test_kernels import each_instruction_set
from tests.bridge.helpers import BUILDERS, assert_close, assert_equal, random_gradient, table

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("native")]
TABLES = [
    ((3000, 17), 1, 9000),
    ((5,), 1, 3),
    ((7, 3, 16), 2, 40),
    ((9, 2, 5), 1, 1),
    ((500, 64), 1, 900),
]


def run(name, dtype):
    params = [table(*shape, dtype=dtype) for shape, _, _ in TABLES]
    optimizer = BUILDERS[name](params, lr=0.1, maximize=True, stochastic_rounding=True)
    for seed in range(2):
        for param, (_, k, nnz) in zip(params, TABLES, strict=True):
            param.grad = random_gradient(seed, param, nnz, k)
        optimizer.step()
    if name == "ExactAdamW":
        optimizer.catch_up()
    return torch.cat([param.detach().flatten() for param in params])


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        *((name, torch.float64, 1e-10) for name in BUILDERS if name != "OptaxOptimizer"),
        *((name, torch.bfloat16, 2**-7) for name in ("AdamW", "RowWiseAdagrad", "ExactAdamW")),
    ],
)
def test_several_tables_in_one_call(name, dtype, tolerance, monkeypatch):
    results = [run(name, dtype) for _ in each_instruction_set()]
    assert_equal(results[1:], results[:-1])
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
    assert_close(results[0], run(name, dtype), tolerance)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_do_not_depend_on_torchs_thread_count(set_threads):
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(run("AdamW", torch.float32))
    assert_equal(results[1:], results[:-1])


def test_threads_that_a_step_starts_still_compute_with_subnormal_numbers(set_threads):
    param = table(3000, 64)
    optimizer = BUILDERS["SGD"]([param], lr=0.1)
    param.grad = random_gradient(0, param, 9000, 1)
    optimizer.step()
    set_threads(torch.get_num_threads() + 6)
    optimizer.step()
    halves = torch.full((1_000_000,), 2.0**-126) / 2
    assert (halves.view(torch.int32) == 1 << 22).all()


def test_python_threads_do_not_disturb_each_other():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, ["AdamW"] * 8, [torch.float32] * 8))
    assert_equal(results, [run("AdamW", torch.float32)] * 8)

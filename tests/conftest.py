import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or one worker's idle threads spin against another.

import hypothesis
import jax
import pytest

import jaxsparse

# Compiling is most of the suite's time. This spares LLVM's passes, and none of XLA's.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def use_backend(name, monkeypatch):
    if name == "native" and not os.environ.get("CI"):  # CI insists on the kernels.
        monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "native")
        try:
            jaxsparse.cpu_backend()
        except RuntimeError as error:
            pytest.skip(str(error))
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", name)
    assert jaxsparse.cpu_backend() == name
    return name


@pytest.fixture(params=["native", "xla"])
def backend(request, monkeypatch):
    return use_backend(request.param, monkeypatch)


@pytest.fixture
def native(monkeypatch):
    """For tests of the kernels themselves, which run on the CPU even where there is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield use_backend("native", monkeypatch)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Every compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()

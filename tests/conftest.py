import os

import hypothesis
import jax
import pytest

import jaxsparse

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

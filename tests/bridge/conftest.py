import contextlib
import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    """Makes new tensors CUDA ones, if both frameworks have a GPU."""
    import jax
    import torch

    on_gpu = torch.cuda.is_available() and jax.default_backend() == "gpu"
    with torch.device("cuda") if on_gpu else contextlib.nullcontext():
        yield

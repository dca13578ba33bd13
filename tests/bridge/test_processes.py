"""Checks what needs a new process: importing, forking, replicas and peak memory."""

from tests.helpers import run_python

IMPORTING = """
import os, sys
import torch, jaxsparse_torch

assert "jax" not in sys.modules
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
assert set(jaxsparse_torch.__all__) < set(dir(jaxsparse_torch))
assert not hasattr(jaxsparse_torch, "Adamax")

# The first use may come while a function is being compiled.
norm = torch.compile(lambda x: jaxsparse_torch.get_total_norm(x), backend="eager")
assert norm(torch.ones(4)) == 2
jaxsparse_torch.Adagrad([torch.ones(3)])

import jax

jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
assert len(jax.devices("cpu")) == 3
print("held")
"""


def test_forks_and_peak_memory_in_a_process_of_their_own(backend):
    # Starting a process takes seconds, so the checks share one. Only the kernels can step in a child.
    first = "forking_before_the_first_step," if backend == "native" else ""
    assert "held" in run_python("-m", "tests.bridge.scripts", f"{first}forking,memory")


def test_replicas_agree_with_one_process(tmp_path):
    assert "held" in run_python("-m", "tests.bridge.scripts", "data_parallel", tmp_path)


def test_importing_is_cheap_and_leaves_the_gpu_to_torch(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    assert "held" in run_python("-c", IMPORTING)


def test_the_users_choice_of_gpu_memory_stands(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.3")
    code = "import os, jaxsparse_torch; print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    assert run_python("-c", code).strip() == "None"

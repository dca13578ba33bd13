import pytest

from tests.helpers import run_python


@pytest.mark.parametrize("check", ["memory", "forking", "data_parallel"])
def test_in_a_process_of_its_own(check, backend, tmp_path):
    assert "held" in run_python("-m", "tests.bridge.scripts", check, tmp_path)


def test_a_child_forked_before_the_first_step_can_step(native):
    assert "held" in run_python("-m", "tests.bridge.scripts", "forking_before_the_first_step")


def test_importing_starts_no_back_end_and_leaves_the_gpu_to_torch(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    assert "held" in run_python("-m", "tests.bridge.scripts", "importing")


def test_the_users_choice_of_gpu_memory_stands(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.3")
    code = "import os, jaxsparse_torch; print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    assert run_python("-c", code).strip() == "None"

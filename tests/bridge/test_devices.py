"""Checks what the bridge does for CUDA tensors, as far as a CPU can show it."""

import pathlib
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import jaxsparse
import jaxsparse_torch as ours
from jaxsparse_torch._tensors import runtime as _runtime
from tests.bridge.helpers import assert_close, coo, random_gradient, table
from tests.conftest import use_backend


class Waits(TorchDispatchMode):
    """Counts the operators for whose results the host has to wait."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        reads = operator.__name__.startswith(("_local_scalar_dense", "nonzero", "is_nonzero"))
        self.count += reads and not args[0].is_floating_point()  # Step counts stay on the host.
        return operator(*args, **kwargs or {})


@pytest.fixture
def as_on_a_gpu(monkeypatch, device):
    use_backend("xla_gpu", monkeypatch)
    monkeypatch.setattr(_runtime, "waits_for_free", lambda tensor: False)


@pytest.mark.parametrize("rounding", [False, True])
def test_a_step_on_many_tables_looks_at_one_result_and_matches_torch(as_on_a_gpu, rounding):
    params, copies = ([table(300, 4) for _ in range(5)] for _ in range(2))
    optimizer = ours.SparseAdam(params, 0.1, stochastic_rounding=rounding)
    theirs = torch.optim.SparseAdam(copies, 0.1)
    for step in range(3):
        for i, (param, copy) in enumerate(zip(params, copies, strict=True)):
            param.grad, copy.grad = (random_gradient(10 * step + i, param, 40) for _ in range(2))
        with Waits() as waits:
            optimizer.step()
        theirs.step()
        assert waits.count == 1
    assert_close(torch.stack(params), torch.stack(copies))


def test_an_id_outside_the_last_table_stops_the_whole_step(as_on_a_gpu):
    params = [table(fill=1) for _ in range(3)]
    for param, row in zip(params, (1, 2, 10), strict=True):
        param.grad = coo([row], 1.0, param)
    with pytest.raises(IndexError, match="has id 10"):
        ours.SGD(params, lr=1).step()
    assert_close(torch.stack(params), 1.0, 0)


def test_a_pinned_tensor_reaches_jax_on_the_cpu(monkeypatch):
    tensor = torch.arange(16.0)
    if torch.cuda.is_available():
        tensor = tensor.pin_memory()
    else:
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)
    assert tensor.__dlpack_device__()[0] == torch.utils.dlpack.DLDeviceType.kDLCUDAHost
    array = ours.to_jax(tensor)
    assert (array.device.platform, array.tolist()) == ("cpu", tensor.tolist())


def test_an_unaligned_tensor_reaches_jax_aligned(device):
    array = ours.to_jax(torch.arange(17.0)[1:])
    assert array.unsafe_buffer_pointer() % 64 == 0
    assert (array + 1).tolist() == list(range(2, 18))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_need_not_be_on_the_current_gpu():
    assert ours.to_jax(torch.ones(4, device="cuda:1")).device.local_hardware_id == 1


def test_a_device_that_jax_cannot_reach_is_named(monkeypatch):
    def no_gpu(platform):
        raise RuntimeError(f"Unknown backend: {platform}")

    monkeypatch.setattr(_runtime.jax, "devices", no_gpu)
    for device, message in ("mps", "cannot reach a tensor on mps"), ("cuda", r"install .jax\[cuda"):
        with pytest.raises(RuntimeError, match=message):
            _runtime.enter(types.SimpleNamespace(is_cpu=False, device=torch.device(device)))


def test_a_system_without_proc_is_taken_not_to_have_forked(monkeypatch):
    def missing(path):
        raise FileNotFoundError(path)

    monkeypatch.setattr(pathlib.Path, "read_bytes", missing)
    assert _runtime._born_of_a_fork() is False


def test_results_do_not_follow_the_default_device(backend):
    param, rows = table(fill=0), jaxsparse.SparseRows([1, 1], [1.0, 2.0], (3,))
    param.grad = coo([3, 3], 1.0, param)
    with torch.device("meta"):
        norm, back = ours.clip_grad_norm_(param, 1.0), ours.to_torch(rows)
    assert (norm.item(), back.to_dense().tolist()) == (4, [0, 3, 0])
    assert_close(param.grad.to_dense()[3], 0.5)

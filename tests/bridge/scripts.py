"""Runs checks that need a new process: python -m tests.bridge.scripts NAME[,NAME] [FOLDER]."""

import datetime
import gc
import multiprocessing
import os
import resource
import sys
import warnings

import pytest
import torch
from torch import nn

import jaxsparse
import jaxsparse_torch as ours
from tests.bridge.helpers import BUILDERS, embedding, table, train
from tests.bridge.layers import collection, weights_of


def memory():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    torch.set_num_threads(1)  # Idle threads would spin against XLA's.
    keep = []  # The peak shows a new allocation only while all earlier ones are held.
    for name in ("SparseAdam", "OptaxOptimizer"):
        param = table(1_000_000, 64, fill=0)
        start = peak()
        keep.append(BUILDERS[name]([param], lr=0.1))
        train(keep[-1], param, range(20), nnz=2048)
        warm = peak()
        assert warm - start < 2.8 * param.nbytes, f"{name} copies a table"  # Two are its state.
        for i in range(150):  # The gradients add up to almost 0.3 of the table.
            train(keep[-1], param, [i], nnz=2047 - i)
        assert peak() - warm < 0.1 * param.nbytes, f"{name} leaks"


def _step_in_child(optimizer, layer):
    """Checks that a forked child is refused only what needs JAX itself."""
    optimizer.zero_grad()
    layer(torch.arange(256) % 16).sum().backward()
    if jaxsparse.cpu_backend() == "native":
        optimizer.step()
    else:
        with pytest.raises(RuntimeError, match="spawn"):
            optimizer.step()
    with pytest.raises(RuntimeError, match="spawn"):
        ours.to_jax(layer.weight)


def forking():
    torch.set_num_threads(2)
    torch.zeros(50_000, 64)  # Starts torch's threads, which a child must not wait for.
    layer = nn.Embedding(16, 64, sparse=True).share_memory()
    optimizer, before = ours.SGD(layer.parameters(), lr=1), layer.weight.detach().clone()
    with warnings.catch_warnings(record=True) as caught:
        for _ in range(2):  # The second epoch forks after JAX has started.
            for ids in torch.utils.data.DataLoader(range(16), batch_size=4, num_workers=2):
                optimizer.zero_grad()
                layer(ids).sum().backward()
                optimizer.step()
    assert not [w for w in caught if "JAX" in str(w.message)]
    torch.testing.assert_close(layer.weight.detach(), before - 2)
    child = multiprocessing.get_context("fork").Process(
        target=_step_in_child, args=(optimizer, layer)
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    in_child = 16 if jaxsparse.cpu_backend() == "native" else 0
    torch.testing.assert_close(layer.weight.detach(), before - 2 - in_child)


def forking_before_the_first_step():
    torch.set_num_threads(2)
    # Filling a table this large starts torch's threads.
    shared = torch.zeros(50_000, 64).share_memory_().requires_grad_()
    optimizer = ours.Adagrad([shared], lr=0.5)
    optimizer.share_memory()

    def step():  # Too small for torch to use its threads, and large enough for the kernel to.
        nn.functional.embedding(torch.arange(256), shared, sparse=True).sum().backward()
        optimizer.step()

    child = multiprocessing.get_context("fork").Process(target=step)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert (shared[:256] == -0.5).all()
    assert not shared[256:].any()


class _TwoTables(nn.Module):
    """Holds two tables whose gradients share one tensor of values."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([embedding(0.0), embedding(0.0)])

    def forward(self, ids):
        return ((self.tables[0](ids) + self.tables[1](ids)) * torch.tensor([1.0, 2.0])).sum()


def _train_replica(rank, folder):
    def run(wrap, share):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1)))
        optimizer = ours.AdamW(model.parameters(), lr=0.1)
        for ids in torch.randint(20, (8, 2, 6)):
            optimizer.zero_grad()
            model(ids[share]).square().mean().backward()
            ours.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    timeout = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    weights = run(nn.parallel.DistributedDataParallel, rank)
    replicas = [torch.empty_like(weights) for _ in range(2)]
    torch.distributed.all_gather(replicas, weights)
    assert torch.equal(*replicas)
    torch.testing.assert_close(weights, run(lambda model: model, slice(None)))

    def run_layers(wrap, share, fuse):
        torch.manual_seed(0)
        model = nn.Sequential(collection(), nn.Linear(59, 1))
        optimizer = ours.Adagrad(model.parameters(), lr=0.1, eps=0.1)
        if fuse:
            optimizer.fuse(model)
        model = wrap(model)
        for ids in torch.randint(5, (4, 4, 2, 3)):
            optimizer.zero_grad()
            model(ids[:, share]).square().mean().backward()
            optimizer.step()
        return weights_of(model)

    expected = run_layers(lambda model: model, slice(None), fuse=False)
    for fuse in False, True:
        actual = run_layers(nn.parallel.DistributedDataParallel, slice(rank, rank + 1), fuse)
        torch.testing.assert_close(actual, expected)

    model = nn.parallel.DistributedDataParallel(_TwoTables())
    optimizer = ours.SGD(model.parameters(), lr=1)
    model(torch.tensor([1, 3])).backward()
    optimizer.step()
    assert [param[1].tolist() for param in model.parameters()] == [[-1, -2]] * 2
    # If a model outlives the group, torch joins gloo's threads while it holds the GIL, and may hang.
    del model
    gc.collect()
    torch.distributed.destroy_process_group()


def data_parallel():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    ours.SGD([table()])  # Imports all that the replicas need, once for both.
    torch.multiprocessing.start_processes(_train_replica, (sys.argv[2],), 2, start_method="fork")


if __name__ == "__main__":
    for name in sys.argv[1].split(","):
        globals()[name]()
    print("held")

"""Checks that need a process of their own: python -m tests.bridge.scripts NAME [FOLDER]."""

import datetime
import multiprocessing
import os
import resource
import sys
import warnings

import torch
from torch import nn

import jaxsparse_torch as ours
from tests.bridge.helpers import BUILDERS, table, train


def memory():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    keep = []
    for name in ("SparseAdam", "OptaxOptimizer"):
        param = table(1_000_000, 64, fill=0)
        start = peak()
        keep.append(BUILDERS[name]([param], lr=0.1))
        for nnz in (1000, 500):
            train(keep[-1], param, range(100), nnz=nnz)
        warm = peak()
        assert warm - start < 2.8 * param.nbytes, f"{name} copies a table"  # Two are its state.
        for i in range(500):
            train(keep[-1], param, [i], nnz=501 + i)
        assert peak() - warm < 0.1 * param.nbytes, f"{name} leaks"


def _step_in_child(optimizer, param):
    try:
        train(optimizer, param, [0])
    except RuntimeError as error:
        os._exit(0 if "spawn" in str(error) else 2)
    os._exit(1)


def forking():
    layer = nn.Embedding(16, 2, sparse=True)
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
        target=_step_in_child, args=(optimizer, layer.weight)
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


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
    own = run(nn.parallel.DistributedDataParallel, rank)
    replicas = [torch.empty_like(own) for _ in range(2)]
    torch.distributed.all_gather(replicas, own)
    assert torch.equal(*replicas)
    torch.testing.assert_close(own, run(lambda model: model, slice(None)))
    torch.distributed.destroy_process_group()


def data_parallel():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.spawn(_train_replica, (sys.argv[2],), nprocs=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("held")

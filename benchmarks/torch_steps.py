"""Times the optimizer alone in torch: torch's optimizers, the bridge's and FBGEMM's."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import jaxsparse_torch

from .jax_steps import EPS, RATE, flat
from .measure import Contender
from .workloads import Batch, Workload

DEVICE = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"
HAS_FBGEMM = importlib.util.find_spec("fbgemm_gpu") is not None and DEVICE == "cpu"
NAMES = {"adam": "SparseAdam", "adagrad": "Adagrad", "rowwise_adagrad": "RowWiseAdagrad"}


def wait() -> None:
    """Waits for the GPU to finish its work, if a GPU is in use."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def stock(rule: str, workload: Workload, batches: list[Batch]) -> Contender:
    """Returns the optimizer of `torch.optim` that implements `rule`."""
    return _optimizer(getattr(torch.optim, NAMES[rule]), workload, batches)


def bridge(rule: str, workload: Workload, batches: list[Batch]) -> Contender:
    """Returns the optimizer of `jaxsparse_torch` that implements `rule`."""
    return _optimizer(getattr(jaxsparse_torch, NAMES[rule]), workload, batches)


def _optimizer(build: Callable[..., Any], workload: Workload, batches: list[Batch]) -> Contender:
    tables = [
        torch.zeros(rows, workload.width, device=DEVICE, requires_grad=True)
        for rows in workload.rows
    ]
    optimizer = build(tables, lr=RATE, eps=EPS)
    grads = [
        [
            torch.sparse_coo_tensor(
                torch.tensor(ids[None], dtype=torch.int64),
                torch.tensor(values),
                table.shape,
                check_invariants=False,
            ).to(DEVICE)
            for table, (ids, values) in zip(tables, batch, strict=True)
        ]
        for batch in batches
    ]

    def prepare(i: int) -> None:
        for table, grad in zip(tables, grads[i], strict=True):
            table.grad = grad

    def step(_: int) -> None:
        optimizer.step()
        wait()

    return Contender(step, lambda: flat([table.detach().cpu() for table in tables]), prepare)


def fbgemm_tables(rule: str, workload: Workload, eps: float = EPS) -> Any:
    """Returns FBGEMM's table-batched embedding, zeroed. Its backward pass also steps its tables."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, workload.width, *place) for rows in workload.rows],
        optimizer=getattr(EmbOptimType, f"EXACT_{rule.upper()}"),
        learning_rate=RATE,
        eps=eps,
        stochastic_rounding=False,
    )
    for table in module.split_embedding_weights():
        table.zero_()
    return module


def fbgemm(rule: str, workload: Workload, batches: list[Batch]) -> Contender:
    """Returns a contender that times only FBGEMM's backward pass, on bags of one id."""
    module = fbgemm_tables(rule, workload)
    ids = [
        torch.tensor(np.concatenate([g.ids for g in batch]), dtype=torch.int64) for batch in batches
    ]
    values = [torch.tensor(np.concatenate([g.values for g in batch], axis=1)) for batch in batches]
    offsets, pending = torch.arange(len(ids[0]) + 1), []
    return Contender(
        step=lambda i: pending.pop().backward(values[i]),
        moved=lambda: flat(module.split_embedding_weights()),
        prepare=lambda i: pending.append(module(ids[i], offsets)),
    )

"""Times whole Adam steps of models that score looked-up rows against each other.

Each query is a row of one table, and is scored against rows of another, of which the first is the
positive one. word2vec's skip-gram model classifies every score. BPR (Rendle et al., 2009) looks its
positive and its negative row up apart, and ranks one above the other.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array
from torch import Tensor, nn

import jaxsparse
import jaxsparse_torch

from . import torch_steps
from .jax_steps import flat
from .measure import Contender
from .torch_steps import DEVICE
from .workloads import Scoring

_RATE = 1e-3
# torch adds its eps before the bias correction, and optax after. They agree only where eps is tiny.
_EPS_IN_TORCH_ALONE, _EPS_ACROSS_FRAMEWORKS = 1e-4, 1e-12


def _start(workload: Scoring) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(workload.rows, workload.width, generator=generator) / workload.width**0.5


def _labels(workload: Scoring) -> np.ndarray:
    return np.tile(np.arange(workload.scored) == 0, (workload.queries, 1)).astype(np.float32)


def in_torch(workload: Scoring, kind: str, against_jax: bool = False) -> Contender:
    """Returns the step with SparseAdam.

    Args:
        workload: The shapes and the model.
        kind: "torch" for torch's own parts, or the bridge's `score`, "fused" or with an ordinary "grad".
        against_jax: Whether the tables will be compared with those of `in_jax`.
    """
    module, optimizers = (
        (nn, torch.optim) if kind == "torch" else (jaxsparse_torch, jaxsparse_torch)
    )
    start = _start(workload)
    model = nn.ModuleList(
        module.Embedding.from_pretrained(start.to(DEVICE, copy=True), freeze=False, sparse=True)
        for _ in range(2)
    )
    queries: Any
    contexts: Any
    queries, contexts = model
    eps = _EPS_ACROSS_FRAMEWORKS if against_jax else _EPS_IN_TORCH_ALONE
    optimizer = optimizers.SparseAdam(list(model.parameters()), lr=_RATE, eps=eps)
    if kind == "fused":
        optimizer.fuse(model)
    batches = [[torch.tensor(x, device=DEVICE).long() for x in ids] for ids in workload.draw_ids()]
    labels = torch.tensor(_labels(workload), device=DEVICE)

    def loss(query: Tensor, ids: Tensor) -> Tensor:
        if workload.ranks:
            positive, negative = ((query * contexts(x)).sum(-1) for x in ids.T)
            return nn.functional.softplus(negative - positive).sum()
        if kind == "torch":
            scores = torch.einsum("bd,bkd->bk", query, contexts(ids))
        else:
            scores = contexts.score(query, ids)
        return nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum")

    def step(i: int) -> None:
        optimizer.zero_grad()
        centres, ids = batches[i]
        loss(queries(centres), ids).backward()
        optimizer.step()
        torch_steps.wait()

    return Contender(step, lambda: flat([p.detach().cpu() - start for p in model.parameters()]))


_SPELLINGS: dict[str, Callable[[Array, Array], Array]] = {
    "einsum": functools.partial(jnp.einsum, "bd,b...d->b..."),
    "multiply": lambda query, rows: (query[:, None] * rows if rows.ndim > 2 else query * rows).sum(
        -1
    ),
}


def in_jax(workload: Scoring, spelling: str) -> Contender:
    """Returns the step in JAX, with plain indexing and scores written by "einsum" or "multiply"."""
    score, labels = _SPELLINGS[spelling], _labels(workload)
    tx = jaxsparse.adam(_RATE, eps=_EPS_ACROSS_FRAMEWORKS)

    def loss(tables: list[Array], centres: Array, ids: Array) -> Array:
        queries, contexts = tables
        query = queries[centres]
        if workload.ranks:
            positive, negative = (score(query, contexts[x]) for x in ids.T)
            return jax.nn.softplus(negative - positive).sum()
        return optax.sigmoid_binary_cross_entropy(score(query, contexts[ids]), labels).sum()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(tables: list[Array], state: Any, centres: Array, ids: Array) -> Any:
        value, grads = jaxsparse.value_and_grad(loss)(tables, centres, ids)
        return *jaxsparse.apply_gradients(tx, grads, state, tables), value

    start = _start(workload).numpy()
    tables = [jnp.array(start) for _ in range(2)]
    state, batches = tx.init(tables), jax.tree.map(jnp.array, workload.draw_ids())

    def step(i: int) -> None:
        nonlocal tables, state
        tables, state, _ = update(tables, state, *batches[i])
        for table in tables:
            table.block_until_ready()

    return Contender(step, lambda: flat([np.asarray(table) - start for table in tables]))

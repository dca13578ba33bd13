"""Times whole training steps of two models: lookups, dense layers, the gradient and the update."""

import functools
import itertools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import jaxsparse
import jaxsparse_torch

from . import torch_steps
from .jax_steps import RATE, flat
from .measure import Contender
from .torch_steps import DEVICE
from .workloads import BATCHES, MANY, Batch

BAG, HIDDEN = 4, 64
EXAMPLES = MANY.ids // BAG
EPS = 1e-3  # Large enough that rounding in a tiny gradient cannot turn into a whole step.


def _layers() -> list[np.ndarray]:
    sizes, rng = (len(MANY.rows) * MANY.width, HIDDEN, 1), np.random.default_rng(0)
    return [
        rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
        for shape in itertools.pairwise(sizes)
    ]


def _inputs(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    return np.stack([g.ids.reshape(EXAMPLES, BAG) for g in batch]), batch[0].values[:EXAMPLES, :1]


def _layer(kind: str) -> type[nn.EmbeddingBag]:
    return jaxsparse_torch.EmbeddingBag if kind == "bridge" else nn.EmbeddingBag


def recommender_in_jax(batches: list[Batch]) -> Contender:
    """Returns a contender that pools 26 tables into an MLP, and trains all of it with Adagrad."""
    tx = jaxsparse.adagrad(RATE, 0.0, EPS, eps_in_sqrt=False)

    def loss(params: Any, ids: Any, targets: Any) -> Any:
        tables, (hidden, out) = params
        pooled = jnp.concatenate(list(map(jaxsparse.embedding_bag, tables, ids)), axis=1)
        return jnp.mean((jnp.tanh(pooled @ hidden) @ out - targets) ** 2)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, batch: Any) -> Any:
        return jaxsparse.apply_gradients(tx, jaxsparse.grad(loss)(params, *batch), state, params)

    params = [jnp.zeros((rows, MANY.width)) for rows in MANY.rows], list(map(jnp.array, _layers()))
    state, inputs = tx.init(params), jax.tree.map(jnp.array, list(map(_inputs, batches)))

    def step(i: int) -> None:
        nonlocal params, state
        params, state = update(params, state, inputs[i])
        jax.block_until_ready(params)

    return Contender(step, lambda: flat(params[0]))


def recommender_in_torch(batches: list[Batch], kind: str) -> Contender:
    """Returns the model of `recommender_in_jax`, built of "torch", "bridge" or "fbgemm" parts."""
    hidden, out = layers = [torch.tensor(w, device=DEVICE, requires_grad=True) for w in _layers()]
    inputs = [
        (torch.tensor(i, device=DEVICE).long(), torch.tensor(t, device=DEVICE))
        for i, t in map(_inputs, batches)
    ]
    if kind == "fbgemm":
        module = torch_steps.fbgemm_tables("adagrad", MANY, EPS)
        tables, trained = module.split_embedding_weights(), layers
        offsets = torch.arange(0, len(tables) * MANY.ids + 1, BAG)
    else:
        bags = [
            _layer(kind).from_pretrained(
                torch.zeros(rows, MANY.width, device=DEVICE), freeze=False, mode="sum", sparse=True
            )
            for rows in MANY.rows
        ]
        tables = [bag.weight for bag in bags]
        trained = tables + layers
    build: Any = jaxsparse_torch.Adagrad if kind == "bridge" else torch.optim.Adagrad
    optimizer = build(trained, lr=RATE, eps=EPS)

    def pooled(ids: torch.Tensor) -> torch.Tensor:
        if kind == "fbgemm":
            return module(ids.view(-1), offsets)
        return torch.cat([bag(x) for bag, x in zip(bags, ids, strict=True)], dim=1)

    def step(i: int) -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(
            (pooled(inputs[i][0]) @ hidden).tanh() @ out, inputs[i][1]
        ).backward()
        optimizer.step()
        torch_steps.wait()

    return Contender(step, lambda: flat([table.detach().cpu() for table in tables]))


def text_classifier(kind: str) -> Contender:
    """Returns the step of examples/text_classifier_torch.py, built of "bridge" or "torch" parts."""
    sys.path.append("examples")
    import text_classifier_torch as example
    from common import text_task

    task = text_task.from_command_line(None, "out/unused.png", [])
    batches = list(itertools.islice(text_task.batches(task.train, 0), BATCHES))
    torch.manual_seed(0)
    model = example.Classifier(task.classes, _layer(kind)).to(DEVICE)
    # Adam and SparseAdam put eps in different places, so they agree only if it is negligible.
    options: Any = {"lr": text_task.LEARNING_RATE, "eps": 1e-14}
    optimizers: list[Any] = [jaxsparse_torch.Adam(model.parameters(), **options)]
    if kind == "torch":
        table, head = model.bag.parameters(), model.head.parameters()
        optimizers = [torch.optim.SparseAdam(table, **options), torch.optim.Adam(head, **options)]

    def step(i: int) -> None:
        example.backward(model, batches[i])
        for optimizer in optimizers:
            optimizer.step()
        torch_steps.wait()

    return Contender(step, lambda: flat([model.bag.weight.detach().cpu()]))

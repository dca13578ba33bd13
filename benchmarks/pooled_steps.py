"""Times a whole step that pools each table's bags, takes a squared error's gradient, and updates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array
from jax.typing import DTypeLike
from torch import Tensor, nn

import jaxsparse
import jaxsparse_torch

from . import torch_steps
from .jax_steps import DENSE, EPS, HALF_TOLERANCE, LAZY, RATE, flat
from .measure import Contender
from .torch_steps import DEVICE
from .workloads import BATCHES, Batch, Workload


def _by_offsets(table: Array, ids: Array, layout: Array) -> Array:
    return jaxsparse.embedding_bag(table, ids.reshape(-1), offsets=layout)


def _by_segment(table: Array, ids: Array, layout: Array) -> Array:
    return jaxsparse.embedding_bag(
        table, ids.reshape(-1), segment_ids=layout, num_segments=len(ids)
    )


# These paths pool otherwise than by embedding_bag(table, ids). Each has a lookup, and a function from
# the batch's shape to the lookup's third argument. The step is given that argument, as in real use.
_LOOKUPS: dict[str, tuple[Callable[..., Array], Callable[[int, int], Array | None]]] = {
    "plain": (lambda table, ids, _: table[ids].sum(1), lambda bags, size: None),
    "dense": (lambda table, ids, _: table[ids].sum(1), lambda bags, size: None),
    "offsets": (_by_offsets, lambda bags, size: jnp.arange(bags + 1) * size),
    "segments": (_by_segment, lambda bags, size: jnp.arange(bags * size) // size),
    "weighted": (jaxsparse.embedding_bag, lambda bags, size: jnp.ones((bags, size))),
}


def _targets(batch: Batch) -> np.ndarray:
    return np.concatenate([table.values for table in batch], axis=1)


def in_jax(
    rule: str, workload: Workload, batches: list[Batch], path: str, dtype: DTypeLike = jnp.float32
) -> Contender:
    """Returns a contender that takes the whole step in JAX.

    Args:
        rule: A key of `LAZY`.
        workload: The shapes of the tables.
        batches: The ids and targets.
        path: How the step is written. "one call" uses `embedding_bag` and `apply_gradients`, and "two
            calls" uses `tx.update` and `apply_updates`. "plain" is "two calls" with `table[ids].sum(1)`,
            and "dense" is "plain" in stock optax. "offsets", "segments", "weighted" and "clipped" add
            that option to "one call".
        dtype: The dtype of the tables.
    """
    inputs = [([jnp.array(t.ids) for t in batch], jnp.array(_targets(batch))) for batch in batches]
    tables = [jnp.zeros((rows, workload.width), dtype) for rows in workload.rows]
    return on_arrays(rule, tables, inputs, path)


def on_arrays(
    rule: str, tables: list[Array], batches: Sequence[tuple[list[Array], Array]], path: str
) -> Contender:
    """Does what `in_jax` does, given the tables, and each batch's ids for each table and targets."""
    lookup, make_extra = _LOOKUPS.get(path, (jaxsparse.embedding_bag, lambda bags, size: None))
    tx: optax.GradientTransformation = (DENSE if path == "dense" else LAZY)[rule]
    value_and_grad = jax.value_and_grad if path == "dense" else jaxsparse.value_and_grad
    if path == "clipped":  # This limit costs as much as any other, and changes no number.
        tx = optax.chain(jaxsparse.clip_by_global_norm(1e30), tx)

    def loss(tables: list[Array], ids: list[Array], extra: Array | None, targets: Array) -> Array:
        pooled = [lookup(table, x, extra) for table, x in zip(tables, ids, strict=True)]
        return jnp.sum((jnp.concatenate(pooled, axis=1) - targets) ** 2)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(tables: list[Array], state: Any, batch: Any) -> Any:
        value, grads = value_and_grad(loss)(tables, *batch)
        if path in ("two calls", "plain", "dense"):
            updates, state = tx.update(grads, state, tables)
            return jaxsparse.apply_updates(tables, updates), state, value
        return *jaxsparse.apply_gradients(tx, grads, state, tables), value

    extra = make_extra(*batches[0][0][0].shape)
    inputs = [(ids, extra, targets) for ids, targets in batches]
    state = tx.init(tables)
    memory = update.lower(tables, state, inputs[0]).compile().memory_analysis()
    assert memory is not None

    def step(i: int) -> None:
        nonlocal tables, state
        tables, state, _ = update(tables, state, inputs[i])
        for table in tables:
            table.block_until_ready()

    rows_bytes = sum(ids.size for ids in batches[0][0]) * tables[0].shape[1] * 4
    contender = Contender(
        step, lambda: flat(tables), temporaries=memory.temp_size_in_bytes / rows_bytes
    )
    if tables[0].dtype != jnp.float32:
        contender.tolerance = HALF_TOLERANCE
    return contender


def in_torch(rule: str, workload: Workload, batches: list[Batch], kind: str) -> Contender:
    """Returns the whole step in torch, built of "torch", "bridge" or "fbgemm" parts."""
    targets = [torch.tensor(_targets(batch), device=DEVICE) for batch in batches]
    ids = [
        torch.tensor(np.stack([t.ids for t in batch]), device=DEVICE).long() for batch in batches
    ]
    if kind == "fbgemm":
        module = torch_steps.fbgemm_tables(rule, workload)
        offsets = torch.arange(0, ids[0].numel() + 1, ids[0].shape[-1])

        def fused_step(i: int) -> None:
            _squared_error(module(ids[i].view(-1), offsets), targets[i]).backward()

        return Contender(fused_step, lambda: flat(module.split_embedding_weights()))

    layers, optimizers = (
        (jaxsparse_torch, jaxsparse_torch) if kind == "bridge" else (nn, torch.optim)
    )
    bags = [
        layers.EmbeddingBag.from_pretrained(
            torch.zeros(rows, workload.width, device=DEVICE), freeze=False, mode="sum", sparse=True
        )
        for rows in workload.rows
    ]
    build = getattr(optimizers, torch_steps.NAMES[rule])
    optimizer = build([bag.weight for bag in bags], lr=RATE, eps=EPS)

    def step(i: int) -> None:
        optimizer.zero_grad()
        pooled = [bag(x) for bag, x in zip(bags, ids[i], strict=True)]
        _squared_error(torch.cat(pooled, 1) if len(bags) > 1 else pooled[0], targets[i]).backward()
        optimizer.step()
        torch_steps.wait()

    return Contender(step, lambda: flat([bag.weight.detach().cpu() for bag in bags]))


def _squared_error(pooled: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(pooled, targets, reduction="sum")


def clipping(part: str) -> Contender:
    """Returns the bridge's "clip" or its SparseAdam's "step", on the gradient of torch's own layer."""
    torch.manual_seed(0)
    bag = nn.EmbeddingBag(100_000, 64, mode="sum", sparse=True, device=DEVICE)
    optimizer = jaxsparse_torch.SparseAdam(bag.parameters())
    ids = torch.randint(100_000, (BATCHES, 512, 32), device=DEVICE)

    def prepare(i: int) -> None:
        optimizer.zero_grad()
        bag(ids[i]).square().sum().backward()

    def step(_: int) -> None:
        optimizer.step() if part == "step" else jaxsparse_torch.clip_grad_norm_(bag.weight, 1.0)
        torch_steps.wait()

    return Contender(step, None, prepare)

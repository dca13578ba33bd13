"""Times whole steps through the bridge's layers: a collection of tables, and a DLRM."""

import dataclasses
import itertools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

import jaxsparse_torch

from . import pooled_steps, torch_steps
from .jax_steps import EPS, RATE, flat
from .measure import Contender
from .torch_steps import DEVICE
from .workloads import BATCHES, Features, Workload

DENSE_FEATURES = 13  # As in the Criteo data.
DLRM_EPS = 1e-3  # Large enough that rounding in a tiny gradient cannot turn into a whole step.


@dataclasses.dataclass
class Inputs:
    """Holds a workload's batches as FBGEMM takes them, which every contender is given."""

    ids: list[Tensor]
    offsets: Tensor
    targets: list[Tensor]

    @classmethod
    def of(cls, workload: Features) -> "Inputs":
        """Draws the batches. Their targets repeat, since those of wide outputs would fill memory."""
        generator = torch.Generator().manual_seed(0)
        shape = workload.bags, len(workload.rows) * workload.width
        targets = [torch.randn(shape, generator=generator).to(DEVICE) for _ in range(8)]
        lengths = np.repeat(workload.sizes, workload.bags)
        return cls(
            [torch.tensor(ids, device=DEVICE).long() for ids in workload.draw_ids()],
            torch.tensor(np.concatenate([[0], lengths.cumsum()]), device=DEVICE),
            list(itertools.islice(itertools.cycle(targets), BATCHES)),
        )


@dataclasses.dataclass
class _Tables:
    """Holds a module that pools flat ids, its tables, and its optimizer unless it steps itself."""

    pool: Callable[[Tensor, Tensor], Tensor]
    weights: list[Tensor]
    optimizers: list[torch.optim.Optimizer]

    def moved(self) -> np.ndarray:
        return flat([table.detach().cpu() for table in self.weights])


def _tables(workload: Features, kind: str, eps: float) -> _Tables:
    """Builds tables of zeros under row-wise Adagrad: "fbgemm", or a collection, "fused" or "grad"."""
    if kind == "fbgemm":
        shapes = Workload(workload.name, workload.rows, workload.width, ids=0)
        module = torch_steps.fbgemm_tables("rowwise_adagrad", shapes, eps)
        return _Tables(module, module.split_embedding_weights(), [])
    layers = {
        f"table{i}": jaxsparse_torch.EmbeddingBag.from_pretrained(
            torch.zeros(rows, workload.width, device=DEVICE), freeze=False, mode="sum"
        )
        for i, rows in enumerate(workload.rows)
    }
    bags = jaxsparse_torch.EmbeddingBagCollection(layers)
    optimizer = jaxsparse_torch.RowWiseAdagrad(bags.parameters(), lr=RATE, eps=eps)
    if kind == "fused":
        optimizer.fuse(bags)
    return _Tables(bags, list(bags.parameters()), [optimizer])


def collection(workload: Features, inputs: Inputs, kind: str) -> Contender:
    """Returns a contender that pools every table, takes a squared error's gradient, and steps.

    The kind "jax" is the same step in JAX, with `embedding_bag` and `apply_gradients`. The kind "loss"
    has no tables. Every kind in torch also pays for that loss, so it bounds their ratios.
    """
    if kind == "jax":
        return _in_jax(workload, inputs)
    if kind == "loss":
        given = torch.zeros_like(inputs.targets[0], requires_grad=True)

        def loss(i: int) -> None:
            given.grad = None
            nn.functional.mse_loss(given, inputs.targets[i], reduction="sum").backward()
            torch_steps.wait()

        return Contender(loss, None)
    tables = _tables(workload, kind, EPS)

    def backward(i: int) -> None:
        for optimizer in tables.optimizers:
            optimizer.zero_grad()
        pooled = tables.pool(inputs.ids[i], inputs.offsets)
        nn.functional.mse_loss(pooled, inputs.targets[i], reduction="sum").backward()

    def step(i: int) -> None:
        backward(i)
        for optimizer in tables.optimizers:
            optimizer.step()
        torch_steps.wait()

    temporaries = None
    if tables.optimizers:  # FBGEMM's backward pass would take a step.
        backward(0)
        temporaries = _peak_bytes(lambda: backward(0)) / (len(inputs.ids[0]) * workload.width * 4)
    return Contender(step, tables.moved, temporaries=temporaries)


def _in_jax(workload: Features, inputs: Inputs) -> Contender:
    ends = np.cumsum(workload.sizes[:-1], dtype=int) * workload.bags
    targets = {id(x): jnp.array(x.cpu().numpy()) for x in dict.fromkeys(inputs.targets)}
    batches = [
        (
            [jnp.array(x.reshape(workload.bags, -1)) for x in np.split(ids.cpu().numpy(), ends)],
            targets[id(target)],
        )
        for ids, target in zip(inputs.ids, inputs.targets, strict=True)
    ]
    tables = [jnp.zeros((rows, workload.width)) for rows in workload.rows]
    return pooled_steps.on_arrays("rowwise_adagrad", tables, batches, "one call")


def _peak_bytes(run: Callable[[], None]) -> int:
    """Returns the most that the tensors made by `run` hold at once, by torch's profiler."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return max(itertools.accumulate(event.self_cpu_memory_usage for event in events))


def dlrm(workload: Features, inputs: Inputs, kind: str) -> Contender:
    """Returns a contender that trains DLRM (Naumov et al., 2019), with Adam for both of its MLPs."""
    tables, count = _tables(workload, kind, DLRM_EPS), len(workload.rows) + 1
    torch.manual_seed(0)
    pairs = torch.triu_indices(count, count, 1, device=DEVICE)
    bottom = _mlp(DENSE_FEATURES, 256, workload.width)
    top = _mlp(workload.width + pairs.shape[1], 256, 64, 1)
    adam = torch.optim.Adam([*bottom.parameters(), *top.parameters()], lr=1e-4, eps=DLRM_EPS)
    optimizer = jaxsparse_torch.CombinedOptimizer([*tables.optimizers, adam])

    def step(i: int) -> None:
        optimizer.zero_grad()
        dense, clicked = inputs.targets[i][:, :DENSE_FEATURES], inputs.targets[i][:, :1] > 0
        own = bottom(dense)
        vectors = torch.cat([own, tables.pool(inputs.ids[i], inputs.offsets)], 1)
        vectors = vectors.view(workload.bags, count, workload.width)
        products = (vectors @ vectors.mT)[:, pairs[0], pairs[1]]
        logits = top(torch.cat([own, products], 1))
        nn.functional.binary_cross_entropy_with_logits(logits, clicked.float()).backward()
        optimizer.step()
        torch_steps.wait()

    return Contender(step, tables.moved)


def _mlp(*sizes: int) -> nn.Module:
    # A smooth activation keeps a rounding difference from switching a unit on in one contender.
    layers = [x for pair in itertools.pairwise(sizes) for x in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(DEVICE)

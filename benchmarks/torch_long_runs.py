"""Times what torch's trackers add to a whole Adam step, and what a set of changes costs to save."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import jaxsparse_torch

from .jax_steps import RATE
from .measure import Contender, Result, race_and_free
from .workloads import HISTORY, POOLED, Batch, Workload

_MILLION_ROWS = tuple(w for w in POOLED if w.name in ("history", "uniform", "single"))
_DECAY, _CHANGED_SHARE = 0.999, 0.01


def torch_long_runs(rounds: int) -> Iterator[Result]:
    """Races Adam's steps with each tracker against plain ones, and changes against a checkpoint."""
    for workload in _MILLION_ROWS:
        for is_fused in False, True:
            name = workload.name + ", fused" * is_fused
            yield "trackers in torch", name, _race_steps(workload, is_fused, rounds)
    yield from _race_saves(HISTORY, rounds)


def _race_steps(workload: Workload, is_fused: bool, rounds: int) -> dict[str, Any]:
    batches, trackers = workload.batches(), ("plain", "average", "changes")
    contenders = {tracker: _stepping(workload, batches, tracker, is_fused) for tracker in trackers}
    return race_and_free(contenders, rounds)


def _start(workload: Workload) -> tuple[jaxsparse_torch.EmbeddingBag, jaxsparse_torch.SparseAdam]:
    layer = jaxsparse_torch.EmbeddingBag(workload.rows[0], workload.width, mode="sum")
    torch.nn.init.zeros_(layer.weight)
    return layer, jaxsparse_torch.SparseAdam(layer.parameters(), lr=RATE)


def _stepping(workload: Workload, batches: list[Batch], tracker: str, is_fused: bool) -> Contender:
    """Returns a contender that takes a whole step: the lookup, the backward pass and Adam."""
    layer, optimizer = _start(workload)
    if is_fused:
        optimizer.fuse(layer)
    if tracker == "average":
        optimizer.track_average(_DECAY)
    elif tracker == "changes":
        optimizer.track_changes()
        optimizer.take_changes()  # Until the first set is taken, a step has no rows to mark.
    inputs = [(torch.tensor(ids).long(), torch.tensor(targets)) for ((ids, targets),) in batches]

    def step(i: int) -> None:
        ids, targets = inputs[i]
        optimizer.zero_grad()
        (layer(ids) - targets).square().sum().backward()
        optimizer.step()

    return Contender(step, lambda: layer.weight.detach().numpy().ravel())


def _race_saves(workload: Workload, rounds: int) -> Iterator[Result]:
    """Times `torch.save` into memory of a whole checkpoint, and of a set of changes as it is taken.

    It also reports the bytes that were written, and the largest tensor that was allocated for them.
    """
    layer, optimizer = _start(workload)
    optimizer.track_changes()
    optimizer.take_changes()
    rng, (rows,) = np.random.default_rng(0), workload.rows

    def change_rows(_: int) -> None:
        ids = rng.choice(rows, (int(_CHANGED_SHARE * rows), 1), replace=False)
        optimizer.zero_grad()
        layer(torch.tensor(ids)).sum().backward()
        optimizer.step()

    def whole(_: int) -> int:
        return _saved_bytes([layer.state_dict(), optimizer.state_dict()])

    def changes(_: int) -> int:
        return _saved_bytes(optimizer.take_changes())

    change_rows(0)  # A whole checkpoint includes the state, which the first step creates.
    optimizer.take_changes()
    contenders = {
        "whole": Contender(whole, None, slow=True),
        "changes": Contender(changes, None, change_rows),
    }
    for name, contender in contenders.items():
        contender.prepare(0)
        size, largest = _with_largest_tensor(contender.step)
        share = 100 * largest / layer.weight.nbytes
        yield (
            "checkpoint sizes in torch",
            name,
            {"Bytes": size, "Largest tensor, % of table": share},
        )
    yield "checkpoints in torch", "1% of the rows", race_and_free(contenders, rounds)


def _saved_bytes(saved: object) -> int:
    torch.save(saved, file := io.BytesIO())
    return file.tell()


def _with_largest_tensor(step: Callable[[int], object]) -> tuple[object, int]:
    """Returns the result of a contender's step, and the most bytes that one operator allocated."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = step(0)
    return result, max([0, *(event.self_cpu_memory_usage for event in profile.events())])

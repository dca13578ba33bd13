"""Timing contenders against each other on a noisy machine."""

import dataclasses
import time
from collections.abc import Callable, Mapping

import numpy as np

from .workloads import BATCHES

_SHORTEST_BLOCK_S = 0.09


@dataclasses.dataclass
class Contender:
    """`step(i)` trains on batch i and waits for the result. `prepare(i)` comes first, untimed."""

    step: Callable[[int], object]
    # How far the tables have moved, flattened. None if they are not comparable.
    moved: Callable[[], np.ndarray] | None
    prepare: Callable[[int], object] = lambda _: None
    # A dense optimizer takes few steps, and is compared after the first, before laziness matters.
    slow: bool = False
    first_step_only: bool = False  # For another algorithm than the peer's, which starts alike.
    tolerance: float = 2e-3
    temporaries: float | None = None  # Of a compiled step, over ids × width × 4 bytes.


@dataclasses.dataclass
class Timing:
    median_ms: float
    quartiles_ms: tuple[float, float]
    first_step_s: float  # Compilation, mostly.
    steps: int
    distance: float | None  # From the peer's tables, over the distance that those moved.
    temporaries: float | None


def race(contenders: Mapping[str, Contender], peer: str, rounds: int) -> dict[str, Timing]:
    """Alternates the contenders in blocks, and raises unless their tables agree with the peer's."""
    first = {name: _time(contender, 0) for name, contender in contenders.items()}
    distances = _compare(contenders, peer)
    quick = {name: contender for name, contender in contenders.items() if not contender.slow}
    # A first pass faults the pages in.
    passes = {name: sum(_time(own, i) for i in range(BATCHES)) for name, own in quick.items()}
    # A block of a few milliseconds would time a processor that is still waking from the pause.
    warm_up = int(_SHORTEST_BLOCK_S / passes.get(peer, max(passes.values()))) * BATCHES
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for block in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.05)  # Lets the threads of the last contender stop spinning.
            for i in range(0 if contender.slow else warm_up):
                _time(contender, i % BATCHES)
            batches = [block % BATCHES] if contender.slow else range(BATCHES)
            samples[name] += [_time(contender, i) for i in batches]
    distances.update(_compare({n: c for n, c in quick.items() if not c.first_step_only}, peer))

    def summary(name: str) -> Timing:
        low, median, high = 1e3 * np.percentile(samples[name], [25, 50, 75])
        steps, temporaries = len(samples[name]), contenders[name].temporaries
        return Timing(median, (low, high), first[name], steps, distances.get(name), temporaries)

    return {name: summary(name) for name in contenders}


def _time(contender: Contender, batch: int) -> float:
    contender.prepare(batch)
    start = time.perf_counter()
    contender.step(batch)
    return time.perf_counter() - start


def _compare(contenders: Mapping[str, Contender], peer: str) -> dict[str, float]:
    moved = {name: c.moved() for name, c in contenders.items() if c.moved}
    distances = {
        name: float(np.linalg.norm(own - moved[peer]) / np.linalg.norm(moved[peer]))
        for name, own in moved.items()
    }
    for name, distance in distances.items():
        if not distance <= contenders[name].tolerance:
            raise AssertionError(f"{name} is {distance:.1e} of the distance moved away from {peer}")
    return distances

"""Times contenders in alternation, so that a noisy machine slows all of them alike."""

import dataclasses
import gc
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .workloads import BATCHES

# A result names a group and a workload, and gives each contender's timing, with the baseline's first.
# A measurement that is no race gives plain numbers by name.
Result = tuple[str, str, dict[str, Any]]
_SHORTEST_BLOCK_S = 0.09


@dataclasses.dataclass
class Contender:
    """Describes one implementation in a race.

    Attributes:
        step: Trains on the batch of the given number, and waits for the result. This is timed.
        moved: Returns how far the tables have moved, flattened. None if they are not comparable.
        prepare: Runs before each `step`, with the same number, and is not timed.
        slow: Whether this is a dense optimizer. It takes one step a round, and is compared only after
            its first step, in which dense and lazy optimizers still agree.
        first_step_only: Whether the algorithm agrees with the baseline's only in the first step.
        tolerance: The largest `Timing.distance` that counts as agreement.
        temporaries: The compiled step's temporary memory, in units of ids × width × 4 bytes.
    """

    step: Callable[[int], object]
    moved: Callable[[], np.ndarray] | None
    prepare: Callable[[int], object] = lambda _: None
    slow: bool = False
    first_step_only: bool = False
    tolerance: float = 2e-3
    temporaries: float | None = None


@dataclasses.dataclass
class Timing:
    """Holds one contender's results."""

    median_ms: float
    quartiles_ms: tuple[float, float]
    first_step_s: float  # This is mostly compilation.
    steps: int
    distance: float | None  # From the baseline's tables, divided by how far those moved.
    temporaries: float | None


def race(contenders: Mapping[str, Contender], baseline: str, rounds: int) -> dict[str, Timing]:
    """Times the contenders in alternating blocks of steps, and checks that their tables agree.

    Args:
        contenders: The implementations, by name.
        baseline: The name of the baseline, with which the others' tables are compared.
        rounds: How many blocks each contender runs. A block has one step for each batch.

    Returns:
        Each contender's timing, by name.

    Raises:
        AssertionError: If a contender's tables differ from the baseline's by more than its tolerance.
    """
    first = {name: _time(contender, 0) for name, contender in contenders.items()}
    distances = _compare(contenders, baseline)
    quick = {name: contender for name, contender in contenders.items() if not contender.slow}
    # A first pass faults the pages in.
    passes = {name: sum(_time(c, i) for i in range(BATCHES)) for name, c in quick.items()}
    # A block of a few milliseconds would time a processor that is still waking from the pause.
    warm_up = int(_SHORTEST_BLOCK_S / passes.get(baseline, max(passes.values()))) * BATCHES
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for block in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.05)  # Lets the threads of the last contender stop spinning.
            for i in range(0 if contender.slow else warm_up):
                _time(contender, i % BATCHES)
            batches = [block % BATCHES] if contender.slow else range(BATCHES)
            samples[name] += [_time(contender, i) for i in batches]
    distances.update(_compare({n: c for n, c in quick.items() if not c.first_step_only}, baseline))

    def summary(name: str) -> Timing:
        low, median, high = 1e3 * np.percentile(samples[name], [25, 50, 75])
        steps, temporaries = len(samples[name]), contenders[name].temporaries
        return Timing(median, (low, high), first[name], steps, distances.get(name), temporaries)

    return {name: summary(name) for name in contenders}


def race_and_free(contenders: dict[str, Contender], rounds: int) -> dict[str, Any]:
    """Races against the first contender, empties `contenders`, and returns the timings as dicts."""
    timings = race(contenders, next(iter(contenders)), rounds)
    contenders.clear()
    gc.collect()  # The next race needs the memory.
    return {name: dataclasses.asdict(timing) for name, timing in timings.items()}


def _time(contender: Contender, batch: int) -> float:
    contender.prepare(batch)
    start = time.perf_counter()
    contender.step(batch)
    return time.perf_counter() - start


def _compare(contenders: Mapping[str, Contender], baseline: str) -> dict[str, float]:
    """Returns each contender's distance from the baseline, and raises if one is too large."""
    moved = {name: c.moved() for name, c in contenders.items() if c.moved}
    distances = {
        name: float(np.linalg.norm(move - moved[baseline]) / np.linalg.norm(moved[baseline]))
        for name, move in moved.items()
    }
    for name, distance in distances.items():
        if not distance <= contenders[name].tolerance:
            raise AssertionError(
                f"{name}'s tables differ from {baseline}'s by {distance:.1e} of the distance moved."
            )
    return distances

"""Gives an optimizer the methods for long runs: an average of the weights, and sets of changed rows.

Both trackers need only one fact from a step: which rows it is about to write. trackers.py collects
that, average.py and changes.py keep the state, and replay.py applies a set of changes.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._optimizer.interrupts import uninterrupted
from .._optimizer.wrappers import unwrapped
from . import replay
from .average import Average, checked_decay
from .changes import Changes
from .rows import parameters_of
from .trackers import Trackers, check_trackable, install, trackers_of


class TrackingOptimizer(torch.optim.Optimizer):
    """Defines the trackers' public methods, for one optimizer or for the members of a combined one."""

    def _tracked(self) -> Sequence[torch.optim.Optimizer]:
        """Returns the optimizers that hold the parameters, each of which has trackers of its own."""
        return (self,)

    def track_average(self, decay: float) -> None:
        """Starts to keep the exact moving average of the weights, at the cost of the touched rows.

            e ← decay·e + (1 − decay)·w

        The average starts at the weights, and takes them in after each `step()`, for every row of
        every parameter. A row that is given to `reset_rows` starts again at its weights. The
        average is kept in at least float32, and is part of `state_dict()`. Read it with
        `averaged()`.

        Args:
            decay: The share of the average that a step keeps, at least 0 and below 1.

        Raises:
            ValueError: If the optimizer is an `ExactAdamW`, or already has another decay.
            TypeError: If a parameter is sparse, masked or distributed.

        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
        >>> optimizer = jaxsparse_torch.SGD(table.parameters(), lr=1.0)
        >>> optimizer.track_average(0.75)
        >>> table(torch.tensor([1])).sum().backward()
        >>> optimizer.step()
        >>> with optimizer.averaged():
        ...     table.weight.flatten().tolist()
        [1.0, 0.75]
        >>> table.weight.flatten().tolist()
        [1.0, 0.0]
        """
        decay = checked_decay(decay)
        optimizers = self._trackable("track_average")
        for optimizer in optimizers:
            average = (trackers_of(optimizer) or Trackers()).average
            if average is not None and average.decay != decay:
                raise ValueError(
                    f"The optimizer already keeps an average with decay {average.decay}, but got "
                    f"{decay}. An optimizer has one average, whose decay cannot change."
                )
        for trackers in map(install, optimizers):
            trackers.average = trackers.average or Average(decay)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Makes the parameters hold their moving average for the length of a `with` block.

        Afterwards they have their own bits again, also if the block raises. Meanwhile the optimizer
        holds a copy of the weights, and refuses to step. `model.state_dict()` shares the parameters'
        memory, so save or clone it inside the block. See `track_average` for an example.

        Raises:
            RuntimeError: If `track_average` has not been called.
        """
        pairs = self._trackers_with("average", "averaged")
        with contextlib.ExitStack() as stack:
            for optimizer, trackers in pairs:
                stack.enter_context(trackers.showing_average(parameters_of(optimizer)))
            yield

    def track_changes(self) -> None:
        """Starts to note which rows change, so that `take_changes` can return only those.

        At first every row counts as changed. After that, a row changes when a step touches it, when
        it is given to `reset_rows`, or when it is added to its table. Other writes to the weights
        are not noticed. Calling this again, or loading a state_dict, starts a new series of sets, whose
        first is again a whole checkpoint.

        Raises:
            ValueError: If the optimizer is an `ExactAdamW`.
            TypeError: If a parameter is sparse, masked or distributed.

        >>> def start():
        ...     table = torch.nn.Embedding(1000, 8, sparse=True)
        ...     optimizer = jaxsparse_torch.SparseAdam(table.parameters())
        ...     optimizer.track_changes()
        ...     return table, optimizer
        >>> table, optimizer = start()
        >>> everything = optimizer.take_changes()
        >>> table(torch.tensor([7])).sum().backward()
        >>> optimizer.step()
        >>> one_row = optimizer.take_changes()
        >>> restored, resumed = start()
        >>> resumed.apply_changes(everything)
        >>> resumed.apply_changes(one_row)
        >>> torch.equal(restored.weight, table.weight)
        True
        """
        for trackers in map(install, self._trackable("track_changes")):
            trackers.changes = Changes()

    def take_changes(self) -> dict[str, Any]:
        """Returns what has changed since the last call. The first call returns a whole checkpoint.

        A set of changes has the changed rows with their state and their average, the parameters that
        had dense gradients, the step counts and the groups' options. It holds only the optimizer's
        parameters, so save the model's buffers and the scheduler beside it. See `track_changes` for
        an example.

        Returns:
            Dicts and lists of copies on the CPU, which `torch.load` opens with `weights_only=True`.

        Raises:
            RuntimeError: If `track_changes` has not been called, or inside `averaged()`.
        """
        sets, commits = [], []
        for optimizer, trackers in self._trackers_with("changes", "take_changes"):
            trackers.refuse_while_averaged("take_changes")
            assert trackers.changes is not None
            taken, commit = trackers.changes.take(optimizer, trackers.average)
            sets.append(taken)
            commits.append(commit)
        _commit_all(commits)
        return {"optimizers": sets}

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        """Writes a set of changes into the parameters, the state and the groups' options.

        Apply a run's sets in order, starting with its first. The weights are then the run's to the
        bit, and training resumes alike. A table takes on the length that it had. The optimizer goes on
        to track changes, and an average if the run had one. See `track_changes` for an example.

        Args:
            changes: A result of `take_changes`.

        Raises:
            ValueError: If the set is out of order or of another run, or if it is for another kind of
                optimizer, other groups, or parameters of another width or dtype. Nothing changes.
        """
        optimizers = self._trackable("apply_changes")
        for optimizer in optimizers:
            (trackers_of(optimizer) or Trackers()).refuse_while_averaged("apply_changes")
        pairs = zip(optimizers, replay.split(changes, len(optimizers)), strict=True)
        _commit_all([replay.prepare(optimizer, share) for optimizer, share in pairs])

    def _trackable(self, method: str) -> Sequence[torch.optim.Optimizer]:
        """Returns the optimizers that hold the parameters, or raises if `method` cannot follow one."""
        optimizers = list(map(unwrapped, self._tracked()))
        for optimizer in optimizers:
            check_trackable(optimizer, method)
        return optimizers

    def _trackers_with(
        self, tracker: str, method: str
    ) -> list[tuple[torch.optim.Optimizer, Trackers]]:
        """Returns each optimizer with its trackers, or raises if one lacks what `method` needs."""
        pairs = []
        for optimizer in self._trackable(method):
            trackers = trackers_of(optimizer)
            if trackers is None or getattr(trackers, tracker) is None:
                raise RuntimeError(
                    f"{method} needs an optimizer that tracks its {tracker}, and this "
                    f"{type(optimizer).__name__} does not. Call optimizer.track_{tracker} first."
                )
            pairs.append((optimizer, trackers))
        return pairs


def _commit_all(commits: Sequence[Callable[[], None]]) -> None:
    """Calls every function, and delays any Ctrl-C until the last has finished."""

    def write() -> None:
        for commit in commits:
            commit()

    uninterrupted(write)

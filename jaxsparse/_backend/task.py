"""Defines what a task and a back end are, which is all that the dispatcher knows about either."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

ResultT = TypeVar("ResultT")
TaskT = TypeVar("TaskT")


class Task(Generic[ResultT]):
    """Describes one operation on a table, as a pytree of its operands.

    Each operation is a subclass, whose type parameter is the type of the operation's result.

    Attributes:
        is_lookup: Whether the operation is part of a model's forward pass, which every training step
            differentiates. A lookup keeps its fast back end under `jax.grad` and takes only its
            derivative from the reference. Any other task runs wholly on the reference there.
    """

    is_lookup: ClassVar[bool] = False

    @property
    def is_worth_a_call(self) -> bool:
        """Says whether to call a back end, or else to trace the reference form in line.

        An empty task is never worth a call, so only the reference has to cope with empty arrays.
        """
        return True


class Implementation(NamedTuple):
    """Holds one back end's code for one type of task.

    Attributes:
        run: Takes a list of tasks and returns their results, in order. It is called while tracing,
            with all the tasks that it supports at once, so that they may share a call or a sort.
        supports: Says whether `run` can take a task, judging by shapes, dtypes and static fields.
            A task that is turned down goes to the next back end, and at last to the reference.
        traced_late: Whether to put off tracing `run` until a program is lowered for its platform,
            so that other platforms do not pay for the tracing. Such code must be plain XLA, since
            `jax.export` keeps it. Export replaces all other code with the reference.
    """

    run: Callable[[Sequence[Any]], list[Any]]
    supports: Callable[[Any], bool] = lambda task: True
    traced_late: bool = False


# A back end lists only the types of task that it runs better than `xla/reference.py` does.
Backend: TypeAlias = Mapping[type[Task[Any]], Implementation]


def one_by_one(run: Callable[[TaskT], ResultT]) -> Callable[[Sequence[TaskT]], list[ResultT]]:
    """Turns a function of one task into the `run` of an `Implementation`."""
    return lambda tasks: [run(task) for task in tasks]

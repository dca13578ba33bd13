"""Repeats the last step's plan for a group's tables, for as long as nothing about them changes.

Planning a parameter's step checks its tensors and its state, and costs several times as much as
stepping a small table. A recommender has dozens of those, and they are the same at every step. So
the tables that the kernels have just stepped are remembered together. The next step compares a few
facts about all of them at once, and plans afresh only if one differs.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jaxsparse._interop import FusedJob, Slot, Step, has_kernel

from .._compat import add_to_each, coo_indices, coo_values
from .._engine.pending import PendingGrad
from .._engine.step import FactoredJob, Job, TensorJob
from .._tensors.checks import ID_DTYPES, is_ordinary, memory_of
from .._tensors.gradients import CooGrad, arithmetic_dtype
from .base import Group, State, seed_for

ONE = torch.ones((), dtype=torch.float32, device="cpu")
_grad = operator.attrgetter("grad")
_count = operator.methodcaller("get", "step")


def is_routine(param: Tensor, job: Job) -> bool:
    """Says whether a job steps the matrix `param` in the plainest way, on the kernels."""
    if (
        torch.is_inference_mode_enabled()
    ):  # State that is made here must be cloned before a later step.
        return False
    if isinstance(job, FactoredJob):
        return True
    return (
        job.suits_kernel
        and job.param is param
        and param.dim() == 2
        and type(param.grad) is Tensor
        and param.grad.is_sparse
        and len(job.grad.indices) == 1
    )


def advance(states: Sequence[State]) -> None:
    """Adds one to the step count of each state that has one."""
    tensors = []
    for state in states:
        count = state.get("step")
        if type(count) is Tensor and count.dtype is ONE.dtype and count.is_cpu:
            tensors.append(count)
        elif count is not None:
            state["step"] += 1
    # Adding a Python number is several times slower than adding a tensor.
    if len(tensors) == 1:
        tensors[0].add_(ONE)
    elif tensors:
        add_to_each(tensors, ONE, alpha=1)


class Routine:
    """Holds the tables of one group for which `is_routine` held, with what was checked about them.

    Args:
        group: The group.
        slots: The descriptions of its state arrays.
        tables: For each table, its number in `state_dict` and the parameter.
        all_states: The optimizer's state, after the step.
    """

    def __init__(
        self,
        group: Group,
        slots: Sequence[Slot],
        tables: Sequence[tuple[int, Tensor]],
        all_states: Mapping[Tensor, State],
    ) -> None:
        self.group, self._slots = group, slots
        self._numbers = [number for number, _ in tables]
        self._params = [param for _, param in tables]
        self._rows = [(p.shape[1], (p.dtype, arithmetic_dtype(p.dtype))) for p in self._params]
        self._ids = list(map(id, self._params))
        states = self.states_in(all_states)
        self._counts = list(map(_count, states))  # Held so that no other tensor takes their `id`.
        self._facts = self._facts_of(self._counts, self._tensors(states))
        grads = map(_grad, self._params)
        self._factored = [grad.factored if type(grad) is PendingGrad else None for grad in grads]
        # These are copied, since another optimizer of the same table would describe its own state.
        self._described = [f.described[1] if f and f.described else b"" for f in self._factored]

    def states_in(self, all_states: Mapping[Tensor, State]) -> list[State]:
        """Returns each table's state. A table that has none gets an empty dict."""
        # Looking up a tensor would call its `__hash__`, which is written in Python.
        by_id = dict(zip(map(id, all_states), all_states.values(), strict=True))
        return [state or {} for state in map(by_id.get, self._ids)]

    def jobs(
        self, slots: Sequence[Slot], states: list[State], step_at: Callable[[int], Step]
    ) -> list[Job] | None:
        """Returns the tables' jobs for this step, or None if the step has to be planned afresh.

        Args:
            slots: The descriptions of the group's state arrays, as its options now are.
            states: The result of `states_in`.
            step_at: Returns the group's rule and hyperparameters, given the number of the step.
        """
        tensors, taken = self._tensors(states), list(map(_count, states))
        if slots != self._slots or self._facts_of(taken, tensors) != self._facts:
            return None
        counts = [1 if count is None else int(count) + 1 for count in taken]
        steps = {count: step_at(count) for count in set(counts)}
        if not all(map(has_kernel, steps.values())):
            return None
        rounds = self.group.get("stochastic_rounding")
        jobs: list[Job] = []
        fused: list[FusedJob] = []
        held: list[object] = []
        for i, (grad, factored) in enumerate(
            zip(map(_grad, self._params), self._factored, strict=True)
        ):
            count = counts[i]
            seed = seed_for(self.group, count, self._numbers[i]) if rounds else None
            if type(grad) is PendingGrad:
                if grad.factored is not factored or not (factored.parts and self._described[i]):
                    return None
                fused.append((steps[count], seed, self._described[i], factored.shares(held)))
                continue
            if type(grad) is not Tensor or not grad.is_sparse:
                return None
            ids, values = rows = CooGrad(coo_indices(grad), coo_values(grad))
            width, dtypes = self._rows[i]
            if not (
                is_ordinary(ids, ID_DTYPES)
                and is_ordinary(values, dtypes)
                and ids.shape == (1, size := values.shape[0])
                and values.shape == (size, width)
            ):
                return None
            param, *state = tensors[i :: len(counts)]
            jobs.append(TensorJob(rows, steps[count], param, state, seed, True))
        return [*jobs, FactoredJob(fused, tensors, held)] if fused else jobs

    def _tensors(self, states: list[State]) -> list[Any]:
        """Returns all the tables, then the first state array of each, and so on."""
        arrays = [state.get(slot.name) for slot in self._slots for state in states]
        return self._params + arrays

    def _facts_of(self, taken: list[Any], tensors: list[Any]) -> object:
        # A count that is a tensor changes in place, and one that is a number is replaced.
        counts = [id(count) if isinstance(count, Tensor) else type(count) for count in taken]
        # `swap_tensors` may keep a parameter's memory, but exchanges its `__dict__` and so its hooks.
        attributes = list(map(id, map(vars, self._params)))
        return memory_of(tensors), counts, attributes, self.group.get("stochastic_rounding")

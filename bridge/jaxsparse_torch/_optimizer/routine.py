"""Repeats the last step's plan for a group's tables, for as long as nothing about them changes.

Planning a parameter's step checks its tensors and its state, and costs several times as much as
stepping a small table. A recommender has dozens of those, and they are the same at every step. So
the tables that the kernels have just stepped are remembered together. The next step compares a few
facts about all of them at once, and plans afresh only if one differs.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jaxsparse._interop import (
    MatrixSteps,
    Slot,
    Step,
    has_kernel,
    pack_factored,
    pack_listed,
    pack_tables,
)

from .._compat import add_to_each, coo_entry_count, coo_indices, coo_values
from .._engine.pending import FactoredGrad, PendingGrad
from .._engine.step import Job, MatrixJob
from .._tensors import runtime
from .._tensors.checks import ID_DTYPES, is_ordinary, memory_of
from .._tensors.gradients import arithmetic_dtype
from .base import Group, State, seed_for

ONE = torch.ones((), dtype=torch.float32, device="cpu")
_count = operator.methodcaller("get", "step")
_grad, _factored, _parts, _value, _is_sparse, _shape, _dtype = map(
    operator.attrgetter, ("grad", "factored", "parts", "value", "is_sparse", "shape", "dtype")
)


def is_routine(param: Tensor, job: Job) -> bool:
    """Says whether a job steps the matrix `param` in the plainest way, on the kernels."""
    # State that is made in inference mode must be cloned before a later step.
    if torch.is_inference_mode_enabled():
        return False
    if isinstance(job, MatrixJob):
        return True
    return (
        job.suits_kernel
        and job.param is param
        and param.dim() == 2
        and param.numel() > 0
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
        self._shapes = list(map(_shape, self._params))
        self._dtypes = [(p.dtype, arithmetic_dtype(p.dtype)) for p in self._params]
        self._ids = list(map(id, self._params))
        states = self.states_in(all_states)
        self._counts = list(map(_count, states))  # Held so that no other tensor takes their `id`.
        # Counts are read and advanced through ctypes if they can be, in place of two operators each.
        is_plain = all(is_ordinary(c, (ONE.dtype,)) and c.numel() == 1 for c in self._counts)
        self._scalars = list(map(runtime.scalar_at, self._counts)) if is_plain else None
        self._facts = self._facts_of(self._counts, self._tensors(states))
        grads = map(_grad, self._params)
        self._factored = [grad.factored if type(grad) is PendingGrad else None for grad in grads]
        self._described: list[bytes] = []  # Filled in when the step is first repeated.

    def states_in(self, all_states: Mapping[Tensor, State]) -> list[State]:
        """Returns each table's state. A table that has none gets an empty dict."""
        # Looking up a tensor would call its `__hash__`, which is written in Python.
        by_id = dict(zip(map(id, all_states), all_states.values(), strict=True))
        return [state or {} for state in map(by_id.get, self._ids)]

    def job(
        self, slots: Sequence[Slot], states: list[State], step_at: Callable[[int], Step]
    ) -> MatrixJob | None:
        """Returns the tables' job for this step, or None if the step has to be planned afresh.

        Args:
            slots: The descriptions of the group's state arrays, as its options now are.
            states: The result of `states_in`.
            step_at: Returns the group's rule and hyperparameters, given the number of the step.
        """
        tensors, taken = self._tensors(states), list(map(_count, states))
        if slots != self._slots or self._facts_of(taken, tensors) != self._facts:
            return None
        grads, size = list(map(_grad, self._params)), len(states)
        counts = map(_value, self._scalars) if self._scalars else [int(c or 0) for c in taken]
        steps: list[MatrixSteps] = []
        held: list[object] = []
        listed: list[tuple[Tensor, Tensor, torch.Size]] = []
        # Neighbours with the same count and kind of gradient, which are usually all the tables, are
        # checked and packed together, with a pass in C for each fact.
        end = 0
        for (count, kind), neighbours in itertools.groupby(
            zip(counts, map(type, grads), strict=True)
        ):
            span = slice(end, end := end + len(list(neighbours)))
            step = step_at(number := int(count) + 1)
            shares: list[bytes] = []
            if kind is PendingGrad:
                factored = list(map(_factored, grads[span]))
                if factored != self._factored[span] or not all(map(_parts, factored)):
                    return None
                shares = list(map(FactoredGrad.shares, factored, itertools.repeat(held)))
                gradients = pack_factored(shares)
            elif kind is not Tensor or not (gradients := self._listed(grads[span], span, listed)):
                return None
            if not has_kernel(step):
                return None
            if not self._described:
                matrices = list(map(runtime.matrix, tensors))
                self._described = [pack_tables(matrices[i::size]) for i in range(size)]
            seeds = []
            if self.group.get("stochastic_rounding"):
                seeds = [seed_for(self.group, number, table) for table in self._numbers[span]]
            tables = b"".join(self._described[span])
            steps.append(MatrixSteps(step, seeds, tables, gradients, b"".join(shares)))
        return MatrixJob(steps, tensors, held, listed)

    def advance(self, states: list[State]) -> None:
        """Adds one to each table's step count, after its `job` has run."""
        if not self._scalars:
            return advance(states)
        for scalar in self._scalars:
            scalar.value += 1
        torch.autograd.graph.increment_version(self._counts)

    def _listed(
        self, grads: list[Tensor], span: slice, listed: list[tuple[Tensor, Tensor, torch.Size]]
    ) -> bytes:
        """Packs the COO gradients of the tables in `span`, and appends their parts to `listed`.

        Returns:
            The result of `pack_listed`, or nothing if the kernel cannot read one of the gradients.
        """
        if not all(map(_is_sparse, grads)):
            return b""
        ids, values = list(map(coo_indices, grads)), list(map(coo_values, grads))
        sizes, shapes = list(map(coo_entry_count, grads)), self._shapes[span]
        if not (
            all(map(is_ordinary, ids, itertools.repeat(ID_DTYPES)))
            and all(map(is_ordinary, values, self._dtypes[span]))
            and list(map(_shape, ids)) == list(zip(itertools.repeat(1), sizes))
            and list(map(_shape, values))
            == [(n, w) for n, (_, w) in zip(sizes, shapes, strict=True)]
        ):
            return b""
        listed += zip(ids, values, shapes, strict=True)
        types = map(runtime.TYPE_NUMBERS.__getitem__, map(_dtype, values))
        return pack_listed(map(Tensor.data_ptr, ids), map(Tensor.data_ptr, values), sizes, types)

    def _tensors(self, states: list[State]) -> list[Any]:
        """Returns all the tables, then the first state array of each, and so on."""
        arrays = [state.get(slot.name) for slot in self._slots for state in states]
        return self._params + arrays

    def _facts_of(self, taken: list[Any], tensors: list[Any]) -> object:
        # A count that is a tensor changes in place, and one that is a number is replaced.
        if self._scalars:
            counts: object = memory_of(taken)
        else:
            counts = [id(count) if isinstance(count, Tensor) else type(count) for count in taken]
        # `swap_tensors` may keep a parameter's memory, but exchanges its `__dict__` and so its hooks.
        attributes = list(map(id, map(vars, self._params)))
        return memory_of(tensors), counts, attributes, self.group.get("stochastic_rounding")

"""Defines the step of the optimizers whose state arrays have torch's names, such as `exp_avg`.

A step has two phases, so that an error leaves everything unchanged. The first plans every
parameter's step: it checks the tensors and builds the new state in a copy. The second writes:
sparse gradients go to jaxsparse's engine in one call, dense gradients go to torch's functional
optimizers, and the copies become the optimizer's state.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from jaxsparse._interop import Slot, Step

from .._engine.pending import FactoredGrad, PendingGrad
from .._engine.step import Job, Seed, assign, make_job, run
from .._tensors.checks import (
    TRAINABLE,
    check_tensor,
    check_writable,
)
from .._tensors.gradients import CooGrad, arithmetic_dtype, gradient_of, weights_of
from . import fusion
from .accumulation import guard
from .base import Group, Optimizer, State, check_range, seed_for
from .dense import as_dtype, check_dense
from .routine import Routine, advance, is_routine
from .state import complete_arrays, initial_value, lengthened

_RANGES = ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value", "momentum")
_rehearsed: set[tuple[object, ...]] = set()

SparseGrad = CooGrad | FactoredGrad
Gradient = Tensor | SparseGrad
Repeated = tuple[Routine, list[State]]


class PlannedStep(NamedTuple):
    """Describes one parameter's step, before anything is written.

    Attributes:
        param: The parameter.
        weights: The strided tensor that is trained, which is `param` unless that is sparse or
            masked.
        grad: A sparse gradient, a dense tensor, or None if the step only creates the state.
        state: A complete copy of the parameter's state, which the optimizer adopts after the step.
        seed: The seed for stochastic rounding, or None to round to nearest.
        step: The rule and its hyperparameters if the gradient is sparse, and otherwise None.
    """

    param: Tensor
    weights: Tensor
    grad: Any
    state: State
    seed: Seed
    step: Step | None  # For a sparse gradient.


class _Memory(NamedTuple):
    """Holds what one step leaves for the next: the groups' layout, and how to step each parameter."""

    layout: list[list[int]]
    routines: list[Routine]
    others: list[tuple[int, Group, Tensor]]


class NamedOptimizer(Optimizer):
    """Plans and takes steps for a subclass that describes its rule.

    A subclass defines `_slots` and `_sparse_step`, and `_dense_steps` if torch is to step dense
    gradients.
    """

    # An option that every saved group of this kind of optimizer has, whether torch's or ours.
    _IDENTIFYING_OPTION: str
    # Whether a table's step depends only on its group's options and its count. See routine.py.
    _REPEATS = True
    _memory: _Memory | None = None

    def _slots(self, group: Group) -> Sequence[Slot]:
        """Describes the state arrays of a parameter in `group`, under torch's names."""
        raise NotImplementedError

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        """Returns the rule and the hyperparameters of a sparse step.

        Args:
            group: The parameter's group.
            count: The number of the step, from 1.
            fresh: Whether the first state array was created for this step.
        """
        raise NotImplementedError

    def _dense_steps(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        """Runs torch's step in place on parallel lists, and advances each state's `"step"`."""
        raise NotImplementedError

    def _as_stepped(self, group: Group, grad: Gradient) -> Gradient | None:
        """Returns the gradient in the form that chooses who takes the step.

        A sparse gradient goes to jaxsparse, and a dense tensor to torch. None creates the state and
        takes no step.
        """
        return grad

    def _first_count(self, group: Group, weights: Tensor) -> Any:
        """Returns the value of `state["step"]` before any step, or None to keep no count."""
        return torch.zeros(
            (), dtype=torch.float32, device=weights.device if group.get("fused") else "cpu"
        )

    def _check_group(self, group: Group) -> None:
        for name in _RANGES:
            if name in group:
                check_range(name, group[name])
        if "betas" in group and len(group["betas"]) != 2:
            raise ValueError(
                f"Invalid betas: {group['betas']}. Give two numbers, such as (0.9, 0.999)."
            )
        for i, beta in enumerate(group.get("betas", ())):
            check_range(f"betas[{i}]", beta, below=1)
        for name, reason in (("differentiable", "autograd"), ("capturable", "a CUDA graph")):
            if group.get(name):
                raise ValueError(
                    f"{name}=True is not supported: sparse steps run in JAX, outside {reason}. "
                    "Use torch's own optimizer for that."
                )
        if group.get("fused") and group.get("foreach"):
            raise ValueError("fused and foreach cannot both be True. Choose one.")

    def _required(self, saved: Group, state: State) -> list[str]:
        """Returns the keys that a saved `state` of group `saved` must have, unless it is empty."""
        return ["step", *(slot.name for slot in self._slots({**self.defaults, **saved}))]

    def _check_saved(self, group: Group, saved: Group, states: list[State]) -> None:
        slots = self._slots({**self.defaults, **saved})
        for key, param, state in zip(saved["params"], group["params"], states, strict=True):
            if not state:
                continue
            if missing := [k for k in self._required(saved, state) if state.get(k) is None]:
                raise self._refusal(f"parameter {key} lacks {missing}, and has {list(state)}")
            if self._IDENTIFYING_OPTION not in saved:
                raise self._refusal(
                    f"its group lacks {self._IDENTIFYING_OPTION!r}, and parameter {key} has {list(state)}"
                )
            if state.get("lagging") and "lagging" not in self._required(saved, state):
                raise self._refusal(
                    f"ExactAdamW had pending steps for parameter {key}, since it was saved "
                    "without a catch_up()"
                )
            # Sizes are left to the step, since a table's state may be grown after loading.
            for slot in () if is_lazy(param) else slots:
                table, shape = state.get(slot.name), slot.shape_for(weights_of(param).shape)
                if isinstance(table, Tensor) and table.dim() != len(shape):
                    raise self._refusal(
                        f"{slot.name!r} of parameter {key} has shape {tuple(table.shape)}, where "
                        f"{tuple(shape)} is needed"
                    )

    def _fuse(self, model: nn.Module) -> fusion.Fusion:
        for group in self.param_groups:
            if self._sparse_step(group, 1, False).rule.kernel is None:
                raise ValueError(
                    f"{type(self).__name__} cannot fuse with amsgrad=True, which has no kernel. Remove "
                    "the option, or train without fuse."
                )
        self._memory = None
        handle = fusion.fuse(model, (param for _, _, param in self._numbered()))
        self._fused_modules.update(module for module, _, _ in handle.tables)
        return handle

    @functools.cached_property
    def _fused_modules(self) -> weakref.WeakSet[nn.Module]:
        # Made on first use, since a copied or unpickled optimizer does not run `__init__`.
        return weakref.WeakSet()

    def _step(self) -> None:
        repeated = self._repeat()
        for module in self._fused_modules:  # A table may have changed since the forward pass.
            fusion.check_tables(module, only_identity=repeated is not None)
        jobs, repeated_states, others = repeated or ([], [], self._numbered())
        routine_tables: list[tuple[int, Group, Tensor]] = []
        planned: list[PlannedStep] = []
        dense: dict[int, tuple[Group, list[PlannedStep]]] = {}
        current = None
        for number, group, param in others:
            guard(param)  # The parameter may have been replaced or swapped since the last step.
            if (given := param.grad) is None:
                continue
            if group is not current:  # A group's tables nearly always take the same step.
                current, slots = group, self._slots(group)
                steps: dict[tuple[int, bool], Step] = {}
                kinds: set[tuple[torch.dtype, torch.device]] = set()
            if type(given) is PendingGrad and given.factored.parts:
                grad = self._as_stepped(group, given.factored)
            else:
                grad = self._as_stepped(group, gradient_of(param))
            weights, old = weights_of(param), self.state.get(param, {})
            state = self._complete_state(group, slots, weights, old, number)
            count, step = int(state.get("step", 0)) + 1, None
            if isinstance(grad, SparseGrad):
                key = count, bool(slots) and old.get(slots[0].name) is None
                step = steps[key] = steps.get(key) or self._sparse_step(group, *key)
            plan = PlannedStep(param, weights, grad, state, seed_for(group, count, number), step)
            planned.append(plan)
            arrays = [state[slot.name] for slot in slots]
            if step is not None:
                jobs.append(self._job(plan, step, arrays))
                if self._REPEATS and is_routine(param, jobs[-1]):
                    routine_tables.append((number, group, param))
            elif isinstance(grad, Tensor):
                check_dense(weights, grad, arrays, plan.seed, number)
                if (kind := (weights.dtype, weights.device)) not in kinds:
                    kinds.add(kind)
                    self._rehearse(group, weights, number)
                dense.setdefault(id(group), (group, []))[1].append(plan)
        self._review(planned)

        run(jobs)
        for group, plans in dense.values():
            self._step_dense(group, plans)
        if planned:
            self._after_sparse_steps([plan for plan in planned if plan.step is not None])
        for plan in planned:
            if plan.state:
                self.state[plan.param].update(plan.state)
        for routine, states in repeated_states:
            routine.advance(states)
        if repeated is None:
            self._remember(routine_tables)
        elif any(type(param.grad) is PendingGrad for _, _, param in routine_tables):
            self._memory = None  # More tables have been fused, and the next step adds them.

    def _layout(self) -> list[list[int]]:
        """Returns the identity of each group and of its parameters."""
        return [[id(group), *map(id, group["params"])] for group in self.param_groups]

    def _remember(self, tables: list[tuple[int, Group, Tensor]]) -> None:
        """Makes the next step repeat this one for `tables`. See routine.py."""
        routines = []
        for group in self.param_groups:
            if members := [(number, param) for number, owner, param in tables if owner is group]:
                routines.append(Routine(group, self._slots(group), members, self.state))
        repeated = {number for number, _, _ in tables}
        others = [entry for entry in self._numbered() if entry[0] not in repeated]
        self._memory = _Memory(self._layout(), routines, others) if routines else None

    def _repeat(
        self,
    ) -> tuple[list[Job], list[Repeated], Iterable[tuple[int, Group, Tensor]]] | None:
        """Returns the remembered tables' jobs and states, and the other parameters, if all still fit."""
        memory = self._memory
        if memory is None or memory.layout != self._layout():
            return None
        jobs: list[Job] = []
        all_states = []
        for routine in memory.routines:
            group, states = routine.group, routine.states_in(self.state)
            step_at = functools.partial(self._sparse_step, group, fresh=False)
            if (job := routine.job(self._slots(group), states, step_at)) is None:
                return None
            jobs.append(job)
            all_states.append((routine, states))
        return jobs, all_states, memory.others

    def _reset_rows(self, number: int, group: Group, param: Tensor, ids: Tensor) -> None:
        if old := self.state.get(param):
            slots = [slot for slot in self._slots(group) if old.get(slot.name) is not None]
            old.update(self._with_new_rows(group, slots, weights_of(param), old, number, ids))

    def _with_new_rows(
        self,
        group: Group,
        slots: Sequence[Slot],
        weights: Tensor,
        old: State,
        number: int,
        ids: Tensor,
    ) -> State:
        """Returns a complete copy of state `old` in which rows `ids` have their initial values.

        State arrays that are shorter than the table are lengthened. The others are written in
        place, once all have been checked.
        """
        longer = {slot.name: lengthened(old[slot.name], slot, weights) for slot in slots}
        state = self._complete_state(group, slots, weights, old | longer, number)
        for slot in slots:
            check_tensor(state[slot.name], "A parameter's state", {*TRAINABLE, torch.int32})
            check_writable(state[slot.name], "A parameter's state")
        for slot in slots:
            array, start = state[slot.name], initial_value(slot, weights)
            if slot.width:
                array[ids] = array.new_tensor(start)
            else:
                array.index_fill_(0, ids, start)  # This is twice as fast as assigning.
        return state

    def _job(self, plan: PlannedStep, step: Step, arrays: list[Tensor]) -> Job:
        """Returns the engine's job for a sparse step. `arrays` is the state, in the rule's order."""
        return make_job(step, plan.grad, plan.weights, arrays, plan.seed)

    def _review(self, planned: list[PlannedStep]) -> None:
        """Lets a subclass raise or warn when all steps are planned and nothing is yet written."""

    def _rehearse(self, group: Group, weights: Tensor, number: int) -> None:
        """Tries torch's dense step on a one-element stand-in, so that it cannot fail halfway later.

        torch rejects some combinations of dtype, device, `fused` and `foreach` only when it runs
        them, which would be after the sparse steps were written. Each combination is tried once in
        a process.
        """
        dtype, device = arithmetic_dtype(weights.dtype), weights.device
        choice = bool(group.get("fused")), bool(group.get("foreach"))
        kind = type(self), dtype, device, *choice, *map(type, group.values())
        if kind in _rehearsed:
            return
        stand_in = torch.zeros(1, dtype=dtype, device=device)
        state = self._complete_state(group, self._slots(group), stand_in, {}, number)
        try:
            self._dense_steps(group, [stand_in], [torch.zeros_like(stand_in)], [state])
        except RuntimeError as error:
            raise RuntimeError(
                f"torch cannot step parameter {number}, which is {dtype} on {device}, with "
                f"fused={group.get('fused')} and foreach={group.get('foreach')}. Give it a group "
                f"with other options. torch says: {error}"
            ) from error
        _rehearsed.add(kind)

    def _after_sparse_steps(self, plans: list[PlannedStep]) -> None:
        """Advances the step counts, and tells autograd if a sparse or masked parameter has changed."""
        advance([plan.state for plan in plans])
        for plan in plans:
            if plan.weights is not plan.param:
                torch.autograd.graph.increment_version(plan.param)

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        """Takes a group's dense steps in the compute dtype, and rounds half precision once."""
        widened = [as_dtype(plan.weights, arithmetic_dtype(plan.weights.dtype)) for plan in plans]
        grads = [as_dtype(plan.grad, x.dtype) for plan, x in zip(plans, widened, strict=True)]
        self._dense_steps(group, widened, grads, [plan.state for plan in plans])
        for plan, stepped in zip(plans, widened, strict=True):
            if stepped is not plan.weights:
                assign(plan.weights, stepped, plan.seed)

    def _complete_state(
        self, group: Group, slots: Sequence[Slot], weights: Tensor, old: State, number: int
    ) -> State:
        """Returns a shallow copy of state `old`, with missing entries created and the rest checked."""
        state = dict(old)
        count = state.get("step")
        if count is None:
            if (count := self._first_count(group, weights)) is not None:
                state["step"] = count
        elif isinstance(count, Tensor) and count.is_inference():
            # Advancing the original would raise, after rows had moved.
            state["step"] = count.clone()
        complete_arrays(state, slots, weights, number)
        return state


def nonzero(value: Any) -> float | None:
    """Returns `value` as a float, or None if it is 0, which makes a `Step` leave that term out."""
    return float(value) or None


def real_rows(grad: Gradient, optimizer: str) -> SparseGrad:
    """Returns a gradient in sparse form, for a rule that has no dense or complex form.

    Args:
        grad: A sparse gradient, or a dense one, which then touches every row.
        optimizer: The name of the optimizer or option, for the message.

    Returns:
        The gradient in one of the two sparse forms.

    Raises:
        TypeError: If the gradient is complex.
    """
    if isinstance(grad, FactoredGrad):
        return grad
    rows = grad if isinstance(grad, CooGrad) else CooGrad.of_dense(grad)
    if rows.values.is_complex():
        raise TypeError(
            f"{optimizer} needs real parameters, but got a {rows.values.dtype} gradient. "
            "Train torch.view_as_real of the parameter."
        )
    return rows

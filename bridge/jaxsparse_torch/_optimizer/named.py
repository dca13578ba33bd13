"""The step of an optimizer whose state has torch's names: plan everything, and only then write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from jaxsparse._interop import Slot, Step

from .._engine.step import Seed, TensorJob, assign, make_job, run
from .._tensors.checks import (
    TRAINABLE,
    check_tensor,
    check_writable,
)
from .._tensors.gradients import CooGrad, arithmetic_dtype, gradient_of, weights_of
from .accumulation import guard
from .base import Group, Optimizer, State, check_range, seed_for
from .dense import as_dtype, check_dense
from .state import complete_arrays, initial_value, lengthened

_RANGES = ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value", "momentum")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_rehearsed: set[tuple[object, ...]] = set()


class PlannedStep(NamedTuple):
    """One parameter's step. `state` is what its state will be, and is not yet the optimizer's."""

    param: Tensor
    weights: Tensor
    grad: Any
    state: State
    seed: Seed
    step: Step | None  # For a sparse gradient.


class NamedOptimizer(Optimizer):
    _IDENTIFYING_OPTION: str  # Every saved group of this kind of optimizer has it, torch's too.

    def _slots(self, group: Group) -> Sequence[Slot]:
        """The rule's slots, under torch's names."""
        raise NotImplementedError

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        """The rule for step number `count`. `fresh` says that its first slot has only just been made."""
        raise NotImplementedError

    def _dense_steps(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        """torch's own step, which also advances the counts."""
        raise NotImplementedError

    def _as_stepped(self, group: Group, grad: Tensor | CooGrad) -> Tensor | CooGrad | None:
        """A CooGrad goes to jaxsparse and a tensor to torch. None only makes the state."""
        return grad

    def _first_count(self, group: Group, weights: Tensor) -> Any:
        """The value of `state["step"]` before any step, or None to keep no count."""
        return torch.zeros(
            (), dtype=torch.float32, device=weights.device if group.get("fused") else "cpu"
        )

    def _check_group(self, group: Group) -> None:
        for name in _RANGES:
            if name in group:
                check_range(name, group[name])
        if "betas" in group and len(group["betas"]) != 2:
            raise ValueError(f"Invalid betas: {group['betas']}. Give two, such as (0.9, 0.999).")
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
        """The keys that a saved state must have, unless it is empty."""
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
                    f"ExactAdamW still owed steps to parameter {key}, for want of a catch_up()"
                )
            # Sizes are left to the step, since a table's state may be grown after loading.
            for slot in () if is_lazy(param) else slots:
                table, shape = state.get(slot.name), slot.shape_for(weights_of(param).shape)
                if isinstance(table, Tensor) and table.dim() != len(shape):
                    raise self._refusal(
                        f"{slot.name!r} of parameter {key} has shape {tuple(table.shape)}, where "
                        f"{tuple(shape)} is needed"
                    )

    def _step(self) -> None:
        jobs: list[TensorJob] = []
        planned: list[PlannedStep] = []
        dense: dict[int, tuple[Group, list[PlannedStep]]] = {}
        current = None
        for number, group, param in self._numbered():
            guard(param)  # It may have been replaced or swapped since the last step.
            if param.grad is None:
                continue
            if group is not current:  # A group's tables nearly always take the same step.
                current, slots = group, self._slots(group)
                steps: dict[tuple[int, bool], Step] = {}
                kinds: set[tuple[torch.dtype, torch.device]] = set()
            grad = self._as_stepped(group, gradient_of(param))
            weights, old = weights_of(param), self.state.get(param, {})
            state = self._complete_state(group, slots, weights, old, number)
            count, step = int(state.get("step", 0)) + 1, None
            if isinstance(grad, CooGrad):
                key = count, bool(slots) and old.get(slots[0].name) is None
                step = steps[key] = steps.get(key) or self._sparse_step(group, *key)
            plan = PlannedStep(param, weights, grad, state, seed_for(group, count, number), step)
            planned.append(plan)
            arrays = [state[slot.name] for slot in slots]
            if step is not None:
                jobs.append(self._job(plan, step, arrays))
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
        for plan in planned:
            if plan.step is not None:
                self._after_sparse_step(plan)
            if plan.state:
                self.state[plan.param].update(plan.state)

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
        """The complete state, as long as the table, and with these rows of the slots overwritten."""
        longer = {slot.name: lengthened(old[slot.name], slot, weights) for slot in slots}
        state = self._complete_state(group, slots, weights, old | longer, number)
        for slot in slots:
            check_tensor(state[slot.name], "A parameter's state", {*TRAINABLE, torch.int32})
            check_writable(state[slot.name], "A parameter's state")
        for slot in slots:
            state[slot.name][ids] = state[slot.name].new_tensor(initial_value(slot, weights))
        return state

    def _job(self, plan: PlannedStep, step: Step, arrays: list[Tensor]) -> TensorJob:
        return make_job(step, plan.grad, plan.weights, arrays, plan.seed)

    def _review(self, planned: list[PlannedStep]) -> None:
        """The last chance to raise or warn before anything is written."""

    def _rehearse(self, group: Group, weights: Tensor, number: int) -> None:
        """Tries torch's step on a stand-in, once for each kind of parameter and of options."""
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

    def _after_sparse_step(self, plan: PlannedStep) -> None:
        count = plan.state.get("step")
        if isinstance(count, Tensor) and count.dtype is _ONE.dtype:
            count.add_(_ONE)  # Several times as quick as adding a Python number.
        elif count is not None:
            plan.state["step"] += 1
        if plan.weights is not plan.param:
            torch.autograd.graph.increment_version(plan.param)

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        wide = [as_dtype(plan.weights, arithmetic_dtype(plan.weights.dtype)) for plan in plans]
        grads = [as_dtype(plan.grad, own.dtype) for plan, own in zip(plans, wide, strict=True)]
        self._dense_steps(group, wide, grads, [plan.state for plan in plans])
        for plan, own in zip(plans, wide, strict=True):
            if own is not plan.weights:
                assign(plan.weights, own, plan.seed)

    def _complete_state(
        self, group: Group, slots: Sequence[Slot], weights: Tensor, old: State, number: int
    ) -> State:
        """A copy of the state, with what it lacks made, and what the user has replaced checked."""
        state = dict(old)
        count = state.get("step")
        if count is None:
            if (count := self._first_count(group, weights)) is not None:
                state["step"] = count
        elif isinstance(count, Tensor) and count.is_inference():
            state["step"] = (
                count.clone()
            )  # Advancing the original would raise, after rows had moved.
        complete_arrays(state, slots, weights, number)
        return state


def nonzero(value: Any) -> float | None:
    return float(value) or None


def real_rows(grad: Tensor | CooGrad, optimizer: str) -> CooGrad:
    rows = grad if isinstance(grad, CooGrad) else CooGrad.of_dense(grad)
    if rows.values.is_complex():
        raise TypeError(f"{optimizer} takes real parameters. Train torch.view_as_real of this one.")
    return rows

"""The step of an optimizer whose state has torch's names: plan everything, and only then write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxsparse._interop import Job, Rule, Slot, Step, prefer_huge_pages

from . import _stepping
from ._base import Group, Optimizer, State, check_range, seed_for
from ._gradients import CooGrad, arithmetic_dtype, gradient_of, weights_of

_RANGES = ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value", "momentum")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class PlannedStep(NamedTuple):
    """One parameter's step. `state` is what its state will be, and is not yet the optimizer's."""

    param: Tensor
    weights: Tensor
    grad: Any
    state: State
    seed: tuple[int, int] | None


class NamedOptimizer(Optimizer):
    def _slots(self, group: Group) -> Sequence[Slot]:
        """The rule's slots, under torch's names."""
        raise NotImplementedError

    def _sparse_step(self, group: Group, count: int, old: State) -> Step:
        """The rule for step number `count`. `old` is the state as the step found it."""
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

    def _step(self) -> None:
        jobs: list[Job] = []
        planned: list[PlannedStep] = []
        dense: dict[int, tuple[Group, list[PlannedStep]]] = {}
        for number, group, param in self._numbered():
            if param.grad is None:
                continue
            grad = self._as_stepped(group, gradient_of(param))
            weights, old = weights_of(param), self.state.get(param, {})
            state = self._complete_state(group, weights, old, number)
            count = int(state.get("step", 0)) + 1
            plan = PlannedStep(param, weights, grad, state, seed_for(group, count, number))
            planned.append(plan)
            if isinstance(grad, CooGrad):
                jobs.append(self._job(group, plan, self._sparse_step(group, count, old)))
            elif grad is not None:
                _check_dense(plan, number)
                dense.setdefault(id(group), (group, []))[1].append(plan)

        _stepping.run(jobs)
        for group, plans in dense.values():
            self._step_dense(group, plans)
        for plan in planned:
            if isinstance(plan.grad, CooGrad):
                self._after_sparse_step(plan)
            self.state[plan.param].update(plan.state)

    def _job(self, group: Group, plan: PlannedStep, step: Step) -> Job:
        tables = [plan.state[slot.name] for slot in self._slots(group)]
        return _stepping.make_job(step, plan.grad, plan.weights, tables, plan.seed)

    def _after_sparse_step(self, plan: PlannedStep) -> None:
        count = plan.state.get("step")
        if isinstance(count, Tensor) and count.dtype is _ONE.dtype:
            count.add_(_ONE)  # Several times as quick as adding a Python number.
        elif count is not None:
            plan.state["step"] += 1
        if plan.weights is not plan.param:
            torch.autograd.graph.increment_version(plan.param)

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        wide = [plan.weights.to(arithmetic_dtype(plan.weights.dtype)) for plan in plans]
        grads = [plan.grad.to(own.dtype) for plan, own in zip(plans, wide, strict=True)]
        self._dense_steps(group, wide, grads, [plan.state for plan in plans])
        for plan, own in zip(plans, wide, strict=True):
            if own is not plan.weights:
                _stepping.assign(plan.weights, own, plan.seed)

    def _complete_state(self, group: Group, weights: Tensor, old: State, number: int) -> State:
        """A copy of the state, with what it lacks made, and what the user has replaced checked."""
        state, dtype = dict(old), arithmetic_dtype(weights.dtype)
        if "step" not in state and (count := self._first_count(group, weights)) is not None:
            state["step"] = count
        for slot in self._slots(group):
            key, shape = slot.name, slot.shape_for(weights.shape)
            table = state.get(key)
            if table is None:
                start: Any = slot.init
                value = complex(start, start) if weights.is_complex() else start
                state[key] = on_huge_pages(
                    weights.new_full(shape, value, dtype=dtype)
                    if slot.per == "row"
                    else torch.full_like(weights, value, dtype=dtype)
                )
                continue
            if table.shape != shape:
                raise ValueError(
                    f"Parameter {number} needs state {key!r} of shape {tuple(shape)}, but it has shape "
                    f"{tuple(table.shape)}. When a table changes size, resize its state too."
                )
            if (
                table.layout != torch.strided
                or table.dtype != dtype
                or table.device != weights.device
            ):
                state[key] = table.to(weights.device, dtype).to_dense()
        return state


def renamed(rule: Rule, *names: str) -> tuple[Slot, ...]:
    return tuple(slot._replace(name=name) for slot, name in zip(rule.slots, names, strict=True))


def on_huge_pages(table: Tensor) -> Tensor:
    if type(table) is Tensor and table.is_cpu:
        prefer_huge_pages(table.data_ptr(), table.nbytes)
    return table


def _check_dense(plan: PlannedStep, number: int) -> None:
    """Finds, before anything is written, what torch's step would raise on halfway."""
    if plan.grad.shape != plan.weights.shape or plan.grad.device != plan.weights.device:
        raise ValueError(
            f"Parameter {number} is {tuple(plan.weights.shape)} on {plan.weights.device}, but its "
            f"gradient is {tuple(plan.grad.shape)} on {plan.grad.device}. Set its grad to None."
        )


def dense_counts(group: Group, weights: list[Tensor], states: list[State]) -> list[Tensor]:
    """The counts as torch's steps need them. A SparseAdam checkpoint has plain integers."""
    for own, state in zip(weights, states, strict=True):
        if not isinstance(state["step"], Tensor):
            device = own.device if group.get("fused") else "cpu"
            state["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device=device)
    return [state["step"] for state in states]


def nonzero(value: Any) -> float | None:
    return float(value) or None


def real_rows(grad: Tensor | CooGrad, optimizer: str) -> CooGrad:
    rows = grad if isinstance(grad, CooGrad) else CooGrad.of_dense(grad)
    if rows.values.is_complex():
        raise TypeError(f"{optimizer} takes real parameters. Train torch.view_as_real of this one.")
    return rows

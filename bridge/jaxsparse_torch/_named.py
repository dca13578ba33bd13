"""The step of an optimizer whose state has torch's names: plan everything, and only then write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxsparse._backend import Loan, Step, prefer_huge_pages

from . import _stepping
from ._base import Group, Optimizer, State, check_range, seed_for
from ._gradients import Rows, arithmetic_dtype, gradient_of, weights_of

_RANGES = ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value", "momentum")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class Table(NamedTuple):
    """A tensor of state."""

    key: str
    start: float = 0.0
    per_row: bool = False


class Work(NamedTuple):
    """One parameter's step. `state` is what its state will be, and is not yet the optimizer's."""

    param: Tensor
    weights: Tensor
    grad: Any
    state: State
    seed: tuple[int, int] | None


class NamedOptimizer(Optimizer):
    def _tables(self, group: Group) -> Sequence[Table]:
        raise NotImplementedError

    def _sparse_step(self, group: Group, count: int, old: State) -> Step:
        """The rule for step number `count`. `old` is the state as the step found it."""
        raise NotImplementedError

    def _dense_steps(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        """torch's own step, which also advances the counts."""
        raise NotImplementedError

    def _as_stepped(self, group: Group, grad: Tensor | Rows) -> Tensor | Rows | None:
        """Rows go to jaxsparse and a tensor to torch. None only makes the state."""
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
        loans: list[Loan] = []
        planned: list[Work] = []
        dense: dict[int, tuple[Group, list[Work]]] = {}
        for number, group, param in self._numbered():
            if param.grad is None:
                continue
            grad = self._as_stepped(group, gradient_of(param))
            weights, old = weights_of(param), self.state.get(param, {})
            state = self._complete_state(group, weights, old, number)
            count = int(state.get("step", 0)) + 1
            work = Work(param, weights, grad, state, seed_for(group, count, number))
            planned.append(work)
            if isinstance(grad, Rows):
                loans.append(self._loan(group, work, self._sparse_step(group, count, old)))
            elif grad is not None:
                _check_dense(work, number)
                dense.setdefault(id(group), (group, []))[1].append(work)

        _stepping.run(loans)
        for group, works in dense.values():
            self._step_dense(group, works)
        for work in planned:
            if isinstance(work.grad, Rows):
                self._after_sparse_step(work)
            self.state[work.param].update(work.state)

    def _loan(self, group: Group, work: Work, step: Step) -> Loan:
        tables = [work.state[table.key] for table in self._tables(group)]
        return _stepping.loan(step, work.grad, work.weights, tables, work.seed)

    def _after_sparse_step(self, work: Work) -> None:
        count = work.state.get("step")
        if isinstance(count, Tensor) and count.dtype is _ONE.dtype:
            count.add_(_ONE)  # Several times as quick as adding a Python number.
        elif count is not None:
            work.state["step"] += 1
        if work.weights is not work.param:
            torch.autograd.graph.increment_version(work.param)

    def _step_dense(self, group: Group, works: list[Work]) -> None:
        wide = [work.weights.to(arithmetic_dtype(work.weights.dtype)) for work in works]
        grads = [work.grad.to(own.dtype) for work, own in zip(works, wide, strict=True)]
        self._dense_steps(group, wide, grads, [work.state for work in works])
        for work, own in zip(works, wide, strict=True):
            if own is not work.weights:
                _stepping.assign(work.weights, own, work.seed)

    def _complete_state(self, group: Group, weights: Tensor, old: State, number: int) -> State:
        """A copy of the state, with what it lacks made, and what the user has replaced checked."""
        state, dtype = dict(old), arithmetic_dtype(weights.dtype)
        if "step" not in state and (count := self._first_count(group, weights)) is not None:
            state["step"] = count
        for key, start, per_row in self._tables(group):
            shape = weights.shape[:-1] if per_row and weights.dim() > 1 else weights.shape
            table = state.get(key)
            if table is None:
                value = complex(start, start) if weights.is_complex() else start
                state[key] = on_huge_pages(
                    weights.new_full(shape, value, dtype=dtype)
                    if per_row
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


def on_huge_pages(table: Tensor) -> Tensor:
    if type(table) is Tensor and table.is_cpu:
        prefer_huge_pages(table.data_ptr(), table.nbytes)
    return table


def _check_dense(work: Work, number: int) -> None:
    """Finds, before anything is written, what torch's step would raise on halfway."""
    if work.grad.shape != work.weights.shape or work.grad.device != work.weights.device:
        raise ValueError(
            f"Parameter {number} is {tuple(work.weights.shape)} on {work.weights.device}, but its "
            f"gradient is {tuple(work.grad.shape)} on {work.grad.device}. Set its grad to None."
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


def real_rows(grad: Tensor | Rows, optimizer: str) -> Rows:
    rows = grad if isinstance(grad, Rows) else Rows.of_dense(grad)
    if rows.values.is_complex():
        raise TypeError(f"{optimizer} takes real parameters. Train torch.view_as_real of this one.")
    return rows

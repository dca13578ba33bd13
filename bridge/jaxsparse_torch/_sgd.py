"""Defines SGD, with optional momentum."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd as torch_sgd

from jaxsparse._interop import IDENTITY, MOMENTUM, NESTEROV_MOMENTUM, EmaWeights, Slot, Step

from ._optimizer.base import Group, State, options
from ._optimizer.named import NamedOptimizer, PlannedStep, nonzero
from ._optimizer.state import renamed


class SGD(NamedOptimizer):
    """Takes the steps of `torch.optim.SGD`, for models that mix sparse and dense gradients.

    A dense gradient gets torch's step. With a sparse gradient, momentum and weight decay act on the
    touched rows only, and the momentum buffer is a dense tensor of the table's size. torch's
    momentum keeps moving rows that have no gradient, so with momentum the two optimizers give
    different results.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        momentum: The decay rate of the momentum buffer. 0 keeps no buffer.
        dampening: The share of the gradient that is left out of the buffer.
        weight_decay: The multiple of the weights that is added to the gradient.
        nesterov: Whether to use Nesterov momentum.
        maximize: Whether to ascend the gradient.
        foreach: Whether dense steps use torch's multi-tensor form.
        differentiable: Must be False.
        fused: Whether dense steps use torch's fused form.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.SGD(table.parameters(), lr=0.25, weight_decay=1.0)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([1.0000, 0.5000])
    """

    _IDENTIFYING_OPTION = "dampening"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum above 0 and dampening=0, but got "
                f"momentum={group['momentum']} and dampening={group['dampening']}."
            )

    def _slots(self, group: Group) -> Sequence[Slot]:
        return renamed(MOMENTUM, "momentum_buffer") if group["momentum"] else ()

    def _required(self, saved: Group, state: State) -> list[str]:
        return []  # As in torch, a missing buffer means that the parameter has taken no step.

    def _first_count(self, group: Group, weights: Tensor) -> Any:
        # Only the seed for stochastic rounding needs a count, and torch's SGD keeps none.
        return 0 if group.get("stochastic_rounding") else None

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        rule = NESTEROV_MOMENTUM if group["nesterov"] else MOMENTUM
        momentum = EmaWeights(float(group["momentum"]), 1.0 if fresh else 1.0 - group["dampening"])
        return Step(
            rule if momentum.decay else IDENTITY,
            {"momentum": momentum} if momentum.decay else {},
            scale=-float(group["lr"]),
            l2=nonzero(group["weight_decay"]),
            negate=bool(group["maximize"]),
        )

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        # torch does not dampen a parameter's first step, which it recognises by a missing buffer.
        # Here the buffer already exists, as zeros, so first steps run separately without dampening.
        def is_first(plan: PlannedStep) -> bool:
            return self.state.get(plan.param, {}).get("momentum_buffer") is None

        for first in (True, False):
            if chosen := [plan for plan in plans if is_first(plan) == first]:
                super()._step_dense({**group, "dampening": 0} if first else group, chosen)

    def _dense_steps(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        if group["nesterov"]:
            grads = [grad.clone() for grad in grads]  # torch's foreach form adds to them in place.
        names = "momentum dampening weight_decay nesterov maximize foreach fused"
        torch_sgd(
            weights,
            grads,
            [state["momentum_buffer"] for state in states if group["momentum"]],
            lr=float(group["lr"]),
            **{name: group[name] for name in names.split()},
        )
        for state in states:
            if "step" in state:
                state["step"] += 1

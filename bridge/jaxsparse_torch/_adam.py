"""Defines SparseAdam, Adam and AdamW."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.adam import adam as torch_adam
from torch.optim.optimizer import ParamsT

from jaxsparse._interop import (
    ADAM,
    AMSGRAD,
    PER_ROW_ADAM,
    EmaWeights,
    Rule,
    Slot,
    Step,
    bias_corrections,
)

from ._optimizer.base import Group, State, options
from ._optimizer.dense import dense_counts
from ._optimizer.named import Gradient, NamedOptimizer, SparseGrad, nonzero, real_rows
from ._optimizer.state import renamed

MOMENTS = renamed(ADAM, "exp_avg", "exp_avg_sq")
_COUNTED = renamed(PER_ROW_ADAM, "exp_avg", "exp_avg_sq", "row_count")
_WITH_PEAK = renamed(AMSGRAD, "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def adam_hyper(group: Group, count: int) -> dict[str, Any]:
    """Builds the hyperparameters of the core's Adam rules.

    Args:
        group: A parameter group.
        count: The number of the step, from 1.

    Returns:
        The betas and eps by name, with the bias corrections unless each row has its own count.
    """
    beta1, beta2 = map(float, group["betas"])
    b1, b2 = EmaWeights(beta1, 1 - beta1), EmaWeights(beta2, 1 - beta2)
    hyper = {"b1": b1, "b2": b2, "eps": float(group["eps"]), "eps_root": 0.0}
    if group.get("per_row_count"):
        return hyper
    return hyper | {"corrections": bias_corrections(b1, b2, count)}


def _rule(group: Group) -> Rule:
    return PER_ROW_ADAM if group.get("per_row_count") else AMSGRAD if group.get("amsgrad") else ADAM


class SparseAdam(NamedOptimizer):
    """Replaces `torch.optim.SparseAdam`, with the same arguments, numbers and state.

        w −= lr · √(1 − β2^t) / (1 − β1^t) · m / (√v + eps)

    Repeated rows are summed first, and untouched rows keep every bit. Unlike torch's optimizer,
    this class accepts `lr=0`, half precision, sparse parameters and `MaskedTensor` gradients.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the gradient's first and second moments.
        eps: The term added to the denominator.
        maximize: Whether to ascend the gradient.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.
        per_row_count: Whether t is each row's own number of touches, as in `jaxsparse.adam`. The
            step is then `Adam`'s, in which eps is added after the bias correction.

    >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.SparseAdam(table.parameters(), lr=0.5)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([ 0.0000, -0.5000])
    """

    _IDENTIFYING_OPTION = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        stochastic_rounding: bool = False,
        per_row_count: bool = False,
    ) -> None:
        super().__init__(
            params,
            options(
                stochastic_rounding, per_row_count, lr=lr, betas=betas, eps=eps, maximize=maximize
            ),
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["eps"] == 0:
            raise ValueError("Invalid eps: 0. It must be above 0.")
        if group.get("weight_decay"):
            warnings.warn(
                "SparseAdam ignores weight_decay, as torch's does. To decay the touched rows, use "
                "jaxsparse_torch.AdamW.",
                stacklevel=2,
            )

    def _slots(self, group: Group) -> Sequence[Slot]:
        return _COUNTED if group.get("per_row_count") else MOMENTS

    def _first_count(self, group: Group, weights: Tensor) -> int:
        return 0

    def _as_stepped(self, group: Group, grad: Gradient) -> SparseGrad | None:
        if isinstance(grad, SparseGrad):
            return real_rows(grad, "per_row_count") if group.get("per_row_count") else grad
        if group["lr"] == 0 and not grad.any():
            return None  # torch.distributed.checkpoint takes such a step to create the state.
        raise RuntimeError(
            f"SparseAdam does not support dense gradients, and got one of shape {tuple(grad.shape)}. "
            "Use jaxsparse_torch.Adam, which takes both kinds, or build the layer with sparse=True."
        )

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        hyper = adam_hyper(group, count)
        if not group.get("per_row_count"):
            # torch's SparseAdam adds eps before the bias correction, and the rule adds it after.
            hyper["eps"] /= math.sqrt(hyper["corrections"][1])
        return Step(_rule(group), hyper, scale=-float(group["lr"]), negate=bool(group["maximize"]))


class Adam(NamedOptimizer):
    """Takes the steps of `torch.optim.Adam`, for models that mix sparse and dense gradients.

    A dense gradient gets torch's step. A sparse gradient gets the same formula, weight decay
    included, on its touched rows, and the other rows keep every bit. A parameter may have either
    kind of gradient at any step.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the gradient's first and second moments.
        eps: The term added to the denominator.
        weight_decay: The multiple of the weights that is added to the gradient.
        amsgrad: Whether to divide by the largest second moment so far.
        foreach: Whether dense steps use torch's multi-tensor form.
        maximize: Whether to ascend the gradient.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Whether dense steps use torch's fused form.
        decoupled_weight_decay: Whether weight decay shrinks the weights directly, as in `AdamW`.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.
        per_row_count: Whether each row's bias correction counts that row's touches, as in
            `jaxsparse.adam`. The counts are kept in `state["row_count"]`, and a dense gradient
            touches every row.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
    >>> optimizer = jaxsparse_torch.Adam(model.parameters())
    >>> model(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> len(optimizer.state)
    3
    """

    _IDENTIFYING_OPTION = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        stochastic_rounding: bool = False,
        per_row_count: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            per_row_count,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults)

    def _slots(self, group: Group) -> Sequence[Slot]:
        return (
            _COUNTED if group.get("per_row_count") else _WITH_PEAK if group["amsgrad"] else MOMENTS
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group.get("amsgrad") and group.get("per_row_count"):
            raise ValueError("amsgrad and per_row_count cannot both be True. Choose one.")

    def _as_stepped(self, group: Group, grad: Gradient) -> Gradient:
        return real_rows(grad, "per_row_count") if group.get("per_row_count") else grad

    def _required(self, saved: Group, state: State) -> list[str]:
        # A group saved by SparseAdam has no `amsgrad`, and must not inherit this optimizer's.
        return super()._required({"amsgrad": False, **saved}, state)

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        decay, decoupled = nonzero(group["weight_decay"]), group["decoupled_weight_decay"]
        return Step(
            _rule(group),
            adam_hyper(group, count),
            scale=-float(group["lr"]),
            decay=decay if decoupled else None,
            l2=None if decoupled else decay,
            negate=bool(group["maximize"]),
        )

    def _dense_steps(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        names = "eps weight_decay amsgrad maximize foreach fused decoupled_weight_decay"
        torch_adam(
            weights,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
            dense_counts(group, weights, states),
            has_complex=any(param.is_complex() for param in weights),
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            **{name: group[name] for name in names.split()},
        )


class AdamW(Adam):
    """Takes the steps of `torch.optim.AdamW`, for models that mix sparse and dense gradients.

    This is `Adam` with decoupled weight decay. Under a sparse gradient only the touched rows decay.
    Use `ExactAdamW` for the result of dense AdamW.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the gradient's first and second moments.
        eps: The term added to the denominator.
        weight_decay: A step shrinks the weights by `lr * weight_decay` of their value.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to ascend the gradient.
        foreach: Whether dense steps use torch's multi-tensor form.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Whether dense steps use torch's fused form.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.
        per_row_count: Whether each row's bias correction counts that row's touches, as in `Adam`.

    >>> jaxsparse_torch.AdamW(torch.nn.Embedding(9, 4, sparse=True).parameters()).defaults["weight_decay"]
    0.01
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = False,
        per_row_count: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            stochastic_rounding=stochastic_rounding,
            per_row_count=per_row_count,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # Even if the checkpoint is Adam's.

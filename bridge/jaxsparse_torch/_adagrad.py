"""Defines Adagrad, with an accumulator for each entry or for each row."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.adagrad import adagrad as torch_adagrad
from torch.optim.optimizer import ParamsT

from jaxsparse._interop import ADAGRAD_EPS_OUTSIDE, ROWWISE_ADAGRAD, Slot, Step

from ._optimizer.base import Group, State, options
from ._optimizer.dense import dense_counts
from ._optimizer.named import Gradient, NamedOptimizer, SparseGrad, nonzero, real_rows
from ._tensors.gradients import weights_of


class _Accumulating(NamedOptimizer):
    """Keeps the one state array of both kinds of Adagrad, `state["sum"]`."""

    _RULE = ADAGRAD_EPS_OUTSIDE
    _IDENTIFYING_OPTION = "initial_accumulator_value"

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state at once, as torch's Adagrad has state from the start."""
        super().add_param_group(param_group)
        slots = self._slots(param_group)
        for param in param_group["params"]:
            if not is_lazy(param):
                self.state[param] = self._complete_state(
                    param_group, slots, weights_of(param), {}, 0
                )

    def share_memory(self) -> None:
        """Moves the accumulators to shared memory."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _slots(self, group: Group) -> Sequence[Slot]:
        return (self._RULE.slots[0]._replace(name="sum", init=group["initial_accumulator_value"]),)

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        return Step(
            self._RULE,
            {"eps": float(group["eps"])},
            scale=-float(group["lr"]) / (1 + (count - 1) * float(group.get("lr_decay", 0))),
            l2=nonzero(group["weight_decay"]),
            negate=bool(group["maximize"]),
        )


class Adagrad(_Accumulating):
    """Replaces `torch.optim.Adagrad`, with the same arguments, numbers and state.

        a += g²        w −= lr / (1 + (t − 1)·lr_decay) · g / (√a + eps)

    Unlike torch's optimizer, this class allows `weight_decay` with sparse gradients, where it acts
    on the touched rows, and honours a group's `initial_accumulator_value`. It also accepts half
    precision, sparse parameters and `MaskedTensor`s.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        lr_decay: How fast the rate falls with the step count `t`.
        weight_decay: The multiple of the weights that is added to the gradient.
        initial_accumulator_value: The value at which `a` starts.
        eps: The term added to the denominator.
        foreach: Whether dense steps use torch's multi-tensor form.
        maximize: Whether to ascend the gradient.
        differentiable: Must be False.
        fused: Whether dense steps use torch's fused form.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.

    >>> table = torch.nn.Embedding(9, 4, sparse=True)
    >>> jaxsparse_torch.Adagrad(table.parameters()).state[table.weight]["sum"].shape
    torch.Size([9, 4])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            lr=lr,
            lr_decay=lr_decay,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(params, defaults)

    def _dense_steps(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> None:
        names = "lr_decay eps weight_decay maximize foreach fused"
        torch_adagrad(
            weights,
            grads,
            [state["sum"] for state in states],
            dense_counts(group, weights, states),
            has_complex=any(param.is_complex() for param in weights),
            lr=float(group["lr"]),
            **{name: group[name] for name in names.split()},
        )


class RowWiseAdagrad(_Accumulating):
    """Takes the steps of FBGEMM's row-wise Adagrad, whose `state["sum"]` has one number for each row.

        g += weight_decay·w        a += mean(g²)        w −= lr · g / (√a + eps)

    The mean is over the last axis. In a vector, every entry is a row. A dense gradient touches
    every row.

    `load_state_dict` also takes the state of TorchRec's `RowWiseAdagrad`, whose `sum` has shape
    `[rows, 1]`. The loaded groups keep TorchRec's options, `lr_decay` included.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        initial_accumulator_value: The value at which `a` starts.
        eps: The term added to the denominator.
        weight_decay: The multiple of the weights that is added to the gradient.
        maximize: Whether to ascend the gradient.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.

    >>> table = torch.nn.Embedding(9, 4, sparse=True)
    >>> jaxsparse_torch.RowWiseAdagrad(table.parameters()).state[table.weight]["sum"].shape
    torch.Size([9])
    """

    _RULE = ROWWISE_ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            lr=lr,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults)

    def _as_stepped(self, group: Group, grad: Gradient) -> SparseGrad:
        return real_rows(grad, "RowWiseAdagrad")

    def _check_saved(self, group: Group, saved: Group, states: list[State]) -> None:
        converted = [
            {key: _from_torchrec(param, key, value) for key, value in state.items()}
            for param, state in zip(group["params"], states, strict=True)
        ]
        super()._check_saved(group, saved, converted)

    def _loaded(self, param: Tensor, key: str, tensor: Tensor) -> Any:
        return super()._loaded(param, key, _from_torchrec(param, key, tensor))


def _from_torchrec(param: Tensor, key: str, value: Any) -> Any:
    """Returns a saved `value` as it is, unless it is a matrix's `[rows, 1]` sum, which is flattened."""
    is_column = key == "sum" and isinstance(value, Tensor) and value.shape[1:] == (1,)
    return value.squeeze(1) if is_column and (is_lazy(param) or param.dim() == 2) else value

"""Defines Adam without momentum, with one second moment and one count for each row."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from jaxsparse._interop import ROWWISE_RMSPROP, EmaWeights, Slot, Step

from ._optimizer.base import Group, check_range, options
from ._optimizer.named import Gradient, NamedOptimizer, SparseGrad, nonzero, real_rows
from ._optimizer.state import renamed

_SLOTS = renamed(ROWWISE_RMSPROP, "square_avg", "row_count")


class RowWiseRMSprop(NamedOptimizer):
    """Takes the steps of Adam without momentum, with 8 bytes of state for each row.

        n += 1        v = α·v + (1 − α)·mean(g²)
        w −= lr · (g / (√(v / (1 − α^n)) + eps) + weight_decay·w)

    v is `state["square_avg"]` and n is `state["row_count"]`, and each has one number for each row.
    Unlike torch's `RMSprop`, it corrects the bias of v, and decays weights as `AdamW` does. The mean
    is over the last axis. In a vector, every entry is a row. Repeated rows are summed first, and
    untouched rows keep every bit. A dense gradient touches every row.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        alpha: The decay rate of v.
        eps: The term added to the denominator.
        weight_decay: A step shrinks the touched rows by `lr * weight_decay` of their value.
        maximize: Whether to ascend the gradient.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.

    >>> table = torch.nn.Embedding(9, 4, sparse=True)
    >>> optimizer = jaxsparse_torch.RowWiseRMSprop(table.parameters())
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["row_count"].tolist()
    [0, 1, 0, 0, 0, 0, 0, 0, 0]
    """

    _IDENTIFYING_OPTION = "alpha"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        alpha: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_range("alpha", group["alpha"], below=1)
        for name in "momentum", "centered":
            if group.get(name):
                raise ValueError(
                    f"RowWiseRMSprop does not support {name}={group[name]}. Remove the option, or "
                    "use PartialRowWiseAdam."
                )

    def _slots(self, group: Group) -> Sequence[Slot]:
        return _SLOTS

    def _as_stepped(self, group: Group, grad: Gradient) -> SparseGrad:
        return real_rows(grad, "RowWiseRMSprop")

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        return Step(
            ROWWISE_RMSPROP,
            {"decay": EmaWeights.of(float(group["alpha"]), "alpha"), "eps": float(group["eps"])},
            scale=-float(group["lr"]),
            decay=nonzero(group["weight_decay"]),
            negate=bool(group["maximize"]),
        )

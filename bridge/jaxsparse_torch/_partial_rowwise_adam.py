"""Defines Adam with one second moment for each row."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from jaxsparse._interop import PARTIAL_ROWWISE_ADAM, Slot, Step

from ._adam import adam_hyper
from ._optimizer.base import Group, options
from ._optimizer.named import Gradient, NamedOptimizer, SparseGrad, nonzero, real_rows
from ._optimizer.state import renamed

_MOMENTS = renamed(PARTIAL_ROWWISE_ADAM, "exp_avg", "exp_avg_sq")


class PartialRowWiseAdam(NamedOptimizer):
    """Takes the steps of FBGEMM's partial row-wise Adam, which has about half of Adam's state.

        m = β1·m + (1 − β1)·g        v = β2·v + (1 − β2)·mean(g²)
        w −= lr · ((m / (1 − β1^t)) / (√(v / (1 − β2^t)) + eps) + weight_decay·w)

    m is `state["exp_avg"]`, and v is `state["exp_avg_sq"]`, which has one number for each row. The
    mean is over the last axis. In a vector, every entry is a row. Repeated rows are summed first,
    and untouched rows keep every bit. A dense gradient touches every row.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the gradient's first and second moments.
        eps: The term added to the denominator.
        weight_decay: A step shrinks the touched rows by `lr * weight_decay` of their value, as in
            `AdamW`.
        maximize: Whether to ascend the gradient.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.

    >>> table = torch.nn.Embedding(9, 4, sparse=True)
    >>> optimizer = jaxsparse_torch.PartialRowWiseAdam(table.parameters())
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["exp_avg_sq"].shape
    torch.Size([9])
    """

    _IDENTIFYING_OPTION = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in "amsgrad", "per_row_count":
            if group.get(name):
                raise ValueError(
                    f"PartialRowWiseAdam does not support {name}=True. Remove the option, or use "
                    "Adam."
                )

    def _slots(self, group: Group) -> Sequence[Slot]:
        return _MOMENTS

    def _as_stepped(self, group: Group, grad: Gradient) -> SparseGrad:
        return real_rows(grad, "PartialRowWiseAdam")

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        hyper = adam_hyper({"betas": group["betas"], "eps": group["eps"]}, count)
        del hyper["eps_root"]
        hyper["corrections"] = hyper["corrections"][:2]
        return Step(
            PARTIAL_ROWWISE_ADAM,
            hyper,
            scale=-float(group["lr"]),
            decay=nonzero(group["weight_decay"]),
            negate=bool(group["maximize"]),
        )

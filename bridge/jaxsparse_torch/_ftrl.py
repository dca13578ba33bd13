"""Defines FTRL-Proximal ("follow the regularized leader")."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from jaxsparse._interop import FTRL, Slot, Step

from ._optimizer.base import Group, check_range, options
from ._optimizer.named import Gradient, NamedOptimizer, SparseGrad, real_rows
from ._optimizer.state import renamed

# The second key is not Adagrad's "sum", or Adagrad would accept a checkpoint of this optimizer.
_LINEAR, _SUM_OF_SQUARES = renamed(FTRL, "linear", "sum_of_squares")
_PENALTIES = "l1", "l2", "beta"


class Ftrl(NamedOptimizer):
    """Takes the steps of FTRL-Proximal, whose L1 penalty sets weights to exactly zero.

        n' = n + g²        z += g − (√n' − √n)·w/lr
        w = (clip(z, ±l1) − z) / ((beta + √n')/lr + 2·l2)

    z is `state["linear"]`, and n is `state["sum_of_squares"]`. Repeated rows are summed first, and
    untouched rows keep every bit. A dense gradient touches every row. A step with `lr=0` changes no
    weight and no accumulator.

    FTRL computes the weights from z and n. A row's first step therefore keeps only a part of its
    initial weights, unless `initial_accumulator_value` and `beta` are 0.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", KDD 2013.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        l1: The strength of the L1 penalty.
        l2: The strength of the L2 penalty.
        beta: The term added to √n', which damps the first steps.
        initial_accumulator_value: The value at which n starts.
        maximize: Whether to ascend the gradient.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.Ftrl(table.parameters(), lr=0.1, l1=100.0)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([1., 0.])
    """

    _IDENTIFYING_OPTION = "l1"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
        maximize: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = options(
            stochastic_rounding,
            lr=lr,
            l1=l1,
            l2=l2,
            beta=beta,
            initial_accumulator_value=initial_accumulator_value,
            maximize=maximize,
        )
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in _PENALTIES:
            check_range(name, group[name])
        if group.get("weight_decay"):
            raise ValueError(
                f"A group sets weight_decay={group['weight_decay']}, which Ftrl would ignore. "
                "Set l2 instead."
            )

    def _slots(self, group: Group) -> Sequence[Slot]:
        return _LINEAR, _SUM_OF_SQUARES._replace(init=group["initial_accumulator_value"])

    def _as_stepped(self, group: Group, grad: Gradient) -> SparseGrad:
        return real_rows(grad, "Ftrl")

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        hyper = {"rate": float(group["lr"])} | {name: float(group[name]) for name in _PENALTIES}
        return Step(FTRL, hyper, negate=bool(group["maximize"]))

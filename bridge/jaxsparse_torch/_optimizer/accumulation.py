"""Defines the hooks that keep a sparse `.grad` correct between `backward()` and the step.

The hooks solve two problems. First, torch stores a sparse gradient without copying it. Its ids may
be the batch's tensor, which the caller may refill. Its values may also be another table's, which
GradScaler and DistributedDataParallel would then scale twice. `Guard` copies whatever is shared.

Second, torch accumulates half-precision gradients in half precision, where 256 + 1 can be 256.
`_concatenate` lists the entries of successive gradients instead, and the step sums them in float32.
"""

import math
import warnings
from collections import OrderedDict

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from .._compat import (
    coo_indices,
    coo_values,
    current_autograd_node,
    gradient_hooks,
    post_accumulate_hooks,
    set_gradient_hook,
    set_post_accumulate_hooks,
    storage_handle,
    storage_use_count,
)
from .._engine.pending import PendingGrad
from .._tensors.gradients import CooGrad

_KEY = "jaxsparse"
_HALF = torch.float16, torch.bfloat16
_SOLE_OWNER = 3  # Users of an unshared storage: the gradient, our view, and the Python object.
_DENSE = (
    "{} got a dense gradient, so each step will cost the whole table. Something reads the table "
    "other than by a lookup, such as a penalty on all its rows or a tied output layer. Penalize only "
    "the rows that were looked up, or build the layer with sparse=False to accept the cost."
)


class Guard:
    """Gives one parameter's sparse gradient memory of its own, each time autograd accumulates it.

    Attributes:
        attributes: The parameter's `__dict__` when the hook was placed.
        saw_backward: Whether autograd has given the parameter a gradient since `ExactAdamW` last
            cleared this flag.
        protects: Whether an optimizer of ours trains the parameter. If not, the hook only warns.
        label: Names the table in the warning for a dense gradient, or is None if none is due.
        warned: Whether that warning has been given.
    """

    def __init__(self, param: Tensor) -> None:
        # After swap_tensors a parameter still lists its hooks, but autograd does not call them. The
        # swap also exchanges `__dict__`, so a different `__dict__` reveals a dead hook. A weak
        # reference to the parameter would not do, since swap_tensors refuses a tensor that has one.
        self.attributes = param.__dict__
        self.saw_backward = self.protects = self.warned = False
        self.label: str | None = None
        self._concatenates = False

    def __call__(self, param: Tensor) -> None:
        if torch.compiler.is_compiling():  # The decorator would cost more, for each table and step.
            torch.compiler.disable(self.__call__)(param)
            return
        self.saw_backward = True
        grad = param.grad
        if grad is None or (type(grad) is PendingGrad and grad.coo is None):
            return
        if self.label and not self.warned and grad.layout is torch.strided:
            self.warned = True
            warnings.warn(_DENSE.format(self.label), stacklevel=2)
        if not (self.protects and grad.is_sparse) or grad.requires_grad:
            return
        ids, values = coo_indices(grad), coo_values(grad)
        unshared = CooGrad(_unshared(ids), _unshared(values))
        if unshared.indices is not ids or unshared.values is not values:
            param.grad = unshared.to_coo(grad.shape, grad.is_coalesced())
        if not self._concatenates and values.dtype in _HALF:
            self._concatenates = True
            set_gradient_hook(param, _KEY, _before_accumulating)


def guard(param: Tensor, protects: bool = True) -> Guard:
    """Makes sure that a parameter has a working `Guard`. This is cheap enough for every step.

    torch's public way to register the hook refuses frozen and lazy parameters, and cannot revive
    the hooks that `swap_tensors` has disconnected.

    Args:
        param: A parameter.
        protects: Whether the caller is an optimizer, which needs all that the guard does.

    Returns:
        The parameter's guard.
    """
    hooks = post_accumulate_hooks(param)
    found = hooks.get(_KEY) if hooks else None
    if found is None or found.attributes is not param.__dict__:
        if hooks is None or found is not None:
            hooks = OrderedDict() if hooks is None else hooks
            set_post_accumulate_hooks(param, hooks)  # Assigning again revives dead hooks.
        found = hooks[_KEY] = Guard(param)
    if protects:
        found.protects = True
    return found


def has_other_hooks(param: Tensor) -> bool:
    """Says whether someone else's hook expects to see a parameter's gradient pass through autograd."""
    before, after = gradient_hooks(param), post_accumulate_hooks(param)
    return (before is not None and len(before) > (_KEY in before)) or (
        after is not None and len(after) > (_KEY in after)
    )


def _unshared(tensor: Tensor) -> Tensor:
    """Returns `tensor`, or a copy if anything else can reach its memory."""
    storage = tensor.untyped_storage()
    # Memory that cannot be resized belongs to someone else, such as NumPy.
    if storage_use_count(storage_handle(storage)) <= _SOLE_OWNER and storage.resizable():
        return tensor
    return tensor.clone()


@unserializable_hook
@torch.compiler.disable
def _before_accumulating(_: Tensor) -> None:
    """Places `_concatenate` on the autograd node that is about to add to an existing `.grad`.

    This tensor hook cannot concatenate by itself, because it also runs under `torch.autograd.grad`,
    which must leave `.grad` alone. A hook on the node runs only when `.grad` is accumulated.
    """
    node = current_autograd_node()
    if node.variable.grad is not None and _KEY not in node.metadata:
        node.metadata[_KEY] = node.register_prehook(_concatenate)


@torch.compiler.disable
def _concatenate(incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Replaces the incoming gradient with the old entries followed by the new, and clears `.grad`.

    torch then stores the longer list without adding anything, and the step sums it in float32.
    """
    node = current_autograd_node()
    param = node.variable
    old, (new,) = param.grad, incoming
    if old is None or new is None or torch.is_grad_enabled():
        return None
    if not (old.is_sparse and new.is_sparse and old.sparse_dim() == new.sparse_dim()):
        return None
    if old.dtype not in _HALF or old.dtype != new.dtype or old.shape != new.shape:
        return None
    ids = torch.cat([coo_indices(old), coo_indices(new)], dim=1)
    both = CooGrad(ids, torch.cat([coo_values(old), coo_values(new)]))
    if len(both.values) > 4 * math.prod(old.shape[: len(ids)]):
        both = _two_entries_a_row(both, old.shape)
    param.grad = None
    return (both.to_coo(old.shape),)


def _two_entries_a_row(rows: CooGrad, shape: torch.Size) -> CooGrad:
    """Shortens a long list of entries to two for each row: its rounded sum, and the rounding error."""
    sums = CooGrad(rows.indices, rows.values.float()).to_coo(shape).coalesce()
    rounded = sums.values().to(rows.values.dtype)
    lost = (sums.values() - rounded).nan_to_num(0, 0, 0).to(rounded.dtype)
    return CooGrad(sums.indices().repeat(1, 2), torch.cat([rounded, lost]))

"""Hooks that keep a sparse `.grad` right between `backward()` and the step.

torch stores a sparse gradient without copying it. Its ids may be the batch's, which the caller may
refill, and its values may be another table's too, which GradScaler and DistributedDataParallel would
then scale twice. It also adds half-precision gradients in half precision, where 256 + 1 is 256.
"""

import math
from collections import OrderedDict

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from .._compat import (
    coo_indices,
    coo_values,
    current_autograd_node,
    post_accumulate_hooks,
    set_gradient_hook,
    set_post_accumulate_hooks,
    storage_handle,
    storage_use_count,
)
from .._tensors.gradients import CooGrad

_KEY = "jaxsparse"
_HALF = torch.float16, torch.bfloat16
_SOLE_OWNER = 3  # A storage's users then: the gradient, our view of it, and the Python storage.


class Guard:
    """Runs after each gradient of one parameter is accumulated."""

    def __init__(self, param: Tensor) -> None:
        # swap_tensors leaves the hooks listed but dead. It takes __dict__ away with the live ones,
        # so that tells the two apart, and without the weak reference that it would refuse.
        self.attributes = param.__dict__
        self.saw_backward = False
        self._concatenates = False

    def __call__(self, param: Tensor) -> None:
        if torch.compiler.is_compiling():  # Cheaper than the decorator, for every table and step.
            torch.compiler.disable(self.__call__)(param)
            return
        self.saw_backward = True
        grad = param.grad
        if grad is None or not grad.is_sparse or grad.requires_grad:
            return
        ids, values = coo_indices(grad), coo_values(grad)
        own = CooGrad(_unshared(ids), _unshared(values))
        if own.indices is not ids or own.values is not values:
            param.grad = own.to_coo(grad.shape, grad.is_coalesced())
        if not self._concatenates and values.dtype in _HALF:
            self._concatenates = True
            set_gradient_hook(param, _KEY, _before_accumulating)


def guard(param: Tensor) -> Guard:
    """The parameter's guard, which is placed if it has none. Cheap enough for every step.

    torch's own way to register a hook refuses frozen and lazy parameters, and revives no dead one.
    """
    hooks = post_accumulate_hooks(param)
    found = hooks.get(_KEY) if hooks else None
    if found is not None and found.attributes is param.__dict__:
        return found
    if hooks is None or found is not None:
        hooks = OrderedDict() if hooks is None else hooks
        set_post_accumulate_hooks(param, hooks)  # Assigning again revives dead hooks.
    placed = hooks[_KEY] = Guard(param)
    return placed


def _unshared(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    # Memory that cannot be resized belongs to someone else, such as NumPy.
    if storage_use_count(storage_handle(storage)) <= _SOLE_OWNER and storage.resizable():
        return tensor
    return tensor.clone()


@unserializable_hook
@torch.compiler.disable
def _before_accumulating(_: Tensor) -> None:
    # A tensor's hook also runs under autograd.grad, which must leave .grad alone. Its node's does not.
    node = current_autograd_node()
    if node.variable.grad is not None and _KEY not in node.metadata:
        node.metadata[_KEY] = node.register_prehook(_concatenate)


@torch.compiler.disable
def _concatenate(incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Lists the new entries after the old ones, for the step to sum in float32."""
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
    """Bounds a long accumulation: each row's rounded sum, and what the rounding lost."""
    sums = CooGrad(rows.indices, rows.values.float()).to_coo(shape).coalesce()
    rounded = sums.values().to(rows.values.dtype)
    lost = (sums.values() - rounded).nan_to_num(0, 0, 0).to(rounded.dtype)
    return CooGrad(sums.indices().repeat(1, 2), torch.cat([rounded, lost]))

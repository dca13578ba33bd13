"""Keeps a sparse `.grad` correct between `backward()` and the step.

This solves two problems. First, torch stores a sparse gradient without copying it. Its ids may be
the batch's tensor, which the caller may refill. Its values may also be another table's, which
GradScaler and DistributedDataParallel would then scale twice. `Guard` copies whatever is shared.

Second, torch accumulates half-precision gradients in half precision, where 256 + 1 can be 256.
`accumulate` lists the entries of successive gradients instead, and the step sums them in float32.

Backward passes may run on several threads. torch adds to `.grad` under a lock that Python cannot take,
and without the GIL, so a hook that merely read `.grad` could crash. Each parameter's `.grad` therefore
has one writer. Either torch accumulates, and `Guard` touches only the incoming gradient. Or the bridge
accumulates every gradient, under `ACCUMULATING`, and autograd is left nothing to add. The latter holds
for half precision, and for the tables whose `.grad` the bridge's layers write directly.
"""

import math
import threading
import warnings
from collections import OrderedDict

import torch
from torch import Tensor

from .._compat import (
    coo_indices,
    coo_values,
    current_autograd_node,
    gradient_hooks,
    post_accumulate_hooks,
    set_gradient_hooks,
    storage_handle,
    storage_use_count,
)
from .._tensors.gradients import CooGrad

# It is reentrant because an operator of a tensor subclass may run any code, even a backward pass.
ACCUMULATING = threading.RLock()

_KEY = "jaxsparse"
_HALF = torch.float16, torch.bfloat16
_SOLE_OWNER = 3  # Users of an unshared storage: the gradient, our view, and the Python object.
_DENSE = (
    "{} got a dense gradient, so each step will cost the whole table. Something reads the table "
    "other than by a lookup, such as a penalty on all its rows or a tied output layer. Penalize only "
    "the rows that were looked up, or build the layer with sparse=False to accept the cost."
)


class Guard:
    """Sees each gradient of one parameter before it is accumulated, as a tensor hook.

    Attributes:
        attributes: The parameter's `__dict__` when the hook was placed.
        saw_backward: Whether a backward pass has reached the parameter since `ExactAdamW` last
            cleared this flag.
        protects: Whether an optimizer of ours trains the parameter. If not, the hook only warns.
        takes_over: Whether the bridge accumulates the parameter's gradients in place of torch. This
            needs `protects`, and is never switched off, since a backward pass may be relying on it.
        label: Names the table in the warning for a dense gradient, or is None if none is due.
        warned: Whether that warning has been given.
    """

    __torch_unserializable__ = True  # `torch.save` drops the hook without a warning.

    def __init__(self) -> None:
        # After swap_tensors a parameter still lists its hooks, but autograd does not call them. The
        # swap also exchanges `__dict__`, so a different `__dict__` reveals a dead hook. A weak
        # reference to the parameter would not do, since swap_tensors refuses a tensor that has one.
        self.attributes: object = None
        self.saw_backward = self.protects = self.takes_over = self.warned = False
        self.label: str | None = None

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        self.saw_backward = True
        if grad is None or not (self.label or self.takes_over or grad.is_sparse):
            return None
        return self._receive(grad)

    @torch.compiler.disable
    def _receive(self, grad: Tensor) -> Tensor | None:
        """Returns a gradient for autograd to use in place of `grad`, or None to keep `grad`."""
        if self.protects and grad.is_sparse and grad.dtype in _HALF:
            self.takes_over = True
        if (self.protects and self.takes_over) or self._must_warn(grad):
            # This hook also runs under `torch.autograd.grad`, which must leave `.grad` alone. A hook
            # on the node runs only when `.grad` is accumulated.
            node = current_autograd_node()
            with ACCUMULATING:
                if _KEY not in node.metadata:
                    node.metadata[_KEY] = node.register_prehook(self._before_accumulating)
        if not (grad.is_sparse and self._may_replace(grad)):
            return None
        if not self.takes_over:
            return _unshared(grad)
        # With a second tensor on the same memory, `_unshared` can tell if anyone still holds the first.
        return CooGrad(coo_indices(grad), coo_values(grad)).to_coo(grad.shape, grad.is_coalesced())

    @torch.compiler.disable
    def _before_accumulating(self, incoming: tuple[Tensor | None]) -> tuple[None] | None:
        """Warns of a dense gradient, and accumulates in place of the autograd node if that is due."""
        (new,) = incoming
        if new is None:
            return None
        if self._must_warn(new):
            self.warned = True
            warnings.warn(_DENSE.format(self.label), stacklevel=2)
        param = current_autograd_node().variable
        if not (self.takes_over and self._may_replace(new) and param.requires_grad):
            return None
        if not fits(new, param):  # torch stores it regardless, and the step names what has changed.
            return None
        if new.is_sparse:  # Someone else's hook may have kept the very tensor.
            new = new.clone() if len(gradient_hooks(param)) > 1 else _unshared(new)
        elif new.layout is not torch.strided:
            return None
        with ACCUMULATING:
            accumulate(param, new)
        return (None,)

    def _must_warn(self, grad: Tensor) -> bool:
        return self.label is not None and not self.warned and grad.layout is torch.strided

    def _may_replace(self, grad: Tensor) -> bool:
        # Under `create_graph=True`, torch copies the gradient, and the sum must be differentiable.
        return self.protects and type(grad) is Tensor and not torch.is_grad_enabled()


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
    hooks = gradient_hooks(param)
    found = hooks.get(_KEY) if hooks else None
    if found is None or found.attributes is not param.__dict__:
        found = _place_guard(param)
    if protects:
        found.protects = True
    return found


def _place_guard(param: Tensor) -> Guard:
    """Adds a guard to a parameter's hooks, or revives the one that it has."""
    if not param.is_leaf:  # Only a leaf accumulates, and other tensors keep their hooks elsewhere.
        return Guard()
    with ACCUMULATING:  # Several threads may make a layer's first lookup at once.
        hooks = gradient_hooks(param)
        if hooks is None:
            hooks = OrderedDict()
        found: Guard = hooks.setdefault(_KEY, Guard())
        if found.attributes is not param.__dict__:
            set_gradient_hooks(param, hooks)  # Assigning again revives dead hooks.
            found.attributes = param.__dict__
    return found


def may_bypass_autograd(param: Tensor) -> bool:
    """Says whether a layer's backward pass may write a parameter's `.grad`, under `ACCUMULATING`.

    It may not if torch accumulates the gradient, or if someone else's hook expects to see it.
    """
    hooks = gradient_hooks(param)
    if not hooks or len(hooks) > 1 or _KEY not in hooks or post_accumulate_hooks(param):
        return False
    found: Guard = hooks[_KEY]
    return found.takes_over and found.protects and param.requires_grad


def fits(grad: Tensor, param: Tensor) -> bool:
    """Says whether a gradient needs no cast, and its parameter has not been resized or moved."""
    dtype = param.grad_dtype or grad.dtype
    return (grad.dtype, grad.shape, grad.device) == (dtype, param.shape, param.device)


def accumulate(param: Tensor, new: Tensor) -> None:
    """Adds a gradient to `param.grad`. The caller holds `ACCUMULATING`.

    Args:
        param: The parameter.
        new: A gradient that `fits` the parameter. A sparse one must have memory of its own.
    """
    old = param.grad
    if old is None:
        param.grad = new if new.is_sparse else torch.empty_like(param, dtype=new.dtype).copy_(new)
    elif old.is_sparse and not new.is_sparse:
        param.grad = new + old
    elif (
        old.is_sparse
        and new.dtype in _HALF
        and (old.dtype, old.shape, old.sparse_dim()) == (new.dtype, new.shape, new.sparse_dim())
    ):
        param.grad = _concatenated(old, new)
    else:
        old.add_(new)


def _unshared(grad: Tensor) -> Tensor:
    """Returns a COO gradient, or a copy of it if anything else can reach its ids or its values."""
    ids, values = coo_indices(grad), coo_values(grad)
    own = CooGrad(_unshared_part(ids), _unshared_part(values))
    if own.indices is ids and own.values is values:
        return grad
    return own.to_coo(grad.shape, grad.is_coalesced())


def _unshared_part(part: Tensor) -> Tensor:
    storage = part.untyped_storage()
    is_own = storage_use_count(storage_handle(storage)) <= _SOLE_OWNER
    # Memory that cannot be resized belongs to someone else, such as NumPy.
    if is_own and storage.resizable() and part.is_contiguous():
        return part
    return part.clone(memory_format=torch.contiguous_format)


def _concatenated(old: Tensor, new: Tensor) -> Tensor:
    """Returns the entries of one COO gradient followed by another's, with nothing added."""
    ids = torch.cat([coo_indices(old), coo_indices(new)], dim=1)
    both = CooGrad(ids, torch.cat([coo_values(old), coo_values(new)]))
    if len(both.values) > 4 * math.prod(old.shape[: len(ids)]):
        both = _two_entries_a_row(both, old.shape)
    return both.to_coo(old.shape)


def _two_entries_a_row(rows: CooGrad, shape: torch.Size) -> CooGrad:
    """Shortens a long list of entries to two for each row: its rounded sum, and the rounding error."""
    sums = CooGrad(rows.indices, rows.values.float()).to_coo(shape).coalesce()
    rounded = sums.values().to(rows.values.dtype)
    lost = (sums.values() - rounded).nan_to_num(0, 0, 0).to(rounded.dtype)
    return CooGrad(sums.indices().repeat(1, 2), torch.cat([rounded, lost]))

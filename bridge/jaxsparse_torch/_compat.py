"""Names every private part of torch that the bridge uses, so that a new torch is checked here alone.

What a step calls is bound to torch's own C function or to an `attrgetter`. A Python wrapper would
add a frame for each table in each step. Only code that runs rarely, or that `torch.compile` has to
trace, is wrapped in a function.
"""

import ctypes
from collections.abc import Callable, Mapping
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only

TensorT = TypeVar("TensorT", bound=Tensor)

# The parts of a sparse COO tensor. The public `indices()` and `values()` refuse an uncoalesced one.
coo_indices: Callable[[Tensor], Tensor] = Tensor._indices
coo_values: Callable[[Tensor], Tensor] = Tensor._values
coo_entry_count: Callable[[Tensor], int] = Tensor._nnz

# The parts of a MaskedTensor, in its own memory and outside autograd.
masked_data: Callable[[Tensor], Tensor] = attrgetter("_masked_data")
masked_mask: Callable[[Tensor], Tensor] = attrgetter("_masked_mask")

# The counter of in-place writes, by which autograd notices that a saved tensor has changed.
version: Callable[[Tensor], int] = attrgetter("_version")

# A ZeroTensor is autograd's tensor of zeros, which has no memory.
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
has_storage: Callable[[Tensor], bool] = torch._C._has_storage

# `storage_use_count(storage_handle(storage))` counts the objects that keep a storage alive.
storage_handle: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count

# Counts the C++ objects that keep a tensor alive.
tensor_use_count: Callable[[Tensor], int] = methodcaller("_use_count")

# Switches autograd without a context manager. `torch.no_grad` costs a twentieth of a small step.
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled

# Adds a tensor to each of a list of tensors, in place and in one call.
add_to_each: Callable[..., None] = torch._foreach_add_

# The node of the backward graph that autograd is running, for use inside a hook.
current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled
# `torch.jit.is_tracing` without its two Python frames.
is_tracing: Callable[[], bool] = torch._C._is_tracing
is_in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
# The number of active modes that intercept every operator, such as FakeTensorMode.
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
# What reading a number from a fake tensor raises.
DataDependentOutputException = fake_tensor.DataDependentOutputException

# Whether the running backward pass adds to every `.grad`. It does not under `torch.autograd.grad` or
# `backward(inputs=...)`. torch asks the same question before a reentrant checkpoint.
accumulates_everywhere: Callable[[], bool] = torch.autograd._is_checkpoint_valid

# A module's own parameters and buffers. `nn.Module.__getattr__` costs a microsecond for each.
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")

# What a tensor subclass needs if it only intercepts operators.
no_torch_function: Any = torch._C._disabled_torch_function_impl
map_only: Callable[..., Any] = tree_map_only

# torch has public ways to register the following hooks, but none to see which are registered.
Hooks = Mapping[Any, Callable[..., Any]]
GLOBAL_STEP_PRE_HOOKS: Hooks = _global_optimizer_pre_hooks
GLOBAL_STEP_POST_HOOKS: Hooks = _global_optimizer_post_hooks
step_pre_hooks: Callable[[Optimizer], Hooks] = attrgetter("_optimizer_step_pre_hooks")
step_post_hooks: Callable[[Optimizer], Hooks] = attrgetter("_optimizer_step_post_hooks")
state_dict_pre_hooks: Callable[[Optimizer], Hooks] = attrgetter("_optimizer_state_dict_pre_hooks")
state_dict_post_hooks: Callable[[Optimizer], Hooks] = attrgetter("_optimizer_state_dict_post_hooks")
load_state_dict_pre_hooks: Callable[[Optimizer], Hooks] = attrgetter(
    "_optimizer_load_state_dict_pre_hooks"
)
load_state_dict_post_hooks: Callable[[Optimizer], Hooks] = attrgetter(
    "_optimizer_load_state_dict_post_hooks"
)
post_accumulate_hooks: Callable[[Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
gradient_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
# The attributes that hold a module's hooks around a call, in the order in which they run.
MODULE_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def children_of(module: nn.Module) -> dict[str, Any]:
    """Returns a module's children by name, without the cost of `nn.Module.__getattr__`."""
    return module._modules


def forward_pre_hooks(module: nn.Module) -> Hooks:
    """Returns the hooks that run before a module's `forward`."""
    return module._forward_pre_hooks


def has_later_hooks(module: nn.Module) -> bool:
    """Says whether a module has hooks that run after its `forward`, or in the backward pass."""
    return bool(module._forward_hooks or module._backward_pre_hooks or module._backward_hooks)


def as_subclass(tensor: Tensor, subclass: type[TensorT]) -> TensorT:
    """Returns a leaf of `subclass` like `tensor`. The public `as_subclass` refuses sparse tensors."""
    return Tensor._make_subclass(subclass, tensor)


def set_gradient_hooks(param: Tensor, hooks: dict[Any, Any]) -> None:
    """Makes autograd call `hooks` with each gradient of `param`, even if `param` is frozen or lazy."""
    param._backward_hooks = hooks


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Returns `function.apply` without its Python wrapper, for use outside `torch.func`'s transforms.

    The wrapper serves only those transforms, and inspects every argument.
    """
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def copy_parameters_last(module: nn.Module) -> None:
    """Makes `deepcopy` and `pickle` reach the parameters of `module` after its hooks.

    Both visit a module's attributes in order, so this moves the parameters to the end.
    """
    vars(module)["_parameters"] = vars(module).pop("_parameters")


def active_ddp_module() -> Any:
    """Returns the `DistributedDataParallel` whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def inner_tensors(wrapper: Any) -> list[object]:
    """Returns what a tensor subclass such as DTensor wraps, or nothing if the class does not say."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return []
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def parallel_for() -> Any:
    """Returns the C function that runs a loop on torch's threads, as a ctypes function pointer."""
    # A search of torch's extension module also covers the libraries that the module loads.
    return ctypes.CDLL(torch._C.__file__).torch_parallel_for

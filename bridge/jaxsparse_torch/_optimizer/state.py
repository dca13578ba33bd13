"""Creates, checks and lengthens the state arrays of a parameter, each of which a `Slot` describes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jaxsparse._interop import Rule, Slot, prefer_huge_pages

from .._tensors.checks import check_storage, check_tensor
from .._tensors.gradients import arithmetic_dtype, state_dtype


def complete_arrays(
    state: dict[str, Any], slots: Sequence[Slot], weights: Tensor, number: int
) -> None:
    """Creates the arrays that `state` lacks, and checks the others, which a user may have replaced.

    An array with another dtype, layout or device is converted. One with another shape is refused.

    Args:
        state: A copy of the parameter's state, which is changed in place.
        slots: The descriptions of the state arrays.
        weights: The tensor that is trained.
        number: The parameter's number in `state_dict`, for messages.
    """
    compute_dtype, whole, device = arithmetic_dtype(weights.dtype), weights.shape, weights.device
    for slot in slots:
        key, shape = slot.name, whole if slot.per == "entry" else slot.shape_for(whole)
        array, dtype = state.get(key), state_dtype(slot, compute_dtype)
        if array is None:
            value = initial_value(slot, weights)
            state[key] = on_huge_pages(
                weights.new_full(shape, value, dtype=dtype)
                if slot.per == "row"
                else torch.full_like(weights, value, dtype=dtype)
            )
            continue
        if not isinstance(array, Tensor):
            check_tensor(array, f"State {key!r} of parameter {number}")
        if array.shape != shape:
            raise ValueError(
                f"Parameter {number} needs state {key!r} of shape {tuple(shape)}, but it has shape "
                f"{tuple(array.shape)}. When a table changes size, resize its state too: "
                "reset_rows(param, new_ids) does so for added rows."
            )
        if array.dtype is not dtype or array.layout is not torch.strided or array.device != device:
            check_storage(array, f"State {key!r} of parameter {number}")
            state[key] = array.to(device, dtype).to_dense()


def renamed(rule: Rule, *names: str) -> tuple[Slot, ...]:
    """Describes a rule's state arrays under other names.

    Args:
        rule: The rule.
        *names: torch's key for each of the rule's state arrays, in order.

    Returns:
        The rule's `Slot`s, with those names.
    """
    return tuple(slot._replace(name=name) for slot, name in zip(rule.slots, names, strict=True))


def lengthened(array: Tensor, slot: Slot, weights: Tensor) -> Tensor:
    """Extends a state array with initial values for the rows that its parameter has gained.

    Args:
        array: The state array.
        slot: Its description.
        weights: The tensor that is trained.

    Returns:
        A new array, or `array` itself unless it differs from the needed shape only in having too
            few rows.
    """
    rows, *row = slot.shape_for(weights.shape)
    if not array.dim() or len(array) >= rows or [*array.shape[1:]] != row:
        return array
    check_storage(array, "A parameter's state")
    array = array.to_dense()
    added = array.new_tensor(initial_value(slot, weights)).expand(rows - len(array), *row)
    return on_huge_pages(torch.cat([array, added]))


def initial_value(slot: Slot, weights: Tensor) -> Any:
    """Returns the value with which a state array starts.

    As in torch, the real and imaginary parts of a complex accumulator both start at that value.
    """
    start: Any = slot.init
    return complex(start, start) if weights.is_complex() and not slot.width else start


def on_huge_pages(array: Tensor) -> Tensor:
    """Asks the system for huge pages under a CPU array, so that scattered rows miss the TLB less.

    Args:
        array: A new state array.

    Returns:
        The same tensor.
    """
    if type(array) is Tensor and array.is_cpu:
        prefer_huge_pages(array.data_ptr(), array.nbytes)
    return array

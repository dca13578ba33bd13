"""Defines what all the bridge's optimizers share: checking groups, closures and loading state."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import (
    GLOBAL_STEP_POST_HOOKS,
    GLOBAL_STEP_PRE_HOOKS,
    is_profiling,
    step_post_hooks,
    step_pre_hooks,
)
from .._tensors.checks import check_storage
from .._tensors.gradients import arithmetic_dtype, merge_repeats
from .._tracking import TrackingOptimizer
from .._tracking.rows import RowArray, Rows, gradient_rows, own_row_arrays
from .._tracking.trackers import Trackers, pickled_state, prepare_load
from .accumulation import guard
from .fusion import Fusion, require_tables
from .interrupts import step_after, uninterrupted
from .wrappers import unwrapped

Group = dict[str, Any]
State = dict[str, Any]

# The key of a pickle for the trackers' state, which is absent if the optimizer tracks nothing.
TRACKED = "_tracked_state"


@dataclasses.dataclass(frozen=True)
class _Uncast:
    """Hides a tensor from `load_state_dict`, which would cast it to its parameter's dtype."""

    tensor: Tensor


class Optimizer(TrackingOptimizer):
    """Wraps a subclass's `_step` and `_reset_rows` in the protocol of `torch.optim.Optimizer`."""

    _jaxsparse_trackers: Trackers | None = None

    def _step(self) -> None:
        """Steps every parameter that has a gradient, or raises before it has changed anything."""
        raise NotImplementedError

    def _reset_rows(self, number: int, group: Group, param: Tensor, ids: Tensor) -> None:
        """Resets the state of rows `ids`, which are checked, or raises and changes nothing."""
        raise NotImplementedError

    def _rows_to_step(self) -> Iterator[tuple[Tensor, Rows]]:
        """Yields `(param, rows)` for all that `_step` is about to write."""
        for group in self.param_groups:
            yield from ((p, gradient_rows(p)) for p in group["params"] if p.grad is not None)

    def _row_arrays(self, tables: Collection[Tensor]) -> list[RowArray]:
        """Lists the state arrays whose rows change only with the same rows of one of `tables`."""
        return own_row_arrays(self, tables)

    def _check_group(self, group: Group) -> None:
        """Raises if a group's options, with the defaults filled in, cannot work."""

    def _check_saved(self, group: Group, saved: Group, states: list[State]) -> None:
        """Raises unless a saved group, and its parameters' states, can take the place of `group`."""

    def _before_replacing(self, param: Tensor, saved: State) -> None:
        """Runs once a whole state_dict has been accepted, while the old state is still in place."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every parameter that has a gradient.

        If the step raises, no parameter and no state has changed. Ctrl-C takes effect before the
        step or after the whole of it.

        Args:
            closure: An optional function that computes the loss and the gradients. It is called
                first.

        Returns:
            What `closure` returns, or None.
        """
        if (trackers := self._jaxsparse_trackers) is None:
            return step_after(closure, self._step)
        return step_after(closure, lambda: trackers.step(self._rows_to_step(), self._step))

    def fuse(self, model: nn.Module) -> Fusion:
        """Makes jaxsparse's layers in `model` hand this optimizer their gradients in factored form.

        `step()` then sums and applies each table's gradient in one pass, and no row is stored for an
        id. The numbers do not change, and weights still change only in `step()`. A fused table's
        `.grad` is a stand-in, which turns into the ordinary sparse gradient if anything reads it. The
        tables are also moved to huge pages. A copy of the model is not fused.

        Args:
            model: A module with `Embedding`, `EmbeddingBag` or `EmbeddingBagCollection` layers of
                jaxsparse_torch. Only the tables that this optimizer trains are fused.

        Returns:
            A handle. Its `remove()`, or leaving it as a `with` block, returns to ordinary gradients.

        Raises:
            ValueError: If there is no such table, or the optimizer's rule has no kernel.

        >>> bag = jaxsparse_torch.EmbeddingBag.from_pretrained(torch.ones(2, 1), freeze=False)
        >>> optimizer = jaxsparse_torch.SGD(bag.parameters(), lr=0.5)
        >>> handle = optimizer.fuse(bag)
        >>> bag(torch.tensor([[1]])).sum().backward()
        >>> optimizer.step()
        >>> bag.weight.detach().flatten()
        tensor([1.0000, 0.5000])
        """
        return require_tables(unwrapped(self)._fuse(model))

    def _fuse(self, model: nn.Module) -> Fusion:
        """Fuses the tables of `model` that this optimizer trains, of which there may be none."""
        raise ValueError(
            f"{type(self).__name__} cannot fuse, since its steps do not run on the kernels. Train "
            "without fuse, or give the tables to a named optimizer, such as RowWiseAdagrad."
        )

    def reset_rows(self, param: Tensor, ids: Tensor | Sequence[int]) -> None:
        """Gives some rows of a table the optimizer state of new rows. Call it between steps.

        The weights do not change, and neither does state that all rows share, such as `step`. If
        the table has grown since its state was made, the added rows get new state too. Under
        `track_average` the rows' average starts again, and under `track_changes` they count as
        changed, so their weights may be written before or after this call.

        Args:
            param: One of this optimizer's parameters.
            ids: Indices along the first axis of `param`, in any shape. They may repeat.

        >>> table = torch.nn.Embedding(2, 1, sparse=True)
        >>> optimizer = jaxsparse_torch.Adagrad(table.parameters())
        >>> table(torch.tensor([0, 1])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.reset_rows(table.weight, [1])
        >>> optimizer.state[table.weight]["sum"].flatten()
        tensor([1., 0.])
        """
        found = next((x for x in self._numbered() if x[2] is param), None)
        if found is None:
            raise ValueError(
                f"This {type(param).__name__} is not one of the optimizer's parameters. Pass the "
                "parameter itself, such as layer.weight. To give a layer a longer table, use "
                "torch.utils.swap_tensors, which keeps it the same parameter."
            )
        rows, trackers = checked_rows(param, ids), unwrapped(self)._jaxsparse_trackers or Trackers()
        reset = functools.partial(self._reset_rows, *found, rows)
        with torch.no_grad():
            uninterrupted(lambda: trackers.reset_rows(self, param, rows, reset))

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `step` as torch does, but bypasses the wrapper unless something observes the step.

        torch's wrapper serves hooks, the profiler and the compiler, and costs a third of a small
        step.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                torch.compiler.is_compiling()
                or is_profiling()
                or step_pre_hooks(self)
                or step_post_hooks(self)
                or GLOBAL_STEP_PRE_HOOKS
                or GLOBAL_STEP_POST_HOOKS
            )
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, as `torch.optim.Optimizer.zero_grad` does.

        torch's wrappers cost a twentieth of a pooled step, so they are bypassed unless the profiler
        or the compiler is running.

        Args:
            set_to_none: Whether to set each gradient to None, instead of filling it with zeros.
        """
        if not set_to_none or torch.compiler.is_compiling() or is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        """Checks a group's options, and adds the group as torch does.

        Args:
            param_group: A dict of `"params"` and any options that differ from the defaults.
        """
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        for param in param_group["params"]:
            _adopt(param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads state as torch does, but keeps the state of half-precision parameters in float32.

        Args:
            state_dict: The result of `state_dict()` on this kind of optimizer, or on torch's
                equivalent.

        Raises:
            ValueError: If the state is incomplete or is another kind of optimizer's. Nothing
                changes.
        """
        finishers = []

        def hide(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            finishers.append(prepare_load(self, saved))
            self._accept(saved)

            def hidden(param_state: State) -> State:
                return {
                    key: _Uncast(value) if isinstance(value, Tensor) and key != "step" else value
                    for key, value in param_state.items()
                }

            state = {k: hidden(v) if isinstance(v, dict) else v for k, v in saved["state"].items()}
            return {**saved, "state": state}

        with (
            self.register_load_state_dict_pre_hook(hide),
            self.register_load_state_dict_post_hook(lambda _: finishers.pop()(), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _accept(self, saved: dict[str, Any]) -> None:
        """Checks a whole state_dict, and then calls `_before_replacing` for each parameter."""
        groups = saved["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            return  # torch raises its own error for groups of other sizes.
        replaced: list[tuple[Tensor, State]] = []
        for group, saved_group in zip(self.param_groups, groups, strict=True):
            states = [saved["state"].get(key) or {} for key in saved_group["params"]]
            for state in states:
                for key, value in state.items():
                    if isinstance(value, Tensor):
                        check_storage(value, f"The saved state {key!r}")
            self._check_saved(group, saved_group, states)
            replaced += zip(group["params"], states, strict=True)
        for param, state in replaced:
            self._before_replacing(param, state)

    def _refusal(self, fault: str) -> ValueError:
        """Returns the error for a state_dict that cannot be loaded because of `fault`."""
        return ValueError(
            f"{type(self).__name__} cannot load this state_dict: {fault}. Load the whole state of "
            "the same kind of optimizer, or load only the model and start a fresh optimizer."
        )

    def __getstate__(self) -> dict[str, Any]:
        tracked = pickled_state(self)
        return super().__getstate__() | ({TRACKED: tracked} if tracked else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        tracked = state.pop(TRACKED, None)
        for param, param_state in state["state"].items():
            for key, value in param_state.items() if isinstance(param_state, dict) else ():
                if isinstance(value, _Uncast):
                    known = isinstance(param, Tensor)
                    param_state[key] = (
                        self._loaded(param, key, value.tensor) if known else value.tensor
                    )
        defaults = dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults
        for group in self.param_groups:
            for name, default in defaults.items():
                group.setdefault(name, default)
            for param in group["params"]:
                _adopt(param)
        if tracked:
            prepare_load(self, tracked)()

    def _loaded(self, param: Tensor, key: str, tensor: Tensor) -> Any:
        """Returns a saved tensor on its parameter's device, and a float in the compute dtype."""
        return tensor.to(
            param.device, arithmetic_dtype(param.dtype) if tensor.is_floating_point() else None
        )

    def _numbered(self) -> Iterator[tuple[int, Group, Tensor]]:
        """Yields `(number, group, param)` once for each parameter, numbered as in `state_dict`."""
        seen: set[int] = set()
        for group in self.param_groups:
            for param in group["params"]:
                if id(param) not in seen:
                    seen.add(id(param))
                    yield len(seen) - 1, group, param


def checked_rows(param: Tensor, given: Tensor | Sequence[int]) -> Tensor:
    """Returns the ids `given` as a flat int64 tensor, after checking that they are rows of `param`."""
    if param.layout != torch.strided or not param.dim():
        kind = f"a {param.layout} tensor" if param.dim() else "a scalar"
        raise TypeError(f"The parameter is {kind}, whose state has no rows. Pass a dense table.")
    if isinstance(given, tuple) and any(isinstance(x, Tensor) and x.dim() for x in given):
        raise TypeError("ids is a tuple of tensors. Pass one, of ids along the table's first axis.")
    ids = torch.as_tensor(given).flatten()
    if len(ids) and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise TypeError(f"ids must be integers, not {ids.dtype}. For a mask, pass mask.nonzero().")
    ids = ids.to(param.device, torch.int64)
    extremes = map(int, ids.aminmax()) if len(ids) else ()
    if outside := [x for x in extremes if not 0 <= x < len(param)]:
        raise IndexError(
            f"ids has {outside[0]}, but the table has {len(param)} rows. Use ids from 0 to "
            f"{len(param) - 1}; torch has no padding id, so leave that out with ids[ids >= 0]."
        )
    return ids


def _adopt(param: Tensor) -> None:
    """Prepares a parameter that joins an optimizer, or that was copied or unpickled with one."""
    merge_repeats(param)
    guard(param)


def options(stochastic_rounding: bool, per_row_count: bool = False, **named: Any) -> Group:
    """Builds an optimizer's defaults, which have only torch's keys unless one of our options is on.

    Args:
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.
        per_row_count: Whether each row counts its own steps.
        **named: torch's options.

    Returns:
        The `defaults` for `torch.optim.Optimizer`.
    """
    ours = {"stochastic_rounding": stochastic_rounding, "per_row_count": per_row_count}
    return named | {name: True for name, asked in ours.items() if asked}


def check_range(name: str, value: Any, *, below: float = math.inf) -> None:
    """Raises `ValueError` unless an option is one number in `[0, below)`.

    Args:
        name: The option's name, for the message.
        value: A number or a tensor.
        below: The exclusive upper limit.
    """
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"A tensor {name} must have one element, not {value.numel()}.")
    if not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ValueError(f"Invalid {name}: {value}. It must be at least 0{limit}.")


def seed_for(group: Group, count: int, number: int) -> tuple[int, int] | None:
    """Derives the seed for stochastic rounding from the step and the parameter alone.

    No generator is involved, so replicas and resumed runs round alike.

    Args:
        group: The parameter's group.
        count: The number of the step.
        number: The parameter's number in `state_dict`.

    Returns:
        Two 32-bit words, or None if the group does not round stochastically.
    """
    if not group.get("stochastic_rounding"):
        return None
    bits = (count << 24 ^ number) * 0x9E3779B97F4A7C15 % 2**64
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9 % 2**64
    return bits >> 32, (bits ^ bits >> 29) % 2**32

"""What all of the bridge's optimizers share: checked groups, closures, and state that keeps its type."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._gradients import adopt, arithmetic_dtype

Group = dict[str, Any]
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Uncast:
    """Hides a tensor from `load_state_dict`, which would cast it to its parameter's type."""

    tensor: Tensor


class Optimizer(torch.optim.Optimizer):
    def _step(self) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        """Raises on options that cannot work."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns what `closure` does.

        If it raises, no parameter and no state has changed.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._step_without_grad)()
        else:
            self._step_without_grad()
        return loss

    def _step_without_grad(self) -> None:
        enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # torch.no_grad would be a twentieth of a small step.
        try:
            self._step()
        finally:
            torch._C._set_grad_enabled(enabled)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        for param in param_group["params"]:
            adopt(param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, except that float32 state of a half-precision parameter stays float32."""

        def hide(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            def hidden(own: State) -> State:
                return {
                    key: _Uncast(value) if isinstance(value, Tensor) and key != "step" else value
                    for key, value in own.items()
                }

            state = {k: hidden(v) if isinstance(v, dict) else v for k, v in saved["state"].items()}
            return {**saved, "state": state}

        with self.register_load_state_dict_pre_hook(hide):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, own in state["state"].items():
            for key, value in own.items() if isinstance(own, dict) else ():
                if isinstance(value, _Uncast):
                    known = isinstance(param, Tensor)
                    own[key] = self._loaded(param, key, value.tensor) if known else value.tensor
        defaults = dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults
        for group in self.param_groups:
            for name, default in defaults.items():
                group.setdefault(name, default)
            for param in group["params"]:
                adopt(param)

    def _loaded(self, param: Tensor, key: str, tensor: Tensor) -> Any:
        return tensor.to(
            param.device, arithmetic_dtype(param.dtype) if tensor.is_floating_point() else None
        )

    def _numbered(self) -> Iterator[tuple[int, Group, Tensor]]:
        """Each parameter once, with the number that `state_dict` gives it."""
        seen: set[int] = set()
        for group in self.param_groups:
            for param in group["params"]:
                if id(param) not in seen:
                    seen.add(id(param))
                    yield len(seen) - 1, group, param


def options(stochastic_rounding: bool, **named: Any) -> Group:
    """A group's defaults, which have only torch's keys unless something of ours is asked for."""
    return {**named, "stochastic_rounding": True} if stochastic_rounding else named


def check_range(name: str, value: Any, *, below: float = math.inf) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"A tensor {name} must have one element, not {value.numel()}.")
    if not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ValueError(f"Invalid {name}: {value}. It must be at least 0{limit}.")


def seed_for(group: Group, count: int, number: int) -> tuple[int, int] | None:
    """A function of the step and the parameter alone, so that replicas and resumed runs agree."""
    if not group.get("stochastic_rounding"):
        return None
    bits = (count << 24 ^ number) * 0x9E3779B97F4A7C15 % 2**64
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9 % 2**64
    return bits >> 32, (bits ^ bits >> 29) % 2**32

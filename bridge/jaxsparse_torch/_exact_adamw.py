"""Dense AdamW's result at sparse cost. jaxsparse/_optim/skipped_steps.py explains the bookkeeping."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from jaxsparse._interop import EXACT_ADAMW, Job, Step, skipped_steps

from . import _stepping
from ._adam import AdamW, adam_hyper
from ._base import Group, State, seed_for
from ._gradients import CooGrad, arithmetic_dtype, weights_of
from ._named import PlannedStep, on_huge_pages, real_rows

PERIOD, SkippedSteps = skipped_steps.PERIOD, skipped_steps.SkippedSteps
_TABLES = ("exp_avg", "exp_avg_sq", "owed")
_ROWS_AT_ONCE = 2**16


@dataclasses.dataclass
class Attachment:
    """The hooks that `ExactAdamW.attach` placed. `remove()`, or leaving a `with` block, ends them."""

    handles: list[RemovableHandle]

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


class ExactAdamW(AdamW):
    """The parameters of dense `torch.optim.AdamW`, at the cost of the touched rows.

    An absent row is left behind, and gets all the steps that it missed when it is next needed. Call
    `attach(model)` so that lookups and `model.state_dict()` see current rows, and `catch_up()` before
    reading a table in any other way. Schedulers may change the rate and the betas at any step.

    The arguments are those of `AdamW`, but β1² must be below β2, and `amsgrad` is refused.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.ExactAdamW(table.parameters(), lr=0.5, weight_decay=0.5)
    >>> handle = optimizer.attach(table)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table(torch.tensor([0])).item()
    0.75
    """

    # Each parameter's latest sparse step since the state was made or loaded.
    _runs: dict[int, skipped_steps.SkippedSteps]

    def attach(self, model: nn.Module) -> Attachment:
        """Hooks the model's `Embedding` and `EmbeddingBag` layers, and its `state_dict`.

        This optimizer's `state_dict` then catches up too, so that the two agree in either order.
        A copy of the model does not take the hooks with it.
        """
        handles = [self.register_state_dict_pre_hook(lambda _: self.catch_up())]
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                hook = _Hook(self._before_lookup)
                handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            if list(module.parameters(recurse=False)):
                handles.append(module.register_state_dict_pre_hook(_Hook(self._before_saving)))
                handles.append(
                    module.register_load_state_dict_pre_hook(_Hook(self._before_loading))
                )
        return Attachment(handles)

    def catch_up(self) -> None:
        """Brings every row of every parameter up to date."""
        for _, _, param in self._numbered():
            self._catch_up(param, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._runs = {}

    def _before_lookup(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = args[0] if args else kwargs["input"]
        self._catch_up(module.weight, ids.values() if ids.is_nested else ids)

    def _before_saving(self, module: nn.Module, *_: Any) -> None:
        for param in module.parameters(recurse=False):
            self._catch_up(param, None)

    def _before_loading(self, module: nn.Module, *_: Any) -> None:
        # Steps taken here are owed to the old weights. Those of a loaded state are owed to the new.
        for param in module.parameters(recurse=False):
            if id(param) in getattr(self, "_runs", ()):
                self._catch_up(param, None)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        skipped_steps.check_betas(*map(float, group["betas"]))
        if group["amsgrad"]:
            raise ValueError("ExactAdamW has no closed form for amsgrad=True. Use AdamW.")

    def _complete_state(self, group: Group, weights: Tensor, old: State, number: int) -> State:
        state = super()._complete_state(group, weights, old, number)
        rows = weights.shape[:-1] if weights.dim() > 1 else weights.shape
        like: Any = {"dtype": arithmetic_dtype(weights.dtype).to_real(), "device": weights.device}
        if "owed" not in state:
            state["owed"] = on_huge_pages(
                torch.tensor(skipped_steps.RECORD, **like).repeat(*rows, 1)
            )
            state["history"] = torch.tensor(SkippedSteps(), **like).repeat(PERIOD, 1)
            state["lagging"] = 0  # Steps since every row was up to date.
        if state["owed"].shape != (*rows, len(skipped_steps.RECORD)):
            raise ValueError(
                f"Parameter {number} has shape {tuple(weights.shape)}, but its state 'owed' has shape "
                f"{tuple(state['owed'].shape)}. Call catch_up() before resizing a table, and then "
                "delete that entry."
            )
        state["owed"], state["history"] = (
            state[k].to(**like).contiguous() for k in ("owed", "history")
        )
        return state

    def _step(self) -> None:
        self.__dict__.setdefault("_runs", {})
        super()._step()

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        for plan in plans:
            if plan.state["lagging"]:
                self.state[plan.param].update(plan.state)
                self._catch_up(plan.param, None)
                plan.state["lagging"] = 0
        super()._step_dense(group, plans)

    def _sparse_step(self, group: Group, count: int, old: State) -> Step:
        hyper = adam_hyper(group, count)
        skipped_steps.check_betas(hyper["b1"].decay, hyper["b2"].decay)
        del hyper["eps_root"]
        hyper["corrections"] = hyper["corrections"][:2]
        hyper["rate"], hyper["weight_decay"] = float(group["lr"]), float(group["weight_decay"])
        return Step(EXACT_ADAMW, hyper, negate=bool(group["maximize"]))

    def _job(self, group: Group, plan: PlannedStep, step: Step) -> Job:
        h, state = step.hyper, plan.state
        betas = h["b1"].decay, h["b2"].decay
        self._runs[id(plan.param)] = SkippedSteps.of_step(
            h["rate"], h["weight_decay"], *betas, *h["corrections"]
        )
        step = dataclasses.replace(step, hyper={**h, **_timing(state, state["lagging"] + 1)})
        grad = real_rows(plan.grad, "ExactAdamW")
        return _stepping.make_job(step, grad, plan.weights, [state[k] for k in _TABLES], plan.seed)

    def _after_sparse_step(self, plan: PlannedStep) -> None:
        super()._after_sparse_step(plan)
        state, history = plan.state, plan.state["history"]
        state["lagging"] += 1
        clock = state["lagging"] % PERIOD
        history.copy_(
            torch.cat(SkippedSteps.of_columns(history).then(self._runs[id(plan.param)]), dim=1)
        )
        history[clock] = history.new_tensor(SkippedSteps())
        records = state["owed"].view(-1, len(skipped_steps.RECORD))
        start, size = skipped_steps.swept_rows(len(records), clock)
        swept = records[start : start + size]
        owed = SkippedSteps.of_columns(swept).then(
            SkippedSteps.of_columns(history[swept[:, -1].long()])
        )
        swept[:, :-1], swept[:, -1] = torch.cat(owed, dim=1), clock

    @torch.no_grad()
    def _catch_up(self, param: Tensor, ids: Tensor | None) -> None:
        old = self.state.get(param)
        if not old or not old.get("lagging"):
            return
        number, group = next((n, group) for n, group, p in self._numbered() if p is param)
        # Rows that a graph still needs were caught up when it read them, and will not change again.
        # So a lookup writes through `.data`, which leaves the version counter alone.
        weights = weights_of(param) if ids is None else param.data
        state = self._complete_state(group, weights, old, number)
        step = Step(
            skipped_steps.CATCH_UP, {"eps": float(group["eps"]), **_timing(state, state["lagging"])}
        )
        seed = seed_for(group, int(state["step"]), number + 2**23)
        if ids is None:
            parts = torch.arange(len(torch.atleast_1d(weights)), device=weights.device).split(
                _ROWS_AT_ONCE
            )
        else:
            parts = (ids.reshape(-1).long(),)
        for part in parts:
            zeros = weights.new_zeros(()).expand(len(part), *weights.shape[1:])
            tables = [state[key] for key in _TABLES]
            _stepping.run(
                [_stepping.make_job(step, CooGrad(part[None], zeros), weights, tables, seed)]
            )
        if ids is None:
            state["owed"][..., -1] = state["lagging"] = 0
            state["history"][0] = state["history"].new_tensor(SkippedSteps())
        old.update(state)


def _timing(state: State, lagging: int) -> dict[str, Any]:
    return {"history": state["history"], "clock": float(lagging % PERIOD), "period": float(PERIOD)}


@dataclasses.dataclass
class _Hook:
    """A hook that does nothing in a copy of its module, which must not drag the optimizer along."""

    method: Callable[..., None] | None

    def __call__(self, *args: Any) -> None:
        if self.method:
            self.method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)

"""Dense AdamW's result at sparse cost. jaxsparse/_optim/skipped_steps.py explains the bookkeeping."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jaxsparse._interop import EXACT_ADAMW, Slot, Step, skipped_steps

from .._adam import MOMENTS, AdamW, adam_hyper
from .._engine import step as _stepping
from .._engine.step import TensorJob
from .._hooks import Attachment
from .._hooks import Hook as _Hook  # Pickled models may look for it here, by this name.
from .._optimizer.accumulation import guard
from .._optimizer.base import Group, State, seed_for
from .._optimizer.interrupts import uninterrupted
from .._optimizer.named import PlannedStep, lengthened, on_huge_pages, real_rows
from .._tensors.checks import FLOATS, check_storage, check_tensor, check_writable, is_ordinary
from .._tensors.gradients import CooGrad, arithmetic_dtype, weights_of
from .staleness import Sample, any_behind

PERIOD, SkippedSteps = skipped_steps.PERIOD, skipped_steps.SkippedSteps
_TABLES = ("exp_avg", "exp_avg_sq", "owed")
_ROWS_AT_ONCE = 2**16
_STALE_READ = (
    "ExactAdamW got a gradient for rows that were still owed steps, so the model read old values "
    "and the result is no longer dense AdamW's. Call attach(model), also after loading or copying "
    "the model, or catch_up() before reading the table in any other way."
)
_EDITED = (
    "A table was changed or resized while ExactAdamW still owed steps to its rows, so those steps "
    "will act on the new values. Call catch_up() before changing a table."
)


class _Left(NamedTuple):
    """How this optimizer left a table that it has stepped since every row was last up to date."""

    history: Tensor  # Its id is the key, which follows the state to a grown table's new parameter.
    sample: Sample
    version: int


class ExactAdamW(AdamW):
    """The parameters of dense `torch.optim.AdamW`, at the cost of the touched rows.

    An absent row is left behind, and gets all the steps that it missed when it is next needed. Call
    `attach(model)` so that lookups and `model.state_dict()` see current rows, and `catch_up()` before
    reading a table in any other way. Schedulers may change the rate and the betas at any step.
    It warns if a gradient comes from rows that were behind, or if it sees such rows changed.

    The arguments are those of `AdamW`, but β1² must be below β2, and `amsgrad` is refused.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.ExactAdamW(table.parameters(), lr=0.5, weight_decay=0.5)
    >>> handle = optimizer.attach(table)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table(torch.tensor([0])).item()
    0.75
    """

    def attach(self, model: nn.Module) -> Attachment:
        """Hooks the model's `Embedding` and `EmbeddingBag` layers, and its `state_dict`.

        This optimizer's `state_dict` then catches up too, so that the two agree in either order, and
        so does copying or pickling either. A copy of the model does not take the hooks with it.
        """
        handles = [self.register_state_dict_pre_hook(_Hook(ExactAdamW.catch_up))]
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                hook = _Hook(self._before_lookup)
                handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            if list(module.parameters(recurse=False)):
                hook = _Hook(self._before_saving, functools.partial(self._before_copying, module))
                handles.append(module.register_state_dict_pre_hook(hook))
                handles.append(
                    module.register_load_state_dict_pre_hook(_Hook(self._before_loading))
                )
                # Attributes are copied in order, and the hook must come before the parameters.
                vars(module)["_parameters"] = vars(module).pop("_parameters")
        return Attachment(handles, self.catch_up)

    @torch.compiler.disable
    def catch_up(self) -> None:
        """Brings every row of every parameter up to date."""
        for _, _, param in self._numbered():
            self._catch_up(param, None)

    @functools.cached_property
    def _left(self) -> dict[int, _Left]:
        return {}

    @functools.cached_property
    def _looked_up(self) -> set[int]:
        """The parameters that a hooked layer has read since their last step."""
        return set()

    @functools.cached_property
    def _warned(self) -> set[str]:
        return set()

    def __getstate__(self) -> dict[str, Any]:
        if any(isinstance(hook, _Hook) for hook in self._optimizer_state_dict_pre_hooks.values()):
            for _, _, param in self._numbered():
                self._catch_up(param, None, reading=True)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._left.clear()

    @torch.compiler.disable
    def _before_lookup(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids, param = args[0] if args else kwargs["input"], module.weight
        self._looked_up.add(id(param))
        self._catch_up(param, ids.values() if ids.is_nested else ids, reading=True)

    def _before_saving(self, module: nn.Module, *_: Any) -> None:
        for param in module.parameters(recurse=False):
            self._catch_up(param, None)

    def _before_copying(self, module: nn.Module, copies: dict[int, Any]) -> None:
        for param in module.parameters(recurse=False):
            if self.state.get(param, {}).get("lagging"):
                self._catch_up(param, None, reading=True)
                if id(param) in copies:  # Something that lists the parameter was copied first.
                    copies[id(param)].data.copy_(param.data)

    def _before_loading(self, module: nn.Module, *_: Any) -> None:
        # Steps taken here are owed to the old weights. Those of a loaded state are owed to the new.
        for param in module.parameters(recurse=False):
            if self._as_left(param):
                self._catch_up(param, None)

    def _before_replacing(self, param: Tensor, saved: State) -> None:
        # What the old state owes is paid, unless the new one brings debts of its own for these
        # weights, or the weights have been loaded already.
        left, weights = self._as_left(param), weights_of(param)
        if left is None or saved.get("lagging") or left.version != _version(param):
            return
        if weights.shape == left.sample.shape and left.sample.changed_rows(weights.data) is None:
            self._catch_up(param, None)

    def _as_left(self, param: Tensor) -> _Left | None:
        return self._left.get(id(self.state.get(param, {}).get("history")))

    def _leave(self, param: Tensor, state: State, sample: Sample | None) -> None:
        """Call it before `state` becomes the parameter's. Without a sample, nothing is owed."""
        self._left.pop(id(self.state.get(param, {}).get("history")), None)
        if sample is not None:
            self._left[id(state["history"])] = _Left(state["history"], sample, _version(param))

    def _warn_if_edited(self, param: Tensor, weights: Tensor, state: State) -> None:
        if _EDITED in self._warned or (left := self._as_left(param)) is None:
            return
        if weights.shape != left.sample.shape or (
            (rows := left.sample.changed_rows(weights)) is not None and any_behind(state, rows)
        ):
            self._warn(_EDITED)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _review(self, planned: list[PlannedStep]) -> None:
        for param, weights, grad, state, _, step in planned:
            hook, looked_up = guard(param), id(param) in self._looked_up
            # A gradient that was assigned by hand need not have come from the table's values.
            read_directly = hook.saw_backward and (step is None or not looked_up)
            if state["lagging"]:
                self._warn_if_edited(param, weights, state)
                if read_directly and _STALE_READ not in self._warned:
                    rows = _touched(grad, weights)
                    if any(any_behind(state, part) for part in rows.split(_ROWS_AT_ONCE)):
                        self._warn(_STALE_READ)
            hook.saw_backward = False
            self._looked_up.discard(id(param))

    def _required(self, saved: Group, state: State) -> list[str]:
        # torch's AdamW has no records, and those of a table that owes nothing may be deleted.
        keeps_records = "owed" in state or state.get("lagging")
        records = ["owed", "history", "lagging"] if keeps_records else []
        return [*super()._required(saved, state), *records]

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        skipped_steps.check_betas(*map(float, group["betas"]))
        if group["amsgrad"]:
            raise ValueError("ExactAdamW has no closed form for amsgrad=True. Use AdamW.")

    def _complete_state(
        self, group: Group, slots: Sequence[Slot], weights: Tensor, old: State, number: int
    ) -> State:
        state = super()._complete_state(group, slots, weights, old, number)
        rows = weights.shape[:-1] if weights.dim() > 1 else weights.shape
        like: Any = {"dtype": arithmetic_dtype(weights.dtype).to_real(), "device": weights.device}
        if "owed" not in state:
            if state.get("lagging"):
                self._warn(_EDITED)
            state["owed"] = on_huge_pages(
                torch.tensor(skipped_steps.RECORD, **like).repeat(*rows, 1)
            )
            state["history"] = torch.tensor(SkippedSteps(), **like).repeat(PERIOD, 1)
            state["lagging"] = 0  # Steps since every row was up to date.
        if state["owed"].shape != (*rows, len(skipped_steps.RECORD)):
            raise ValueError(
                f"Parameter {number} has shape {tuple(weights.shape)}, but its state 'owed' has shape "
                f"{tuple(state['owed'].shape)}. After adding rows, call reset_rows(param, new_ids). "
                "Before any other resizing call catch_up(), and afterwards delete that entry."
            )
        if state["history"].shape != (PERIOD, len(SkippedSteps._fields)):
            raise ValueError(
                f"State 'history' of parameter {number} has shape {tuple(state['history'].shape)}. "
                f"It has {PERIOD} rows whatever the table's size, so leave it as it was."
            )
        for key in ("owed", "history"):
            if not (is_ordinary(state[key], (like["dtype"],)) and weights.is_cpu):
                check_storage(state[key], "ExactAdamW's record of owed steps")
                state[key] = state[key].to(**like).contiguous()
            check_writable(state[key], "ExactAdamW's record of owed steps")
        return state

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        for plan in plans:
            if plan.state["lagging"]:
                self.state[plan.param].update(plan.state)
                self._catch_up(plan.param, None)
                plan.state["lagging"] = 0
        super()._step_dense(group, plans)

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        hyper = adam_hyper(group, count)
        skipped_steps.check_betas(hyper["b1"].decay, hyper["b2"].decay)
        del hyper["eps_root"]
        hyper["corrections"] = hyper["corrections"][:2]
        hyper["rate"], hyper["weight_decay"] = float(group["lr"]), float(group["weight_decay"])
        return Step(EXACT_ADAMW, hyper, negate=bool(group["maximize"]))

    def _job(self, plan: PlannedStep, step: Step, tables: list[Tensor]) -> TensorJob:
        state, grad = plan.state, real_rows(plan.grad, "ExactAdamW")
        hyper = {**step.hyper, **_timing(state, state["lagging"] + 1)}
        timed = Step(step.rule, hyper, negate=step.negate)
        return _stepping.make_job(timed, grad, plan.weights, [*tables, state["owed"]], plan.seed)

    def _after_sparse_step(self, plan: PlannedStep) -> None:
        super()._after_sparse_step(plan)
        state, history = plan.state, plan.state["history"]
        state["lagging"] += 1
        clock = state["lagging"] % PERIOD
        assert plan.step is not None
        h = plan.step.hyper
        betas = h["b1"].decay, h["b2"].decay
        run = SkippedSteps.of_step(h["rate"], h["weight_decay"], *betas, *h["corrections"])
        torch.stack(_runs(history).then(run), dim=1, out=history)
        history[clock] = _no_steps(history.dtype, history.device)
        records = state["owed"].view(-1, len(skipped_steps.RECORD))
        start, size = skipped_steps.swept_rows(records.shape[0], clock)
        if start < records.shape[0]:
            _sweep(records[start : start + size], history, clock)
        self._leave(plan.param, state, Sample.after_step(plan.weights, plan.grad.indices[0]))

    def _reset_rows(self, number: int, group: Group, param: Tensor, ids: Tensor) -> None:
        if not (old := self.state.get(param)):
            return
        weights, left, state = weights_of(param), self._as_left(param), dict(old)
        if "owed" in old:
            state["owed"] = lengthened(old["owed"], _new_record(old), weights)
        grown = state.get("owed") is not old.get("owed")
        state = self._with_new_rows(group, MOMENTS, weights, state, number, ids)
        state["owed"][ids] = state["owed"].new_tensor(_new_record(state).init)
        if grown:  # The rows' turns to be swept change with their number, so all are swept now.
            for records in state["owed"].flatten(0, -2).split(_ROWS_AT_ONCE):
                _sweep(records, state["history"], state["lagging"] % PERIOD)
        if left is not None:
            self._leave(param, state, left.sample._replace(shape=weights.shape))
        old.update(state)

    def _catch_up(self, param: Tensor, ids: Tensor | None, reading: bool = False) -> None:
        """Rows that a graph still needs were caught up when it read them, and will not change again.

        So `reading` writes through `.data`, which leaves the version counter alone.
        """
        if self.state.get(param, {}).get("lagging"):
            weights = weights_of(param)
            uninterrupted(lambda: self._pay(param, weights.data if reading else weights, ids))

    def _pay(self, param: Tensor, weights: Tensor, ids: Tensor | None) -> None:
        old = self.state[param]
        number, group = next((n, group) for n, group, p in self._numbered() if p is param)
        state = self._complete_state(group, MOMENTS, weights, old, number)
        self._warn_if_edited(param, weights, state)
        step = Step(
            skipped_steps.CATCH_UP, {"eps": float(group["eps"]), **_timing(state, state["lagging"])}
        )
        seed = seed_for(group, int(state["step"]), number + 2**23)
        if ids is None:
            parts = torch.arange(len(torch.atleast_1d(weights)), device=weights.device).split(
                _ROWS_AT_ONCE
            )
        else:
            check_storage(ids, "A lookup's list of ids")
            parts = (ids.reshape(-1).long(),)
        zero, tables = weights.new_zeros(()), [state[key] for key in _TABLES]
        for part in parts:
            rows = CooGrad(part[None], zero.expand(part.shape[0], *weights.shape[1:]))
            _stepping.run([_stepping.make_job(step, rows, weights, tables, seed)])
        left = self._as_left(param)
        if ids is None:
            self._leave(param, state, None)
            state["owed"][..., -1] = state["lagging"] = 0
            state["history"][0] = _no_steps(state["history"].dtype, weights.device)
        elif left is not None:
            resized = weights.shape != left.sample.shape
            sample = Sample.after_step(weights, parts[0]) if resized else left.sample
            self._leave(param, state, Sample.of(weights, sample.rows))
        old.update(state)


def _new_record(state: State) -> Slot:
    """That of a row which is owed nothing as of now."""
    return skipped_steps.OWED._replace(init=np.array([*SkippedSteps(), state["lagging"] % PERIOD]))


def _sweep(records: Tensor, history: Tensor, clock: int) -> None:
    *before, anchors = records.unbind(1)
    owed = SkippedSteps(*before).then(_runs(history.index_select(0, anchors.long())))
    torch.stack([*owed, torch.full_like(anchors, clock)], dim=1, out=records)


def _runs(history: Tensor) -> skipped_steps.SkippedSteps:
    """`of_columns`, in one call to torch instead of five."""
    return SkippedSteps(*history.unbind(1))


@functools.cache
def _no_steps(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(SkippedSteps(), dtype=dtype, device=device)


def _touched(grad: Tensor | CooGrad, weights: Tensor) -> Tensor:
    """The ids along the first axis, or for a dense gradient those where it is not zero."""
    if isinstance(grad, CooGrad):
        grad.check(weights.shape or torch.Size([1]))
        return grad.indices[0]
    return grad.reshape(grad.shape[0] if grad.dim() else 1, -1).any(1).nonzero().flatten()


def _version(param: Tensor) -> int:
    return 0 if param.is_inference() else param._version


def _timing(state: State, lagging: int) -> dict[str, Any]:
    check_tensor(state["history"], "ExactAdamW's history", FLOATS)
    return {"history": state["history"], "clock": float(lagging % PERIOD), "period": float(PERIOD)}

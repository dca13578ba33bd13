"""Defines `ExactAdamW`, which gives dense AdamW's result at the cost of a sparse step.

Dense AdamW moves every row at every step, even a row without a gradient: weight decay shrinks it,
and its momentum carries it on. Such steps depend on no data, so they can be postponed and later
applied together, in closed form. A row's postponed steps are its *pending steps*, and applying them
is *catching up*. One training step goes as follows.

- Before a lookup, a hook placed by `attach` catches up the rows that the layer will read. The model
  therefore sees the values that dense AdamW would have given it.
- `step()` catches up each row that has a gradient, if no lookup did, and takes AdamW's step on it.
- The step is then recorded as pending for all other rows, without visiting them. records.py
  explains how.

Whatever uses the whole table catches up every row first: saving, copying, loading, averaging, or a
step with a dense gradient. staleness.py warns when a table was read or changed without a catch-up.

`state["lagging"]` counts the steps since every row was last up to date. The step itself is inherited
from `NamedOptimizer`, in _optimizer/named.py, which calls the methods here in this order. To plan each
parameter it calls `_complete_state`, `_sparse_step` and `_job`, and then `_review` for all of them. After
the sparse steps are written, it calls `_step_dense` and `_after_sparse_steps`.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jaxsparse._interop import EXACT_ADAMW, Slot, Step, skipped_steps

from .. import _compat
from .._adam import MOMENTS, AdamW, adam_hyper
from .._engine.pending import FactoredGrad
from .._engine.step import Job, make_job
from .._hooks import Attachment, Hook
from .._optimizer.accumulation import guard
from .._optimizer.base import Group, State, seed_for
from .._optimizer.interrupts import uninterrupted
from .._optimizer.named import PlannedStep, real_rows
from .._optimizer.state import lengthened
from .._optimizer.wrappers import unwrapped
from .._tensors.checks import check_storage
from .._tensors.gradients import weights_of
from . import averaging, records
from .staleness import EDITED, Monitor, Sample, version_of

_Hook = Hook  # Pickled models may refer to the class by this module and name.

# Added to a parameter's index when seeding stochastic rounding, so that a catch-up and a step differ.
_CATCH_UP_STREAM = 2**23
# Lookups may run on several threads, and two that caught up one row at once would both move it.
_CATCHING_UP = threading.RLock()
_NO_PER_ROW_COUNT = (
    "ExactAdamW does not support per_row_count=True: dense AdamW steps every row at every step, so "
    "all rows share one count. Remove the option, or use AdamW, which counts each row's touches."
)


class ExactAdamW(AdamW):
    """Gives the parameters of dense `torch.optim.AdamW`, at the cost of the touched rows.

    Dense AdamW also moves rows that have no gradient. This optimizer postpones those steps, and
    applies a row's pending steps all at once when the row is next needed. Call `attach(model)` so
    that lookups and `model.state_dict()` see current rows, and call `catch_up()` before reading or
    changing a table in any other way. The optimizer warns if a gradient comes from rows with
    pending steps, or if it sees that such rows were changed.

    The arguments are those of this package's `AdamW`, but β1² must be below β2, and `amsgrad` and
    `per_row_count` are refused. Schedulers may change the rate and the betas at any step.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.ExactAdamW(table.parameters(), lr=0.5, weight_decay=0.5)
    >>> handle = optimizer.attach(table)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table(torch.tensor([0])).item()
    0.75
    """

    _REPEATS = False  # Each table has its own history, so every step is planned afresh.

    def attach(self, model: nn.Module) -> Attachment:
        """Hooks `model` so that its lookups and its `state_dict` see rows that are up to date.

        The optimizer's `state_dict` then catches up too, so the two checkpoints agree whichever is
        taken first. Copying or pickling either one also catches up. In a copy of the model
        the hooks do nothing, so attach the copy to its own optimizer.

        Args:
            model: A module. The `Embedding` and `EmbeddingBag` layers in it catch up the rows that
                they read.

        Returns:
            A handle. Its `remove()`, or leaving it as a `with` block, catches up and ends the
                hooks.
        """
        handles = [self.register_state_dict_pre_hook(Hook(ExactAdamW.catch_up))]
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                hook = Hook(self._before_lookup)
                handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            if list(module.parameters(recurse=False)):
                hook = Hook(self._before_saving, functools.partial(self._before_copying, module))
                handles.append(module.register_state_dict_pre_hook(hook))
                handles.append(module.register_load_state_dict_pre_hook(Hook(self._before_loading)))
                # `deepcopy` and pickle catch up when they reach the hook, so the weights must come later.
                _compat.copy_parameters_last(module)
        return Attachment(handles, self.catch_up)

    @torch.compiler.disable
    def catch_up(self) -> None:
        """Applies all pending steps, so that every row of every parameter is up to date."""
        for _, _, param in self._numbered():
            self._catch_up(param, None)

    @functools.cached_property
    def _monitor(self) -> Monitor:
        # Made on first use, since a copied or unpickled optimizer does not run `__init__`.
        if (inner := unwrapped(self)) is not self:
            return inner._monitor
        averaging.watch(self._before_averaging)
        return Monitor()

    def __getstate__(self) -> dict[str, Any]:
        # Catch up now, or this copy would keep pending steps that a copy of the model then applies.
        if any(isinstance(hook, Hook) for hook in _compat.state_dict_pre_hooks(self).values()):
            for _, _, param in self._numbered():
                self._catch_up(param, None, keep_version=True)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._monitor.snapshots.clear()

    @torch.compiler.disable
    def _before_lookup(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Catches up the rows that an embedding layer is about to read."""
        ids, param = args[0] if args else kwargs["input"], module.weight
        self._monitor.looked_up.add(id(param))
        self._catch_up(param, ids.values() if ids.is_nested else ids, keep_version=True)

    def _before_saving(self, module: nn.Module, *_: Any) -> None:
        """Catches up the parameters that `module.state_dict()` is about to return."""
        for param in module.parameters(recurse=False):
            self._catch_up(param, None)

    def _before_averaging(self, model: nn.Module) -> None:
        """Catches up the parameters of `model`, which are about to be averaged or replaced."""
        for param in model.parameters():
            self._catch_up(param, None, keep_version=True)

    def _before_copying(self, module: nn.Module, copies: dict[int, Any]) -> None:
        """Catches up the parameters of `module` for a copy. `copies` is the memo of `deepcopy`."""
        for param in module.parameters(recurse=False):
            if self.state.get(param, {}).get("lagging"):
                self._catch_up(param, None, keep_version=True)
                # Another holder of the parameter was copied first, so that copy has old rows.
                if id(param) in copies:
                    copies[id(param)].data.copy_(param.data)

    def _before_loading(self, module: nn.Module, *_: Any) -> None:
        """Applies pending steps to the weights that `module.load_state_dict` is about to replace.

        Otherwise those steps would act on the loaded weights. The monitor has a snapshot of each
        table whose pending steps this optimizer recorded. Any other table is skipped: its
        pending steps came with a loaded optimizer state, and belong to the incoming weights.
        """
        for param in module.parameters(recurse=False):
            if self._monitor.snapshot(self.state.get(param, {})):
                self._catch_up(param, None)

    def _before_replacing(self, param: Tensor, saved: State) -> None:
        """Applies the pending steps of a state that `load_state_dict` is about to discard.

        There are two exceptions. If `saved` has pending steps, the checkpoint's weights must not move.
        If the weights differ from the snapshot, the user has already loaded those of the checkpoint.
        """
        snapshot, weights = self._monitor.snapshot(self.state.get(param, {})), weights_of(param)
        if snapshot is None or saved.get("lagging") or snapshot.version != version_of(param):
            return
        sample = snapshot.sample
        if weights.shape == sample.shape and sample.changed_rows(weights.data) is None:
            self._catch_up(param, None)

    def _check_group(self, group: Group) -> None:
        if group.get("per_row_count"):
            raise ValueError(_NO_PER_ROW_COUNT)
        super()._check_group(group)
        skipped_steps.check_betas(*map(float, group["betas"]))
        if group["amsgrad"]:
            raise ValueError(
                "ExactAdamW does not support amsgrad=True, whose skipped steps have no closed form. "
                "Remove the option, or use AdamW."
            )

    def _check_saved(self, group: Group, saved: Group, states: list[State]) -> None:
        if saved.get("per_row_count"):
            raise self._refusal("a group has per_row_count=True, which ExactAdamW does not support")
        super()._check_saved(group, saved, states)

    def _required(self, saved: Group, state: State) -> list[str]:
        # A state may lack records: torch's AdamW has none, and a user may delete those of a table
        # that has no pending steps.
        keeps_records = "owed" in state or state.get("lagging")
        keys = ["owed", "history", "lagging"] if keeps_records else []
        return [*super()._required(saved, state), *keys]

    def _complete_state(
        self, group: Group, slots: Sequence[Slot], weights: Tensor, old: State, number: int
    ) -> State:
        state = super()._complete_state(group, slots, weights, old, number)
        if "owed" not in state and state.get("lagging"):  # Deleted while steps were pending.
            self._monitor.warn(EDITED)
        records.complete(state, weights, number)
        return state

    def _review(self, planned: list[PlannedStep]) -> None:
        """Warns of tables that were edited, or read by the model, while they had pending steps."""
        monitor = self._monitor
        for param, weights, grad, state, _, step in planned:
            hook, looked_up = guard(param), id(param) in monitor.looked_up
            # A dense gradient, which has no `step`, or a sparse one without a hooked lookup, comes from
            # a read that no catch-up preceded. A `.grad` that was assigned by hand implies no read.
            # A fused table's gradient is factored, and always comes from `backward`.
            from_backward = hook.saw_backward or isinstance(grad, FactoredGrad)
            read_directly = from_backward and (step is None or not looked_up)
            if state["lagging"]:
                monitor.warn_if_edited(weights, self.state[param], state)
                if read_directly:
                    monitor.warn_if_stale(weights, grad, state)
            hook.saw_backward = False
            monitor.looked_up.discard(id(param))

    def _step_dense(self, group: Group, plans: list[PlannedStep]) -> None:
        # torch's step knows nothing of pending steps, so they are all applied first.
        for plan in plans:
            if plan.state["lagging"]:
                self.state[plan.param].update(plan.state)
                self._catch_up(plan.param, None)
                plan.state["lagging"] = 0
        super()._step_dense(group, plans)

    def _sparse_step(self, group: Group, count: int, fresh: bool) -> Step:
        # A group's options can change between steps, so these two checks are repeated.
        if group.get("per_row_count"):
            raise ValueError(_NO_PER_ROW_COUNT)
        hyper = adam_hyper(group, count)
        skipped_steps.check_betas(hyper["b1"].decay, hyper["b2"].decay)
        del hyper["eps_root"]  # This rule takes no ε under the root, and only two bias corrections.
        hyper["corrections"] = hyper["corrections"][:2]
        hyper["rate"], hyper["weight_decay"] = float(group["lr"]), float(group["weight_decay"])
        return Step(EXACT_ADAMW, hyper, negate=bool(group["maximize"]))

    def _job(self, plan: PlannedStep, step: Step, arrays: list[Tensor]) -> Job:
        # The rule applies a touched row's pending steps before this step, so it needs the records.
        state, grad = plan.state, real_rows(plan.grad, "ExactAdamW")
        hyper = {**step.hyper, **records.timing(state, state["lagging"] + 1)}
        timed = Step(step.rule, hyper, negate=step.negate)
        return make_job(timed, grad, plan.weights, [*arrays, state["owed"]], plan.seed)

    def _after_sparse_steps(self, plans: list[PlannedStep]) -> None:
        super()._after_sparse_steps(plans)
        for plan in plans:
            assert plan.step is not None
            records.append_step(plan.state, plan.step.hyper)
            sample = Sample.after_step(plan.weights, plan.grad.indices[0])
            self._monitor.remember(plan.param, self.state.get(plan.param, {}), plan.state, sample)

    def _reset_rows(self, number: int, group: Group, param: Tensor, ids: Tensor) -> None:
        if not (old := self.state.get(param)):
            return
        weights, snapshot, state = weights_of(param), self._monitor.snapshot(old), dict(old)
        if "owed" in old:
            state["owed"] = lengthened(old["owed"], records.new_record(old), weights)
        grown = state.get("owed") is not old.get("owed")
        state = self._with_new_rows(group, MOMENTS, weights, state, number, ids)
        state["owed"][ids] = state["owed"].new_tensor(records.new_record(state).init)
        # Growth shifts the schedule of sweeps, and a row could miss its turn. So sweep every row now.
        if grown:
            records.sweep_all(state)
        if snapshot is not None:
            self._monitor.remember(param, old, state, snapshot.sample._replace(shape=weights.shape))
        old.update(state)

    def _catch_up(self, param: Tensor, ids: Tensor | None, keep_version: bool = False) -> None:
        """Applies the pending steps of rows `ids`, or of all rows if `ids` is None.

        A lookup or a copy can happen between a forward pass and its backward pass. An ordinary write
        would then advance the parameter's version counter, and `backward` would raise. With
        `keep_version` the write goes through `.data`, which autograd does not see. That is safe,
        because the rows that the graph needs were caught up when it read them, and do not change.
        """
        if self.state.get(param, {}).get("lagging"):
            weights = weights_of(param).data if keep_version else weights_of(param)
            with _CATCHING_UP:
                uninterrupted(lambda: self._apply_pending(param, weights, ids))

    def _apply_pending(self, param: Tensor, weights: Tensor, ids: Tensor | None) -> None:
        """Does the writing for `_catch_up`, and keeps the table's snapshot in step with it."""
        old, monitor = self.state[param], self._monitor
        number, group = next((n, group) for n, group, p in self._numbered() if p is param)
        state = self._complete_state(group, MOMENTS, weights, old, number)
        monitor.warn_if_edited(weights, old, state)
        eps, seed = (
            float(group["eps"]),
            seed_for(group, int(state["step"]), number + _CATCH_UP_STREAM),
        )
        if ids is None:
            every_row = torch.arange(len(torch.atleast_1d(weights)), device=weights.device)
            for part in every_row.split(records.ROWS_AT_ONCE):
                records.apply_pending(state, weights, part, eps, seed)
            records.restart_clock(state)
            monitor.forget(old)
        else:
            check_storage(ids, "A lookup's list of ids")
            ids = ids.reshape(-1).long()
            records.apply_pending(state, weights, ids, eps, seed)
            if (snapshot := monitor.snapshot(old)) is not None:
                # The catch-up may have moved sampled rows, which must not look like an edit later.
                resized = weights.shape != snapshot.sample.shape
                sample = Sample.after_step(weights, ids) if resized else snapshot.sample
                monitor.remember(param, old, state, Sample.of(weights, sample.rows))
        old.update(state)

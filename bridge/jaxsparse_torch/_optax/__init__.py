"""Runs any jaxsparse transformation as a torch optimizer.

A step has two parts. program.py computes a group's updates and new state in JAX, and this module
adds the updates to the torch parameters in place.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from jaxsparse._interop import Entries, Step

from .._convert import array, from_entries, to_torch
from .._engine.step import Job, assign, make_job, run
from .._optimizer.accumulation import guard
from .._optimizer.base import Group, Optimizer, State, options, seed_for
from .._tensors import runtime as _runtime
from .._tensors.gradients import CooGrad, arithmetic_dtype, weights_of
from .._tracking.rows import RowArray, Rows, gradient_rows, on_host
from .._tracking.trackers import Trackers
from .program import PREFIX, Factory, Program, firsts


class OptaxOptimizer(Optimizer):
    """Runs a jaxsparse transformation on torch parameters, separately for each parameter group.

    The transformation sees a list of the group's parameters, or a dict if they are named. Its state
    is kept in JAX arrays, and `state_dict` returns a copy as tensors.

    Args:
        params: Parameters, named parameters, or groups of either.
        tx: A transformation that accepts `SparseRows`, or a function of the hyperparameters that
            returns one. Wrap a stock optax transformation in `jaxsparse.lift` or `jaxsparse.chain`.
        stochastic_rounding: Whether half-precision parameters are rounded stochastically.
        **hyperparameters: The arguments of the function `tx`. They are kept in `param_groups`,
            where schedulers can change them. Floats are traced, so changing one is free. A new
            value of any other type compiles the step again.

    >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    >>> optimizer = jaxsparse_torch.OptaxOptimizer(
    ...     table.parameters(), lambda lr: jaxsparse.lift(optax.lion(lr)), lr=0.5
    ... )
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([ 0.0000, -0.5000])
    """

    def __init__(
        self,
        params: ParamsT,
        tx: Factory,
        *,
        stochastic_rounding: bool = False,
        **hyperparameters: Any,
    ) -> None:
        if hasattr(tx, "update") and hyperparameters:
            raise TypeError(
                f"tx is already built, so it would ignore {', '.join(hyperparameters)}. Pass a "
                "function, as in OptaxOptimizer(params, lambda lr: jaxsparse.adam(lr), lr=1e-3)."
            )
        if not hasattr(tx, "update") and not callable(tx):
            raise TypeError(f"tx is a {type(tx).__name__}. Pass one such as jaxsparse.adam(1e-3).")
        self._tx, self._names = tx, tuple(hyperparameters)
        self._programs: dict[int, Program] = {}
        super().__init__(params, options(stochastic_rounding, **hyperparameters))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tx": self._tx, "_names": self._names, "_programs": {}}

    def _check_group(self, group: Group) -> None:
        """Refuses a group that sets `lr` or `weight_decay` when `tx` does not take that argument."""
        unused = sorted({"lr", "weight_decay"} & (group.keys() - {*self._names}))
        if unused:
            raise ValueError(
                f"A group sets {unused[0]}, which tx would ignore. Make tx a function of it, and "
                f"give OptaxOptimizer a default: {unused[0]}=..."
            )

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state. The state waits if a lazy module has no shapes yet."""
        super().add_param_group(param_group)
        params = param_group["params"]
        if any(map(is_lazy, params)):
            return
        try:
            with _runtime.precision_for(params):
                leaves = self._program(len(self.param_groups) - 1).init(param_group)
        except Exception:
            self.param_groups.pop()
            raise
        self._start(params, leaves)

    def _start(self, params: list[Tensor], leaves: dict[str, jax.Array]) -> None:
        """Stores a group's initial state.

        torch keeps state by parameter, but a transformation has one state for the whole group. All
        of it is stored under the group's first trainable parameter.
        """
        for param in params:
            self.state[param]["step"] = 0
        if params:
            self.state[next((p for p in params if p.requires_grad), params[0])].update(leaves)

    def _check_saved(self, group: Group, saved: Group, states: list[State]) -> None:
        """Refuses saved state that lacks an array, or that has arrays where `tx` keeps none."""
        params = group["params"]
        if not any(states) or any(map(is_lazy, params)):
            return
        with _runtime.precision_for(params):
            needed = set(
                Program(self._tx, self._names).shapes({**group, **saved, "params": params})
            )
        found = {key for state in states for key in state if key != "step"}
        if missing := sorted(needed - found):
            raise self._refusal(
                f"it lacks {missing}, which this transformation and these parameter names need"
            )
        if found and not needed:
            raise self._refusal(f"it has {sorted(found)}, but this transformation keeps no state")

    def state_dict(self) -> dict[str, Any]:
        """Returns torch's usual state dict, with a tensor copy of each of the transformation's arrays."""

        def export(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = {
                number: {
                    k: to_torch(v).clone() if isinstance(v, jax.Array) else v
                    for k, v in state.items()
                }
                for number, state in saved["state"].items()
            }

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def _loaded(self, param: Tensor, key: str, tensor: Tensor) -> Any:
        """Copies a loaded tensor into a JAX array of the same dtype, if it is the transformation's."""
        if not key.startswith(PREFIX):
            return tensor
        with jax.enable_x64():
            return array(tensor.to(param.device)).copy().block_until_ready()

    def _program(self, number: int) -> Program:
        """Returns the compiled transformation of the group at position `number`."""
        if number not in self._programs:
            self._programs[number] = Program(self._tx, self._names)
        return self._programs[number]

    def _homes(self, group: Group) -> dict[str, State]:
        """Maps the key of each of a group's state arrays to the dict in `self.state` that holds it."""
        states = (self.state.get(param, {}) for param in group["params"])
        return {key: state for state in states for key in state if key.startswith(PREFIX)}

    def _reset_rows(self, number: int, group: Group, param: Tensor, ids: Tensor) -> None:
        """Gives the rows `ids` of `param` fresh state, unless the group has no state arrays."""
        if not (homes := self._homes(group)):
            return
        program = self._program(next(i for i, x in enumerate(self.param_groups) if x is group))
        with _runtime.precision_for(group["params"]):
            leaves = program.reset_rows(
                group, {k: home[k] for k, home in homes.items()}, param, ids
            )
        for key, leaf in leaves.items():
            homes[key][key] = leaf

    def _row_arrays(self, tables: Collection[Tensor]) -> list[RowArray]:
        arrays = []
        for number, group in enumerate(self.param_groups):
            params = group["params"]
            holders = {key: param for param in params for key in self.state.get(param, {})}
            places = [place for place, param in enumerate(params) if param in tables]
            with _runtime.precision_for(params):
                found = self._program(number).row_arrays(group, places) if places else {}
            for key, place in found.items():
                if key in holders and len(self.state[holders[key]][key]) == len(params[place]):
                    arrays.append(RowArray(holders[key], key, params[place]))
        return arrays

    def _rows_to_step(self) -> Iterator[tuple[Tensor, Rows]]:
        """Yields nothing, since only an update shows which rows move. See `_announce`."""
        yield from ()

    def _step(self) -> None:
        """Checks the operands of every group, and only then steps each group."""
        calls: list[tuple[Group, Program, tuple[Any, ...], dict[str, State] | None]] = []
        for number, group in enumerate(self.param_groups):
            params, program = group["params"], self._program(number)
            for param in params:
                guard(param)  # The tensor may have been replaced or swapped since the last step.
            if all(param.grad is None for param in params):
                continue
            homes, started = self._homes(group), any(map(self.state.get, params))
            with _runtime.precision_for(params):
                leaves = (
                    {k: home[k] for k, home in homes.items()} if started else program.init(group)
                )
                operands = program.operands(group, leaves)
                # An update donates its group's state. Trace the later groups first, so that none
                # raises after an earlier group has been stepped.
                if calls:
                    program.update.eval_shape(*operands)
            calls.append((group, program, operands, homes if started else None))

        numbers = {id(param): number for number, _, param in self._numbered()}
        for group, program, operands, places in calls:
            params = group["params"]
            with _runtime.precision_for(params):
                updates, leaves = jax.block_until_ready(program.update(*operands))
            if places is None:
                self._start(params, leaves)
            else:
                holder = next(iter(places.values()), self.state[params[0]])
                for key, leaf in leaves.items():
                    places.get(key, holder)[key] = leaf
            jobs = []
            for param, update, first in zip(params, updates, firsts(params), strict=True):
                if isinstance(update, Entries):
                    update = from_entries(update, weights_of(param).shape)
                if self._jaxsparse_trackers is not None:
                    _announce(self._jaxsparse_trackers, param, update, is_new=places is None)
                if update is not None and first:
                    count = self.state[param]["step"] = self.state[param].get("step", 0) + 1
                    jobs += _apply(param, update, seed_for(group, count, numbers[id(param)]))
            run(jobs)
            _runtime.finish(params[0].device)


def _announce(
    trackers: Trackers, param: Tensor, update: jax.Array | CooGrad | None, is_new: bool
) -> None:
    """Tells the trackers which rows of `param` and of its state a step changes.

    An update may move other rows than the gradient touches, as under `MultiSteps`, and the state may
    change in either. `is_new` says that the step created the state, all of which has then changed.
    """
    if update is not None:
        rows = on_host(update.indices)[0] if isinstance(update, CooGrad) else None
        trackers.before_writing([(param, rows)])
    if trackers.changes is not None and (is_new or param.grad is not None):
        trackers.changes.mark(param, None if is_new else gradient_rows(param))


def _apply(param: Tensor, update: jax.Array | CooGrad, seed: Any) -> list[Job]:
    """Adds a dense update to `param` at once, or returns the job that will add a sparse update."""
    weights = weights_of(param)
    torch.autograd.graph.increment_version(param)
    if isinstance(update, CooGrad):
        return [make_job(Step(), update, weights, (), seed)]
    dtype = arithmetic_dtype(weights.dtype)
    assign(weights, weights.to(dtype) + to_torch(update).to(dtype), seed)
    return []

"""Defines `CombinedOptimizer`, which presents several optimizers as one.

The members keep all groups and all state. `param_groups` and `state` are computed from the members
at each use, because loading a checkpoint replaces a member's dicts, and a stored list would then
leave a scheduler changing dicts that no optimizer reads.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer as TorchOptimizer

from . import _compat
from ._exact_adamw import ExactAdamW
from ._optimizer.base import TRACKED, Group, Optimizer, State, checked_rows
from ._optimizer.fusion import Fusion, fusable_parameters, require_tables
from ._optimizer.interrupts import step_after
from ._optimizer.members import JoinedState, Members, describe, owners_of, shared_parameter_error
from ._tracking import TrackingOptimizer, trackers
from ._tracking.rows import rows_stepped_by_torch

StateDict = dict[str, Any]

# The key of a state_dict for whatever the members save beside their groups and parameters' state.
_EXTRAS = "extras"


class CombinedOptimizer(TrackingOptimizer):
    """Presents several optimizers as one, for trainers and schedulers that take only one.

    The usual members are a row-wise optimizer for a model's tables, and Adam for the rest.
    `param_groups` is a tuple of the members' own groups, in order, so a scheduler sets the rates of
    all members. `state` reads and writes the members' state. `defaults` has the options that every
    member has, with the first member's values. A scheduler that cycles momentum, as `OneCycleLR`
    does, therefore needs `cycle_momentum=False` unless all members have `betas`, or all `momentum`.

    `track_average` and `track_changes` cover all members. torch's members must then be stepped
    through this optimizer. Of those, `SparseAdam`, `Adagrad` and `SGD` without momentum are tracked
    by row, and any other is taken to change whole parameters.

    Args:
        optimizers: Optimizers of this package or of torch, no two of which share a parameter.

    Attributes:
        optimizers: The members, as a tuple.

    >>> table, head = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1)
    >>> optimizer = jaxsparse_torch.CombinedOptimizer([
    ...     jaxsparse_torch.RowWiseAdagrad(table.parameters(), lr=0.1),
    ...     torch.optim.Adam(head.parameters(), lr=0.001),
    ... ])
    >>> head(table(torch.tensor([1]))).sum().backward()
    >>> optimizer.step()
    >>> [group["lr"] for group in optimizer.param_groups], len(optimizer.state)
    ([0.1, 0.001], 3)
    """

    optimizers: tuple[TorchOptimizer, ...]
    _checked_group_count: int
    profile_hook_step = staticmethod(Optimizer.profile_hook_step)

    def __init__(self, optimizers: Iterable[TorchOptimizer]) -> None:
        members = _checked_members(optimizers)
        shared = {
            name: value
            for name, value in members[0].defaults.items()
            if all(name in member.defaults for member in members)
        }
        # torch's `__init__` would assign empty groups and state, and so erase those of the members.
        # Its `__setstate__` prepares the hooks just as well.
        self.__setstate__({"optimizers": members, "defaults": shared, "_checked_group_count": 0})
        self._check_new_groups()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            "optimizers": self.optimizers,
            "defaults": self.defaults,
            "_checked_group_count": 0,
        }
        # torch's optimizers leave their trackers out of a copy, while this package's include them.
        tracked = {
            position: saved
            for position, member in enumerate(self.optimizers)
            if not isinstance(member, Optimizer) and (saved := trackers.pickled_state(member))
        }
        return state | ({TRACKED: tracked} if tracked else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        tracked = state.pop(TRACKED, {})
        super().__setstate__(state)
        for position, saved in tracked.items():
            if trackers.trackers_of(member := self.optimizers[position]) is None:
                trackers.prepare_load(member, saved)()

    def _tracked(self) -> Members:
        return self.optimizers

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.optimizers)})"

    @property  # type: ignore[override]
    def param_groups(self) -> tuple[Group, ...]:
        """Returns the members' own groups. A tuple refuses `append`, which no member would see."""
        return tuple(group for member in self.optimizers for group in member.param_groups)

    @param_groups.setter
    def param_groups(self, groups: Iterable[Group]) -> None:
        """Gives each group to the member that has its parameters, or else to the last member."""
        owners = owners_of(self.optimizers)
        places = {id(g): i for i, member in enumerate(self.optimizers) for g in member.param_groups}
        shares: list[list[Group]] = [[] for _ in self.optimizers]
        for group in groups:
            found = {owners[id(param)] for param in group["params"] if id(param) in owners}
            if len(found) > 1:
                raise ValueError(
                    f"A group has parameters of optimizers {sorted(found)}, but only one optimizer "
                    "can step a group. Split the group."
                )
            shares[found.pop() if found else places.get(id(group), -1)].append(group)
        for member, share in zip(self.optimizers, shares, strict=True):
            member.param_groups = share

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, State]:
        """Returns a view of the members' state, in which a change reaches the member."""
        return JoinedState(self.optimizers)

    @state.setter
    def state(self, state: Mapping[Any, State]) -> None:
        """Replaces the state of every member with its share of `state`."""
        view = JoinedState(self.optimizers)
        entries = [(view.home(key), key, value) for key, value in state.items()]
        for member in self.optimizers:
            share = {key: value for home, key, value in entries if home is member.state}
            member.state = defaultdict(dict, share)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every member.

        This package's members go first, since they check their gradients before they write. If one
        raises, as for an id outside its table, torch's members have not stepped either. A member
        that stepped before the error keeps its step. Ctrl-C takes effect before all steps or after
        all.

        Args:
            closure: An optional function that computes the loss and the gradients. It is called
                once, before any member steps.

        Returns:
            What `closure` returns, or None.
        """
        return step_after(closure, self._step_members)

    def fuse(self, model: nn.Module) -> Fusion:
        """Fuses the tables of `model` that this package's members train. See `RowWiseAdagrad.fuse`.

        Args:
            model: A module with layers of jaxsparse_torch.

        Returns:
            One handle for all the members.

        Raises:
            ValueError: If there is no such table, or a member that trains one cannot fuse.
        """
        tables = set(map(id, fusable_parameters(model)))
        handle = Fusion([])
        try:
            for member in self.optimizers:
                params = (param for group in member.param_groups for param in group["params"])
                if isinstance(member, Optimizer) and not tables.isdisjoint(map(id, params)):
                    handle.tables += member.fuse(model).tables
        except ValueError:
            handle.remove()
            raise
        return require_tables(handle)

    def _step_members(self) -> None:
        self._check_new_groups()
        for member in sorted(self.optimizers, key=lambda x: not isinstance(x, Optimizer)):
            if isinstance(member, Optimizer) or (own := trackers.trackers_of(member)) is None:
                member.step()
            else:
                own.step(rows_stepped_by_torch(member), member.step)

    def _check_new_groups(self) -> None:
        """Refuses shared parameters whenever the groups have changed in number.

        A group that is added to a member directly does not pass through `add_param_group` here.
        """
        count = sum(len(member.param_groups) for member in self.optimizers)
        if count != self._checked_group_count:
            owners_of(self.optimizers)
            self._checked_group_count = count

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of every member.

        Args:
            set_to_none: Whether to set each gradient to None, instead of filling it with zeros.
        """
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group, member: int = -1) -> None:
        """Adds a group to one member, whose defaults fill in the group's options.

        Args:
            param_group: A dict of `"params"` and any options that differ from the defaults.
            member: The member's position in `optimizers`. With the default, the last member, the
                group comes last in `param_groups`, as in any torch optimizer.

        Raises:
            ValueError: If a member already has one of the parameters.
        """
        position = range(len(self.optimizers))[member]
        # The member refuses anything but a dict, and parameters that are given as a set.
        if isinstance(param_group, dict) and not isinstance(param_group["params"], set):
            given = param_group["params"]
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
            owners = owners_of(self.optimizers)
            for entry in param_group["params"]:
                param = entry[1] if isinstance(entry, tuple) else entry  # A tuple has a name first.
                if owners.get(id(param), position) != position:
                    raise shared_parameter_error(self.optimizers, owners[id(param)], position)
        self.optimizers[position].add_param_group(param_group)

    def reset_rows(self, param: Tensor, ids: Tensor | Sequence[int]) -> None:
        """Gives some rows of a table the optimizer state of new rows, through the table's member.

        Args:
            param: A parameter of a member that has `reset_rows`, as this package's optimizers do.
            ids: Indices along the first axis of `param`, in any shape. They may repeat.
        """
        position = owners_of(self.optimizers).get(id(param))
        if position is None:
            raise ValueError(
                f"This {type(param).__name__} is not one of the optimizer's parameters. Pass the "
                "parameter itself, such as layer.weight."
            )
        member = self.optimizers[position]
        if not hasattr(member, "reset_rows"):
            raise TypeError(
                f"The parameter belongs to {describe(self.optimizers, position)}, which has no "
                "reset_rows. Give the table to an optimizer of jaxsparse_torch."
            )
        reset = functools.partial(member.reset_rows, param, ids)
        if isinstance(member, Optimizer) or (own := trackers.trackers_of(member)) is None:
            reset()
        else:
            own.reset_rows(member, param, checked_rows(param, ids), reset)

    def state_dict(self) -> StateDict:
        """Returns the members' state in torch's usual layout, with the parameters numbered through."""
        for before in _compat.state_dict_pre_hooks(self).values():
            before(self)
        saved = _join([member.state_dict() for member in self.optimizers])
        for after in _compat.state_dict_post_hooks(self).values():
            if (changed := after(self, saved)) is not None:
                saved = changed
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads each member's share of the state. If any share is refused, no member changes.

        Args:
            state_dict: The result of `state_dict()` on a `CombinedOptimizer` with the same kinds of
                members, in the same order.

        Raises:
            ValueError: If the groups differ in number or size, or a share is the state of another
                kind of optimizer.
        """
        saved = state_dict.copy()
        for before in _compat.load_state_dict_pre_hooks(self).values():
            if (changed := before(self, saved)) is not None:
                saved = changed
        _load_all_or_none(self.optimizers, _split(saved, self.optimizers))
        for after in _compat.load_state_dict_post_hooks(self).values():
            after(self)


def _checked_members(optimizers: Iterable[TorchOptimizer]) -> tuple[TorchOptimizer, ...]:
    """Returns the optimizers as a tuple, after checking that each can be a member."""
    if isinstance(optimizers, TorchOptimizer):
        raise TypeError(
            f"optimizers is one {type(optimizers).__name__}. Pass a list of optimizers."
        )
    members = tuple(optimizers)
    if not members:
        raise ValueError("optimizers is empty. Pass at least one optimizer.")
    for position, member in enumerate(members):
        if not isinstance(member, TorchOptimizer):
            raise TypeError(
                f"optimizers[{position}] is a {type(member).__name__}. Pass a list of optimizers, "
                "such as [RowWiseAdagrad(tables.parameters()), Adam(mlp.parameters())]."
            )
        if isinstance(member, CombinedOptimizer):
            raise TypeError(
                f"optimizers[{position}] is itself a CombinedOptimizer. List its members instead, "
                "as in [*combined.optimizers, other]."
            )
        if isinstance(member, torch.optim.LBFGS):
            raise TypeError(
                f"optimizers[{position}] is an LBFGS, which calls the closure many times in a step, "
                "while a CombinedOptimizer calls it once. Step the LBFGS separately."
            )
    return members


def _renumbered(groups: list[Group], state: Mapping[Any, State], first: int) -> StateDict:
    """Returns a state_dict of saved `groups` and their state, with parameters numbered from `first`."""
    keys = [key for group in groups for key in group["params"]]
    numbers = {key: number for number, key in enumerate(keys, first)}
    return {
        "state": {number: state[key] for key, number in numbers.items() if key in state},
        "param_groups": [{**g, "params": [numbers[key] for key in g["params"]]} for g in groups],
    }


def _join(shares: list[StateDict]) -> StateDict:
    """Merges the state_dicts of the members into one."""
    joined: StateDict = {"state": {}, "param_groups": []}
    extras, first = [], 0
    for share in shares:
        keys = [key for group in share["param_groups"] for key in group["params"]]
        moved = _renumbered(share["param_groups"], share["state"], first)
        joined["state"] |= moved["state"]
        joined["param_groups"] += moved["param_groups"]
        first += len(keys)
        extra = {name: value for name, value in share.items() if name not in moved}
        if others := share["state"].keys() - keys:
            extra["state"] = {key: share["state"][key] for key in others}
        extras.append(extra)
    return joined | {_EXTRAS: extras} if any(extras) else joined


def _split(saved: StateDict, members: Members) -> list[StateDict]:
    """Divides a result of `_join` among the members, or raises if its groups do not match theirs."""
    if missing := [name for name in ("state", "param_groups") if name not in saved]:
        raise _refusal(f"it lacks {missing}, and has {list(saved)}")
    groups, extras = saved["param_groups"], saved.get(_EXTRAS) or [{}] * len(members)
    sizes = [len(group["params"]) for group in groups]
    needed = [len(group["params"]) for member in members for group in member.param_groups]
    if sizes != needed:
        raise _refusal(f"its groups have {sizes} parameters, where {needed} are needed")
    if len(extras) != len(members):
        raise _refusal(f"it was saved from {len(extras)} optimizers, not {len(members)}")
    shares, start = [], 0
    for member, extra in zip(members, extras, strict=True):
        stop = start + len(member.param_groups)
        share = _renumbered(groups[start:stop], saved["state"], 0)
        share["state"] |= extra.get("state", {})
        shares.append(extra | share)
        start = stop
    return shares


def _load_all_or_none(members: Members, shares: list[StateDict]) -> None:
    """Loads each member's share, and restores all members if one raises.

    Loading replaces a member's `state`, `param_groups` and trackers, and leaves the old objects
    intact, so restoring needs no copy.
    """
    before = [(x.state, x.param_groups, trackers.trackers_of(x)) for x in members]
    # ExactAdamW goes last, since it applies its pending steps to the weights as it accepts a state.
    order = sorted(range(len(members)), key=lambda i: isinstance(members[i], ExactAdamW))
    try:
        for position in order:
            member = members[position]
            needed = [group.keys() & member.defaults.keys() for group in member.param_groups]
            if not isinstance(member, Optimizer) and trackers.AVERAGE in shares[position]:
                trackers.install(member)  # Its hooks then read the average.
            member.load_state_dict(shares[position])
            # torch's optimizers accept the state of any other kind, and fail at the next step.
            for names, group in zip(needed, member.param_groups, strict=True):
                if not isinstance(member, Optimizer) and (missing := sorted(names - group.keys())):
                    raise _refusal(f"a group for {describe(members, position)} lacks {missing}")
    except BaseException as error:
        for member, (state, groups, tracked) in zip(members, before, strict=True):
            member.state, member.param_groups = state, groups
            setattr(member, trackers.ATTRIBUTE, tracked)
        error.add_note(f"CombinedOptimizer was loading {describe(members, position)}.")
        raise


def _refusal(fault: str) -> ValueError:
    """Returns the error for a state_dict that cannot be loaded because of `fault`."""
    return ValueError(
        f"CombinedOptimizer cannot load this state_dict: {fault}. Load the state of the same kinds "
        "of optimizers in the same order, or load one member's state into optimizers[i]."
    )

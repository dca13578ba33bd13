"""Finds which member of a `CombinedOptimizer` has a parameter, and joins the members' state."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch

from .base import State

Members = Sequence[torch.optim.Optimizer]


class JoinedState(MutableMapping[Any, State]):
    """Presents the members' `state` as one mapping.

    As in torch, indexing creates an empty state for a parameter that has none. The methods that
    `MutableMapping` derives from indexing would create one too, so they are overridden.
    """

    def __init__(self, members: Members) -> None:
        self._members = members

    def home(self, key: Any) -> MutableMapping[Any, State]:
        """Returns the `state` of the member that has `key` in its state or among its parameters."""
        for member in self._members:
            if key in member.state:
                return member.state
        if (position := owners_of(self._members).get(id(key))) is None:
            raise KeyError(f"This {type(key).__name__} is not one of the optimizer's parameters.")
        return self._members[position].state

    def __getitem__(self, key: Any) -> State:
        return self.home(key)[key]

    def __setitem__(self, key: Any, value: State) -> None:
        self.home(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.home(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._members)

    def __iter__(self) -> Iterator[Any]:
        return (key for member in self._members for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        return (self.home(key) if key in self else {}).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.home(key).setdefault(key, default)


def describe(members: Members, position: int) -> str:
    """Names the member at `position` for a message, as in "optimizers[1] (Adam)"."""
    return f"optimizers[{position}] ({type(members[position]).__name__})"


def owners_of(members: Members) -> dict[int, int]:
    """Finds the member that has each parameter.

    Args:
        members: The optimizers.

    Returns:
        A dict from the `id` of each parameter to its member's position.

    Raises:
        ValueError: If two members have the same parameter.
    """
    owners: dict[int, int] = {}
    for position, member in enumerate(members):
        for group in member.param_groups:
            for param in group["params"]:
                if (first := owners.setdefault(id(param), position)) != position:
                    raise shared_parameter_error(members, first, position)
    return owners


def shared_parameter_error(members: Members, first: int, second: int) -> ValueError:
    """Returns the error for a parameter that the members at two positions would both step."""
    return ValueError(
        f"{describe(members, first)} and {describe(members, second)} would both step the same "
        "parameter. Give each parameter to one optimizer; model.parameters() includes the tables."
    )

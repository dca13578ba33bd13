"""Defines the hooks that tell `ExactAdamW` when a model is about to be read, saved or copied."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


@dataclasses.dataclass
class Attachment:
    """Holds the hooks that `ExactAdamW.attach` placed, until `remove()` or the end of a `with` block."""

    handles: list[RemovableHandle]
    catch_up: Callable[[], None]

    def remove(self) -> None:
        """Removes the hooks, after bringing every row up to date, since no lookup will do so later."""
        if self.handles:
            self.catch_up()
        while self.handles:
            self.handles.pop().remove()

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


@dataclasses.dataclass
class Hook:
    """Calls a method of the optimizer, and becomes a hook that does nothing when it is copied.

    torch copies and pickles a module's hooks with the module. A plain bound method would take the
    whole optimizer along, with its state and its parameters.

    Attributes:
        method: Receives the hook's arguments. It is None in a copy.
        before_copy: Runs when the hook is copied or pickled, which is the only sign that its module
            is being copied. It receives the memo of `deepcopy`, or an empty dict.
    """

    method: Callable[..., None] | None
    before_copy: Callable[[dict[int, Any]], None] | None = None

    def __call__(self, *args: Any) -> None:
        if self.method:
            self.method(*args)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Hook":
        if self.before_copy:
            self.before_copy(copies)
        return Hook(None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.before_copy:
            self.before_copy({})
        return Hook, (None,)

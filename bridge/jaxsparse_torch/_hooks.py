"""The hooks by which ExactAdamW learns that a model is about to be read, saved or copied."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


@dataclasses.dataclass
class Attachment:
    """The hooks that `ExactAdamW.attach` placed. `remove()`, or leaving a `with` block, ends them."""

    handles: list[RemovableHandle]
    catch_up: Callable[[], None]

    def remove(self) -> None:
        """Brings every row up to date first, since nothing will do so afterwards."""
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
    """A hook that does nothing in a copy of its module, which must not drag the optimizer along."""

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

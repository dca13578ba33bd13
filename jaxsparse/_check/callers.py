"""Who asked for an equation: the user's code, jax.grad, or a part of this package."""

import dataclasses
import itertools
import os
import sysconfig
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (
    _PACKAGE,
    os.path.dirname(jax.__file__) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


@dataclasses.dataclass(frozen=True)
class Callers:
    """The call stack of an equation, and of those that enclose it, from the inside out."""

    frames: tuple[tuple[str, int], ...] = ()
    differentiated: bool = False

    def of(self, eqn: JaxprEqn) -> "Callers":
        """Those of an equation that these enclose."""
        traceback = eqn.source_info.traceback
        frames: Iterable[Any] = traceback.frames if traceback else []
        if self.frames:  # JAX reuses inner programs, whose outer frames are their first caller's.
            frames = itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, frames)
        own = tuple((frame.file_name, frame.line_num) for frame in frames)
        differentiated = self.differentiated or "jvp(" in str(eqn.source_info.name_stack)
        return Callers(own + self.frames, differentiated)

    def include(self, *path: str) -> bool:
        """Whether any of them is in this file or folder of the package."""
        prefix = os.path.join(_PACKAGE, *path)
        return any(file.startswith(prefix) for file, _ in self.frames)

    @property
    def line(self) -> str | None:
        """The innermost that is not in a library."""
        own = (f"{file}:{line}" for file, line in self.frames if not file.startswith(_LIBRARIES))
        return next(own, None)

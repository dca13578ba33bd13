"""Reads an equation's traceback, to tell the user's code from jax.grad and from this package.

The same primitive means different things in different places. A gather in the model is a lookup that
makes its operand a table, while a gather in an optimizer only reads state. The package's parts are
located through their imported objects, so renaming a file or folder cannot silently change a report.
"""

import dataclasses
import inspect
import itertools
import os
import sysconfig
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .. import _autodiff, _backend, _optim, _rows, _tables


def _folder_of(package: ModuleType) -> str:
    return os.path.dirname(inspect.getfile(package)) + os.sep


_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    _folder_of(jax),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
_BACKEND = _folder_of(_backend)
_OPTIMIZERS = _folder_of(_optim), _folder_of(_tables)
_SPARSE_ROWS = _folder_of(_rows)
# One file and not its folder, which also holds `embedding_bag`: jax.grad may differentiate that.
_SPARSE_GRAD = inspect.getfile(_autodiff.value_and_grad)


@dataclasses.dataclass(frozen=True)
class Callers:
    """Holds the call stack of an equation and of the equations that enclose it.

    Attributes:
        frames: The file and line of each frame, innermost first.
        differentiated: Whether the equation is part of a function that is being differentiated.
        backward: Whether the equation is part of that function's backward pass.
    """

    frames: tuple[tuple[str, int], ...] = ()
    differentiated: bool = False
    backward: bool = False

    def of(self, eqn: JaxprEqn) -> "Callers":
        """Returns the callers of `eqn`, which lies inside the equation that `self` describes."""
        traceback = eqn.source_info.traceback
        frames: Iterable[Any] = traceback.frames if traceback else []
        # JAX caches inner jaxprs, so the frames outside the one that traced an inner jaxpr belong to
        # whoever called it first. The enclosing equation has the right ones.
        if self.frames:
            frames = itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, frames)
        inner = tuple((frame.file_name, frame.line_num) for frame in frames)
        names = str(eqn.source_info.name_stack)
        differentiated = self.differentiated or "jvp(" in names
        return Callers(inner + self.frames, differentiated, self.backward or "transpose(" in names)

    @property
    def in_backend(self) -> bool:
        """Returns whether a back-end operation made the equation.

        The back end also traces whole optimizers, to fuse a conditional step. So the innermost frame
        of either kind decides.
        """
        files = (file for file, _ in self.frames if file.startswith((_BACKEND, *_OPTIMIZERS)))
        return next(files, "").startswith(_BACKEND)

    @property
    def in_optimizer(self) -> bool:
        """Returns whether an optimizer, or table upkeep such as `reset_rows`, made the equation."""
        return self._has_frame_in(_OPTIMIZERS)

    @property
    def in_sparse_rows(self) -> bool:
        """Returns whether arithmetic on `SparseRows` made the equation."""
        return self._has_frame_in(_SPARSE_ROWS)

    @property
    def in_sparse_grad(self) -> bool:
        """Returns whether the equation was traced under `jaxsparse.grad` or `value_and_grad`."""
        return self._has_frame_in(_SPARSE_GRAD)

    @property
    def line(self) -> str | None:
        """Returns `file:line` of the innermost frame outside libraries, if there is one."""
        lines = (f"{file}:{line}" for file, line in self.frames if not _is_library(file))
        return next(lines, None)

    def _has_frame_in(self, paths: str | tuple[str, ...]) -> bool:
        return any(file.startswith(paths) for file, _ in self.frames)


def _is_library(file: str) -> bool:
    # Packages may also come from a user's folder or from another environment.
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return installed or file.startswith(_LIBRARIES)

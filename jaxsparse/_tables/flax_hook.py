"""Registers a class with `flax.serialization`, without importing flax.

flax saves only the classes that are registered with it, and does not consult JAX's registry of
pytrees. It is optional and slow to load, and a program may import it before or after jaxsparse. In
the second case, an import hook registers the class once `flax.serialization` has been loaded.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")
_MODULE = "flax.serialization"


def register_with_flax(
    cls: type[T], save: Callable[[T], dict[str, Any]], restore: Callable[[T, dict[str, Any]], T]
) -> None:
    """Teaches `flax.serialization` a class, at once or whenever the program imports flax.

    Args:
        cls: The class.
        save: Returns an instance's arrays by name.
        restore: Returns an instance like its first argument, with the arrays of its second.
    """

    def register(module: ModuleType) -> None:
        module.register_serialization_state(cls, save, restore, override=True)

    if module := sys.modules.get(_MODULE):
        register(module)
    else:
        sys.meta_path.insert(0, _AfterImport(register))


class _AfterImport:
    """Finds `flax.serialization` through the other finders, and calls a function once it has run."""

    def __init__(self, callback: Callable[[ModuleType], None]) -> None:
        self._callback, self._is_searching = callback, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _MODULE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODULE:  # An archive has one loader for all its modules.
                    self._callback(module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec

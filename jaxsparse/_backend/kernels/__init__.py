"""Finds, loads and registers the C++ kernels."""

import ctypes
import functools
import os
import pathlib
import sys
import warnings
from typing import Literal

import jax

from ..rule import RULES_WITH_KERNELS, Rule
from .abi import HANDLERS, VERSION, mismatches
from .threads import cpu_quota

_CHOICE = "JAXSPARSE_CPU_BACKEND"
_REBUILD = "Install GCC or Clang, then reinstall jaxsparse with pip's --no-cache-dir"


def cpu_backend() -> Literal["native", "xla"]:
    """Says what runs sparse steps on the CPU: the C++ kernels (`"native"`) or XLA (`"xla"`).

    The environment variable `JAXSPARSE_CPU_BACKEND` forces one, for programs traced from then on.
    If the kernels are missing, forcing `native` raises, and otherwise this warns once.

    >>> jaxsparse.cpu_backend() in ("native", "xla")
    True
    """
    return "native" if cpu_choice() == "native" else "xla"


def cpu_choice() -> str:
    """Returns what `cpu_backend` does, or "xla_gpu" if tests run the GPU's form on the CPU."""
    choice = os.environ.get(_CHOICE, "")
    if choice not in ("", "native", "xla", "xla_gpu"):
        raise ValueError(f"{_CHOICE} is {choice!r}. Set it to 'native' or 'xla', or unset it.")
    if choice.startswith("xla"):
        return choice
    problem = _register()
    if problem is None:
        _check_rules(len(RULES_WITH_KERNELS))
        return "native"
    if choice == "native":
        raise RuntimeError(f"{_CHOICE} is 'native', but {problem}. {_REBUILD}, or unset it.")
    _warn_once(problem)
    return "xla"


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the kernels' shared library, or raises OSError if it is missing or out of date."""
    # An editable install keeps the built file in a second folder of this package.
    folders = list(map(pathlib.Path, __path__))
    if (pathlib.Path(__file__).parents[3] / "CMakeLists.txt").exists():
        # Python was started in a clone, whose source hides the installed package and its kernels.
        folders += [pathlib.Path(root, *__name__.split(".")) for root in sys.path]
    candidates = (folder / "libjaxsparse.so" for folder in folders)
    path = next((path for path in candidates if path.exists()), None)
    if path is None:
        raise OSError("they were not built when jaxsparse was installed")
    loaded = ctypes.CDLL(str(path))
    if loaded.jaxsparse_protocol() != VERSION:
        raise OSError(f"{path} was built from another version of jaxsparse")
    if quota := cpu_quota():
        loaded.jaxsparse_limit_threads(ctypes.c_int64(quota))
    return loaded


@functools.cache
def kernel_number(rule: Rule) -> int:
    """Returns the position of a rule's kernel in the library, by which a call selects it."""
    return list(_signatures()).index(str(rule.kernel))


@functools.cache
def _signatures() -> dict[str, str]:
    """Returns the signature of each of the library's kernels by name, in the library's order."""
    found: dict[str, str] = {}
    name, text = ctypes.c_char_p(), ctypes.c_char_p()
    describe = library().jaxsparse_kernel
    describe.restype = ctypes.c_bool
    while describe(ctypes.c_int64(len(found)), ctypes.byref(name), ctypes.byref(text)):
        found[ctypes.string_at(name).decode()] = ctypes.string_at(text).decode()
    return found


@functools.cache
def _check_rules(count: int) -> None:
    """Checks the first `count` rules against their kernels.

    The count is the cache's key, so that a rule which is declared later is checked too.
    """
    if found := mismatches(RULES_WITH_KERNELS[:count], _signatures()):
        raise RuntimeError(
            f"The CPU kernels do not match their rules: {'; '.join(found)}. If the C++ has changed "
            "since jaxsparse was installed, reinstall it."
        )


@functools.cache
def _register() -> str | None:
    """Registers the FFI handlers with XLA. Returns None, or the reason why that failed."""
    try:
        # If XLA refuses a handler while the CPU back end is starting, all of JAX fails to start.
        jax.local_devices(backend="cpu")
        for name in HANDLERS:
            capsule = jax.ffi.pycapsule(getattr(library(), name))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return f"the CPU kernels are unavailable: {error}"
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    if jax.default_backend() == "cpu":
        warnings.warn(
            f"jaxsparse is using its slower XLA form, because {problem}. {_REBUILD}, "
            f"or set {_CHOICE}=xla to accept that.",
            stacklevel=3,
        )

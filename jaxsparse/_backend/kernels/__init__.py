"""Finds, loads and registers the C++ kernels."""

import ctypes
import functools
import os
import pathlib
import shlex
import sys
import warnings
from typing import Literal

import jax

from ..rule import RULES_WITH_KERNELS, Rule
from .abi import HANDLERS, VERSION, mismatches
from .threads import cpu_quota

_CHOICE = "JAXSPARSE_CPU_BACKEND"
_REINSTALL = "jaxsparse with pip's --force-reinstall --no-deps --no-cache-dir"
# pyproject.toml gives the build jaxlib's headers on Pythons up to this one.
_NEWEST_PINNED_PYTHON = (3, 15)


def cpu_backend() -> Literal["native", "xla"]:
    """Says what runs sparse steps on the CPU: the C++ kernels (`"native"`) or XLA (`"xla"`).

    The environment variable `JAXSPARSE_CPU_BACKEND` forces one, for programs traced from then on.
    If the kernels are missing, forcing `native` raises, and otherwise this warns once.

    >>> jaxsparse.cpu_backend() in ("native", "xla")
    True
    """
    return "native" if cpu_choice() == "native" else "xla"


def runs_on_kernels() -> bool:
    """Guesses while tracing whether the program will use the kernels, which only its lowering decides.

    Use this only to choose between forms that are right on every platform.
    """
    return jax.default_backend() == "cpu" and cpu_choice() == "native"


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
        raise RuntimeError(f"{_CHOICE} is 'native', but {problem}, or unset it.")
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
        raise FileNotFoundError("they were not built when jaxsparse was installed")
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
    """Registers the FFI handlers with XLA. Returns None, or why that failed and how to fix it."""
    try:
        # If XLA refuses a handler while the CPU back end is starting, all of JAX fails to start.
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        return _unavailable(f"JAX has no CPU back end ({error})", "Add cpu to JAX_PLATFORMS")
    try:
        for name in HANDLERS:
            capsule = jax.ffi.pycapsule(getattr(library(), name))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    except FileNotFoundError as error:
        if sys.version_info[:2] <= _NEWEST_PINNED_PYTHON:
            return _unavailable(str(error), f"Install GCC or Clang, then reinstall {_REINSTALL}")
        python = ".".join(map(str, sys.version_info[:2]))
        cause = f"{error}, since its build pins no jaxlib headers for Python {python}"
        return _unavailable(cause, _build_for_this_jaxlib())
    except (OSError, AttributeError) as error:
        return _unavailable(str(error), f"Reinstall {_REINSTALL}")
    except RuntimeError as error:
        cause = f"JAX {jax.__version__} refuses the FFI version that they were built for ({error})"
        return _unavailable(cause, _build_for_this_jaxlib())
    return None


def _unavailable(cause: str, fix: str) -> str:
    return f"the CPU kernels are unavailable: {cause}. {fix}"


def _build_for_this_jaxlib() -> str:
    """Returns the advice to build against the installed jaxlib's own headers, which it never refuses."""
    setting = shlex.quote(f"cmake.define.XLA_INCLUDE_DIR={jax.ffi.include_dir()}")
    return f"To build them against this jaxlib's headers, reinstall {_REINSTALL} -C {setting}"


@functools.cache
def _warn_once(problem: str) -> None:
    if jax.default_backend() == "cpu":
        warnings.warn(
            f"jaxsparse is using its slower XLA form, because {problem}, "
            f"or set {_CHOICE}=xla to accept that.",
            stacklevel=3,
        )

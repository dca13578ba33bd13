"""Finding, loading and registering the C++ kernels."""

import ctypes
import functools
import os
import pathlib
import warnings
from typing import Literal

import jax

from ._protocol import HANDLER, VERSION

_CHOICE = "JAXSPARSE_CPU_BACKEND"
_REBUILD = "Install GCC or Clang, then reinstall jaxsparse with pip's --no-cache-dir"


def cpu_backend() -> Literal["native", "xla"]:
    """Says what runs sparse steps on the CPU: the C++ kernels (`"native"`) or XLA (`"xla"`).

    The environment variable `JAXSPARSE_CPU_BACKEND` forces one, for programs traced from then on.
    If the kernels are missing, forcing `native` raises, and otherwise this warns once.

    >>> jaxsparse.cpu_backend() in ("native", "xla")
    True
    """
    choice = os.environ.get(_CHOICE, "")
    if choice not in ("", "native", "xla"):
        raise ValueError(f"{_CHOICE} is {choice!r}. Set it to 'native' or 'xla', or unset it.")
    if choice == "xla":
        return "xla"
    problem = _register()
    if problem is None:
        return "native"
    if choice == "native":
        raise RuntimeError(f"{_CHOICE} is 'native', but {problem}. {_REBUILD}, or unset it.")
    _warn_once(problem)
    return "xla"


@functools.cache
def library() -> ctypes.CDLL:
    # An editable install keeps the built file in a second folder of this package.
    candidates = (pathlib.Path(folder, "libjaxsparse.so") for folder in __path__)
    path = next((path for path in candidates if path.exists()), None)
    if path is None:
        raise OSError("they were not built when jaxsparse was installed")
    loaded = ctypes.CDLL(str(path))
    if loaded.jaxsparse_protocol() != VERSION:
        raise OSError(f"{path} was built from another version of jaxsparse")
    return loaded


@functools.cache
def _register() -> str | None:
    """Registers the handler, or says why it cannot."""
    try:
        # A handler that is refused before the back end has started would take JAX down with it.
        jax.local_devices(backend="cpu")
        capsule = jax.ffi.pycapsule(getattr(library(), HANDLER))
        jax.ffi.register_ffi_target(HANDLER, capsule, platform="cpu")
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

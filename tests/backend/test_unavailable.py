"""Checks that the message about unavailable kernels names the cause, and a fix that fits it."""

import ctypes
import functools
import re
import tomllib
import types

import jax
import pytest

import jaxsparse
from jaxsparse._backend import kernels
from tests.helpers import ROOT


@pytest.fixture
def message(monkeypatch):
    """Returns a function that registers the kernels afresh, and returns the resulting error."""
    monkeypatch.setattr(kernels, "_register", kernels._register.__wrapped__)
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "native")

    def register():
        with pytest.raises(RuntimeError, match="the CPU kernels are unavailable") as caught:
            jaxsparse.cpu_backend()
        return str(caught.value)

    return register


def names_the_installed_headers(text):
    return f"cmake.define.XLA_INCLUDE_DIR={jax.ffi.include_dir()}" in text and "GCC" not in text


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def handler_from_the_future(frame):
    """Answers XLA's query for a handler's metadata with FFI version 0.999. See XLA's c_api.h."""
    extension = ctypes.cast(frame[1], ctypes.POINTER(ctypes.c_void_p))
    metadata = ctypes.cast(extension[3], ctypes.POINTER(ctypes.c_int))
    metadata[6], metadata[7] = 0, 999


def test_a_refused_ffi_version_is_named(message, monkeypatch):
    library = types.SimpleNamespace(from_the_future=handler_from_the_future)
    monkeypatch.setattr(kernels, "library", lambda: library)
    monkeypatch.setattr(kernels, "HANDLERS", ["from_the_future"])
    text = message()
    assert "refuses the FFI version" in text and "0.999" in text
    assert names_the_installed_headers(text)


def test_a_python_without_pinned_headers_is_named(message, monkeypatch):
    requires = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    newest = max(map(int, re.findall(r"python_version == '3\.(\d+)'", " ".join(requires))))
    monkeypatch.setattr(kernels, "library", kernels.library.__wrapped__)
    monkeypatch.setattr(kernels, "__path__", [])
    python = functools.partial(types.SimpleNamespace, path=[])
    monkeypatch.setattr(kernels, "sys", python(version_info=(3, newest, 0)))
    assert "Install GCC or Clang" in message()
    monkeypatch.setattr(kernels, "sys", python(version_info=(3, newest + 1, 0)))
    text = message()
    assert f"no jaxlib headers for Python 3.{newest + 1}." in text
    assert names_the_installed_headers(text)


def test_a_jax_without_its_cpu_back_end_is_named(message, monkeypatch):
    devices = jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices(backend="absent"))
    assert "Add cpu to JAX_PLATFORMS" in message()

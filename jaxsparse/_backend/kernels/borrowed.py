"""Stepping another framework's tensors in their own memory.

The kernel reads DLPack's descriptions of the tensors itself. Importing them as JAX arrays would cost
0.1 ms each, compile again for every `nnz`, narrow 64-bit types, and copy whatever is unaligned. It is
called directly, since going through jit would cost more than a small step does.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..rule import Step
from . import cpu_backend, library
from ._protocol import RULE_IDS, SCALARS, Flag, flags_of, scalars_of

_INDEX_OUTSIDE, _NO_MEMORY = 1, 2
_LOAN = struct.Struct(f"2i2I7P{SCALARS}d")
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Loan(NamedTuple):
    """One parameter's step. The tensors are row-major, on the CPU, not empty, and of matching shapes.

    State has the type of the arithmetic, which is float64 for a float64 parameter and otherwise
    float32. The parameter and the values have that type or a half one.
    """

    step: Step
    indices: Any  # int64, [k, nnz]
    values: Any  # None if the rule reads no gradient
    param: Any
    state: Sequence[Any]
    seed: tuple[int, int] | None = None


def can_borrow(step: Step) -> bool:
    return step.rule.name in RULE_IDS and cpu_backend() == "native"


class Lender(NamedTuple):
    """What the other framework provides besides its tensors."""

    to_dlpack: Callable[[Any], Any]
    parallel_for: Any  # A ForeignLoop of borrowed.cc, or None to start new threads for each step.
    threads: Callable[[], int]


def step_borrowed(loans: Sequence[Loan], lender: Lender) -> None:
    """Takes every step. If an index lies outside its table, it takes none and raises IndexError."""
    capsules = []

    def lend(tensor: Any) -> int:
        if tensor is None:
            return 0
        capsules.append(lender.to_dlpack(tensor))
        return _address(capsules[-1], b"dltensor")

    def pack(loan: Loan) -> bytes:
        step, seed = loan.step, loan.seed
        flags = flags_of(step) | Flag.ADD_TO_PARAM | (seed is not None) * Flag.STOCHASTIC
        tensors = (loan.indices, loan.values, loan.param, step.hyper.get("history"), *loan.state)
        addresses, scalars = [*map(lend, tensors), 0, 0, 0], scalars_of(step) + [0.0] * SCALARS
        return _LOAN.pack(
            RULE_IDS[step.rule.name], flags, *(seed or (0, 0)), *addresses[:7], *scalars[:SCALARS]
        )

    status = _kernel()(
        b"".join(map(pack, loans)), len(loans), lender.parallel_for, lender.threads()
    )
    if status == _INDEX_OUTSIDE:
        raise IndexError("An index lies outside its table.")
    if status == _NO_MEMORY:
        raise MemoryError("There is no memory to sort the gradients' ids in. Use a smaller batch.")


@functools.cache
def _kernel() -> Callable[..., int]:
    kernel = library().jaxsparse_step_borrowed
    kernel.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
    return kernel

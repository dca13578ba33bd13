"""Stepping another framework's tensors in their own memory.

The kernel reads DLPack's descriptions of the tensors itself. Importing them as JAX arrays would cost
0.1 ms each, compile again for every `nnz`, narrow 64-bit types, and copy whatever is unaligned.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..rule import Step
from . import cpu_backend
from ._protocol import RULE_IDS, SCALARS, Flag, flags_of, scalars_of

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


def step_borrowed(loans: Sequence[Loan], to_dlpack: Callable[[Any], Any]) -> None:
    """Takes every step. If an index lies outside its table, it takes none, and JAX raises."""
    capsules = []

    def lend(tensor: Any) -> int:
        if tensor is None:
            return 0
        capsules.append(to_dlpack(tensor))
        return _address(capsules[-1], b"dltensor")

    def pack(loan: Loan) -> bytes:
        step, seed = loan.step, loan.seed
        flags = flags_of(step) | Flag.ADD_TO_PARAM | (seed is not None) * Flag.STOCHASTIC
        tensors = (loan.indices, loan.values, loan.param, step.hyper.get("history"), *loan.state)
        addresses, scalars = [*map(lend, tensors), 0, 0, 0], scalars_of(step) + [0.0] * SCALARS
        return _LOAN.pack(
            RULE_IDS[step.rule.name], flags, *(seed or (0, 0)), *addresses[:7], *scalars[:SCALARS]
        )

    packed = np.ndarray((len(loans), _LOAN.size), np.uint8, b"".join(map(pack, loans)))
    _program()(packed).block_until_ready()


@functools.cache
def _program() -> Callable[[np.ndarray], jax.Array]:
    call = jax.ffi.ffi_call("jaxsparse_step_borrowed", jax.ShapeDtypeStruct((), np.int32))
    if jax.default_backend() == "cpu":  # Naming the device would slow each call.
        return jax.jit(lambda packed: call(packed))
    cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
    return jax.jit(lambda packed: call(packed), in_shardings=cpu, out_shardings=cpu)

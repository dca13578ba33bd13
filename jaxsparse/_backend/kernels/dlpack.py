"""Calling the kernels on another framework's tensors, in their own memory.

The kernels read DLPack's descriptions of the tensors themselves. Importing them as JAX arrays would
cost 0.1 ms each, compile again for every `nnz`, narrow 64-bit types, and copy whatever is unaligned.
They are called directly, since going through jit would cost more than a small step does.

csrc/dlpack.cc is the other side. It checks ids against their tables and nothing else, so every
tensor must be row-major, on the CPU, not empty, backed by live memory, and of the shape and type
that its function names. *Wide* is float64 for a float64 table, and otherwise float32.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..job import Job
from ..rule import Step
from . import cpu_backend, kernel_number, library
from .abi import MAX_SCALARS, MAX_STATES, flags_of, scalars_of

HostTensor: TypeAlias = Any

_INDEX_OUTSIDE, _NO_MEMORY = -1, -2
_PACKED_JOB = struct.Struct(f"2i2I{4 + MAX_STATES}P{MAX_SCALARS}d")
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def has_kernel(step: Step) -> bool:
    return step.rule.kernel is not None and cpu_backend() == "native"


class HostRuntime(NamedTuple):
    """The other framework's DLPack export and its threads, with which the kernels are called."""

    to_dlpack: Callable[[HostTensor], object]
    parallel_for: object  # A HostLoop of dlpack.cc, or None to start new threads for each call.
    threads: Callable[[], int]

    def step(self, jobs: Sequence[Job]) -> None:
        """Takes every step, in place. On IndexError, for an index outside its table, it takes none.

        The jobs' output is "add". Their ids are int64, `[k, nnz]` for k sparse dimensions, and not
        factored. State is wide, the parameter and the values are wide or half, and a seed is a pair
        of ints.
        """
        capsules: list[object] = []

        def pack(job: Job) -> bytes:
            step = job.step
            values = job.grad.values if step.rule.reads_grad else None
            state = (*job.state, *[None] * (MAX_STATES - len(job.state)))
            tensors = job.grad.ids, values, job.param, step.hyper.get("history"), *state
            scalars = scalars_of(step)
            return _PACKED_JOB.pack(
                kernel_number(step.rule),
                flags_of(job),
                *((0, 0) if job.seed is None else job.seed),
                *self._addresses(tensors, capsules),
                *scalars,
                *[0.0] * (MAX_SCALARS - len(scalars)),
            )

        self._run(_entry_point("step", 1, 1), b"".join(map(pack, jobs)), len(jobs))

    def narrow(self, ids: HostTensor, out: HostTensor, table_rows: int, padding: int) -> None:
        """Copies int32 or int64 ids to int32, with -1 for `padding`. Others outside raise IndexError."""
        self._call("narrow", (ids, out), table_rows, padding)

    def sum_bags(
        self,
        table: HostTensor,
        ids: HostTensor,
        offsets: HostTensor | None,
        weights: HostTensor | None,
        sums: HostTensor,
    ) -> None:
        """Writes the result of `Bags`. Ids and offsets are int32, and weights and sums are wide."""
        self._call("sum_bags", (table, ids, offsets, weights, sums))

    def dot_rows(
        self,
        table: HostTensor,
        ids: HostTensor,
        other: HostTensor,
        source: HostTensor,
        dots: HostTensor,
    ) -> None:
        """Writes the result of `RowDots`. Ids and sources are int32, and the rest but `table` wide."""
        self._call("dot_rows", (table, ids, other, source, dots))

    def table_gradient(
        self,
        grad: HostTensor,
        bags: tuple[HostTensor, HostTensor | None, HostTensor | None],
        rows: HostTensor,
        sums: HostTensor,
        table_rows: int,
    ) -> int:
        """Writes the distinct ids to `rows`, in int64, and their gradients to `sums`, which are wide.

        `bags` are the ids, offsets and weights of `sum_bags`, with offsets that start at 0. `grad` has
        a row for each bag, and if it is a matrix its rows may lie any distance apart. Returns the
        number of distinct ids. If there is no room for that many, nothing is written.
        """
        return self._call("table_gradient", (grad, *bags, rows, sums), table_rows)

    def _addresses(self, tensors: Sequence[HostTensor | None], capsules: list[object]) -> list[int]:
        """Each address is valid for as long as `capsules` lives."""
        addresses = []
        for tensor in tensors:
            if tensor is not None:
                capsules.append(self.to_dlpack(tensor))
            addresses.append(0 if tensor is None else _address(capsules[-1], b"dltensor"))
        return addresses

    def _call(self, name: str, tensors: Sequence[HostTensor | None], *numbers: int) -> int:
        capsules: list[object] = []
        function = _entry_point(name, len(tensors), len(numbers))
        return self._run(function, *self._addresses(tensors, capsules), *numbers)

    def _run(self, function: Callable[..., int], *arguments: object) -> int:
        status = function(*arguments, self.parallel_for, self.threads())
        if status == _INDEX_OUTSIDE:
            raise IndexError("An index lies outside its table.")
        if status == _NO_MEMORY:
            raise MemoryError("There is no memory to sort the ids in. Use a smaller batch.")
        return status


@functools.cache
def _entry_point(name: str, pointers: int, numbers: int) -> Callable[..., int]:
    function = getattr(library(), f"jaxsparse_dlpack_{name}")
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [*[pointer] * pointers, *[number] * numbers, pointer, number]
    function.restype = number
    return function

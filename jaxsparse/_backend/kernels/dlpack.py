"""Calls the kernels on another framework's tensors, in the tensors' own memory.

The kernels read DLPack's descriptions of the tensors. Importing each tensor as a JAX array would
cost 0.1 ms, compile again for every `nnz`, narrow 64-bit types, and copy whatever is unaligned. The
kernels are called directly, since going through jit would cost more than a small step does.

csrc/bindings/dlpack.h is the other side. It checks ids and offsets and nothing else. So every tensor
must be row-major, on the CPU, not empty, backed by live memory, and of the shape and dtype that its
function names. The *compute dtype* is float64 for a float64 table, and otherwise float32.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..hash_table import Find, Insert
from ..rule import Step
from . import cpu_backend, library, packing
from .abi import MAX_STATES

HostTensor: TypeAlias = Any
Seed: TypeAlias = tuple[int, int] | None

_INDEX_OUTSIDE, _NO_MEMORY, _BAD_OFFSETS = -1, -2, -3
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def has_kernel(step: Step) -> bool:
    """Says whether a step's rule has a kernel, and the kernels are loaded and selected."""
    return step.rule.kernel is not None and cpu_backend() == "native"


class ListedJob(Protocol):
    """Describes the step of a table whose gradient lists indices and values.

    `grad` is a pair: int64 indices, `[k, nnz]` for k sparse dimensions, and their values. The state
    is in the compute dtype. The parameter and the values are in that dtype or in half precision.
    """

    @property
    def grad(self) -> tuple[HostTensor, HostTensor]: ...
    @property
    def step(self) -> Step: ...
    @property
    def param(self) -> HostTensor: ...
    @property
    def state(self) -> Sequence[HostTensor]: ...
    @property
    def seed(self) -> Seed: ...


# A table's gradient in factored form, with one share for each feature that read the table. A share is
# the `packed` of a `Lookup` whose rows are the gradient of the lookup's output, followed by the
# feature's placement. The caller keeps those lookups alive.
Shares: TypeAlias = bytes

# The step of a matrix whose gradient is factored: the rule and its hyperparameters, the seed for
# stochastic rounding, the result of `HostRuntime.tables`, and the gradient in the compute dtype. A
# NamedTuple would take three times as long to build, for every table and step.
FusedJob: TypeAlias = tuple[Step, Seed, bytes, Shares]


class Lookup(NamedTuple):
    """Describes a batch of bags and a matrix to the kernels. `capsules` keeps their memory alive."""

    packed: bytes
    capsules: list[object]


class HostRuntime(NamedTuple):
    """Calls the kernels with the other framework's DLPack export and on its threads.

    Attributes:
        to_dlpack: Exports a tensor as a DLPack capsule.
        parallel_for: A HostLoop of dlpack.h, or None to start new threads for each call.
        threads: Returns the number of threads to use.
    """

    to_dlpack: Callable[[HostTensor], object]
    parallel_for: object
    threads: Callable[[], int]

    def matrix(self, tensor: HostTensor) -> bytes:
        """Describes a tensor by its rows, for as long as its memory, shape and dtype stay the same."""
        out, capsule = ctypes.create_string_buffer(packing.MATRIX_BYTES), self.to_dlpack(tensor)
        self._run(_entry_point("matrix", 2, 0), _address(capsule, b"dltensor"), out)
        return out.raw

    def tables(self, param: HostTensor, state: Sequence[HostTensor]) -> bytes:
        """Describes a parameter and its state arrays for a `FusedJob`, as `matrix` does."""
        absent = packing.ABSENT_MATRIX * (MAX_STATES - len(state))
        return b"".join(map(self.matrix, (param, *state))) + absent

    def lookup(
        self,
        ids: HostTensor,
        offsets: HostTensor | None,
        weights: HostTensor | None,
        bag_count: int,
        rows: HostTensor,
    ) -> Lookup:
        """Describes a batch, which lists its bags input by input.

        Args:
            ids: Flat int32 ids, with -1 for padding.
            offsets: The `bag_count + 1` bounds of the bags in int32, or None if all have one size.
            weights: A factor for each id in the compute dtype, or None.
            bag_count: The number of bags of all inputs together.
            rows: A row for each bag of one input, in which each feature has a range of columns. If
                this is a matrix, its rows may lie any distance apart.
        """
        capsules: list[object] = []
        addresses = self._addresses((ids, offsets, weights, rows), capsules)
        return Lookup(packing.LOOKUP.pack(*addresses, bag_count), capsules)

    def step(self, listed: Sequence[ListedJob], fused: Sequence[FusedJob] = ()) -> None:
        """Adds each job's update to its parameter, in place.

        Raises:
            IndexError: If an index lies outside its table. Nothing is written.
        """
        capsules: list[object] = []
        packed_steps: dict[tuple[int, Seed], bytes] = {}  # Most tables share one Step.

        def pack_step(step: Step, seed: Seed) -> bytes:
            if (packed := packed_steps.get((id(step), seed))) is None:
                (history,) = self._addresses([step.hyper.get("history")], capsules)
                packed = packed_steps[id(step), seed] = packing.pack_step(step, seed, history)
            return packed

        listed_parts: list[bytes] = []
        for job in listed:
            ids, values = job.grad
            absent = [None] * (MAX_STATES - len(job.state))
            values = values if job.step.rule.reads_grad else None
            addresses = self._addresses((ids, values, job.param, *job.state, *absent), capsules)
            listed_parts += pack_step(job.step, job.seed), packing.TENSORS.pack(*addresses)
        fused_parts: list[bytes] = []
        share_parts = []
        for step, seed, tables, shares in fused:
            if not shares:  # Another thread has just dropped the gradient.
                continue
            count = packing.COUNT.pack(len(shares) // packing.SHARE_BYTES)
            fused_parts += pack_step(step, seed), tables, count
            share_parts.append(shares)
        packed = map(b"".join, (listed_parts, fused_parts, share_parts))
        self._run(_entry_point("step", 3, 2), *packed, len(listed), len(share_parts))

    def narrow(self, ids: HostTensor, out: HostTensor, table_rows: int, padding: int) -> None:
        """Copies int32 or int64 ids to int32, with -1 in place of `padding`.

        Raises:
            IndexError: If an id lies outside the table.
        """
        capsules: list[object] = []
        addresses = self._addresses((ids, out), capsules)
        self._run(_entry_point("narrow", 2, 2), *addresses, table_rows, padding)

    def pool(
        self,
        features: bytes,
        count: int,
        ids: HostTensor,
        offsets: HostTensor | None,
        out: Lookup,
    ) -> None:
        """Pools the bags of several features, and keeps a checked copy of the batch.

        Args:
            features: The results of `pack_feature`, joined. Each must read a different input.
            count: The number of features.
            ids: The caller's ids, in int32 or int64.
            offsets: The caller's offsets likewise, with or without the end of the last bag, or None.
            out: Its ids and offsets receive the copy, and its rows receive the pooled bags, in the
                compute dtype. The ids of an input that no feature reads are not copied.

        Raises:
            IndexError: If an id lies outside its table.
            ValueError: If the offsets do not rise from 0 to at most the number of ids.
        """
        capsules: list[object] = []
        addresses = self._addresses((ids, offsets), capsules)
        self._run(_entry_point("pool", 4, 1), features, out.packed, *addresses, count)

    def dots(self, features: bytes, count: int, lookup: Lookup, dots: HostTensor) -> None:
        """Writes to `dots`, for each id of the features, its row's dot product with its bag's row.

        The arguments are those of `pool`. `dots` and the rows of `lookup` are in the compute dtype.
        """
        capsules: list[object] = []
        (address,) = self._addresses([dots], capsules)
        self._run(_entry_point("dots", 3, 1), features, lookup.packed, address, count)

    def table_gradients(
        self, tables: Sequence[tuple[Shares, int, HostTensor, HostTensor]]
    ) -> list[int]:
        """Sums the factored gradients of several tables by row.

        Args:
            tables: For each table, its gradient, its number of rows, and two outputs with room for
                equally many rows: int64 ids, and their sums in the compute dtype.

        Returns:
            Each table's number of distinct ids, which are written in rising order. If any table has
            no room for that many, nothing is written.
        """
        capsules: list[object] = []
        packed = []
        for own_shares, rows, *outputs in tables:
            count = len(own_shares) // packing.SHARE_BYTES
            packed.append(packing.GRADIENT.pack(*self._addresses(outputs, capsules), rows, count))
        shares = b"".join([table[0] for table in tables])
        counts = (ctypes.c_int64 * len(tables))()
        self._run(
            _entry_point("table_gradients", 3, 1), b"".join(packed), shares, counts, len(tables)
        )
        return counts[:]

    def find(self, task: Find, slots: HostTensor) -> None:
        """Writes to the int32 tensor `slots` each key's hash slot, or -1. There may be no keys."""
        capsules: list[object] = []
        table = task.table
        addresses = self._addresses((table.keys, table.stamps, task.keys, slots), capsules)
        self._run(_entry_point("find", 4, 1), *addresses, table.capacity)

    def insert(self, task: Insert, slots: HostTensor, fresh: HostTensor) -> int:
        """Gives keys their hash slots, changing the task's table in place. There may be no keys.

        Args:
            task: The table and the keys.
            slots: Receives `Inserted.slots`, in int32.
            fresh: Receives `Inserted.fresh`, in int32.

        Returns:
            The number of keys that were evicted.
        """
        capsules: list[object] = []
        table = task.table
        tensors = table.keys, table.stamps, task.keys, task.wanted, slots, fresh
        addresses = self._addresses(tensors, capsules)
        return self._run(_entry_point("insert", 6, 2), *addresses, table.capacity, int(task.stamp))

    def _addresses(self, tensors: Sequence[HostTensor | None], capsules: list[object]) -> list[int]:
        """Returns the address of each tensor's DLTensor, which is valid while `capsules` lives."""
        addresses, to_dlpack = [], self.to_dlpack
        for tensor in tensors:
            if tensor is None:
                addresses.append(0)
            else:
                capsules.append(capsule := to_dlpack(tensor))
                addresses.append(_address(capsule, b"dltensor"))
        return addresses

    def _run(self, function: Callable[..., int], *arguments: object) -> int:
        status = function(*arguments, self.parallel_for, self.threads())
        if status == _INDEX_OUTSIDE:
            raise IndexError("An index lies outside its table.")
        if status == _BAD_OFFSETS:
            raise ValueError("The offsets do not rise from 0 to at most the number of ids.")
        if status == _NO_MEMORY:
            raise MemoryError("There is no memory to sort the ids in. Use a smaller batch.")
        return status


@functools.cache
def _entry_point(name: str, pointers: int, numbers: int) -> Callable[..., int]:
    """Returns an entry point that takes that many pointers and then that many integers."""
    function = getattr(library(), f"jaxsparse_dlpack_{name}")
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [*[pointer] * pointers, *[number] * numbers, pointer, number]
    function.restype = number
    return function

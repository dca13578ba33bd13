"""Calls the kernels on another framework's tensors, in the tensors' own memory.

The kernels read DLPack's descriptions of the tensors. Importing each tensor as a JAX array would
cost 0.1 ms, compile again for every `nnz`, narrow 64-bit types, and copy whatever is unaligned. The
kernels are called directly, since going through jit would cost more than a small step does. Even a
DLPack export costs as much as a small table's step, so the layers' calls take addresses, in the structs
of packing.py. The caller keeps the memory at those addresses alive.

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
# a result of `pack_lookup` whose matrix is the gradient of the lookup's output, followed by the feature's
# placement.
Shares: TypeAlias = bytes


class MatrixSteps(NamedTuple):
    """Describes the steps of matrices that have the same rule and hyperparameters.

    Attributes:
        step: The rule and its hyperparameters.
        seeds: Each matrix's seed for stochastic rounding, or nothing to round to nearest.
        tables: The results of `pack_tables`, joined.
        gradients: The result of `pack_factored` or of `pack_listed`.
        shares: The `Shares` that were given to `pack_factored`, joined.
    """

    step: Step
    seeds: Sequence[Seed]
    tables: bytes
    gradients: bytes
    shares: bytes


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

    def step(self, listed: Sequence[ListedJob], matrices: Sequence[MatrixSteps] = ()) -> None:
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
        steps = tables = gradients = shares = b""
        if matrices:
            _, _, *columns = zip(*matrices, strict=True)
            tables, gradients, shares = map(b"".join, columns)
            steps = b"".join(
                [
                    b"".join([pack_step(step, seed) for seed in seeds])
                    if seeds
                    else pack_step(step, None) * (len(own) // packing.TABLES_BYTES)
                    for step, seeds, own, _, _ in matrices
                ]
            )
        packed = b"".join(listed_parts), steps, tables, gradients, shares
        count = len(tables) // packing.TABLES_BYTES
        self._run(_entry_point("step", 5, 2), *packed, len(listed), count)

    def narrow(self, ids: HostTensor, out: HostTensor, table_rows: int, padding: int) -> None:
        """Copies int32 or int64 ids to int32, with -1 in place of `padding`.

        Raises:
            IndexError: If an id lies outside the table.
        """
        capsules: list[object] = []
        addresses = self._addresses((ids, out), capsules)
        self._run(_entry_point("narrow", 2, 2), *addresses, table_rows, padding)

    def pool(self, features: bytes, count: int, lookup: bytes, ids: bytes, offsets: bytes) -> None:
        """Pools the bags of several features, and keeps a checked copy of the batch.

        Args:
            features: The results of `pack_feature`, joined. Each must read a different input.
            count: The number of features.
            lookup: The result of `pack_lookup`, which lists its bags input by input. Its ids and bounds
                receive the copy, except the ids of an input that no feature reads. Its matrix has a
                row for each bag of one input, and receives the pooled bags in the compute dtype.
            ids: The caller's ids, from `pack_integers`.
            offsets: The caller's offsets likewise, with or without the end of the last bag, or
                `NO_INTEGERS` if all bags have one size.

        Raises:
            IndexError: If an id lies outside its table.
            ValueError: If the offsets do not rise from 0 to at most the number of ids.
        """
        self._run(_entry_point("pool", 2, 1), features, lookup + ids + offsets, count)

    def gather(self, feature: bytes, lookup: bytes, ids: bytes) -> None:
        """Copies one feature's row for each id, padding included, to a matrix of the table's dtype.

        The arguments, the checked copy and the `IndexError` are those of `pool`.
        """
        self._run(_entry_point("gather", 2, 0), feature, lookup + ids + packing.NO_INTEGERS)

    def dots(self, features: bytes, count: int, lookup: bytes, ids: bytes, dots: int) -> None:
        """Computes, for each id of the features, its row's dot product with its bag's row of `lookup`.

        The arguments are those of `pool`, and the results go to the address `dots`, in the compute
        dtype. `ids` is `NO_INTEGERS` if `lookup` already holds checked ids, as it must for several
        features.
        """
        batch = lookup + ids + packing.NO_INTEGERS
        self._run(_entry_point("dots", 3, 1), features, batch, dots, count)

    def table_gradients(
        self, outputs: Sequence[bytes], shares: Sequence[Shares], compute_type: int
    ) -> list[int]:
        """Sums the factored gradients of several tables by row.

        Args:
            outputs: For each table, the result of `pack_sum`.
            shares: For each table, its gradient.
            compute_type: The position of the sums' dtype in `TYPE_NAMES`.

        Returns:
            Each table's number of distinct ids, which are written in rising order. If any table has
            no room for that many, nothing is written.
        """
        counts = (ctypes.c_int64 * len(outputs))()
        packed = b"".join(outputs), b"".join(shares)
        self._run(_entry_point("table_gradients", 3, 2), *packed, counts, len(counts), compute_type)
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

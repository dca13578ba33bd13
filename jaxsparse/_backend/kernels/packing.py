"""Packs the structs that the entry points in csrc/bindings/dlpack_*.cc read.

A model may have hundreds of small tables, whose steps take a few microseconds each. So each struct
is a concatenation of parts, and a caller keeps the parts that stay the same from step to step.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import repeat

from ..rule import Step
from . import kernel_number
from .abi import MAX_SCALARS, MAX_STATES, flags_of_step, scalars_of

MATRIX_BYTES = 40  # The size of a `Matrix`.
TABLES_BYTES = (1 + MAX_STATES) * MATRIX_BYTES  # The size of PackedTables.
# The dtypes, in the order of their numbers in the C++ `Type`.
TYPE_NAMES = "float32", "float64", "bfloat16", "float16", "int32"

RULE = struct.Struct("2i2IP")  # The start of a PackedStep: kernel, flags, seed and history.
SCALARS = struct.Struct(f"{MAX_SCALARS}d")  # The rest of a PackedStep.
TENSORS = struct.Struct(f"{3 + MAX_STATES}P")  # The rest of a PackedJob.
MATRIX_GRADIENT = struct.Struct("2Pqi4x")  # A PackedMatrixGradient.
COUNT = struct.Struct("q")

# These run in every step, so they are not wrapped in functions. An absent array has the address 0.

# Returns a Matrix, from its address, its dtype's position in `TYPE_NAMES`, its rows and width, and the
# distance between its rows in bytes.
pack_matrix = struct.Struct("Pi3q").pack
# Returns a PackedLookup, which is a checked batch and a matrix. It takes the addresses of the flat int32
# ids (with -1 for padding), of the bags' int32 bounds, and of a factor for each id in the compute dtype;
# the numbers of ids and of bags; and then the arguments of `pack_matrix`.
pack_lookup = struct.Struct("3P2qPi3q").pack
# Returns PackedIntegers, from the address, the length and the item size of int32 or int64 numbers.
pack_integers = struct.Struct("P2q").pack
NO_INTEGERS = pack_integers(0, 0, 0)
# Returns a PackedGradient, which says where a table's summed gradient goes. It takes the addresses for
# the int64 ids and for their sums, the number of rows that both have room for, the table's rows and
# width, and the length of the gradient's `Shares`.
pack_sum = struct.Struct("2P4q").pack


def pack_step(step: Step, seed: tuple[int, int] | None, history: int) -> bytes:
    """Returns a PackedStep.

    Args:
        step: The rule and its hyperparameters.
        seed: The seed for stochastic rounding, or None.
        history: The address of the DLTensor for exact AdamW's history, or 0.
    """
    scalars = scalars_of(step)
    flags = flags_of_step(step, stochastic=seed is not None)
    start = RULE.pack(kernel_number(step.rule), flags, *(seed or (0, 0)), history)
    return start + SCALARS.pack(*scalars, *[0.0] * (MAX_SCALARS - len(scalars)))


def pack_tables(matrices: Iterable[bytes]) -> bytes:
    """Returns PackedTables, from the results of `pack_matrix` for a parameter and its state arrays."""
    return b"".join(matrices).ljust(TABLES_BYTES, b"\0")


def pack_factored(shares: Sequence[bytes]) -> bytes:
    """Returns a PackedMatrixGradient for each of several factored gradients, given as `Shares`."""
    return b"".join(map(MATRIX_GRADIENT.pack, repeat(0), repeat(0), map(len, shares), repeat(0)))


def pack_listed(
    ids: Iterable[int], values: Iterable[int], sizes: Iterable[int], types: Iterable[int]
) -> bytes:
    """Returns a PackedMatrixGradient for each of several gradients that list rows.

    Args:
        ids: For each gradient, the address of its int64 ids, which need not have been checked.
        values: The address of its contiguous rows.
        sizes: Its number of ids.
        types: The position of its values' dtype in `TYPE_NAMES`.
    """
    return b"".join(map(MATRIX_GRADIENT.pack, ids, values, sizes, types))


def pack_placement(input: int, column: int, mean: bool) -> bytes:
    """Returns a Placement.

    Args:
        input: The position of the feature's bags among the batch's inputs.
        column: The feature's first column in the lookup's output.
        mean: Whether a bag is the mean of its rows, and not their sum.
    """
    return struct.pack("3q", input, column, mean)


def pack_feature(table: bytes, placement: bytes, padding: int | None) -> bytes:
    """Returns a Feature.

    Args:
        table: The result of `pack_matrix`.
        placement: The result of `pack_placement`.
        padding: The id to leave out of every bag, or None.
    """
    return table + placement + COUNT.pack(-1 if padding is None else padding)

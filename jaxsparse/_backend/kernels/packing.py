"""Packs the structs that the entry points in csrc/bindings/dlpack_*.cc read.

A model may have hundreds of small tables, whose steps take a few microseconds each. So each struct
is a concatenation of parts, and a caller keeps the parts that stay the same from step to step.
"""

import struct

from ..rule import Step
from . import kernel_number
from .abi import MAX_SCALARS, MAX_STATES, flags_of_step, scalars_of

MATRIX_BYTES = 40  # The size of a `Matrix`, which only the C++ fills in.
SHARE_BYTES = 64  # The size of a PackedShare, which is a PackedLookup and a Placement.
ABSENT_MATRIX = bytes(MATRIX_BYTES)

RULE = struct.Struct("2i2IP")  # The start of a PackedStep: kernel, flags, seed and history.
SCALARS = struct.Struct(f"{MAX_SCALARS}d")  # The rest of a PackedStep.
TENSORS = struct.Struct(f"{3 + MAX_STATES}P")  # The rest of a PackedJob.
LOOKUP = struct.Struct("4Pq")  # A PackedLookup.
GRADIENT = struct.Struct("2P2q")  # A PackedGradient.
COUNT = struct.Struct("q")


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
        table: The result of `HostRuntime.matrix`.
        placement: The result of `pack_placement`.
        padding: The id to leave out of every bag, or None.
    """
    return table + placement + COUNT.pack(-1 if padding is None else padding)

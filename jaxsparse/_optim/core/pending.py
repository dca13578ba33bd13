"""Defines the interface of optimizer state that leaves untouched rows with steps still to take.

A lazy optimizer does nothing to a row that a step does not touch. `exact_adamw` does change such a
row, but later: the step stays *pending* until `catch_up` applies it. Its state therefore holds a
*record* for each row, which says what is pending and since when.

Records cannot be handled like other state. A record copied from `tx.init` would charge a new row for
every step since the first, and a record that is merely left alone goes on collecting steps. Code
that resets, appends or freezes rows finds such state with `states_with_pending_steps`, and edits the
records through the methods of `PendingSteps`, without knowing what a record holds.
"""

from typing import Protocol, TypeGuard

import jax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from ..._types import State
from .must_be_last import Final

# `freeze_rows` wraps a state that has paused rows in a dict, whose only key starts with this prefix.
# Checkpoints hold the key, so it must not change.
FROZEN_KEY = "frozen_rows_"


class PendingSteps(Protocol):
    """Describes optimizer state that keeps a record of pending steps for each row."""

    @property
    def optimizer_name(self) -> Final:
        """Returns the public name of the optimizer, for messages."""

    def holds_records(self, path: KeyPath) -> bool:
        """Returns whether the leaf at `path`, counted from this state, is an array of records."""

    def reset_rows(self, records: Array) -> Array:
        """Drops the pending steps of some rows. A paused row stays paused.

        Args:
            records: The records of the rows to reset.

        Returns:
            Records of the same shape, which collect steps from the present on.
        """

    def pause_rows(self, records: Array, paused: ArrayLike) -> Array:
        """Pauses some rows and resumes all others. A paused row collects and takes no steps.

        Args:
            records: The records of a table.
            paused: Booleans that broadcast against `records[..., :1]`.

        Returns:
            Records of the same shape. Steps that were already pending are kept.
        """

    def grow_rows(self, records: Array, added: Array) -> tuple[Array, Array]:
        """Prepares records for a table that is about to get more rows.

        Args:
            records: The records of the table's present rows.
            added: The records that `init` would give the new rows.

        Returns:
            Replacements for both, to be concatenated. The new rows are not paused, and have no
            pending steps.
        """


def has_pending_steps(node: object) -> TypeGuard[PendingSteps]:
    """Returns whether `node`, a node of a state tree, implements `PendingSteps`."""
    return hasattr(type(node), "pause_rows")


def states_with_pending_steps(state: State) -> list[PendingSteps]:
    """Finds the states that implement `PendingSteps`, however deep in chains and wrappers.

    Args:
        state: The state of any transformation.

    Returns:
        The nodes of `state` that do, in the order of flattening.
    """
    return list(filter(has_pending_steps, jax.tree.leaves(state, is_leaf=has_pending_steps)))

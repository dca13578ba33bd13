"""Collects the private names that the torch bridge uses.

The bridge imports no other private module of jaxsparse, so this file shows all that a change to the
core can break there. The two packages ship together, and nothing here is public API.
"""

from ._backend import (
    IDENTITY,
    MAX_ROWS,
    Entries,
    Find,
    Insert,
    Job,
    Rule,
    Slot,
    Step,
    coalesce,
    round_to,
    run,
    widened,
)
from ._backend.hash_table import Inserted
from ._backend.kernels.dlpack import HostRuntime, MatrixSteps, Shares, has_kernel
from ._backend.kernels.packing import (
    NO_INTEGERS,
    TYPE_NAMES,
    pack_factored,
    pack_feature,
    pack_integers,
    pack_listed,
    pack_lookup,
    pack_matrix,
    pack_placement,
    pack_sum,
    pack_tables,
)
from ._backend.pages import prefer_huge_pages, share_huge_pages
from ._optim.adagrad import ADAGRAD_EPS_OUTSIDE
from ._optim.adam import ADAM, AMSGRAD, PER_ROW_ADAM, bias_corrections
from ._optim.core.averages import EmaWeights
from ._optim.core.pending import states_with_pending_steps
from ._optim.core.row_state import row_state
from ._optim.exact_adamw import EXACT_ADAMW, skipped_steps
from ._optim.ftrl import FTRL
from ._optim.partial_rowwise_adam import PARTIAL_ROWWISE_ADAM
from ._optim.rowwise_adagrad import ROWWISE_ADAGRAD
from ._optim.rowwise_rmsprop import ROWWISE_RMSPROP
from ._optim.sgd import MOMENTUM, NESTEROV_MOMENTUM
from ._rows import SparseRows
from ._rows.indices import count_rows
from ._rows.regroup import regroup
from ._tables import admission
from ._tables.tracking.average import CATCH_UP_AVERAGE, average_step, log_of_decay

__all__ = [
    "ADAGRAD_EPS_OUTSIDE",
    "ADAM",
    "AMSGRAD",
    "CATCH_UP_AVERAGE",
    "EXACT_ADAMW",
    "FTRL",
    "IDENTITY",
    "MAX_ROWS",
    "MOMENTUM",
    "NESTEROV_MOMENTUM",
    "NO_INTEGERS",
    "PARTIAL_ROWWISE_ADAM",
    "PER_ROW_ADAM",
    "ROWWISE_ADAGRAD",
    "ROWWISE_RMSPROP",
    "TYPE_NAMES",
    "EmaWeights",
    "Entries",
    "Find",
    "HostRuntime",
    "Insert",
    "Inserted",
    "Job",
    "MatrixSteps",
    "Rule",
    "Shares",
    "Slot",
    "Step",
    "admission",
    "average_step",
    "bias_corrections",
    "coalesce",
    "count_rows",
    "entries_of",
    "has_kernel",
    "log_of_decay",
    "pack_factored",
    "pack_feature",
    "pack_integers",
    "pack_listed",
    "pack_lookup",
    "pack_matrix",
    "pack_placement",
    "pack_sum",
    "pack_tables",
    "prefer_huge_pages",
    "regroup",
    "round_to",
    "row_state",
    "run",
    "share_huge_pages",
    "skipped_steps",
    "sparse_rows_of",
    "states_with_pending_steps",
    "widened",
]


def entries_of(x: SparseRows) -> Entries:
    """Returns the contents of a `SparseRows` in the form that the back end takes.

    Args:
        x: The sparse array.

    Returns:
        Summed entries: sorted, distinct flat row numbers, followed by padding whose values are
        zero.
    """
    return x._entries()


def sparse_rows_of(entries: Entries, shape: tuple[int, ...]) -> SparseRows:
    """Builds a `SparseRows` from back-end entries, without the constructor's checks.

    Args:
        entries: The flat row numbers and their values, summed or not.
        shape: The shape of the dense equivalent.

    Returns:
        The sparse array, with repeated rows summed.
    """
    return SparseRows._from_entries(entries, shape)

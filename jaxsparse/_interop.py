"""Everything private that the torch bridge uses. It imports no other private module.

Both packages ship together, so nothing here is promised to anyone else.
"""

from ._backend import (
    IDENTITY,
    MAX_ROWS,
    Entries,
    Job,
    Rule,
    Slot,
    Step,
    coalesce,
    round_to,
    widened,
)
from ._backend.kernels.dlpack import HostRuntime, has_kernel
from ._backend.pages import prefer_huge_pages
from ._optim.adagrad import ADAGRAD_EPS_OUTSIDE
from ._optim.adam import ADAM, AMSGRAD, PER_ROW_ADAM, bias_corrections
from ._optim.core.averages import EmaWeights
from ._optim.core.pending import states_with_pending_steps
from ._optim.exact_adamw import EXACT_ADAMW, skipped_steps
from ._optim.rowwise_adagrad import ROWWISE_ADAGRAD
from ._optim.sgd import MOMENTUM, NESTEROV_MOMENTUM
from ._rows import SparseRows
from ._rows.indices import count_rows
from ._rows.regroup import regroup

__all__ = [
    "ADAGRAD_EPS_OUTSIDE",
    "ADAM",
    "AMSGRAD",
    "EXACT_ADAMW",
    "IDENTITY",
    "MAX_ROWS",
    "MOMENTUM",
    "NESTEROV_MOMENTUM",
    "PER_ROW_ADAM",
    "ROWWISE_ADAGRAD",
    "EmaWeights",
    "Entries",
    "HostRuntime",
    "Job",
    "Rule",
    "Slot",
    "Step",
    "bias_corrections",
    "coalesce",
    "count_rows",
    "entries_of",
    "has_kernel",
    "prefer_huge_pages",
    "regroup",
    "round_to",
    "skipped_steps",
    "sparse_rows_of",
    "states_with_pending_steps",
    "widened",
]


def entries_of(x: SparseRows) -> Entries:
    """Summed entries whose padding holds zeros."""
    return x._entries()


def sparse_rows_of(entries: Entries, shape: tuple[int, ...]) -> SparseRows:
    return SparseRows._from_entries(entries, shape)

"""Everything that touches a table: summing duplicates, and reading, writing and stepping rows."""

from .dispatch import add_rows, read_rows, step_rows, sum_duplicates, write_rows
from .entries import MAX_ROWS, Entries
from .kernels import cpu_backend
from .kernels.borrowed import Loan, can_borrow, step_borrowed
from .precision import is_half, round_to, widen, widened
from .rule import IDENTITY, Rule, Step

__all__ = [
    "IDENTITY",
    "MAX_ROWS",
    "Entries",
    "Loan",
    "can_borrow",
    "step_borrowed",
    "Rule",
    "Step",
    "add_rows",
    "cpu_backend",
    "is_half",
    "read_rows",
    "round_to",
    "step_rows",
    "sum_duplicates",
    "widen",
    "widened",
    "write_rows",
]

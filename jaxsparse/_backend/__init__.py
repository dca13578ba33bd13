"""Everything that touches a table: summing duplicates, and reading, writing and stepping rows."""

from .dispatch import (
    add_rows,
    cut_like,
    full_like,
    read_rows,
    step_rows,
    sum_duplicates,
    write_rows,
)
from .entries import MAX_ROWS, Entries
from .kernels import cpu_backend
from .kernels.borrowed import Lender, Loan, can_borrow, step_borrowed
from .mesh import mesh_of, replicated, take, within
from .pages import on_huge_pages, prefer_huge_pages
from .precision import is_half, round_to, widen, widened
from .rule import IDENTITY, Rule, Step

__all__ = [
    "IDENTITY",
    "MAX_ROWS",
    "Entries",
    "Lender",
    "Loan",
    "Rule",
    "Step",
    "add_rows",
    "can_borrow",
    "cpu_backend",
    "cut_like",
    "full_like",
    "is_half",
    "mesh_of",
    "on_huge_pages",
    "prefer_huge_pages",
    "read_rows",
    "replicated",
    "round_to",
    "step_borrowed",
    "step_rows",
    "sum_duplicates",
    "take",
    "widen",
    "widened",
    "within",
    "write_rows",
]

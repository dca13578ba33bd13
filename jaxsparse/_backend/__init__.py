"""Everything that touches a table: looking rows up, summing duplicates, and stepping rows."""

from .entries import MAX_ROWS, Entries, along_rows
from .fusing import Offer, step_and_offer
from .job import Bags, Job, Result, RowDots
from .kernels import cpu_backend
from .mesh import full_like, mesh_of, replicated, shard_like, take, untyped, use_mesh_of
from .pages import on_huge_pages
from .precision import is_half, round_to, widen, widened
from .protocol import dot_rows
from .rule import IDENTITY, Rule, Slot, Step
from .sharded import add_rows, coalesce, read_rows, step, sum_bags, write_rows
from .xla import rows_of, segments_of

__all__ = [
    "IDENTITY",
    "MAX_ROWS",
    "Bags",
    "Entries",
    "Job",
    "Offer",
    "Result",
    "RowDots",
    "Rule",
    "Slot",
    "Step",
    "add_rows",
    "along_rows",
    "coalesce",
    "cpu_backend",
    "dot_rows",
    "full_like",
    "is_half",
    "mesh_of",
    "on_huge_pages",
    "read_rows",
    "replicated",
    "round_to",
    "rows_of",
    "segments_of",
    "shard_like",
    "step",
    "step_and_offer",
    "sum_bags",
    "take",
    "untyped",
    "use_mesh_of",
    "widen",
    "widened",
    "write_rows",
]

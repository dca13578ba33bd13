"""The work that a back end can be given."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .entries import Entries
from .hash_table import Find, Insert
from .precision import widen
from .rule import Step, arithmetic_dtype

Output = Literal["update", "cleared", "squared_norms", "add", "assign"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """One table's step: sum the gradient's entries by row, then run `step` on those rows.

    `output` says what becomes of the update.

    - "update": it is returned as summed entries, whose padding may hold anything.
    - "cleared": the same, with zeros for padding.
    - "squared_norms": the same, with each row's sum of squares in place of the row.
    - "add": it is added to `param`, which is rounded once, and stochastically if there is a `seed`.
    - "assign": it replaces those rows of `param`.

    With the default step the update is the summed gradient, so coalescing, scatter-adding and
    scattering are jobs too. The bridge's jobs hold torch tensors; see kernels/dlpack.py.
    """

    grad: Entries
    step: Step = dataclasses.field(default_factory=Step)
    param: Array | None = None  # Needed if the step reads it or the output writes it.
    state: tuple[Array, ...] = ()
    output: Output = dataclasses.field(default="update", metadata={"static": True})
    seed: Array | None = None  # Two uint32.

    @property
    def writes_param(self) -> bool:
        return self.output in ("add", "assign")

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the arithmetic, and of the update."""
        return arithmetic_dtype(self.grad.values, self.param, *self.state)


class Result(NamedTuple):
    output: Entries | Array  # The update, or the new parameter if the job writes it.
    state: tuple[Array, ...]

    @property
    def update(self) -> Entries:
        assert isinstance(self.output, Entries)
        return self.output

    @property
    def param(self) -> Array:
        assert not isinstance(self.output, Entries)
        return self.output


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bags:
    """A pooled lookup: for each bag, the sum of `weights[i] * table[ids[i]]`, in at least float32.

    A bag is the last axis of `ids`. Or the ids are flat, and there are `count` bags, given by
    `count + 1` ascending `offsets` or by each id's segment. An id outside the table, the offsets or
    the segments adds nothing, whatever its weight. With offsets that do not ascend the sums are
    unspecified, but nothing is read outside an array.
    """

    table: Array
    ids: Array  # int32
    weights: Array | None = None  # Real, in the shape of `ids`.
    offsets: Array | None = None
    segment_ids: Array | None = None
    count: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        bags = self.ids.shape[:-1] if self.count is None else (self.count,)
        return (*bags, *self.table.shape[1:])

    @property
    def dtype(self) -> jnp.dtype:
        return widen(self.table.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowDots:
    """`table[ids[i]] · other[source[i]]` for each i, which is the gradient of a bag's weights.

    Both are matrices, and `other` has the type of the result. A row outside either gives zero.
    """

    table: Array
    ids: Array
    other: Array
    source: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Overwrite:
    """Replaces rows of a table of any dtype. An id that repeats gets one of its values, not their sum.

    The axes of `table` before those of a row count as one. An id outside it writes nothing.
    """

    table: Array
    ids: Array  # int32[n]
    values: Array  # In the table's dtype: a row for each id, or one for all.


Task = Job | Bags | RowDots | Overwrite | Find | Insert

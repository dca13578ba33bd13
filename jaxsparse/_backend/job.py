"""Defines the tasks on the rows of a table. The tasks of an id map are in `hash_table.py`."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._compat import is_stored
from .entries import Entries, along_rows
from .precision import widen
from .rule import Step, arithmetic_dtype
from .task import Task

Output = Literal["update", "cleared", "squared_norms", "add"]


class Result(NamedTuple):
    """Holds what a `Job` returns.

    Attributes:
        output: The new parameter if the job writes it, and otherwise the update.
        state: The new state arrays.
    """

    output: Entries | Array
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
class Job(Task[Result]):
    """Describes one table's step: sum the gradient's entries by row, then run a rule on those rows.

    With the default step the update is the summed gradient, so coalescing and scatter-adding are
    jobs too. The bridge's jobs hold torch tensors in place of arrays; see `kernels/dlpack.py`.

    Attributes:
        grad: The gradient.
        step: The rule, its hyperparameters and the arithmetic around it.
        param: The table. It is needed only if the step reads it or the output writes it.
        state: The table's state arrays, in the rule's order.
        output: What becomes of the update.

            - "update": It is returned as summed entries, whose padding may hold anything.
            - "cleared": It is returned likewise, with zeros in the padding.
            - "squared_norms": Each row's sum of squares is returned in place of the row.
            - "add": It is added to `param`, and the sum is rounded once.
        seed: Two uint32. With a seed, a half-precision `param` is rounded stochastically.
    """

    grad: Entries
    step: Step = dataclasses.field(default_factory=Step)
    param: Array | None = None
    state: tuple[Array, ...] = ()
    output: Output = dataclasses.field(default="update", metadata={"static": True})
    seed: Array | None = None

    @property
    def is_worth_a_call(self) -> bool:
        return not self.grad.is_empty

    @property
    def writes_param(self) -> bool:
        return self.output == "add"

    @property
    def dtype(self) -> jnp.dtype:
        """Returns the compute dtype, which is also the dtype of the update."""
        return arithmetic_dtype(self.grad.values, self.param, *self.state)


class _Lookup(Task[Array]):
    """Describes a task that reads the rows `ids` of `table` in a model's forward or backward pass."""

    is_lookup = True
    table: Array
    ids: Array

    @property
    def is_worth_a_call(self) -> bool:
        # A kernel needs its whole table in memory. If the table is computed, say by a cast, XLA
        # computes only the rows that it gathers, which is cheaper unless the table is small.
        return self.ids.size > 0 and (len(self.table) <= self.ids.size or is_stored(self.table))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bags(_Lookup):
    """Describes a pooled lookup: for each bag, the sum of `weights[i] * table[ids[i]]`.

    The sums are made in at least float32. An id outside the table, or in no bag, adds nothing,
    whatever its weight.

    Attributes:
        table: The rows to look up.
        ids: int32. Without `count`, the last axis is a bag. With `count`, the ids are flat.
        weights: Real numbers in the shape of `ids`, or None for ones.
        offsets: Where each bag of flat ids starts, and where the last ends. If these do not ascend
            the sums are unspecified, but nothing is read outside an array.
        segment_ids: The bag of each flat id, in any order, as an alternative to `offsets`.
        count: The number of bags that flat ids form.
        invalid: A boolean for each bag, which makes its sum NaN, or None if all bags are valid.
    """

    table: Array
    ids: Array
    weights: Array | None = None
    offsets: Array | None = None
    segment_ids: Array | None = None
    count: int | None = dataclasses.field(default=None, metadata={"static": True})
    invalid: Array | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Returns the shape that the bags form."""
        return self.ids.shape[:-1] if self.count is None else (self.count,)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the sums."""
        return (*self.batch_shape, *self.table.shape[1:])

    @property
    def dtype(self) -> jnp.dtype:
        """Returns the dtype of the sums."""
        return widen(self.table.dtype)

    def with_nans(self, sums: Array) -> Array:
        """Replaces the sums of the invalid bags with NaN."""
        if self.invalid is None:
            return sums
        return jnp.where(along_rows(self.invalid, sums), jnp.nan, sums)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowDots(_Lookup):
    """Describes the dot products `table[ids[i]] · other[source[i]]`, one for each i.

    These are the scores of looked-up rows, and also the gradient of a pooled lookup's weights.
    `table` and `other` are matrices, and `other` has the dtype of the result. An index outside
    either matrix gives zero.
    """

    table: Array
    ids: Array
    other: Array
    source: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Overwrite(Task[Array]):
    """Describes replacing some rows of a table of any dtype.

    Attributes:
        table: The array to write. Its axes before those of a row count as one axis.
        ids: int32, of shape `[n]`. An id outside the table writes nothing. An id that repeats gets
            one of its values, not their sum.
        values: A row for each id, or one row for all of them, in the table's dtype.
        distinct: Promises that the ids are those of summed `Entries`: strictly ascending, with any
            padding last. XLA then has a faster scatter, and a cheap derivative for it.
    """

    table: Array
    ids: Array
    values: Array
    distinct: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_worth_a_call(self) -> bool:
        return self.ids.size > 0 and self.table.size > 0

"""The form in which sparse values reach the back end."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

MAX_ROWS = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Entries:
    """Values for some rows of a table, whose sparse dimensions count as one of `table_rows` rows.

    An id outside the table is padding, and its values may hold anything. `summed` promises that the
    ids rise strictly, and that padding comes last and equals `table_rows`.
    """

    ids: Array
    values: Array
    table_rows: int = dataclasses.field(metadata={"static": True})
    summed: bool = dataclasses.field(metadata={"static": True})

    @property
    def slots(self) -> int:
        """How many rows the entries can touch."""
        return min(len(self.ids), self.table_rows)

    def cleared(self) -> Array:
        """The values of summed entries, with zeros for padding."""
        real = (self.ids < self.table_rows).reshape(-1, *[1] * (self.values.ndim - 1))
        return jnp.where(real, self.values, jnp.zeros((), self.values.dtype))

"""Records which arrays a replay needs whole, to find those that are not worth computing by rows.

Arrays are known here by their nodes' keys. The record outlives the traces of loops and branches, so it
must hold none of their tracers.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ... import _jaxprs


class Share(NamedTuple):
    """Says that a moved lookup computed some rows of an array.

    Attributes:
        key: The array's key.
        primitive: The name of the primitive that makes the array.
        required: As for the array's node.
        size: The number of rows computed, over the number that computing the array whole would take.
    """

    key: Hashable
    primitive: str
    required: bool
    size: float

    @property
    def saves_a_pass(self) -> bool:
        """Returns whether computing the array whole would cost anything."""
        return self.primitive not in _jaxprs.ALIASES


@dataclasses.dataclass
class Ledger:
    """Holds the record of one replay.

    Attributes:
        roots: The arrays that the program returns, or passes to a side effect.
        needs: For each array, those from whose whole values it was computed.
        shares: For each moved lookup, the arrays of which it computed rows.
    """

    roots: list[Hashable] = dataclasses.field(default_factory=list)
    needs: dict[Hashable, list[Hashable]] = dataclasses.field(default_factory=dict)
    shares: dict[Hashable, list[Share]] = dataclasses.field(default_factory=dict)

    def arrays_to_keep(self) -> set[Hashable] | None:
        """Returns the arrays to compute whole, or `None` if moving lookups would save nothing.

        They are those that are needed whole anyway, as an attention layer needs its input, and those
        of which lookups read more rows than there are.
        """
        shares = [x for key in self._needed(self.roots) for x in self.shares.get(key, ())]
        totals: dict[Hashable, float] = collections.defaultdict(float)
        for share in shares:
            # A slice has no work to repeat, and to keep a small one would be to keep its operand.
            if not (share.required or share.primitive in _jaxprs.SPLITS | {"slice"}):
                totals[share.key] += share.size
        kept = self._needed([*self.roots, *(key for key, total in totals.items() if total >= 1)])
        saves = any(x.saves_a_pass and (x.required or x.key not in kept) for x in shares)
        return kept if saves else None

    def _needed(self, roots: Iterable[Hashable]) -> set[Hashable]:
        """Returns the arrays that have to be computed whole for `roots`."""
        found, pending = set(), list(roots)
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                pending.extend(self.needs.get(key, ()))
        return found

"""From what a step does with a table to what is wrong with that, and how to fix it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from .compiled import Buffer
from .hlo import Instruction
from .sizes import MANY_ROWS, length, spans_rows
from .traced import Use, Uses


@dataclasses.dataclass(frozen=True)
class Argument:
    """One array among the step's arguments."""

    name: str
    dtype: str
    donated: bool
    uses: Uses
    buffer: Buffer

    @property
    def changes(self) -> bool:
        return self.uses.rows_written or self.uses.rewritten

    @property
    def copies(self) -> list[Instruction]:
        return [x for x in self.buffer.stores if x.opcode.startswith("copy")]

    @property
    def in_place(self) -> bool:
        return not self.copies and (self.buffer.overwritten or not self.changes)


@dataclasses.dataclass(frozen=True)
class Table:
    weights: Argument
    state: list[Argument]
    densified: Use | None

    @property
    def gradient(self) -> str:
        uses = self.weights.uses
        if uses.rows_written and not uses.dense_gradient:
            return "sparse"
        return "dense" if uses.rewritten else "none"

    def problems(self) -> Iterator[str]:
        """Only first causes: a dense step, or one without donation, has many other passes."""
        own, name = self.weights, self.weights.name
        kept = [x for x in (own, *self.state) if not x.donated and (x.changes or x.copies)]
        if kept:
            what = name if kept[0] is own else f"The state of {name}"
            names = ", ".join(x.name for x in kept)
            yield (
                f"{what} is not donated, so every step copies it. Pass jax.jit the donate_argnums "
                f"that cover {names}, and go on with the arrays that the step returns."
            )
        if reordered := own.uses.reordered:
            yield _table_sized(name, "looks up every row", reordered)
        elif self._batch_is_as_large():
            return
        elif self.gradient == "dense":
            yield self._dense()
        elif self._gradient_is_table_sized():
            what = f"has a gradient of shape {own.uses.written}, since so much of it is taken"
            yield _table_sized(name, what, next(iter(own.uses.passes), None))
        else:
            arrays = (x for x in (own, *self.state) if not any(x is y for y in kept))
            yield from list(filter(None, map(self._pass_over, arrays)))[:1]

    def _batch_is_as_large(self) -> bool:
        uses = self.weights.uses
        is_data = not self.weights.changes and length(uses.shape) < MANY_ROWS
        return is_data or uses.entries_read >= math.prod(uses.shape)

    def _gradient_is_table_sized(self) -> bool:
        """A lookup of one entry may touch its whole row, but no more."""
        uses = self.weights.uses
        due = uses.entries_read * (uses.shape[-1] if len(uses.shape) > 1 else 1)
        return math.prod(uses.written) > due > 0 and spans_rows(uses.written, uses.shape)

    def _dense(self) -> str:
        uses, name = self.weights.uses, self.weights.name
        start = f"The gradient of {name} is dense, so every step visits every row"
        if use := _first(uses.lookups, by_jax_grad=True):
            return (
                f"{start}: its lookup{_at(use)} is differentiated by jax.grad. "
                "Use jaxsparse.grad or jaxsparse.value_and_grad in its place."
            )
        if use := _first(uses.whole_reads):
            return (
                f"{start}: the table is used whole{_at(use)}. Use only rows that are looked up, also "
                "in penalties, and give a tied output layer weights of its own or sampled rows."
            )
        if self.densified:
            return (
                f"{start}: SparseRows are made dense{_at(self.densified)}, as when they are added to "
                "a scan's carry of zeros. Keep them sparse: add them to each other, or move the loop "
                "inside the loss."
            )
        return (
            f"{start}{_at(next(iter(uses.passes), None))}. Take it with jaxsparse.grad, whose "
            "sparse=True names any dense use, and step with an optimizer of jaxsparse's or a lifted one."
        )

    def _pass_over(self, array: Argument) -> str | None:
        uses, buffer = array.uses, array.buffer
        name = (
            array.name if array is self.weights else f"{array.name}, state of {self.weights.name},"
        )
        work = [x for x in (*buffer.stores, *buffer.reads) if x not in array.copies]
        if work:
            asked = [*uses.passes, *uses.whole_reads]
            same = (use for x in work for use in asked if use.primitive == x.primitive)
            use = next(same, next(iter(asked), None))
            if use is None and any(x.opcode == "convert" for x in work):
                return _converted(name, array)
            return _table_sized(name, "is passed over whole", use, work[0].opcode)
        if array.in_place:
            return None
        if uses.idle_write:
            return (
                f"{name} is copied in every step, though its update is always empty, as under a stock "
                "optax.set_to_zero or freeze. Wrap that transformation in jaxsparse.lift."
            )
        return (
            f"{name} is donated, but XLA copies it in every step: it cannot prove that all reads come "
            "before the write, or cannot reuse the buffer. Read rows only inside the loss, and return "
            "them as its auxiliary output. Return the table and its state in the order, dtype and "
            "sharding in which they came, and do not return the old ones."
        )


def _table_sized(name: str, what: str, use: Use | None, opcode: str = "") -> str:
    return (
        f"{name} takes table-sized work: it {what}{_at(use) or (opcode and f' (`{opcode}` in XLA)')}. "
        f"{_FIXES.get(use.primitive if use else opcode, _LOOK_UP_FIRST)}"
    )


def _converted(name: str, array: Argument) -> str:
    return (
        f"{name} takes table-sized work: XLA converts all of it from {array.dtype} for a loop or a "
        "scatter. Look rows up before any loop, and step on the kernels (see jaxsparse.cpu_backend), "
        "or keep the table in float32."
    )


_LOOK_UP_FIRST = "Look rows up first, in the table itself, and compute on those rows alone."
_FIXES = {
    "select_n": "To skip a step, use jax.lax.cond or optax.apply_if_finite in place of jnp.where. "
    "To mask rows, mask those that are looked up.",
    "convert_element_type": "Look rows up first and cast those: table[ids].astype(dtype). "
    "In flax, leave dtype unset on the Embed.",
    "gather": "Combine the indices and look up once: table[order[ids]] for table[order][ids], "
    "and table[member, ids] for table[member][ids].",
    "all-gather": "Look rows up with jaxsparse.embedding_bag, and shard the state like the table.",
}


def _first(uses: Sequence[Use], by_jax_grad: bool = False) -> Use | None:
    """The first that is differentiated, by JAX's own grad if that is asked for."""
    differentiated = (use for use in uses if use.callers.differentiated)
    return next((x for x in differentiated if not (by_jax_grad and x.callers.in_sparse_grad)), None)


def _at(use: Use | None) -> str:
    if use is None:
        return ""
    return (f" at {line}" if (line := use.callers.line) else "") + f" (`{use.primitive}`)"

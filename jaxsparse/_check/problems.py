"""Turns what a step does with a table into messages that name the problem and its fix."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from .compiled import Buffer
from .hlo import Instruction
from .sizes import FEW_ENTRIES, MANY_ROWS, length, spans_rows
from .traced import Use, Uses


@dataclasses.dataclass(frozen=True)
class Argument:
    """Holds what the jaxpr (`uses`) and the compiled program (`buffer`) show of one array argument."""

    name: str
    dtype: str
    donated: bool
    uses: Uses
    buffer: Buffer

    @property
    def changes(self) -> bool:
        """Returns whether the step returns a new version of the array."""
        return self.uses.rows_written or self.uses.rewritten

    @property
    def copies(self) -> list[Instruction]:
        """Returns the instructions that copy the whole array."""
        return [x for x in self.buffer.stores if x.opcode.startswith("copy")]

    @property
    def in_place(self) -> bool:
        """Returns whether the array is never copied, and any new version reuses its buffer."""
        return not self.copies and (self.buffer.overwritten or not self.changes)

    @property
    def needs_donation(self) -> bool:
        """Returns whether the array is copied because the step does not donate it."""
        return not self.donated and (self.changes or (bool(self.copies) and not self.uses.edit))


@dataclasses.dataclass(frozen=True)
class Table:
    """Holds one table of a step.

    Attributes:
        weights: The table itself.
        state: The state arrays that are stepped with the table.
        densified: Where `SparseRows` of the table's shape were made dense, if anywhere.
        batch_size: The most ids that any lookup of the step takes at a time.
        temporaries: The size in bytes of all the step's temporaries, on one device.
    """

    weights: Argument
    state: list[Argument]
    densified: Use | None
    batch_size: int
    temporaries: int

    @property
    def gradient(self) -> str:
        """Returns how the table is updated: "sparse", "dense" or "none"."""
        uses = self.weights.uses
        if uses.rows_written and not uses.dense_gradient:
            return "sparse"
        return "dense" if uses.rewritten and not uses.averaged else "none"

    def describe(self) -> str:
        """Returns the report's line for the table."""
        weights = self.weights
        parts = [
            f"{weights.dtype}{list(weights.uses.shape)}",
            "not trained" if self.gradient == "none" else f"{self.gradient} gradient",
            _place([weights]),
            f"state {_place(self.state)}" if self.state else "no state",
            _back_end(weights),
        ]
        return f"{weights.name}: {', '.join(parts)}"

    def problems(self) -> Iterator[str]:
        """Yields the root causes only, since a dense or undonated step has many further passes."""
        weights, name = self.weights, self.weights.name
        undonated = [x for x in (weights, *self.state) if x.needs_donation]
        if undonated:
            what = name if undonated[0] is weights else f"The state of {name}"
            yield _not_donated(what, ", ".join(x.name for x in undonated))
        # XLA may fuse two lookups into one, and then never stores the reordered table.
        is_stored = self.temporaries >= math.prod(weights.buffer.shape)
        if (reordered := weights.uses.reordered) and (weights.changes or is_stored):
            yield _table_sized(name, "has every row looked up", reordered)
        elif self._batch_is_as_large():
            return
        elif self.gradient == "dense":
            yield self._dense()
        elif self._gradient_is_table_sized():
            what = f"has a gradient of shape {weights.uses.written}, because the model selects that much"
            yield _table_sized(name, what, next(iter(weights.uses.passes), None))
        else:
            arrays = (x for x in (weights, *self.state) if not x.needs_donation)
            yield from list(filter(None, map(self._pass_over, arrays)))[:1]

    def _batch_is_as_large(self) -> bool:
        """Returns whether a pass over the table costs no more than the batch does.

        That holds if the lookups read as many entries as the table has, for each time that a scan
        repeats the work on the table. An array that the step does not change is taken to be part of the
        batch if it is small, or no longer than the batch.
        """
        uses = self.weights.uses
        size, rows = math.prod(uses.shape), length(uses.shape)
        like_data = size < FEW_ENTRIES or rows < MANY_ROWS or rows <= self.batch_size
        if like_data and not self.weights.changes:
            return True
        return self._lookups_outweigh(max(uses.steps, uses.pass_times))

    def _lookups_outweigh(self, passes: int) -> bool:
        """Returns whether the lookups read as many entries as that many passes over the table do."""
        return self.weights.uses.entries_read >= math.prod(self.weights.uses.shape) * passes

    def _gradient_is_table_sized(self) -> bool:
        """Returns whether the step writes much of the table, and more than its lookups explain.

        A lookup of one entry explains a write of that entry's whole row, but no more.
        """
        uses = self.weights.uses
        expected = uses.entries_read * (uses.shape[-1] if len(uses.shape) > 1 else 1)
        written = math.prod(uses.written) * uses.written_times
        return written > expected > 0 and spans_rows(uses.written, uses.shape)

    def _dense(self) -> str:
        """Returns the message for a dense gradient, with the likeliest cause that can be found."""
        uses, name = self.weights.uses, self.weights.name
        start = f"The gradient of {name} is dense, so every step visits every row"
        if use := _first(uses.lookups, by_jax_grad=True):
            return (
                f"{start}: its lookup{_at(use)} is differentiated by jax.grad. "
                "Use jaxsparse.grad or jaxsparse.value_and_grad in its place."
            )
        # A penalty's sum is dead code if the loss is not returned, which leaves its other parts.
        remains = [] if uses.prepared else [*uses.whole_reads, *uses.passes]
        if use := uses.mixed or _first(remains):
            return (
                f"{start}: the table is used whole{_at(use)}. Use only rows that are looked up, also "
                "in penalties, and give a tied output layer separate weights or sampled rows."
            )
        if use := uses.edit:
            return f"{start}: the table is edited{_at(use)} before rows are looked up. {_EDIT_ROWS}"
        if self.densified:
            return (
                f"{start}: SparseRows are made dense{_at(self.densified)}, as when they are added to "
                "a scan's carry of zeros. Keep them sparse: add them to each other, or move the loop "
                "inside the loss."
            )
        if (use := uses.prepared) and use.callers.differentiated:
            return f"{start}: work on all rows{_at(use)} comes before the lookup. {_LOOK_UP_FIRST}"
        # `grad` has moved the lookup ahead of any work on the table, so that work has left no trace.
        if uses.dense_gradient and (use := _first(uses.lookups)):
            return (
                f"{start}: jaxsparse.grad keeps it dense by default if the table is changed before its "
                f"lookup{_at(use)}, and always under sparse=False. Pass sparse=True for this leaf, "
                "which makes the step cost only the batch, or names the use that prevents it."
            )
        return (
            f"{start}{_at(next(iter(uses.passes), None))}. Compute the gradient with jaxsparse.grad, "
            "where sparse=True names any dense use. Step with one of jaxsparse's optimizers, or wrap "
            "an optax one in jaxsparse.lift."
        )

    def _pass_over(self, array: Argument) -> str | None:
        """Returns the message for a pass over, or a copy of, the table or a state array, if any."""
        uses, buffer = array.uses, array.buffer
        name = (
            array.name if array is self.weights else f"{array.name}, state of {self.weights.name},"
        )
        work = [x for x in (*buffer.stores, *buffer.reads) if x not in array.copies]
        # A pass that follows a long scan of steps costs less than those steps do.
        if work and not (uses.pass_times and self._lookups_outweigh(uses.pass_times)):
            traced_work = [*uses.passes, *uses.whole_reads]
            same = (use for x in work for use in traced_work if use.primitive == x.primitive)
            use = next(same, next(iter(traced_work), None))
            if use is None and any(x.opcode == "convert" for x in work):
                return _converted(name, array)
            return _table_sized(name, "is passed over whole", use, work[0].opcode, _fix(uses, use))
        if array.in_place:
            return None
        if uses.idle_write:
            return (
                f"{name} is copied in every step, though its update is always empty, as under a stock "
                "optax.set_to_zero or freeze. Wrap that transformation in jaxsparse.lift."
            )
        if uses.misordered_cond:
            return _misordered_cond(name, uses.misordered_cond)
        if use := uses.edit:
            return _table_sized(name, "is copied, to be edited", use, fix=_EDIT_ROWS)
        return (
            f"{name} is donated, but XLA copies it in every step: it cannot prove that all reads come "
            "before the write, or cannot reuse the buffer. Read rows only inside the loss, and return "
            "them as its auxiliary output. Return the table and its state in the order, dtype and "
            "sharding in which they came, and do not return the old ones."
        )


@dataclasses.dataclass(frozen=True)
class Map:
    """Holds an `IdMap` that a step changes.

    Attributes:
        name: The map's path among the arguments.
        arrays: Those of its arrays that grow with its capacity, of which the first holds the keys.
    """

    name: str
    arrays: list[Argument]

    def describe(self) -> str:
        """Returns the report's line for the map."""
        return f"{self.name}: IdMap, {_place(self.arrays)}, {_back_end(self.arrays[0])}"

    def problems(self) -> Iterator[str]:
        """Yields the reason why the map is copied, if it is."""
        if any(x.needs_donation for x in self.arrays):
            yield _not_donated(self.name, self.name)
        elif all(x.in_place or math.prod(x.uses.shape) < MANY_ROWS for x in self.arrays):
            return
        elif branch := self.arrays[0].uses.misordered_cond:
            yield _misordered_cond(self.name, branch)
        else:
            yield (
                f"{self.name} is donated, but XLA copies it in every step, as happens if a step calls "
                "lookup on the map that it also assigns to. Call assign first, and use only the map that "
                "assign returns, both for lookup and as the step's result."
            )


def _place(arrays: Sequence[Argument]) -> str:
    return "in place" if all(x.in_place for x in arrays) else "copied"


def _back_end(array: Argument) -> str:
    return f"{'native' if array.buffer.on_kernels else 'xla'} back end"


def _not_donated(what: str, names: str) -> str:
    """Returns the message for `what`, whose arrays called `names` are not donated."""
    return (
        f"{what} is not donated, so every step copies it. Pass jax.jit the donate_argnums "
        f"that cover {names}, and go on with the arrays that the step returns."
    )


def _misordered_cond(name: str, cond: Use) -> str:
    """Returns the message for an array that a `cond` writes in a branch that XLA cannot run in place."""
    return (
        f"{name} is donated, but XLA copies it in every step, because of the order of the branches"
        f"{_at(cond)}. Step only in the true branch of a two-way cond, as in jax.lax.cond(~skip, "
        "take_step, lambda: (params, state)). To choose between steps, choose their inputs."
    )


def _fix(uses: Uses, use: Use | None) -> str:
    """Returns the fix for a pass that no lookup follows, or "" for any other pass."""
    if use is None or use.callers.differentiated or uses.prepared or use.primitive == "select_n":
        return ""
    return _TRACK_AVERAGE if uses.averaged else _OUTSIDE


def _table_sized(name: str, what: str, use: Use | None, opcode: str = "", fix: str = "") -> str:
    """Returns the message for table-sized work, located by `use` or else by its HLO `opcode`."""
    return (
        f"{name} takes table-sized work: it {what}{_at(use) or (opcode and f' (`{opcode}` in XLA)')}. "
        f"{fix or _FIXES.get(use.primitive if use else opcode, _LOOK_UP_FIRST)}"
    )


def _converted(name: str, array: Argument) -> str:
    """Returns the message for a table whose dtype XLA converts although the jaxpr does not."""
    return (
        f"{name} takes table-sized work: XLA converts all of it from {array.dtype} for a loop or a "
        "scatter. Look rows up before any loop, and step on the kernels (see jaxsparse.cpu_backend), "
        "or keep the table in float32."
    )


_LOOK_UP_FIRST = "Look rows up first, in the table itself, and compute on those rows alone."
_OUTSIDE = "Do that work outside the step, now and then, or only on rows that are looked up."
_TRACK_AVERAGE = (
    "For a moving average of the weights, wrap the optimizer in jaxsparse.track_average, which costs "
    "only the batch. Do other such work outside the step, now and then."
)
_EDIT_ROWS = (
    "Edit the rows that are looked up: write jnp.where(ids[..., None] == 0, 0, table[ids]) in place "
    "of table.at[0].set(0)[ids]."
)
# By the JAX primitive, or failing that the HLO opcode, that does the table-sized work.
_FIXES = {
    "select_n": "To skip a step, use jax.lax.cond or optax.apply_if_finite in place of jnp.where. "
    "To mask rows, mask those that are looked up.",
    "convert_element_type": "Look rows up first and cast those: table[ids].astype(dtype). "
    "jaxsparse.grad does that for a cast inside the loss.",
    "gather": "Combine the indices and look up once: write table[order[ids]] in place of "
    "table[order][ids], and table[member, ids] in place of table[member][ids].",
    "all-gather": "Look rows up with jaxsparse.embedding_bag, and shard the state like the table.",
}


def _first(uses: Sequence[Use], by_jax_grad: bool = False) -> Use | None:
    """Returns the first use that is differentiated, or with `by_jax_grad` by JAX's own grad."""
    differentiated = (use for use in uses if use.callers.differentiated)
    return next((x for x in differentiated if not (by_jax_grad and x.callers.in_sparse_grad)), None)


def _at(use: Use | None) -> str:
    """Returns " at file:line (`primitive`)" for a message, with whichever parts are known."""
    if use is None:
        return ""
    return (f" at {line}" if (line := use.callers.line) else "") + f" (`{use.primitive}`)"

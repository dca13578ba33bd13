"""The kernels' twins of the functions in xla.py."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..entries import Entries
from ..mesh import varying_alike
from ..precision import is_half
from ..rule import Step, arithmetic_dtype
from ._protocol import HANDLER, RULE_IDS, TWINS, Flag, flags_of, scalars_of


def can_step(step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]) -> bool:
    """Whether a kernel has this rule, for these types."""
    dtype = arithmetic_dtype(entries.values, param, *state)
    convertible = [entries.values, *state[:1]] + ([] if param is None else [param])
    return (
        step.rule.name in TWINS
        and dtype in (jnp.float32, jnp.float64)
        and entries.values.size > 0
        and all(jnp.ndim(x) == 0 for x in scalars_of(step))
        and all(x.dtype == dtype or is_half(x.dtype) for x in convertible)
        and all(x.dtype in (dtype, jnp.int32) for x in state[1:])
    )


def sum_duplicates(entries: Entries) -> Entries:
    return _call(Step(), entries, None, (), Flag.ZERO_PADDING)[0]


def write_rows(table: Array, entries: Entries) -> Array:
    return _call(Step(), entries, table, (), Flag.ASSIGN_PARAM)[1][0]


def add_rows(table: Array, entries: Entries, seed: Array | None) -> Array:
    return _call(Step(), entries, table, (), Flag.ADD_TO_PARAM, seed)[1][0]


def step_rows(
    step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]
) -> tuple[Entries, tuple[Array, ...]]:
    return _call(step, entries, param, state, 0)


def _call(
    step: Step,
    entries: Entries,
    param: Array | None,
    state: tuple[Array, ...],
    flags: int,
    seed: Array | None = None,
) -> tuple[Entries, tuple[Array, ...]]:
    """The update, which is empty if it went into the parameter, and the tables that were written."""
    count, row_shape = entries.table_rows, entries.values.shape[1:]
    dtype = arithmetic_dtype(entries.values, param, *state)
    tables = state if param is None else (param, *state)
    writes_param = bool(flags & (Flag.ADD_TO_PARAM | Flag.ASSIGN_PARAM))
    written = tables if writes_param else state
    slots = 0 if writes_param else entries.slots
    flags |= flags_of(step) | entries.summed * Flag.SUMMED | (seed is not None) * Flag.STOCHASTIC

    operands = [
        jnp.stack([jnp.asarray(x, dtype) for x in scalars_of(step)]),
        jnp.asarray(step.hyper.get("history", np.zeros(0, dtype)), dtype),
        np.zeros(2, np.uint32) if seed is None else seed,
        entries.ids,
        entries.values if step.rule.reads_grad else np.zeros(0, dtype),
        *tables,
    ]
    operands = varying_alike(operands)
    first_written, typed = len(operands) - len(written), jax.typeof(entries.values)
    shapes = [((0 if entries.summed else slots,), jnp.int32), ((slots, *row_shape), dtype)]
    results = [
        typed.update(
            shape=shape,
            dtype=np.dtype(own),
            weak_type=False,
            sharding=typed.sharding.update(spec=jax.P()),
        )
        for shape, own in [*shapes, *((x.shape, x.dtype) for x in written)]
    ]
    aliases = {first_written + i: 2 + i for i in range(len(written))}
    rows, update, *new = jax.ffi.ffi_call(HANDLER, results, input_output_aliases=aliases)(
        *operands,
        rule=np.int32(RULE_IDS[step.rule.name]),
        flags=np.int32(flags),
        table_rows=np.int64(count),
        last_axis=np.int64(row_shape[-1] if row_shape else 1),
        has_param=param is not None,
    )
    rows = entries.ids if entries.summed else rows
    return (
        Entries(rows, update, count, summed=True),
        tuple(new),
    )

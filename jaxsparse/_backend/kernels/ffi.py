"""Defines the back end that calls the C++ kernels from inside a program, through XLA's FFI.

`csrc/bindings/ffi.cc` unpacks these calls. An empty array stands for an operand that is absent.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..entries import Entries
from ..hash_table import Find, HashTable, Insert, Inserted
from ..job import Bags, Job, Overwrite, Result, RowDots
from ..mesh import varying_alike
from ..precision import is_half
from ..task import Backend, Implementation, one_by_one
from . import abi

_ABSENT = np.zeros(0, np.int32)
_FLOATS = jnp.float32, jnp.float64


def _supports_overwrite(task: Overwrite) -> bool:
    # XLA packs some numbers of a byte or less, and random keys are not plain arrays.
    dtype = task.table.dtype
    return dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.number) and dtype.itemsize > 1)


def _supports_bags(bags: Bags) -> bool:
    return bags.dtype in _FLOATS and 0 not in (*bags.shape, len(bags.table))


def _supports_dots(dots: RowDots) -> bool:
    sizes = dots.table.size, dots.other.size
    return _convertible([dots.table], dots.other.dtype) and 0 not in sizes


def _supports_job(task: Job) -> bool:
    convertible = [task.grad.values, *task.state[:1]] + ([] if task.param is None else [task.param])
    return (
        task.step.rule.kernel is not None
        and task.grad.values.size > 0
        and all(jnp.ndim(x) == 0 for x in abi.scalars_of(task.step))
        and _convertible(convertible, task.dtype)
        and all(
            x.dtype == (slot.dtype or task.dtype)
            for x, slot in zip(task.state[1:], task.step.rule.slots[1:], strict=True)
        )
    )


def _step(jobs: Sequence[Job]) -> list[Result]:
    """Runs all the jobs in one call, which updates the state and any written table in place."""
    operands: list[ArrayLike] = []
    results: list[tuple[tuple[int, ...], DTypeLike]] = []
    fields, aliases = [], {}
    for job in jobs:
        grad, tables = job.grad, job.state if job.param is None else (job.param, *job.state)
        operands += [*_scalars(job), *_gradient(job), *tables]
        if not job.writes_param:
            row_shape = () if job.output == "squared_norms" else grad.row_shape
            results.append(((0 if grad.summed else grad.capacity,), jnp.int32))
            results.append(((grad.capacity, *row_shape), job.dtype))
        written = tables if job.writes_param else job.state
        for place, table in enumerate(written, len(operands) - len(written)):
            aliases[place] = len(results)
            results.append((table.shape, table.dtype))
        last_axis = grad.row_shape[-1] if grad.row_shape else 1
        fields += [abi.OUTPUTS.index(job.output), abi.flags_of(job), grad.table_rows, last_axis]
        fields += [job.param is not None, len(job.state)]

    rules = ",".join(str(job.step.rule.kernel) for job in jobs)
    arrays = iter(
        _call(abi.STEP, operands, results, aliases, rules=rules, jobs=np.array(fields, np.int64))
    )

    def result(job: Job) -> Result:
        output: Array | Entries = next(arrays)
        if not job.writes_param:
            rows = job.grad.ids if job.grad.summed else output
            output = Entries(rows, next(arrays), job.grad.table_rows, summed=True)  # type: ignore[arg-type]
        return Result(output, tuple(next(arrays) for _ in job.state))

    return list(map(result, jobs))


def _sum_bags(tasks: Sequence[Bags]) -> list[Array]:
    """Pools with one call for all the tasks that have equally many bags and the same dtype."""
    groups: dict[object, list[int]] = {}
    sums: dict[int, Array] = {}
    for i, bags in enumerate(tasks):
        if bags.segment_ids is None:
            groups.setdefault((bags.batch_shape, bags.dtype), []).append(i)
        else:
            sums[i] = _sum_segments(bags)
    for group in groups.values():
        sums.update(zip(group, _sum_side_by_side([tasks[i] for i in group]), strict=True))
    return [sums[i] for i in range(len(tasks))]


def _sum_side_by_side(tasks: Sequence[Bags]) -> list[Array]:
    """Returns the sums as adjacent slices of one array.

    A recommender usually concatenates them in this order. XLA then drops both the slices and the
    concatenation, which would each be a pass over all the sums.
    """
    if len(tasks) == 1 and (only := tasks[0]).invalid is not None:
        # XLA fuses this choice into the sums' consumer, and the kernel need not wait for `invalid`.
        return [only.with_nans(*_sum_side_by_side([dataclasses.replace(only, invalid=None)]))]
    operands: list[ArrayLike] = []
    for bags in tasks:
        optional = bags.offsets, _weights(bags), bags.invalid
        operands += [bags.table, bags.ids, *map(_optional, optional)]
    batch, widths = tasks[0].batch_shape, [math.prod(bags.table.shape[1:]) for bags in tasks]
    (flat,) = _call(abi.SUM_BAGS, operands, [((math.prod(batch), sum(widths)), tasks[0].dtype)])
    parts = lax.split(flat.reshape(*batch, -1), widths, len(batch))
    return [part.reshape(bags.shape) for part, bags in zip(parts, tasks, strict=True)]


def _sum_segments(bags: Bags) -> Array:
    """Runs as a step whose table is the sums, since segments come in any order and need a sort."""
    assert bags.segment_ids is not None
    entries = Entries(bags.segment_ids, bags.table, bags.shape[0], False, bags.ids, _weights(bags))
    zeros = jnp.zeros(bags.shape, bags.dtype)
    return bags.with_nans(_step([Job(entries, param=zeros, output="add")])[0].param)


def _weights(bags: Bags) -> Array | None:
    return None if bags.weights is None else bags.weights.astype(bags.dtype)


def _dot_rows(dots: RowDots) -> Array:
    operands = [dots.table, dots.ids, dots.other, dots.source]
    return _call(abi.DOT_ROWS, operands, [(dots.ids.shape, dots.other.dtype)])[0]


def _overwrite(task: Overwrite) -> Array:
    operands, table = [task.table, task.ids, task.values], task.table
    return _call(abi.OVERWRITE, operands, [(table.shape, table.dtype)], {0: 0})[0]


def _find(task: Find) -> Array:
    operands, slots = [task.table.keys, task.table.stamps, task.keys], task.keys.shape[:1]
    capacity = np.uint32(task.table.capacity)
    return _call(abi.FIND, operands, [(slots, jnp.int32)], capacity=capacity)[0]


def _insert(task: Insert) -> Inserted:
    written, capacity = [task.table.keys, task.table.stamps], task.table.capacity
    each_key = task.wanted.shape, jnp.int32
    keys, stamps, slots, fresh, evictions = _call(
        abi.INSERT,
        [*written, task.keys, task.wanted, task.stamp],
        [*((x.shape, x.dtype) for x in written), each_key, each_key, ((), jnp.uint32)],
        {0: 0, 1: 1},
        capacity=np.uint32(capacity),
    )
    return Inserted(slots, fresh, evictions, HashTable(keys, stamps, capacity))


BACKEND: Backend = {
    Job: Implementation(_step, _supports_job),
    Bags: Implementation(_sum_bags, _supports_bags),
    RowDots: Implementation(one_by_one(_dot_rows), _supports_dots),
    Overwrite: Implementation(one_by_one(_overwrite), _supports_overwrite),
    Find: Implementation(one_by_one(_find)),
    Insert: Implementation(one_by_one(_insert)),
}


def _convertible(arrays: Sequence[Array], dtype: jnp.dtype) -> bool:
    """Says whether the kernels compute in `dtype`, and can load each array as that type."""
    return dtype in _FLOATS and all(x.dtype == dtype or is_half(x.dtype) for x in arrays)


def _optional(x: Array | None) -> ArrayLike:
    return _ABSENT if x is None else x


def _scalars(job: Job) -> list[ArrayLike]:
    history = job.step.hyper.get("history")
    return [
        _stack(abi.scalars_of(job.step), job.dtype),
        _ABSENT if history is None else history.astype(job.dtype),
        _optional(job.seed),
    ]


_stack = jax.jit(lambda xs, dtype: jnp.stack([jnp.asarray(x, dtype) for x in xs]), static_argnums=1)


def _gradient(job: Job) -> list[ArrayLike]:
    grad = job.grad
    if not job.step.rule.reads_grad:
        return [grad.ids, _ABSENT, _ABSENT, _ABSENT]
    weights = grad.weights
    if weights is not None:
        weights = jnp.broadcast_to(weights.astype(job.dtype), grad.ids.shape)
    return [grad.ids, grad.values, _optional(grad.source), _optional(weights)]


def _call(
    handler: str,
    operands: Sequence[ArrayLike],
    results: Sequence[tuple[tuple[int, ...], DTypeLike]],
    aliases: dict[int, int] | None = None,
    **attributes: object,
) -> Sequence[Array]:
    """Calls a handler. `aliases` maps each operand that is updated in place to its result."""
    operands = varying_alike(operands)
    # Inside shard_map, results vary between devices as the operands do.
    like = jax.typeof(operands[0])
    whole = like.sharding.update(spec=jax.P())
    types = [
        like.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=whole)
        for shape, dtype in results
    ]
    return jax.ffi.ffi_call(handler, types, input_output_aliases=aliases)(*operands, **attributes)

"""The operations on rows within one device: a kernel on the CPU if there is one, and otherwise XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import blocks, xla
from .entries import Entries
from .kernels import arrays, cpu_backend
from .mesh import varying_alike, within
from .precision import widen
from .rule import Step, arithmetic_dtype


def sum_duplicates(entries: Entries) -> Entries:
    """Summed entries whose padding holds zeros. Half precision becomes float32."""
    if entries.slots == 0:
        values = entries.values[:0].astype(widen(entries.values.dtype))
        return Entries(entries.ids[:0], values, entries.table_rows, summed=True)
    native = arrays.can_step(Step(), entries, None, ())
    return _run(xla.sum_duplicates, arrays.sum_duplicates, native, entries)


def read_rows(table: Array, rows: Array, table_rows: int, row_shape: tuple[int, ...]) -> Array:
    """The rows that summed entries name. Padding reads as some row of the table."""
    if len(rows) == 0 or table_rows == 0:
        return jnp.zeros((len(rows), *row_shape), table.dtype)
    return xla.read_rows(jnp.asarray(table), rows, table_rows, row_shape)


def write_rows(table: Array, entries: Entries) -> Array:
    """The table with the rows of summed entries replaced."""
    if entries.values.size == 0:
        return jnp.asarray(table)
    native = arrays.can_step(Step(), entries, table, ())
    return _run(xla.write_rows, arrays.write_rows, native, table, entries)


def add_rows(table: Array, entries: Entries, seed: Array | None = None) -> Array:
    """The table plus the entries, rounded once, and stochastically if there is a seed."""
    if entries.values.size == 0:
        return jnp.asarray(table)
    native = arrays.can_step(Step(), entries, table, ())
    return _run(xla.add_rows, arrays.add_rows, native, table, entries, seed)


def step_rows(
    step: Step, entries: Entries, param: Array | None, state: tuple[Array, ...]
) -> tuple[Entries, tuple[Array, ...]]:
    """The update, as summed entries, and the state after a step on the touched rows."""
    if entries.values.size == 0:
        summed = sum_duplicates(entries)
        values = summed.values.astype(arithmetic_dtype(entries.values, param, *state))
        return Entries(summed.ids, values, entries.table_rows, summed=True), state
    native = arrays.can_step(step, entries, param, state) and cpu_backend() == "native"
    on_cpu = arrays.step_rows if native else blocks.step_rows if blocks.helps(entries) else None
    return _compiled(xla.step_rows, on_cpu)(step, entries, param, state)


def _run(
    portable: Callable[..., Any], kernel: Callable[..., Any], supported: bool, *args: Any
) -> Any:
    return _compiled(portable, kernel if supported and cpu_backend() == "native" else None)(*args)


@functools.cache
def _compiled(
    portable: Callable[..., Any], kernel: Callable[..., Any] | None
) -> Callable[..., Any]:
    run = portable
    if kernel is not None:
        run = twin(
            functools.partial(lax.platform_dependent, cpu=kernel, default=portable), portable
        )

    @jax.jit
    def on_rows(*args: Any) -> Any:
        with within(args):
            return run(*varying_alike(args))

    return on_rows


def twin(fast: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, which has no derivative and no batching rule, with those of `portable`."""
    batchable = jax.custom_batching.custom_vmap(lambda *args: fast(*args))

    @batchable.def_vmap
    def batch(_: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        results = jax.vmap(portable, axes)(*args)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *args: batchable(*args))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(portable, primals, tangents))
    return lambda *args: differentiable(*args)

"""What a back end is, and which one gets each task on one device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._compat import is_stored, is_traced
from ..._types import Tree
from ..entries import Entries
from ..hash_table import Find, Insert, Inserted
from ..job import Bags, Job, Overwrite, Result, RowDots, Task
from ..kernels import cpu_choice, ffi
from ..mesh import use_mesh_of, varying_alike
from ..xla import cpu as xla_cpu
from ..xla import gpu as xla_gpu
from ..xla import reference as xla
from .fallback import with_fallback_rules
from .lowering import traced_late, unless_exported


class Backend(Protocol):
    """A module with these functions. They are traced, and get only tasks that it supports."""

    def __hash__(self) -> int: ...

    def supports(self, task: Task) -> bool: ...

    def step(self, jobs: Sequence[Job]) -> list[Result]:
        """All the tables of a step come at once, so that it may share one call or one sort."""

    def sum_bags(self, bags: Bags) -> Array: ...

    def dot_rows(self, dots: RowDots) -> Array: ...

    def overwrite(self, task: Overwrite) -> Array: ...

    def find(self, task: Find) -> Array: ...

    def insert(self, task: Insert) -> Inserted: ...


def _backends() -> dict[str, tuple[Backend, ...]]:
    """For each platform, in order of preference. `xla` takes what is left, there and elsewhere."""
    on_cpu: dict[str, tuple[Backend, ...]] = {
        "native": (ffi, xla_cpu),
        "xla": (xla_cpu,),
        "xla_gpu": (xla_gpu,),
    }
    return {"cpu": on_cpu[cpu_choice()], "cuda": (xla_gpu,)}


T = TypeVar("T", bound=Task)
# Runs some tasks of one kind on one back end.
Operation = Callable[[Backend, list[T]], list[Tree]]
# For each platform that has a use for more than `xla`, each task's back end.
Plan = tuple[tuple[str, tuple[Backend, ...]], ...]


def step(jobs: Sequence[Job]) -> list[Result]:
    if not is_traced(jobs):  # jax.debug_nans would look at the padding.
        jobs = [
            dataclasses.replace(j, output="cleared") if j.output == "update" else j for j in jobs
        ]
    results = iter(_run(_step, [job for job in jobs if not job.grad.is_empty]))
    return [_touch_nothing(job) if job.grad.is_empty else next(results) for job in jobs]


def sum_bags(bags: Bags) -> Array:
    return _run(_sum_bags, [bags])[0] if suits_a_call(bags.table, bags.ids) else xla.sum_bags(bags)


def dot_rows(dots: RowDots) -> Array:
    return _run(_dot_rows, [dots])[0] if suits_a_call(dots.table, dots.ids) else xla.dot_rows(dots)


def overwrite(task: Overwrite) -> Array:
    return _run(_overwrite, [task])[0] if task.ids.size and task.table.size else task.table


def find(task: Find) -> Array:
    return _run(_find, [task])[0] if len(task.keys) else jnp.zeros(0, jnp.int32)


def insert(task: Insert) -> Inserted:
    if len(task.keys):
        return _run(_insert, [task])[0]
    return Inserted(jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32), jnp.uint32(0), task.table)


def suits_a_call(table: Array, ids: Array) -> bool:
    """A kernel needs its table in memory, whereas XLA casts or scales only the rows that it gathers."""
    return ids.size > 0 and (len(table) <= ids.size or is_stored(table))


def _step(backend: Backend, jobs: list[Job]) -> list[Result]:
    return backend.step(jobs)


def _sum_bags(backend: Backend, tasks: list[Bags]) -> list[Array]:
    return list(map(backend.sum_bags, tasks))


def _dot_rows(backend: Backend, tasks: list[RowDots]) -> list[Array]:
    return list(map(backend.dot_rows, tasks))


def _overwrite(backend: Backend, tasks: list[Overwrite]) -> list[Array]:
    return list(map(backend.overwrite, tasks))


def _find(backend: Backend, tasks: list[Find]) -> list[Array]:
    return list(map(backend.find, tasks))


def _insert(backend: Backend, tasks: list[Insert]) -> list[Inserted]:
    return list(map(backend.insert, tasks))


def _touch_nothing(job: Job) -> Result:
    if job.param is not None and job.writes_param:
        return Result(jnp.asarray(job.param), job.state)
    grad, norms = job.grad, job.output == "squared_norms"
    ids = xla.coalesce(grad).ids if grad.slots else grad.ids[:0]
    dtype = jnp.finfo(job.dtype).dtype if norms else job.dtype
    values = jnp.zeros_like(ids, dtype, shape=(len(ids), *(() if norms else grad.row_shape)))
    return Result(Entries(ids, values, grad.table_rows, summed=True), job.state)


def _run(operation: Operation[T], tasks: list[T]) -> list[Tree]:
    plan = []
    for platform, backends in _backends().items():
        chosen = tuple(next((b for b in backends if b.supports(task)), xla) for task in tasks)
        if any(backend is not xla for backend in chosen):
            plan.append((platform, chosen))
    return _compiled(operation, tuple(plan))(tasks) if tasks else []


@functools.cache
def _compiled(operation: Operation[T], plan: Plan) -> Callable[[list[T]], list[Tree]]:
    """The platform is known only when a program is lowered, so the plan becomes a branch for each."""

    def shared_out(chosen: tuple[Backend, ...], tasks: list[T]) -> list[Tree]:
        results = {
            backend: iter(
                operation(backend, [t for t, b in zip(tasks, chosen, strict=True) if b is backend])
            )
            for backend in dict.fromkeys(chosen)
        }
        return [next(results[backend]) for backend in chosen]

    run: Callable[[list[T]], list[Tree]] = functools.partial(operation, xla)
    if plan:
        branches = {
            platform: functools.partial(
                traced_late if xla_gpu in chosen else unless_exported,
                functools.partial(shared_out, chosen),
                run,
            )
            for platform, chosen in plan
        }
        fast = functools.partial(lax.platform_dependent, default=run, **branches)
        run = with_fallback_rules(fast, run, fast_primal=operation in (_sum_bags, _dot_rows))

    @jax.jit
    def on_rows(tasks: list[T]) -> list[Tree]:
        with use_mesh_of(tasks):
            return run(varying_alike(tasks))

    return on_rows

"""Gives each task to the best back end for the platform that a program is lowered for.

This module names no operation. A new operation needs a `Task`, an entry in the reference back end,
and an entry in each other back end that has faster code for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ..._compat import BACKEND_CALL
from ..._types import Tree
from ..kernels import cpu_choice, ffi
from ..mesh import use_mesh_of, varying_alike
from ..task import Backend, Implementation, ResultT, Task
from ..xla import cpu, gpu, reference
from .fallback import with_fallback_rules
from .lowering import traced_late, unless_exported

# The back ends that each value of JAXSPARSE_CPU_BACKEND stands for, in order of preference.
_ON_CPU: dict[str, tuple[Backend, ...]] = {
    "native": (ffi.BACKEND, cpu.BACKEND),
    "xla": (cpu.BACKEND,),
    "xla_gpu": (gpu.BACKEND,),
}
# Pairs of a platform and the implementation of each task there. Other platforms get the reference.
_Plan = tuple[tuple[str, tuple[Implementation, ...]], ...]


def run(task: Task[ResultT]) -> ResultT:
    """Runs one task, as `run_all` does, and returns its result."""
    return run_all([task])[0]


def run_all(tasks: Sequence[Task[ResultT]]) -> list[ResultT]:
    """Runs tasks on one device, with one call for all those that go to the same back end.

    Args:
        tasks: Tasks of one type. For tables on a mesh, see `sharding/operations.py`.

    Returns:
        The result of each task, in order.
    """
    if not tasks:
        return []
    kind = type(tasks[0])
    portable = reference.BACKEND[kind]
    worthwhile = [task.is_worth_a_call for task in tasks]
    called = [task for task, worth in zip(tasks, worthwhile, strict=True) if worth]
    results = iter(_jitted(portable, _plan(called), kind.is_lookup)(called) if called else ())
    return [
        next(results) if worth else portable.run([task])[0]
        for task, worth in zip(tasks, worthwhile, strict=True)
    ]


def jit_as_backend_call(function: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """Jits a function under the name by which code that reads jaxprs knows a back end's call."""
    function.__name__ = BACKEND_CALL
    return jax.jit(function)


def _plan(tasks: Sequence[Task[Any]]) -> _Plan:
    """Chooses each task's implementation, for every platform that beats the reference on any."""
    kind = type(tasks[0])
    portable = reference.BACKEND[kind]
    plan = []
    for platform, backends in {"cpu": _ON_CPU[cpu_choice()], "cuda": (gpu.BACKEND,)}.items():
        candidates = [backend[kind] for backend in backends if kind in backend]
        chosen = tuple(next((c for c in candidates if c.supports(t)), portable) for t in tasks)
        if any(choice is not portable for choice in chosen):
            plan.append((platform, chosen))
    return tuple(plan)


@functools.cache
def _jitted(portable: Implementation, plan: _Plan, is_lookup: bool) -> Callable[[Tree], Tree]:
    """Builds the jitted function that carries out a plan.

    The platform is known only when a program is lowered, so the function holds a branch for each.
    """
    run_tasks: Callable[[Tree], Tree] = portable.run
    if plan:
        branches = {
            platform: functools.partial(
                traced_late if any(choice.traced_late for choice in chosen) else unless_exported,
                functools.partial(_run_grouped, chosen),
                portable.run,
            )
            for platform, chosen in plan
        }
        fast = functools.partial(lax.platform_dependent, default=portable.run, **branches)
        run_tasks = with_fallback_rules(fast, portable.run, fast_primal=is_lookup)

    def call(tasks: Tree) -> Tree:
        with use_mesh_of(tasks):
            return run_tasks(varying_alike(tasks))

    return jit_as_backend_call(call)


def _run_grouped(chosen: Sequence[Implementation], tasks: Sequence[Task[Any]]) -> list[Tree]:
    """Calls each implementation once, with all its tasks, and returns the results in task order."""
    groups: dict[Implementation, list[Task[Any]]] = {}
    for choice, task in zip(chosen, tasks, strict=True):
        groups.setdefault(choice, []).append(task)
    results = {choice: iter(choice.run(group)) for choice, group in groups.items()}
    return [next(results[choice]) for choice in chosen]

"""A new operation needs its task and its implementations, and no edit to the dispatcher."""

import dataclasses

import jax
import numpy as np

from jaxsparse._backend import dispatch
from jaxsparse._backend.task import Implementation, Task, one_by_one
from jaxsparse._backend.xla import cpu, reference


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Double(Task):
    x: jax.Array


def test_a_new_task_goes_to_the_back_end_that_supports_it_or_else_to_the_reference(monkeypatch):
    monkeypatch.setenv("JAXSPARSE_CPU_BACKEND", "xla")
    # The fast form is wrong on purpose, so that each result shows which form made it.
    fast = Implementation(
        lambda tasks: [task.x * 10 * len(tasks) for task in tasks], lambda task: task.x.ndim == 1
    )
    monkeypatch.setitem(reference.BACKEND, Double, Implementation(one_by_one(lambda t: t.x * 2)))
    monkeypatch.setitem(cpu.BACKEND, Double, fast)
    tasks = [Double(np.ones(shape, "float32")) for shape in [(1,), (1, 1), (2,)]]
    with jax.default_device(jax.devices("cpu")[0]):
        results = dispatch.run_all(tasks)
        slope = jax.grad(lambda x: dispatch.run(Double(x)).sum())(np.ones(1, "float32"))
    assert [result.tolist() for result in results] == [[20], [[2]], [20, 20]]
    assert slope.tolist() == [2]

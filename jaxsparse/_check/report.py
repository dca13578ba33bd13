"""check_step and its report."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from .._types import Tree, TreeDef
from . import compiled, traced
from .compiled import Buffer
from .filtered import unfiltered
from .problems import Argument, Table


class StepReport:
    """What `check_step` found. Printing it shows each table, and then the problems.

    Attributes:
        problems: Each names a table, the cause, the source line where it is known, and the fix.
            Empty if the step's cost follows the batch.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self.problems: list[str] = [problem for table in tables for problem in table.problems()]
        self._lines = list(map(_describe, tables)) or ["The step looks up rows in no argument."]

    def __repr__(self) -> str:
        problems = [f"- {problem}" for problem in self.problems]
        return "\n".join([*self._lines, "Problems:" if problems else "No problems.", *problems])


def check_step(step: Callable[..., Tree], /, *args: Tree, **kwargs: Tree) -> StepReport:
    """Compiles a jitted step, runs nothing, and reports whether its cost follows the batch.

    A table is an argument in which the step looks rows up. The report finds a table or state that is
    not donated, `jax.grad` in place of `jaxsparse.grad`, a dense use, a copy, and other table-sized
    work. XLA's choices depend on shapes and devices, so check with the real ones.

    Args:
        step: A function made by `jax.jit`, `flax.nnx.jit` or `equinox.filter_jit`.
        *args: Its arguments. Arrays may be `jax.ShapeDtypeStruct`s, and none is donated.
        **kwargs: Its keyword arguments.

    Returns:
        A report to print, whose `problems` is a list of strings, empty if all is well.

    >>> def step(table, ids):
    ...     return jaxsparse.apply_updates(table, jaxsparse.grad(lambda t: -t[ids].sum())(table))
    >>> table, ids = jax.ShapeDtypeStruct((10**6, 64), "float32"), jnp.array([3, 7])
    >>> jaxsparse.check_step(jax.jit(step, donate_argnums=0), table, ids).problems
    []
    >>> jaxsparse.check_step(jax.jit(step), table, ids).problems[0][:47]
    'table is not donated, so every step copies it. '
    """
    if hasattr(step, "donate_rest"):
        step, args, kwargs = unfiltered(step, args, kwargs)
    if not hasattr(step, "trace"):
        raise TypeError(
            f"step is a {type(step).__name__} that jax.jit did not make, and only a jitted step can "
            "stay in place. Pass jax.jit(step, donate_argnums=...) itself, then its arguments."
        )
    program = step.trace(*args, **kwargs)
    program = getattr(program, "traced", program)  # flax.nnx.jit wraps it.
    summary, executable = traced.summarize(program.jaxpr), program.lower().compile()
    buffers = iter(compiled.buffers(executable.as_text()))
    structure: TreeDef
    infos, structure = jax.tree.flatten(program.args_info)
    # JAX leaves unused arguments out of the program, and gives them no sharding.
    placed = structure.flatten_up_to(executable.input_shardings)
    names = program.jaxpr.jaxpr.debug_info.arg_names or [""] * len(infos)
    arguments = [
        Argument(
            name or f"argument {i}",
            str(info.dtype),
            info.donated,
            uses,
            Buffer(uses.shape, overwritten=False) if sharding is None else next(buffers),
        )
        for i, (name, info, uses, sharding) in enumerate(
            zip(names, infos, summary.uses, placed, strict=True)
        )
    ]
    floats = [i for i, info in enumerate(infos) if jnp.issubdtype(info.dtype, jnp.inexact)]
    return StepReport(
        [
            Table(arguments[i], [arguments[j] for j in state], summary.densified.get(uses.shape))
            for i, state in _tables(arguments, floats).items()
            for uses in [summary.uses[i]]
        ]
    )


def _tables(arguments: Sequence[Argument], floats: Sequence[int]) -> dict[int, list[int]]:
    """The position of each table, and those of its state."""
    tables: dict[int, list[int]] = {i: [] for i in floats if arguments[i].uses.lookups}
    for j, other in enumerate(arguments):
        if j in tables or not other.changes:
            continue
        owners = [i for i in tables if _may_own(arguments[i], other, j)]
        if owners:
            tables[max(owners, key=lambda i: _shared_ending(arguments[i].name, other.name))].append(
                j
            )
        elif _few_rows_written(other):  # Its gradient was made outside the step.
            tables[j] = []
    return tables


def _may_own(table: Argument, other: Argument, position: int) -> bool:
    if position in table.uses.returned_with:
        return True
    alike = table.uses.rows_written and other.uses.rows_written
    alike &= _few_rows_written(table) == _few_rows_written(other)
    return alike and table.uses.shape[0] == other.uses.shape[0]


def _few_rows_written(array: Argument) -> bool:
    return array.uses.rows_written and not array.uses.all_rows_written


def _shared_ending(name: str, other: str) -> int:
    """optax keeps each leaf's state at a path that ends like the leaf's own."""
    return max(n for n in range(len(name) + 1) if other.endswith(name[len(name) - n :]))


def _describe(table: Table) -> str:
    def place(arrays: Sequence[Argument]) -> str:
        return "in place" if all(x.in_place for x in arrays) else "copied"

    own = table.weights
    parts = [
        f"{own.dtype}{list(own.uses.shape)}",
        "not trained" if table.gradient == "none" else f"{table.gradient} gradient",
        place([own]),
        f"state {place(table.state)}" if table.state else "no state",
        f"{'native' if own.buffer.on_kernels else 'xla'} back end",
    ]
    return f"{own.name}: {', '.join(parts)}"

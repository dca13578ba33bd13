"""Defines `check_step` and its report, and decides which arguments are tables and which their state."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from .._types import Tree, TreeDef
from . import compiled, traced
from .compiled import Buffer
from .filtered import unfiltered
from .problems import Argument, Table


class StepReport:
    """Holds what `check_step` found. Printing it shows each table, and then the problems.

    Attributes:
        problems: Messages that each name a table, the cause, the source line where it is known, and the
            fix. The list is empty if the step's cost follows the batch.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self.problems: list[str] = [problem for table in tables for problem in table.problems()]
        self._lines = list(map(_describe, tables)) or ["The step looks up rows in no argument."]

    def __repr__(self) -> str:
        problems = [f"- {problem}" for problem in self.problems]
        return "\n".join([*self._lines, "Problems:" if problems else "No problems.", *problems])


def check_step(step: Callable[..., Tree], /, *args: Tree, **kwargs: Tree) -> StepReport:
    """Compiles a jitted step without running it, and reports whether its cost follows the batch.

    A table is an argument in which the step looks rows up. The report finds a table or state that is
    not donated, `jax.grad` in place of `jaxsparse.grad`, a dense use, a copy, and other table-sized
    work. XLA's choices depend on shapes and devices, so check with the real ones.

    Args:
        step: A function made by `jax.jit`, `flax.nnx.jit` or `equinox.filter_jit`.
        *args: The step's arguments. Arrays may be `jax.ShapeDtypeStruct`s. Real arrays stay valid, even
            where the step would donate them.
        **kwargs: The step's keyword arguments.

    Returns:
        A report to print. Its `problems` is a list of strings, which is empty if all is well.

    >>> def step(table, ids):
    ...     return jaxsparse.apply_updates(table, jaxsparse.grad(lambda t: -t[ids].sum())(table))
    >>> table, ids = jax.ShapeDtypeStruct((10**6, 64), "float32"), jnp.array([3, 7])
    >>> jaxsparse.check_step(jax.jit(step, donate_argnums=0), table, ids).problems
    []
    >>> jaxsparse.check_step(jax.jit(step), table, ids).problems[0][:47]
    'table is not donated, so every step copies it. '
    """
    if hasattr(step, "donate_rest"):  # Made by equinox.filter_jit.
        step, args, kwargs = unfiltered(step, args, kwargs)
    if not hasattr(step, "trace"):
        raise TypeError(
            f"step is a {type(step).__name__} that jax.jit did not make, and only a jitted step can "
            "stay in place. Pass jax.jit(step, donate_argnums=...) itself, then its arguments."
        )
    program = step.trace(*args, **kwargs)
    program = getattr(program, "traced", program)  # flax.nnx.jit wraps JAX's traced program.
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
    """Maps each table's position among the arguments to the positions of its state arrays."""
    tables: dict[int, list[int]] = {i: [] for i in floats if arguments[i].uses.lookups}
    for j, other in enumerate(arguments):
        if j in tables or not other.changes:
            continue
        owners = [i for i in tables if _may_own(arguments[i], other, j)]
        if owners:
            owner = max(owners, key=lambda i: _shared_ending(arguments[i].name, other.name))
            tables[owner].append(j)
        elif _few_rows_written(other):  # A table whose gradient was computed outside the step.
            tables[j] = []
    return tables


def _may_own(table: Argument, other: Argument, position: int) -> bool:
    """Returns whether `other`, the argument at `position`, could be state of `table`.

    It could if a dense step mixes it into the new table, or if both have equally many rows and a sparse
    step writes them alike.
    """
    if position in table.uses.returned_with:
        return True
    alike = table.uses.rows_written and other.uses.rows_written
    alike &= _few_rows_written(table) == _few_rows_written(other)
    return alike and table.uses.shape[0] == other.uses.shape[0]


def _few_rows_written(array: Argument) -> bool:
    return array.uses.rows_written and not array.uses.all_rows_written


def _shared_ending(name: str, other: str) -> int:
    """Returns the length of the common suffix of two names.

    optax keeps each leaf's state at a path that ends like the leaf's, so the longest suffix finds the
    owner.
    """
    return max(n for n in range(len(name) + 1) if other.endswith(name[len(name) - n :]))


def _describe(table: Table) -> str:
    """Returns the report's line for one table."""

    def place(arrays: Sequence[Argument]) -> str:
        return "in place" if all(x.in_place for x in arrays) else "copied"

    weights = table.weights
    parts = [
        f"{weights.dtype}{list(weights.uses.shape)}",
        "not trained" if table.gradient == "none" else f"{table.gradient} gradient",
        place([weights]),
        f"state {place(table.state)}" if table.state else "no state",
        f"{'native' if weights.buffer.on_kernels else 'xla'} back end",
    ]
    return f"{weights.name}: {', '.join(parts)}"

"""Defines `check_step` and its report, and decides which arguments are tables and which their state."""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from .._tables import IdMap
from .._types import Tree, TreeDef
from . import compiled, traced
from .compiled import Buffer
from .filtered import unfiltered
from .hints import hints
from .problems import Argument, Map, Table


class StepReport:
    """Holds what `check_step` found. Printing it shows each table, the problems and the hints.

    Attributes:
        problems: Messages that each name a table, the cause, the source line where it is known, and the
            fix. The list is empty if the step's cost follows the batch.
        hints: Messages about costs on the CPU that do not grow with a table, each with its fix: over
            32 MB of temporaries without `keep_memory`, and a step that runs off the kernels.
    """

    def __init__(self, tables: Sequence[Table | Map], hints: Iterable[str]) -> None:
        self.problems: list[str] = [problem for table in tables for problem in table.problems()]
        self.hints: list[str] = list(hints)
        self._lines = [x.describe() for x in tables] or ["The step looks up rows in no argument."]

    def __repr__(self) -> str:
        verdict = "\n- ".join(["Problems:", *self.problems]) if self.problems else "No problems."
        separator = "\n" if self.problems else " "
        hints = [f"Hint: {hint}" for hint in self.hints]
        return "\n".join([*self._lines, separator.join([verdict, *hints[:1]]), *hints[1:]])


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
        A report to print. Its `problems` is a list of strings, which is empty if all is well. Its
        `hints` is a list of strings about other costs that can be avoided.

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
    id_maps = _id_maps(structure)
    batch_size = max((uses.most_ids for uses in summary.uses), default=0)
    memory = executable.memory_analysis()
    temporaries = memory.temp_size_in_bytes if memory else 0
    tables = [
        Table(arguments[i], [arguments[j] for j in state], densified, batch_size, temporaries)
        for i, state in _tables(arguments, floats, set().union(*id_maps)).items()
        for densified in [summary.densified.get(arguments[i].uses.shape)]
    ]
    maps = [
        Map(arrays[0].name.removesuffix(".keys"), arrays)
        for positions in id_maps
        if (arrays := [arguments[i] for i in positions if arguments[i].changes])
    ]
    return StepReport([*tables, *maps], hints(executable, tables, temporaries))


def _id_maps(structure: TreeDef) -> list[list[int]]:
    """Returns, for each `IdMap` among the arguments, the positions of its arrays."""
    if (node := structure.node_data()) and node[0] is IdMap:
        return [list(range(structure.num_leaves))]
    found, start = [], 0
    for child in structure.children():
        found += [[start + i for i in positions] for positions in _id_maps(child)]
        start += child.num_leaves
    return found


def _tables(
    arguments: Sequence[Argument], floats: Sequence[int], in_maps: set[int]
) -> dict[int, list[int]]:
    """Maps each table's position among the arguments to the positions of its state arrays."""
    tables: dict[int, list[int]] = {i: [] for i in floats if arguments[i].uses.is_table}
    for j, other in enumerate(arguments):
        if j in tables or j in in_maps or not other.changes:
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

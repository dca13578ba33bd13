"""Finds costs of a step on the CPU that do not grow with the table, but are easy to avoid."""

from collections.abc import Iterator, Sequence

import jax

from .._backend import cpu_backend, largest_kept_block
from .problems import Table


def hints(
    executable: jax.stages.Compiled, tables: Sequence[Table], temporaries: int
) -> Iterator[str]:
    """Yields a message for each such cost of a compiled step, given its bytes of `temporaries`."""
    shardings = jax.tree.leaves((executable.input_shardings, executable.output_shardings))
    if {device.platform for x in shardings for device in x.device_set} != {"cpu"}:
        return
    if temporaries > largest_kept_block():
        yield (
            f"The step has {temporaries >> 20} MB of temporaries, which glibc returns to "
            "the system after every step, so the next step faults them in again. Call "
            "jaxsparse.keep_memory() right after your imports, or use a smaller batch."
        )
    if names := [table.weights.name for table in tables if _is_off_the_kernels(table)]:
        fix = (
            "The kernels take float32, float64, bfloat16 and float16, and one number for each "
            "hyperparameter. Check the dtypes of the table and of its state."
            if cpu_backend() == "native"
            else "jaxsparse.cpu_backend() is 'xla'. Unset JAXSPARSE_CPU_BACKEND, and if a warning then "
            "says that the kernels are unavailable, follow its advice."
        )
        yield f"The step of {', '.join(names)} runs in XLA, which is slower than the CPU kernels. {fix}"


def _is_off_the_kernels(table: Table) -> bool:
    """Returns whether a table's step is sparse, and XLA writes its rows or those of its state."""
    written = (x for x in (table.weights, *table.state) if x.uses.rows_written)
    frozen = table.weights.uses.idle_write
    return (
        table.gradient == "sparse"
        and not frozen
        and not all(x.buffer.kernel_writes for x in written)
    )

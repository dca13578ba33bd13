"""Times the README's opening programs, which are read from the README so that the two cannot differ.

The README has a dense program for JAX and one for torch. Each defines `step` and calls it once, and
is followed by a diff that makes it sparse.
"""

import itertools
import pathlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .jax_steps import flat
from .measure import Contender
from .workloads import BATCHES

ROWS = 1_000_000
_README = pathlib.Path(__file__).parents[1] / "README.md"


def programs(framework: str, rows: int = ROWS) -> tuple[str, str]:
    """Returns the source of one of the README's programs, before and after its diff.

    Args:
        framework: "jax" or "torch", the program's first import.
        rows: The length to give the table.

    Raises:
        ValueError: If the diff removes a line that the program lacks.
    """
    blocks = re.findall(r"```\w+\n(.*?)```", _README.read_text("utf-8"), re.DOTALL)
    blocks = [block.replace(f"{ROWS:_}", str(rows)) for block in blocks]
    dense, diff = next(
        pair for pair in itertools.pairwise(blocks) if pair[0].startswith(f"import {framework}")
    )
    lines, place = dense.splitlines(), 0
    for line in diff.splitlines():
        if line.startswith("-"):
            place = lines.index(line[1:])
            del lines[place]
        else:
            lines.insert(place, line[1:])
    return dense, "\n".join(lines)


def in_jax(rows: int = ROWS) -> dict[str, Contender]:
    """Returns the JAX program under dense optax and under jaxsparse."""
    dense, sparse = programs("jax", rows)
    return {"dense": _in_jax(dense, dense=True), "jaxsparse": _in_jax(sparse, dense=False)}


def in_torch(rows: int = ROWS) -> dict[str, Contender]:
    """Returns the torch program under torch's SparseAdam, under torch's Adam and under the bridge."""
    dense, bridge = programs("torch", rows)
    sparse = dense.replace("optim.Adam", "optim.SparseAdam")
    sparse = re.sub(r"(EmbeddingBag\(.*)\)", r"\1, sparse=True)", sparse)
    return {
        "SparseAdam": _in_torch(sparse, dense=False),
        "dense": _in_torch(dense, dense=True),
        "bridge": _in_torch(bridge, dense=False),
    }


def run(program: str) -> dict[str, Any]:
    """Runs a program, and returns the names that it defines."""
    names: dict[str, Any] = {}
    exec(program, names)
    return names


def _batches(rows: int, shape: tuple[int, ...]) -> np.ndarray:
    """Draws other ids for each batch, since the rows of one repeated batch would stay in the cache."""
    return np.random.default_rng(0).integers(rows, size=(BATCHES, *shape))


def _in_jax(program: str, dense: bool) -> Contender:
    names = run(program)
    # Starting anew lets the race compare first steps, in which dense and lazy Adam agree.
    table, update = jnp.zeros_like(names.pop("table")), names["step"]
    state = names["state"] = names["tx"].init(table)
    batches = list(map(jnp.array, _batches(len(table), names["ids"].shape)))

    def step(i: int) -> None:
        nonlocal table, state
        table, state = jax.block_until_ready(update(table, state, batches[i]))

    return Contender(step, lambda: flat([table]), slow=dense, first_step_only=True)


def _in_torch(program: str, dense: bool) -> Contender:
    names = run(program)
    table = names["bag"].weight.detach().zero_()
    names["optimizer"].state.clear()
    batches = torch.tensor(_batches(len(table), names["ids"].shape))
    return Contender(lambda i: names["step"](batches[i]), lambda: flat([table]), slow=dense)

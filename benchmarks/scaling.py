"""Times a step on a table that is sharded by rows over 1, 2 and 4 devices, and prints JSON.

It runs in a process of its own, since virtual devices must be configured before JAX starts.
"""

import dataclasses
import functools
import json
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse

from .jax_steps import LAZY, flat
from .measure import Contender, race
from .workloads import SHARDED, Batch

_COLLECTIVE = (
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-done)?\("
)


def exchanged_bytes(program: str) -> int:
    """Returns the bytes on one device of the results of a compiled program's collectives."""
    shapes = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", " ".join(re.findall(_COLLECTIVE, program)))
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in shapes
    )


def sharded(devices: int, batches: list[Batch]) -> tuple[Contender, dict[str, int]]:
    """Returns a contender on that many devices, and the bytes that each holds and exchanges."""
    mesh, tx = jax.make_mesh((devices,), ("d",), devices=jax.devices()[:devices]), LAZY["adam"]
    split = NamedSharding(mesh, P("d"))

    def loss(table: Any, ids: Any, values: Any) -> Any:
        return jnp.sum((jaxsparse.embedding_bag(table, ids) - values) ** 2)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(table: Any, state: Any, batch: Batch) -> Any:
        return jaxsparse.apply_gradients(tx, jaxsparse.grad(loss)(table, *batch[0]), state, table)

    table = jnp.zeros((SHARDED.rows[0], SHARDED.width), device=split)
    with jax.set_mesh(mesh):
        state, inputs = jax.jit(tx.init)(table), jax.device_put(batches, split)
    compiled = update.lower(table, state, inputs[0]).compile()

    def step(i: int) -> None:
        nonlocal table, state
        table, state = jax.block_until_ready(compiled(table, state, inputs[i]))

    memory: Any = compiled.memory_analysis()
    counts = {
        "held_bytes": memory.argument_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "exchanged_bytes": exchanged_bytes(compiled.as_text() or ""),
    }
    return Contender(step, lambda: flat([np.asarray(table)])), counts


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    batches = SHARDED.batches()
    built = {str(n): sharded(n, batches) for n in (1, 2, 4) if n <= jax.device_count()}
    timings = race({name: contender for name, (contender, _) in built.items()}, "1", rounds=2)
    print(json.dumps({name: dataclasses.asdict(timings[name]) | built[name][1] for name in built}))


if __name__ == "__main__":
    main()

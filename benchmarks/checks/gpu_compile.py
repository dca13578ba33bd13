"""Compiles whole steps for an H100, without one, and fails if any is over its limits.

It needs JAX's CUDA plugin, ptxas and libdevice, and JAX_PLATFORMS=cpu: `make gpu-compile`.
"""

import math
import pathlib
import re
import sys
import tempfile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental import topologies

import jaxsparse

# NVIDIA's figures for the H100 SXM5, in the text form of XLA's GpuTargetConfigProto.
_H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_350_000_000_000,
    "device_memory_size": 85_000_000_000,
}


class Case(NamedTuple):
    """Describes a step to compile, and the most launches and temporary memory that it may take."""

    name: str
    rows: tuple[int, ...]
    width: int
    bags: int
    bag: int
    launches: int
    temporaries: float  # In ids × width × 4 bytes.
    tx: optax.GradientTransformation = jaxsparse.adam(1e-3)
    two_calls: bool = False
    swap_loops: int = 0


_ONE = Case("one table, bags of 30", (10_000_000,), 128, 8_192, 30, 29, 1.3)
_MANY = Case(
    "26 tables, bags of 8", tuple(range(100_000, 2_600_001, 100_000)), 64, 4_096, 8, 6 * 26, 1.5
)
CASES = (
    _ONE,
    _ONE._replace(name="the same, in two calls", two_calls=True),
    _ONE._replace(name="the same, row-wise Adagrad", tx=jaxsparse.rowwise_adagrad(0.1)),
    _ONE._replace(name="one table, bags of 200", bag=200),
    # XLA has a native atomic sum only for rows that it can divide into vectors.
    _ONE._replace(name="one table of width 50, bags of 40", width=50, bag=40, swap_loops=1),
    _MANY,
    _MANY._replace(name="26 tables of width 20, bags of 20", width=20, bag=20, swap_loops=1),
    # The gradient of bags of one id is a row for each id, whatever the optimizer does.
    Case("FBGEMM's published workload", (16_800_000,), 128, 2**20, 1, 29, 2.1),
)


class Counts(NamedTuple):
    """Holds what is counted in a compiled step."""

    launches: int
    temporaries: float
    table_copies: int
    swap_loops: int  # Kernels that add atomically by compare-and-swap, which is slow on hot ids.


def h100() -> jax.sharding.Sharding:
    """Returns a sharding on an H100 that is only described, and so can be compiled for."""
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    name = 'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    target = f"{name} gpu_device_info {{ {fields} }}"
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def lower(case: Case, device: jax.sharding.Sharding) -> jax.stages.Lowered:
    """Lowers the case's whole step for `device`, with its tables and state donated."""

    def loss(tables: list[Array], ids: list[Array], targets: Array) -> Array:
        pooled = jnp.concatenate(list(map(jaxsparse.embedding_bag, tables, ids)), axis=1)
        return jnp.mean((pooled - targets) ** 2)

    def step(tables: list[Array], state: Any, ids: list[Array], targets: Array) -> Any:
        value, grads = jaxsparse.value_and_grad(loss)(tables, ids, targets)
        if not case.two_calls:
            return *jaxsparse.apply_gradients(case.tx, grads, state, tables), value
        updates, state = case.tx.update(grads, state, tables)
        return jaxsparse.apply_updates(tables, updates), state, value

    tables = [jax.ShapeDtypeStruct((rows, case.width), jnp.float32) for rows in case.rows]
    ids = [jax.ShapeDtypeStruct((case.bags, case.bag), jnp.int32)] * len(tables)
    targets = jax.ShapeDtypeStruct((case.bags, len(tables) * case.width), jnp.float32)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device),
        (tables, jax.eval_shape(case.tx.init, tables), ids, targets),
    )
    return jax.jit(step, donate_argnums=(0, 1)).lower(*arguments)


def count(case: Case, lowered: jax.stages.Lowered) -> Counts:
    """Compiles a step, and reads its counts from the HLO, the PTX and the memory analysis."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "llvm|ptx"})
        ptx = "".join(path.read_text() for path in pathlib.Path(folder).glob("*.ptx"))
    text, memory = compiled.as_text() or "", compiled.memory_analysis()
    entry = text.partition("\nENTRY")[2]
    if ".entry" not in ptx or not entry or re.search(r" (while|conditional|call)\(", entry):
        sys.exit(
            f"{case.name}: there is no PTX, or there is control flow, so nothing can be counted."
        )
    assert memory is not None
    copied = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", text)
    sizes = {rows * case.width for rows in case.rows}
    return Counts(
        len(re.findall(r" (?:fusion|custom-call|sort|copy)\(", entry)),
        memory.temp_size_in_bytes / (len(case.rows) * case.bags * case.bag * case.width * 4),
        sum(math.prod(map(int, shape.split(","))) in sizes for shape in copied),
        sum(bool(re.search(r"atom\S*\.cas", kernel)) for kernel in ptx.split(".entry")),
    )


def main() -> None:
    device, failed = h100(), []
    print("| Step | Launches | Temporaries | Table copies | Compare-and-swap loops |")
    print("|---|---|---|---|---|")
    for case in CASES:
        found = count(case, lower(case, device))
        limits = Counts(case.launches, case.temporaries, 0, case.swap_loops)
        cells = (f"{x:.3g} (limit {limit})" for x, limit in zip(found, limits, strict=True))
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
        failed += [case.name] * any(x > limit for x, limit in zip(found, limits, strict=True))
    if failed:
        sys.exit(f"Over a limit: {'; '.join(failed)}")


if __name__ == "__main__":
    main()

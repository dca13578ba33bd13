"""Trains a table that is sharded by rows, in one process or several, and resumes from checkpoints."""

import argparse
import functools
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse
from common import launcher
from common.options import positive

WIDTH, BATCH, BAG = 32, 240, 4
tx = optax.chain(jaxsparse.clip_by_global_norm(1.0), jaxsparse.adam(0.02))


def initial(rows: int) -> tuple[dict[str, Array], Any]:
    head = jax.random.normal(jax.random.key(0), (WIDTH,)) / WIDTH**0.5
    params = {"table": jnp.zeros((rows, WIDTH), out_sharding=P("devices")), "head": head}
    return params, tx.init(params)


def loss(params: dict[str, Array], ids: Array, labels: Array) -> Array:
    scores = jaxsparse.embedding_bag(params["table"], ids) @ params["head"]
    return optax.sigmoid_binary_cross_entropy(scores, labels).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(params: Any, state: Any, ids: Array, labels: Array) -> tuple[Any, Any, Array]:
    value, grads = jaxsparse.value_and_grad(loss)(params, ids, labels)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def batch(number: int, rows: int, sharding: NamedSharding) -> list[Array]:
    """Returns synthetic clicks that depend only on the step's number, so a resumed run is the same."""
    ids = np.random.default_rng(number).zipf(1.3, (BATCH, BAG)) % rows * 7919 % rows
    arrays = ids.astype(np.int32), (np.sin(ids).sum(1) > 0).astype(np.float32)
    return [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]


def train(args: argparse.Namespace) -> None:
    """Trains from the latest checkpoint, or from the start, up to step `args.steps`."""

    def say(message: str) -> None:
        if jax.process_index() == 0:
            print(message, flush=True)

    devices = jax.device_count()
    if args.rows % devices or BATCH % devices:
        sys.exit(
            f"error: --rows ({args.rows}) and the batch ({BATCH}) must divide by {devices} devices."
        )
    mesh = jax.make_mesh((devices,), ("devices",))
    say(f"{devices} devices in {jax.process_count()} processes, back end {jaxsparse.cpu_backend()}")
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with jax.set_mesh(mesh):
        carry = jax.jit(initial, static_argnums=0)(args.rows)
    with ocp.CheckpointManager(args.checkpoints.absolute(), options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            # Restoring into this run's shardings is what lets the number of devices change.
            carry = manager.restore(done, args=ocp.args.StandardRestore(carry))
            say(f"resumed from step {done}")
        for number in range(done + 1, args.steps + 1):
            *new, value = step(*carry, *batch(number, args.rows, NamedSharding(mesh, P("devices"))))
            carry = tuple(jax.block_until_ready(new))
            if number % args.save_every == 0 or number == args.steps:
                manager.save(number, args=ocp.args.StandardSave(carry))
                manager.wait_until_finished()
                say(f"step {number}: loss {float(value):.4f}, saved")
    say(f"finished; the checkpoints are in {args.checkpoints}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--processes", type=positive, default=1, help="in the whole job")
    parser.add_argument(
        "--devices", type=positive, default=2, help="virtual CPU devices in each process"
    )
    parser.add_argument("--rows", type=positive, default=240_000, help="of the table")
    parser.add_argument("--steps", type=positive, default=200, help="in all, counting earlier runs")
    parser.add_argument("--save-every", type=positive, default=50, help="steps between checkpoints")
    parser.add_argument(
        "--checkpoints", type=pathlib.Path, default="out/checkpoints", help="a shared folder"
    )
    parser.add_argument(
        "--coordinator", help="host:port of process 0, when you start each one yourself"
    )
    parser.add_argument("--process-id", type=int, help="this process's number, with --coordinator")
    args = parser.parse_args()
    if (args.coordinator is None) != (args.process_id is None):
        parser.error("--coordinator and --process-id go together")
    if args.processes > 1 and not args.coordinator:
        return launcher.launch([sys.executable, *sys.argv], args.processes)

    jax.config.update("jax_num_cpu_devices", args.devices)
    if args.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        # On the CPU, only process 0 finds its programs in JAX's persistent cache. Under JAX 0.12
        # a cached program and a newly compiled one then wait for each other for ever.
        jax.config.update("jax_enable_compilation_cache", False)
        loopback = args.coordinator if args.coordinator.startswith("127.") else None
        jax.distributed.initialize(
            args.coordinator, args.processes, args.process_id, coordinator_bind_address=loopback
        )
    train(args)


if __name__ == "__main__":
    main()

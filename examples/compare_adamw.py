"""Trains the text classifier with dense, lazy and exact AdamW, from the same initial weights."""

import functools
import statistics
import time
from typing import Any

import jax
import optax
from tqdm import tqdm

import jaxsparse
from common import text_task
from common.text_task import LEARNING_RATE, Split, Task
from text_classifier import Params, accuracy, initial, loss

OPTIMIZERS: dict[str, Any] = {
    "lazy": jaxsparse.adamw,
    "dense": optax.adamw,
    "exact": jaxsparse.exact_adamw,
}
WEIGHT_DECAY = 0.1


def train(task: Task, name: str) -> tuple[Params, list[float], float]:
    """Returns the final parameters, the accuracy after each epoch and the median seconds per step."""
    steps = task.epochs * task.steps_per_epoch
    tx = OPTIMIZERS[name](optax.linear_schedule(LEARNING_RATE, 0, steps), weight_decay=WEIGHT_DECAY)
    grad: Any = jax.grad if name == "dense" else jaxsparse.grad

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, batch: Split) -> tuple[Params, Any]:
        if name == "exact":  # Rows must get their pending steps before the loss reads them.
            params, state = jaxsparse.catch_up(
                params, state, jaxsparse.rows_read(loss)(params, batch)
            )
        grads = grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = initial(task.classes)
    state, curve, seconds = tx.init(params), [], []
    with tqdm(desc=name, total=steps, unit="step") as bar:
        for epoch in range(task.epochs):
            for batch in text_task.batches(task.train, epoch):
                start = time.perf_counter()
                params, state = jax.block_until_ready(step(params, state, batch))
                seconds.append(time.perf_counter() - start)
                bar.update()
            if name == "exact":  # Evaluation may read any row.
                params, state = jax.jit(jaxsparse.catch_up, donate_argnums=(0, 1))(params, state)
            curve.append(accuracy(params, task.test))
    return params, curve, statistics.median(seconds)


def main() -> None:
    task = text_task.from_command_line(__doc__, "out/compare_adamw.png")
    runs = {name: train(task, name) for name in OPTIMIZERS}
    dense = runs["dense"][0]["table"]
    print(
        "| AdamW | Held-out accuracy | A step, ms | Distance from the dense table |\n|---|---|---|---|"
    )
    for name, (params, curve, seconds) in runs.items():
        distance = optax.tree.norm(params["table"] - dense) / optax.tree.norm(dense)
        print(f"| {name} | {curve[-1]:.1%} | {seconds * 1e3:.1f} | {distance:.1e} |")
    curves = {
        f"{name}, {seconds * 1e3:.1f} ms a step": curve
        for name, (_, curve, seconds) in runs.items()
    }
    text_task.save_plot(curves, task.plot)


if __name__ == "__main__":
    main()

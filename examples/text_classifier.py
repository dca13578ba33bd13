"""Trains a bag-of-n-grams text classifier whose table has a million rows."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from tqdm import tqdm

import jaxsparse
from common import text_task
from common.text_task import LEARNING_RATE, ROWS, WIDTH, Split, Task

Params = dict[str, Array]
# Each optimizer, with its first learning rate. Adam's state is twice the table, and row-wise RMSprop's
# is 8 bytes a row. RMSprop's rate was chosen on the validation split of CLINC150.
OPTIMIZERS: dict[str, tuple[Callable[..., optax.GradientTransformation], float]] = {
    "adam": (jaxsparse.adam, LEARNING_RATE),
    "rowwise_rmsprop": (jaxsparse.rowwise_rmsprop, 3 * LEARNING_RATE),
}


def initial(classes: int, rows: int = ROWS) -> Params:
    head = jax.random.normal(jax.random.key(0), (WIDTH, classes)) / WIDTH**0.5
    return {"table": jnp.zeros((rows, WIDTH)), "head": head, "bias": jnp.zeros(classes)}


@jax.jit
def logits(params: Params, ids: Array) -> Array:
    bags = jaxsparse.embedding_bag(params["table"], ids, combiner="mean")
    return bags @ params["head"] + params["bias"]


def loss(params: Params, batch: Split) -> Array:
    scores = logits(params, batch.ids)
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch.labels).mean()


def accuracy(params: Params, split: Split) -> float:
    hits = (logits(params, ids).argmax(-1) == labels for ids, labels in text_task.chunks(split))
    return sum(int(hit.sum()) for hit in hits) / len(split.labels)


def make_step(tx: optax.GradientTransformation, grad: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a jitted training step that uses `grad`, which is `jaxsparse.grad` or `jax.grad`."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))  # Donation lets the table change in place.
    def step(params: Params, state: Any, batch: Split) -> tuple[Params, Any]:
        grads = grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(task: Task, optimizer: str = "adam") -> tuple[list[float], float]:
    """Returns the held-out accuracy after each epoch, and the median seconds per step."""
    build, first_rate = OPTIMIZERS[optimizer]
    rate = optax.linear_schedule(first_rate, 0, task.epochs * task.steps_per_epoch)
    tx = optax.chain(jaxsparse.clip_by_global_norm(1.0), build(rate))
    step, params = make_step(tx, jaxsparse.grad), initial(task.classes)
    state, curve, seconds = tx.init(params), [], []
    with tqdm(total=task.epochs * task.steps_per_epoch, unit="step") as bar:
        for epoch in range(task.epochs):
            for batch in text_task.batches(task.train, epoch):
                start = time.perf_counter()
                params, state = jax.block_until_ready(step(params, state, batch))
                seconds.append(time.perf_counter() - start)
                bar.update()
            curve.append(accuracy(params, task.test))
            bar.set_postfix_str(f"held-out accuracy {curve[-1]:.1%}")
    return curve, statistics.median(seconds)


def time_dense_steps(task: Task) -> float:
    """Returns the median seconds per step of the same model under dense optax, for comparison."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LEARNING_RATE))
    step, params = make_step(tx, jax.grad), initial(task.classes)
    state, seconds = tx.init(params), []
    for batch in itertools.islice(itertools.cycle(text_task.batches(task.train, 0)), 6):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, batch))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = text_task.command_line(__doc__, "out/text_classifier.png")
    parser.add_argument(
        "--optimizer", choices=OPTIMIZERS, default="adam", help="default: %(default)s"
    )
    args, corpus, names = text_task.read(parser)
    task = text_task.make_task(args, corpus, names)
    curve, lazy = train(task, args.optimizer)
    dense = time_dense_steps(task)
    print(f"held-out accuracy: {curve[-1]:.1%}")
    print(f"back end: {jaxsparse.cpu_backend()}, on {jax.default_backend()}")
    print(
        f"a step: {lazy * 1e3:.2f} ms; with dense optax.adam: {dense * 1e3:.0f} ms ({dense / lazy:.0f}x)"
    )
    text_task.save_plot({f"jaxsparse.{args.optimizer}": curve}, task.plot)


if __name__ == "__main__":
    main()

"""Trains ComplEx (Trouillon et al., 2016) on a knowledge graph, with their recipe for WN18."""

import argparse
import collections
import functools
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxsparse
from common import triples
from common.tables import DataError
from common.triples import Graph

DIMENSIONS, PENALTY, RATE, EPS, BATCHES_AN_EPOCH = 150, 0.03, 0.5, 1e-8, 100
Complex = tuple[Array, Array]  # Real and imaginary parts.
Params = dict[str, Complex]


def initial(graph: Graph, seed: int) -> Params:
    rng = np.random.default_rng(seed)

    def table(rows: int) -> Array:
        return jnp.array(rng.standard_normal((rows, DIMENSIONS), np.float32))

    counts = {"entity": graph.entities, "relation": graph.relations}
    return {name: (table(rows), table(rows)) for name, rows in counts.items()}


def rows(table: Complex, ids: Array) -> Complex:
    return table[0][ids], table[1][ids]


def product(x: Complex, y: Complex) -> Complex:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def loss(params: Params, batch: Array) -> Array:
    """Returns the penalised logistic loss. The batch's first half is true, and its second false."""
    head, tail = rows(params["entity"], batch[:, 0]), rows(params["entity"], batch[:, 2])
    relation = rows(params["relation"], batch[:, 1])
    query = product(head, relation)
    scores = jnp.sum(query[0] * tail[0] + query[1] * tail[1], axis=1)
    labels = jnp.where(jnp.arange(len(batch)) < len(batch) // 2, 1, -1)
    squares = sum(jnp.mean(part**2) for part in (*head, *relation, *tail))
    return jax.nn.softplus(-labels * scores).mean() + PENALTY * squares


def batches(graph: Graph, steps: int, seed: int) -> Iterator[np.ndarray]:
    """Yields true triples, followed by copies of them with a random head or tail."""
    rng, size = (
        np.random.default_rng(seed),
        max(len(graph.train) // BATCHES_AN_EPOCH, min(len(graph.train), 64)),
    )
    for _ in range(steps):
        true = graph.train[rng.integers(len(graph.train), size=size)]
        false = true.copy()
        false[np.arange(size), 2 * rng.integers(2, size=size)] = rng.integers(
            graph.entities, size=size
        )
        yield np.concatenate([true, false])


def train(
    graph: Graph,
    steps: int,
    seed: int,
    tx: optax.GradientTransformation,
    grad: Callable[..., Any],
    name: str,
) -> tuple[Params, float]:
    """Returns the trained parameters and the mean seconds per step, leaving out the one that compiles."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, batch: Array) -> tuple[Params, Any]:
        grads = grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = initial(graph, seed)
    state, times = tx.init(params), []
    for batch in tqdm(batches(graph, steps, seed), name, steps, unit="step"):
        params, state = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter())
    return params, (times[-1] - times[0]) / (steps - 1)


@functools.partial(jax.jit, static_argnums=2)
def candidate_scores(params: Params, batch: Array, column: int) -> Array:
    """Scores each triple with every entity in place of its head (column 0) or its tail (column 2)."""
    real, imaginary = rows(params["relation"], batch[:, 1])
    relation = real, (imaginary if column == 2 else -imaginary)
    query = product(rows(params["entity"], batch[:, 2 - column]), relation)
    return query[0] @ params["entity"][0].T + query[1] @ params["entity"][1].T


def filtered_ranks(params: Params, graph: Graph) -> np.ndarray:
    """Ranks each test triple's head and tail among the entities not known to make a true triple.

    Tied candidates share the mean of their ranks.
    """
    ranks = []
    for column in (0, 2):
        known = collections.defaultdict(list)
        for triple in np.concatenate(graph[:3]).tolist():
            known[triple[2 - column], triple[1]].append(triple[column])
        for start in range(0, len(graph.test), 500):
            batch = graph.test[start : start + 500]
            for triple, scores in zip(
                batch, np.array(candidate_scores(params, batch, column)), strict=True
            ):
                true_score = scores[triple[column]]
                if np.isnan(true_score):
                    raise FloatingPointError("Training diverged: a score is NaN.")
                scores[known[triple[2 - column], triple[1]]] = -np.inf
                ranks.append(1 + (scores > true_score).sum() + (scores == true_score).sum() / 2)
    return np.array(ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="holds train.txt, valid.txt and test.txt")
    parser.add_argument("--steps", type=int, default=30_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        graph = triples.load(args.folder)
    except DataError as error:
        raise SystemExit(f"error: {error}") from None
    print(
        f"{graph.entities} entities, {graph.relations} relations, {len(graph.train)} training triples"
    )

    sparse, dense = jaxsparse.adagrad(RATE, 0.0, EPS), optax.adagrad(RATE, 0.0, EPS)
    params, seconds = train(graph, args.steps, args.seed, sparse, jaxsparse.grad, "training")
    _, dense_seconds = train(
        graph, min(args.steps, 100), args.seed, dense, jax.grad, "timing optax"
    )
    ranks = filtered_ranks(params, graph)
    hits = ", ".join(f"Hits@{k} {np.mean(ranks <= k):.3f}" for k in (1, 3, 10))
    print(f"filtered test MRR {np.mean(1 / ranks):.3f}, {hits}")
    print(f"training: {seconds * args.steps:.0f} s, {seconds * 1e3:.1f} ms a step")
    projected = dense_seconds * args.steps
    print(f"dense optax.adagrad: {dense_seconds * 1e3:.1f} ms a step, so about {projected:.0f} s")


if __name__ == "__main__":
    main()

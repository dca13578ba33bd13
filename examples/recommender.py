"""Trains a two-tower recommender in flax nnx, which represents a user by the items that they used.

The trained model is saved. With --recommend, the program loads that model and lists items for a user.
"""

import argparse
import functools
import itertools
import json
import pathlib
import shlex
import statistics
import time
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from scipy.sparse import csr_array
from tqdm import tqdm

import jaxsparse
from common import catalog
from common.catalog import Catalog, Interactions
from common.options import positive
from common.tables import DataError

WIDTH, BATCH, HISTORY, LEARNING_RATE = 64, 512, 32, 0.02
TOP, TESTED_USERS, TESTED_HISTORY = 20, 5_000, 256


class Batch(NamedTuple):
    """Holds, for each of some users, part of their history and one other item to predict."""

    history: np.ndarray  # [users, ids], padded with -1
    items: np.ndarray
    log_share: np.ndarray  # The logarithm of each item's share of all uses.


class TwoTowers(nnx.Module):
    """Embeds a history and an item, so that their dot product scores the item for that user."""

    def __init__(self, items: int, rngs: nnx.Rngs) -> None:
        self.history = nnx.Param(0.1 * rngs.normal((items, WIDTH)))
        self.mix = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.items = nnx.Embed(items, WIDTH, rngs=rngs)

    def user(self, history: Array | np.ndarray) -> Array:
        pooled = jaxsparse.embedding_bag(self.history[...], history, combiner="mean")
        return pooled + self.mix(jnp.tanh(pooled))


def loss(model: TwoTowers, batch: Batch) -> Array:
    """Returns a softmax loss whose negatives are the batch's other items, corrected for their frequency.

    Yi et al., "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item Recommendations", 2019.
    """
    scores = model.user(batch.history) @ model.items(jnp.asarray(batch.items)).T - batch.log_share
    labels = jnp.arange(len(scores))
    repeated = (batch.items[:, None] == batch.items) & (labels[:, None] != labels)
    return optax.softmax_cross_entropy_with_integer_labels(
        jnp.where(repeated, -1e9, scores), labels
    ).mean()


def histories(
    used: csr_array, users: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns up to `size` consecutive items of each user, from a random start, padded with -1."""
    starts, counts = used.indptr[users, None], np.diff(used.indptr)[users, None]
    places = (rng.integers(counts) + np.arange(size)) % counts
    return np.where(np.arange(size) < counts, used.indices[starts + places], -1).astype(np.int32)


def batches(used: csr_array) -> Iterator[Batch]:
    """Yields random uses without end. The item to predict is masked out of its user's history."""
    rng, owners = np.random.default_rng(0), used.nonzero()[0]
    log_share = np.log(np.maximum(used.sum(0), 1) / used.nnz).astype(np.float32)
    while True:
        picks = rng.integers(used.nnz, size=BATCH)
        history, items = (
            histories(used, owners[picks], HISTORY, rng),
            used.indices[picks].astype(np.int32),
        )
        yield Batch(np.where(history == items[:, None], -1, history), items, log_share[items])


def train(
    data: Interactions, tx: optax.GradientTransformation, grad: Callable[..., Any], steps: int
) -> tuple[TwoTowers, float]:
    """Returns the trained model and the median seconds per step."""
    model = TwoTowers(data.train.shape[1], nnx.Rngs(0))
    optimizer, seconds = nnx.Optimizer(model, tx, wrt=nnx.Param), []

    @nnx.jit(donate_argnums=(0, 1))  # Donation lets the tables change in place.
    def step(model: TwoTowers, optimizer: nnx.Optimizer, batch: Batch) -> Array:
        value, grads = grad(loss)(model, batch)
        optimizer.update(model, grads)
        return value

    with tqdm(itertools.islice(batches(data.train), steps), total=steps, unit="step") as bar:
        for batch in bar:
            start = time.perf_counter()
            value, _ = jax.block_until_ready((step(model, optimizer, batch), model.history[...]))
            seconds.append(time.perf_counter() - start)
            bar.set_postfix_str(f"loss {value:.2f}", refresh=False)
    return model, statistics.median(seconds)


def recall(data: Interactions, score: Callable[[np.ndarray], Array | np.ndarray]) -> float:
    """Returns the mean share of a user's held-out items that are among their `TOP` best unused items."""
    rng, shares = np.random.default_rng(0), []
    tested = rng.permutation(np.flatnonzero(data.test.sum(1)))[:TESTED_USERS]
    for users in np.split(tested, range(100, len(tested), 100)):
        scores = score(histories(data.train, users, TESTED_HISTORY, rng))
        scores = np.where(data.train[users].toarray(), -np.inf, scores)
        best = np.argpartition(-scores, min(TOP, scores.shape[1]) - 1)[:, :TOP]
        wanted = data.test[users].toarray()
        shares += list(np.take_along_axis(wanted, best, 1).sum(1) / wanted.sum(1))
    return statistics.fmean(shares)


@nnx.jit
def all_scores(model: TwoTowers, history: np.ndarray) -> Array:
    return model.items.attend(model.user(history))


def named_weights(model: TwoTowers) -> dict[str, nnx.Variable[Array]]:
    """Returns the model's parameters by path, such as "mix/kernel"."""
    nodes = nnx.iter_graph(model)
    return {"/".join(map(str, path)): x for path, x in nodes if isinstance(x, nnx.Param)}


def save(path: pathlib.Path, model: TwoTowers, used: csr_array, names: Catalog) -> None:
    """Writes all that `recommend` needs: the weights, each user's items, and the catalog."""
    arrays: dict[str, Any] = {name: x[...] for name, x in named_weights(model).items()}
    partial = path.with_name(f"{path.name}.partial")  # An interruption leaves the old model whole.
    with partial.open("wb") as file:
        np.savez(file, names=json.dumps(names), used=used.indices, starts=used.indptr, **arrays)
    partial.replace(path)


def load(path: pathlib.Path) -> tuple[TwoTowers, csr_array, Catalog]:
    """Reads what `save` has written, or raises `DataError`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            names = Catalog(*json.loads(saved["names"].item()))
            model = nnx.eval_shape(lambda: TwoTowers(len(names.items), nnx.Rngs(0)))
            for name, weight in named_weights(model).items():
                weight.set_value(jnp.asarray(saved[name]))
            parts = np.ones(len(saved["used"]), bool), saved["used"], saved["starts"]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is not a saved recommender ({error}). Train one first, by running this program "
            "without --recommend, or name another with --model."
        ) from None
    return model, csr_array(parts, shape=tuple(map(len, names))), names


def recommend(path: pathlib.Path, user: str, count: int) -> list[tuple[str, float]]:
    """Returns the saved model's best items that `user` had not used, best first, with their scores."""
    model, used, names = load(path)
    if (user := unicodedata.normalize("NFC", user)) not in names.users:  # The reader does so too.
        raise DataError(
            f"{path} was not trained on a user {user!r}. Pass an id from the training file, such as "
            f"{names.users[0]!r}."
        )
    history = used[[names.users.index(user)]].indices
    scores = np.asarray(all_scores(model, history[None]))[0]
    ranked = np.argsort(-scores, kind="stable")
    return [(names.items[i], float(scores[i])) for i in ranked[~np.isin(ranked, history)][:count]]


def train_and_save(args: argparse.Namespace) -> None:
    """Trains on the files that the command line names, saves the model, and prints its recall."""
    data, names = catalog.load(args.data, args.test, args.user_column, args.item_column)
    args.model.parent.mkdir(parents=True, exist_ok=True)
    (users, items), uses = data.train.shape, data.train.nnz
    print(
        f"{users} users, {items} items, {uses} training and {data.test.nnz} held-out interactions"
    )

    steps = args.epochs * -(-uses // BATCH)
    rate = optax.linear_schedule(LEARNING_RATE, 0, steps)
    model, lazy = train(data, jaxsparse.adam(rate), jaxsparse.nnx.value_and_grad, steps)
    save(args.model, model, data.train, names)
    _, dense = train(data, optax.adam(rate), nnx.value_and_grad, 20)
    ours, popularity = recall(data, functools.partial(all_scores, model)), data.train.sum(0)
    print(
        f"held-out Recall@{TOP}: {ours:.3f}; most popular: {recall(data, lambda _: popularity):.3f}"
    )
    print(
        f"a step: {lazy * 1e3:.2f} ms; with dense optax.adam: {dense * 1e3:.2f} ms ({dense / lazy:.1f}x)"
    )
    options = shlex.join([f"--model={args.model}", f"--recommend={names.users[0]}"])
    print(f"saved the model; for a user's recommendations, run again with {options}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        help="a CSV or TSV of user and item ids (default: which of Python's functions use which methods)",
    )
    parser.add_argument(
        "--test",
        type=pathlib.Path,
        help="a file like --data to test on (default: a fifth of each user's items is held out)",
    )
    parser.add_argument("--user-column", help="the name of the column of users")
    parser.add_argument("--item-column", help="the name of the column of items")
    parser.add_argument("--epochs", type=positive, default=10, help="default: %(default)s")
    parser.add_argument(
        "--model",
        type=pathlib.Path,
        default="out/recommender.npz",
        help="the file of the saved model (default: %(default)s)",
    )
    parser.add_argument(
        "--recommend",
        metavar="USER",
        help="print the saved model's items for USER, and do not train",
    )
    parser.add_argument(
        "--top", type=positive, default=10, help="how many items to print (default: %(default)s)"
    )
    args = parser.parse_args()
    if args.test and not args.data:
        parser.error("--test needs the training file as --data")
    if args.data and args.recommend is not None:
        parser.error(
            "--recommend reads the saved model. Train on --data first, in a run of its own"
        )
    if args.model.is_dir():
        parser.error(f"--model must name a file, but {args.model} is a folder")
    try:
        if args.recommend is None:
            train_and_save(args)
        else:
            for item, score in recommend(args.model, args.recommend, args.top):
                print(f"{item}\t{score:.3f}")
    except (DataError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

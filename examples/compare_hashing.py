"""Compares an id map with the hashing trick, by training the streaming classifier at each table size."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from matplotlib.figure import Figure

import jaxsparse
from common import text_task
from common.options import positive
from streaming_text import Texts, accuracy, encode, initial, train_epoch


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hashing:
    """Implements the hashing trick with `IdMap`'s methods. Ids may share a row, and are never evicted."""

    capacity: int

    def lookup(self, keys: ArrayLike) -> Array:
        return (jnp.asarray(keys)[..., 0] % self.capacity).astype(jnp.int32)

    def assign(self, keys: ArrayLike, where: ArrayLike) -> tuple[Array, Array, Self]:
        return jnp.where(where, self.lookup(keys), -1), jnp.zeros(0, jnp.int32), self


METHODS: dict[str, Callable[[int], jaxsparse.IdMap]] = {
    "hashing trick": lambda rows: cast(jaxsparse.IdMap, Hashing(rows)),
    "IdMap": jaxsparse.IdMap,
    "IdMap, min_count=4": functools.partial(jaxsparse.IdMap, min_count=4),
}


def final_accuracy(
    id_map: jaxsparse.IdMap, train: Texts, test: Texts, classes: int, epochs: int
) -> float:
    """Trains a new model that uses `id_map`, and returns its held-out accuracy."""
    model = initial(classes, id_map)
    for epoch in range(epochs):
        model = train_epoch(model, train, epoch)
    return accuracy(model, test)


def save_plot(
    sizes: Sequence[int], curves: Mapping[str, Sequence[float]], distinct: int, path: pathlib.Path
) -> None:
    """Plots accuracy by table size, with a line at the number of `distinct` n-grams."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ["o-", "s-", "x--"], strict=True):
        axes.plot(sizes, 100 * np.array(curve), style, label=name)
    axes.axvline(distinct, color="grey", linestyle=":", label="distinct n-grams in training")
    axes.set(xscale="log", xlabel="rows in the table", ylabel="held-out accuracy, %")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
    print(f"plot: {path}")


def main() -> None:
    parser = text_task.command_line(__doc__, "out/compare_hashing.png")
    sizes = [2**n for n in range(10, 19)]
    parser.add_argument("--rows", type=positive, nargs="+", default=sizes, help="the tables' sizes")
    args, corpus, names = text_task.read(parser)
    train, test = (encode(split, names) for split in corpus)
    distinct = len(np.unique(train.keys[train.present], axis=0))
    print(f"{distinct} distinct n-grams in training")
    print(f"| Rows | {' | '.join(METHODS)} |\n|---|{'---|' * len(METHODS)}")
    sizes, curves = sorted(args.rows), {name: list[float]() for name in METHODS}
    for rows in sizes:
        for name, build in METHODS.items():
            curves[name].append(final_accuracy(build(rows), train, test, len(names), args.epochs))
        print(f"| {rows:,} |", *(f"{curve[-1]:.1%} |" for curve in curves.values()), flush=True)
    save_plot(sizes, curves, distinct, args.plot)


if __name__ == "__main__":
    main()

"""What the text classifiers share: the command line, hashed features, batches and the plot."""

import argparse
import itertools
import pathlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import text_files
from tables import DataError

ROWS, WIDTH, BATCH = 2**20, 64, 64
MAX_FEATURES = 256
DROPOUT = 0.3
LEARNING_RATE = 0.01


class Split(NamedTuple):
    ids: np.ndarray  # [examples, features], padded with -1
    labels: np.ndarray


class Task(NamedTuple):
    train: Split
    test: Split
    classes: int
    epochs: int
    plot: pathlib.Path

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.train.labels) // BATCH)


def from_command_line(
    description: str | None, plot: str, argv: Sequence[str] | None = None
) -> Task:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        help="text and labels as CSV or TSV, or CLINC150's JSON (default: Python's own library)",
    )
    parser.add_argument("--text-column", help="the name of the column of text")
    parser.add_argument("--label-column", help="the name of the column of labels")
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--plot", type=pathlib.Path, default=plot, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot must end in .png, .svg or .pdf")
    try:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        corpus = text_files.load(args.data, args.text_column, args.label_column)
    except (DataError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    names = sorted({label for split in corpus for _, label in split})
    train, test = (_encode(split, names) for split in corpus)
    print(
        f"{len(train.labels)} training and {len(test.labels)} held-out texts, {len(names)} labels"
    )
    return Task(train, test, len(names), args.epochs, args.plot)


def features(text: str) -> list[int]:
    """The rows of a text's words and pairs of words."""
    words = re.findall(r"\w+", text.casefold())
    pairs = map(" ".join, itertools.pairwise(["^", *words, "$"]))
    grams = dict.fromkeys([*words, *pairs])
    return [zlib.crc32(gram.encode(errors="replace")) % ROWS for gram in grams][:MAX_FEATURES]


def batches(split: Split, epoch: int) -> Iterator[Split]:
    """Shuffled batches of one size, in which some features are dropped by turning into padding."""
    rng = np.random.default_rng(epoch)
    order = rng.permutation(len(split.labels))
    for picks in np.resize(order, (-(-len(order) // BATCH), BATCH)):
        ids = split.ids[picks]
        yield Split(np.where(rng.random(ids.shape) < DROPOUT, -1, ids), split.labels[picks])


def chunks(split: Split) -> Iterator[Split]:
    """Every example once, for evaluation."""
    for start in range(0, len(split.labels), 512):
        yield Split(split.ids[start : start + 512], split.labels[start : start + 512])


def save_plot(curves: Mapping[str, Sequence[float]], path: pathlib.Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), itertools.cycle(["o-", "s-", "x--"])):
        axes.plot(range(1, len(curve) + 1), 100 * np.array(curve), style, label=name)
    axes.set(xlabel="epoch", ylabel="held-out accuracy, %", title="Learning curve")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
    print(f"learning curve: {path}")


def _encode(examples: list[text_files.Example], names: list[str]) -> Split:
    rows = [features(text) for text, _ in examples]
    ids = np.full((len(rows), max(map(len, rows))), -1, np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    numbers = {name: number for number, name in enumerate(names)}
    return Split(ids, np.array([numbers[label] for _, label in examples], np.int32))

"""Defines what the text classifiers share: the command line, features, batches and the plot."""

import argparse
import itertools
import pathlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from common import text_files
from common.options import positive
from common.tables import DataError

ROWS, WIDTH, BATCH = 2**20, 64, 64
MAX_FEATURES = 256
DROPOUT = 0.3
LEARNING_RATE = 0.01


class Split(NamedTuple):
    """Holds texts as rows of hashed n-grams, and the number of each text's label."""

    ids: np.ndarray  # [examples, features], padded with -1
    labels: np.ndarray


class Task(NamedTuple):
    """Holds the encoded data and the options of one training run."""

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
    """Parses the command line, and reads and encodes the data that it names.

    Args:
        description: The program's text for `--help`.
        plot: The default path of the learning curve.
        argv: The arguments, by default those of the process.

    Returns:
        The task to train on.
    """
    return make_task(*read(command_line(description, plot), argv))


def make_task(args: argparse.Namespace, corpus: text_files.Corpus, names: list[str]) -> Task:
    """Encodes the corpus, and returns the task to train on. The arguments are the result of `read`."""
    train, test = (_encode(split, names) for split in corpus)
    return Task(train, test, len(names), args.epochs, args.plot)


def command_line(description: str | None, plot: str) -> argparse.ArgumentParser:
    """Returns a parser of the shared options, to which a program may add more."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        help="text and labels as CSV or TSV, or CLINC150's JSON (default: Python's own library)",
    )
    parser.add_argument("--text-column", help="the name of the column of text")
    parser.add_argument("--label-column", help="the name of the column of labels")
    parser.add_argument("--epochs", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--plot", type=pathlib.Path, default=plot, help="default: %(default)s")
    return parser


def read(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None = None
) -> tuple[argparse.Namespace, text_files.Corpus, list[str]]:
    """Returns the parsed options, the corpus and its sorted labels, or exits with a message."""
    args = parser.parse_args(argv)
    if args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot must end in .png, .svg or .pdf")
    try:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        corpus = text_files.load(args.data, args.text_column, args.label_column)
    except (DataError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    names = sorted({label for split in corpus for _, label in split})
    print(
        f"{len(corpus.train)} training and {len(corpus.test)} held-out texts, {len(names)} labels"
    )
    return args, corpus, names


def ngrams(text: str) -> list[str]:
    """Returns a text's distinct words and pairs of neighbouring words, up to `MAX_FEATURES`."""
    words = re.findall(r"\w+", text.casefold())
    pairs = map(" ".join, itertools.pairwise(["^", *words, "$"]))
    return list(dict.fromkeys([*words, *pairs]))[:MAX_FEATURES]


def features(text: str) -> list[int]:
    """Returns the table row to which each of a text's n-grams hashes."""
    return [zlib.crc32(gram.encode(errors="replace")) % ROWS for gram in ngrams(text)]


def label_numbers(examples: list[text_files.Example], names: list[str]) -> np.ndarray:
    """Returns the position of each example's label in `names`."""
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[label] for _, label in examples], np.int32)


def draws(examples: int, features: int, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the examples of each shuffled batch, and a mask of the features that dropout removes.

    The last batch is filled up with repeats, so that all have one shape and the step compiles once.
    """
    rng = np.random.default_rng(epoch)
    for picks in np.resize(rng.permutation(examples), (-(-examples // BATCH), BATCH)):
        yield picks, rng.random((BATCH, features)) < DROPOUT


def batches(split: Split, epoch: int) -> Iterator[Split]:
    """Yields one epoch's batches, with dropped features turned into padding."""
    for picks, dropped in draws(len(split.ids), split.ids.shape[1], epoch):
        yield Split(np.where(dropped, -1, split.ids[picks]), split.labels[picks])


def chunks(split: Split) -> Iterator[Split]:
    """Yields every example once, in order and without dropout, for evaluation."""
    for start in range(0, len(split.labels), 512):
        yield Split(split.ids[start : start + 512], split.labels[start : start + 512])


def save_plot(curves: Mapping[str, Sequence[float]], path: pathlib.Path) -> None:
    """Plots each named curve of held-out accuracy by epoch, and saves the figure at `path`."""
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
    return Split(ids, label_numbers(examples, names))

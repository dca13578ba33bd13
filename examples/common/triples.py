"""Reads a knowledge graph from a folder that has train, valid and test tables of triples."""

import itertools
import pathlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from common import tables
from common.tables import DataError, Row

NAMES = (
    ("head", "head_id", "subject", "source", "h", "s"),
    ("relation", "relation_id", "predicate", "rel", "edge", "r", "p"),
    ("tail", "tail_id", "object", "target", "t", "o"),
)


class Graph(NamedTuple):
    """Holds three splits, each an `[n, 3]` array of head, relation and tail, and the counts of ids."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    entities: int
    relations: int


class _Table(NamedTuple):
    rows: list[Row]
    named: bool  # Whether a header with known names, or OpenKE's layout, gave the order of the columns.


def load(folder: pathlib.Path) -> Graph:
    """Reads a graph, and numbers its entities and relations in the order in which they first appear.

    Args:
        folder: Holds train.txt, test.txt and perhaps valid.txt, TSV or CSV files of those names, or
            OpenKE's train2id.txt and its like.

    Returns:
        The graph. Its `valid` split is empty if the folder has no such file.

    Raises:
        DataError: If a file is missing, or has a row that is not a triple.
    """
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. Give the one that holds train.txt and test.txt."
        )
    paths = {split: _find(folder, split) for split in ("train", "valid", "test")}
    splits = {split: _read(path) if path else _Table([], False) for split, path in paths.items()}
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    arrays = []
    for split, (rows, named) in splits.items():
        if not named:
            related = itertools.chain.from_iterable(table.rows for table in splits.values())
            rows = _below_header(paths[split] or folder, rows, related)
        if not rows and split != "valid":
            raise DataError(f"{folder} has no {split} triples. Put them in {split}.txt.")
        if split == "train" and not named:
            _note_column_order(folder, rows)
        triples = (triple for _, triple in rows)
        cells = zip(itertools.cycle([entities, relations, entities]), itertools.chain(*triples))
        numbers = [names.setdefault(name, len(names)) for names, name in cells]
        arrays.append(np.array(numbers, np.int32).reshape(-1, 3))
    tables.note_similar(folder, "entities", entities)
    tables.note_similar(folder, "relations", relations)
    return Graph(arrays[0], arrays[1], arrays[2], len(entities), len(relations))


def _read(path: pathlib.Path) -> _Table:
    with tables.blaming(path):
        rows = tables.split_rows(tables.read_text(path), only_ids=True)
        if path.stem.lower().endswith("2id") and rows and len(rows[0][1]) == 1:
            # OpenKE writes the number of triples, and then head, tail and relation.
            named: list[Row] | None = tables.select(rows[1:], (0, 2, 1), width=3)
        else:
            named = tables.named_columns(rows, NAMES)
        rows = tables.without_margins(path, rows) if named is None else named
        for line, cells in rows:
            if len(cells) != 3 or not all(cells):
                raise DataError(
                    f"line {line} is {cells}, but must be head<TAB>relation<TAB>tail. A table with "
                    "more columns needs a header that names those three."
                )
    return _Table(rows, named is not None)


def _below_header(path: pathlib.Path, rows: list[Row], related: Iterable[Row]) -> list[Row]:
    """Drops a header that does not name all three columns, and orders those that it does name."""
    body = tables.without_header(path, rows, related)
    if len(body) == len(rows):
        return rows
    return tables.select(body, tables.place_columns(rows[0][1], NAMES), width=3)


def _note_column_order(folder: pathlib.Path, rows: list[Row]) -> None:
    """Notes a middle column with too many distinct values to be likely to hold the relations."""
    heads, relations, tails = (len({cells[i] for _, cells in rows}) for i in range(3))
    if relations > min(heads, tails):
        tables.note(
            folder,
            "took the columns for head, relation and tail, though the second does not have the fewest "
            f"distinct values. The {'first' if heads < tails else 'third'} column looks like the "
            "relations. For another order, put those three names in a header",
        )


def _find(folder: pathlib.Path, split: str) -> pathlib.Path | None:
    """Returns the file whose name ends in the split's name, if the folder has one."""
    pattern = rf"(?i)(?!\.).*({'valid|dev' if split == 'valid' else split})(2id)?\.(txt|tsv|csv)"
    paths = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))
    paths = [path for path in paths if not path.stem.lower().endswith("2id")] or paths
    if len(paths) > 1:
        raise DataError(f"{folder} has several {split} files: {[p.name for p in paths]}. Keep one.")
    return paths[0] if paths else None

"""Reading a knowledge graph: a folder of train, valid and test tables of triples."""

import itertools
import pathlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from common import tables
from common.tables import DataError

Triple = list[str]  # head, relation, tail

NAMES = (
    ("head", "subject", "source", "h", "s"),
    ("relation", "predicate", "rel", "edge", "r", "p"),
    ("tail", "object", "target", "t", "o"),
)


class Graph(NamedTuple):
    """Each split is `[n, 3]`: head, relation, tail."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    entities: int
    relations: int


def load(folder: pathlib.Path) -> Graph:
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. Give the one that holds train.txt and test.txt."
        )
    splits = {split: _read_split(folder, split) for split in ("train", "valid", "test")}
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    arrays = []
    for split, triples in splits.items():
        if triples and _shares_no_name(triples[0], itertools.chain(*splits.values())):
            tables.note(folder, f"took {triples[0]} for the header of the {split} triples")
            triples = [triple for triple in triples if triple != triples[0]]
        if not triples and split != "valid":
            raise DataError(f"{folder} has no {split} triples. Put them in {split}.txt.")
        cells = zip(itertools.cycle([entities, relations, entities]), itertools.chain(*triples))
        numbers = [names.setdefault(name, len(names)) for names, name in cells]
        arrays.append(np.array(numbers, np.int32).reshape(-1, 3))
    return Graph(arrays[0], arrays[1], arrays[2], len(entities), len(relations))


def read(path: pathlib.Path) -> list[Triple]:
    with tables.blaming(path):
        rows = tables.read_rows(path)
        named = tables.named_columns(rows, NAMES)
        rows = rows if named is None else named
        for line, cells in rows:
            if len(cells) != 3 or not all(cells):
                raise DataError(f"line {line} is {cells}, but must be head<TAB>relation<TAB>tail.")
    return [cells for _, cells in rows]


def _shares_no_name(first: Triple, triples: Iterable[Triple]) -> bool:
    return all(triple == first or set(first).isdisjoint(triple) for triple in triples)


def _read_split(folder: pathlib.Path, split: str) -> list[Triple]:
    pattern = rf"(?i)(?!\.).*({'valid|dev' if split == 'valid' else split})\.(txt|tsv|csv)"
    paths = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))
    if len(paths) > 1:
        raise DataError(f"{folder} has several {split} files: {[p.name for p in paths]}. Keep one.")
    return read(paths[0]) if paths else []

"""Reading a knowledge graph: a folder of train, valid and test files of tab-separated triples."""

import pathlib
from typing import NamedTuple

import numpy as np

from text_files import DataError, decode, parse_rows

_HEADERS = (
    {"head", "subject", "h", "s"},
    {"relation", "predicate", "r", "p"},
    {"tail", "object", "t", "o"},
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
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}

    def number(names: dict[str, int], name: str) -> int:
        return names.setdefault(name, len(names))

    def numbered(split: str) -> np.ndarray:
        path = _find(folder, split)
        rows = [
            (number(entities, h), number(relations, r), number(entities, t))
            for h, r, t in (read(path) if path else [])
        ]
        if not rows and split != "valid":
            raise DataError(f"{folder} has no {split} triples. Put them in {split}.txt.")
        return np.array(rows, np.int32).reshape(-1, 3)

    train, valid, test = map(numbered, ("train", "valid", "test"))
    return Graph(train, valid, test, len(entities), len(relations))


def read(path: pathlib.Path) -> list[list[str]]:
    try:
        content = decode(path.read_bytes())
        rows = parse_rows(content, "\t") if content.strip() else []
        for line, cells in rows:
            if len(cells) != 3 or not all(cells):
                raise DataError(f"line {line} is {cells}, but must be head<TAB>relation<TAB>tail.")
    except (OSError, DataError) as error:
        raise DataError(f"{path}: {error}") from None
    triples = [cells for _, cells in rows]
    header = [cell.casefold() for cell in triples[0]] if triples else []
    order = [i for names in _HEADERS for i, cell in enumerate(header) if cell in names]
    if not all(names.intersection(header) for names in _HEADERS):
        return triples
    return [[cells[i] for i in order] for cells in triples if cells != triples[0]]


def _find(folder: pathlib.Path, split: str) -> pathlib.Path | None:
    names = ("valid", "dev") if split == "valid" else (split,)
    paths = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in (".txt", ".tsv")
        and path.stem.lower().endswith(names)
        and path.name[0] != "."
    )
    if len(paths) > 1:
        raise DataError(f"{folder} has several {split} files: {[p.name for p in paths]}. Keep one.")
    return paths[0] if paths else None

"""Reading labelled text: a table, CLINC150's JSON, or Python's own library."""

import itertools
import json
import pathlib
import random
import re
import sysconfig
import unicodedata
from typing import NamedTuple

from common import tables
from common.tables import DataError, Row

Example = tuple[str, str]  # text, label

PACKAGES = """
    asyncio collections concurrent ctypes email http importlib json logging multiprocessing
    unittest xml
"""
TEXT_NAMES = ("text", "sentence", "utterance", "query", "message", "review", "comment", "content")
LABEL_NAMES = ("label", "class", "category", "intent", "target", "topic", "sentiment", "tag")
ADVICE = "Put a header on the first line, and pass its names as --text-column and --label-column."


class Corpus(NamedTuple):
    train: list[Example]
    test: list[Example]


def load(
    path: pathlib.Path | None, text_column: str | None = None, label_column: str | None = None
) -> Corpus:
    if path is None:
        return _split(standard_library())
    with tables.blaming(path):
        if path.suffix.lower() == ".json":
            return _read_json(tables.read_text(path))
        return _split(_read_table(path, text_column, label_column))


def standard_library() -> list[Example]:
    """Paragraphs of source code, each labelled with its package."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    return [
        (paragraph, package)
        for package in PACKAGES.split()
        for file in sorted((root / package).rglob("*.py"))
        if "test" not in file.relative_to(root).parts
        for paragraph in re.split(r"\n\s*\n", file.read_text("utf-8"))
        if len(re.findall(r"\w+", paragraph)) >= 10
    ]


def _read_table(
    path: pathlib.Path, text_column: str | None, label_column: str | None
) -> list[Example]:
    rows = tables.read_rows(path)
    names = (
        [text_column] if text_column else TEXT_NAMES,
        [label_column] if label_column else LABEL_NAMES,
    )
    pairs = tables.named_columns(rows, names)
    if pairs is None and (text_column or label_column):
        raise DataError(f"no header names both {names[0][0]!r} and {names[1][0]!r}. {ADVICE}")
    pairs = _unnamed_columns(path, rows) if pairs is None else pairs
    if skipped := [line for line, cells in pairs if not all(cells)]:
        tables.note(
            path, f"skipped {len(skipped)} rows without a text or a label, from line {skipped[0]}"
        )
    examples = [(text, label) for _, (text, label) in pairs if text and label]
    spellings: dict[str, str] = {}
    merged = [(text, spellings.setdefault(_spelling(label), label)) for text, label in examples]
    if merged != examples:
        tables.note(path, "labels that differ only in case, spacing or a final period count as one")
    return merged


def _unnamed_columns(path: pathlib.Path, rows: list[Row]) -> list[Row]:
    """Of two columns, the one with fewer distinct values holds the labels."""
    rows = list(itertools.dropwhile(lambda row: len(row[1]) < 2, rows))  # A title.
    if not rows or len(rows[0][1]) > 2:
        raise DataError(f"found no table of just text and labels. {ADVICE}")
    rows = tables.select(rows, (0, 1), width=2)
    columns = [[cells[i] for _, cells in rows] for i in (0, 1)]
    label, text = sorted((0, 1), key=lambda i: (len({*columns[i]}), len("".join(columns[i]))))
    first, *others = map(_spelling, columns[label])
    if first not in others:
        header = rows.pop(0)[1]
        tables.note(
            path, f"took {header[text]!r} and {header[label]!r} to name the text and the label"
        )
    return tables.select(rows, (text, label), width=2)


def _read_json(content: str) -> Corpus:
    layout = 'It should be {"train": [[text, label], ...], "test": [...]}, as CLINC150 is.'
    try:
        splits = json.loads(content)
    except json.JSONDecodeError as error:
        raise DataError(f"not JSON: {error}. {layout}") from None
    corpus = Corpus([], [])
    for name, examples in corpus._asdict().items():
        items = splits.get(name) if isinstance(splits, dict) else None
        if not isinstance(items, list) or not items:
            raise DataError(f'there is no list called "{name}". {layout}')
        for number, item in enumerate(items, 1):
            match item:
                case [str(text), str() | int() as label]:
                    examples.append((text, str(label).strip()))
                case _:
                    raise DataError(f'item {number} of "{name}" is {item!r}. {layout}')
    return corpus


def _spelling(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".") or label


def _split(examples: list[Example]) -> Corpus:
    """Holds out a tenth."""
    if len({label for _, label in examples}) < 2:
        raise DataError(
            f"{len(examples)} examples hold fewer than two labels. Add more, or set --label-column."
        )
    random.Random(0).shuffle(examples)
    held_out = max(len(examples) // 10, 1)
    return Corpus(examples[held_out:], examples[:held_out])

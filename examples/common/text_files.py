"""Reads labelled text from a table, fastText's lines, CLINC150's JSON or Python's standard library."""

import json
import pathlib
import random
import re
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from common import tables
from common.tables import DataError, Row

Example = tuple[str, str]  # The text, and its label.

PACKAGES = """
    asyncio collections concurrent ctypes email http importlib json logging multiprocessing
    unittest xml
"""
TEXT_NAMES = ("text", "sentence", "utterance", "query", "message", "review", "comment", "content")
LABEL_NAMES = ("label", "class", "category", "intent", "target", "topic", "sentiment", "tag")
ADVICE = "Put a header on the first line, and pass its names as --text-column and --label-column."
# A label that a separator follows directly is a table's cell.
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,;|]+)(?!\S)")


class Corpus(NamedTuple):
    """Holds the examples to train on, and the examples that are held out."""

    train: list[Example]
    test: list[Example]


def load(
    path: pathlib.Path | None, text_column: str | None = None, label_column: str | None = None
) -> Corpus:
    """Reads labelled text, and holds out a tenth of it unless the file has splits of its own.

    Args:
        path: A CSV or TSV file, fastText's lines, or JSON in CLINC150's layout. None reads Python's
            standard library.
        text_column: The name of the column of text, if it is not in `TEXT_NAMES`.
        label_column: The name of the column of labels, if it is not in `LABEL_NAMES`.

    Returns:
        The training and the held-out examples.

    Raises:
        DataError: If the file cannot be read, or is a table with fewer than two labels.
    """
    if path is None:
        return _split(standard_library())
    with tables.blaming(path):
        content = tables.read_text(path)
        if path.suffix.lower() == ".json":
            train, test = _read_json(content)
            merged = _merge_labels(path, train + test)
            return Corpus(merged[: len(train)], merged[len(train) :])
        if _FASTTEXT_LABEL.search(re.split(r"[\r\n]", content.lstrip(), maxsplit=1)[0]):
            pairs = _read_fasttext(path, content)
        else:
            pairs = _read_table(path, content, (text_column, label_column))
        complete = tables.complete(path, pairs, "a text or a label")
        return _split(_merge_labels(path, [(text, label) for text, label in complete]))


def standard_library() -> list[Example]:
    """Returns paragraphs of source code, each labelled with its package."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    return [
        (paragraph, package)
        for package in PACKAGES.split()
        for file in sorted((root / package).rglob("*.py"))
        if "test" not in file.relative_to(root).parts
        for paragraph in re.split(r"\n\s*\n", file.read_text("utf-8"))
        if len(re.findall(r"\w+", paragraph)) >= 10
    ]


def _read_fasttext(path: pathlib.Path, content: str) -> list[Row]:
    """Returns the text and the first label of each line, such as `__label__pos cheap, and it works`."""
    lines = re.split(r"\r\n?|\n", content)
    if any(len(_FASTTEXT_LABEL.findall(line)) > 1 for line in lines):
        tables.note(path, "kept only the first label of the lines that have several")
    return [
        (number, [_FASTTEXT_LABEL.sub("", line).strip(), [*_FASTTEXT_LABEL.findall(line), ""][0]])
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]


def _read_table(path: pathlib.Path, content: str, chosen: Sequence[str | None]) -> list[Row]:
    rows = tables.split_rows(content)
    pairs = tables.named_columns(rows, (TEXT_NAMES, LABEL_NAMES), chosen)
    return _unnamed_columns(path, rows) if pairs is None else pairs


def _unnamed_columns(path: pathlib.Path, rows: list[Row]) -> list[Row]:
    """Orders two columns as text and label. The labels are the column with fewer distinct values."""
    rows = tables.without_margins(path, rows)
    if not rows or len(rows[0][1]) != 2:
        raise DataError(f"found no table of just text and labels. {ADVICE}")
    rows = tables.select(rows, (0, 1), width=2)
    columns = [[cells[i] for _, cells in rows] for i in (0, 1)]
    label, text = sorted((0, 1), key=lambda i: (len({*columns[i]}), len("".join(columns[i]))))
    rows = tables.without_header(path, rows, key=tables.spelling)
    return tables.select(rows, (text, label), width=2)


def _merge_labels(path: pathlib.Path, examples: list[Example]) -> list[Example]:
    """Gives every label the spelling with which it first appears."""
    first: dict[str, str] = {}
    merged = [(text, first.setdefault(tables.spelling(label), label)) for text, label in examples]
    if merged != examples:
        tables.note(path, "labels that differ only in case, spacing or a final period count as one")
    return merged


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


def _split(examples: list[Example]) -> Corpus:
    """Shuffles the examples, and holds out a tenth of them."""
    if len({label for _, label in examples}) < 2:
        raise DataError(
            f"{len(examples)} examples hold fewer than two labels. Add more, or set --label-column."
        )
    random.Random(0).shuffle(examples)
    held_out = max(len(examples) // 10, 1)
    return Corpus(examples[held_out:], examples[:held_out])

"""Reading labelled text: CSV or TSV as spreadsheets save it, CLINC150's JSON, or Python's library."""

import codecs
import collections
import csv
import io
import json
import pathlib
import random
import re
import sys
import sysconfig
import unicodedata
from typing import NamedTuple

Example = tuple[str, str]  # text, label
Row = tuple[int, list[str]]  # line number, cells

PACKAGES = """
    asyncio collections concurrent ctypes email http importlib json logging multiprocessing
    unittest xml
"""
TEXT_NAMES = ("text", "sentence", "utterance", "query", "message", "review", "comment", "content")
LABEL_NAMES = ("label", "class", "category", "intent", "target", "topic", "sentiment", "tag")


class DataError(Exception):
    """The file cannot be read as it is. The message says what to change."""


class Corpus(NamedTuple):
    train: list[Example]
    test: list[Example]


def load(
    path: pathlib.Path | None, text_column: str | None = None, label_column: str | None = None
) -> Corpus:
    if path is None:
        return _split(standard_library())
    try:
        content = decode(path.read_bytes())
        if path.suffix.lower() == ".json":
            return _read_json(content)
        return _split(read_table(content, text_column, label_column))
    except OSError as error:
        raise DataError(
            f"{path}: {error.strerror}. Give the path of a CSV, TSV or JSON file."
        ) from None
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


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


def read_table(content: str, text_column: str | None, label_column: str | None) -> list[Example]:
    rows = _rows(content)
    header, rows, text, label = _find_columns(rows, text_column, label_column)
    examples, skipped = [], []
    for line, cells in rows:
        if header and _names(cells) == _names(header):
            continue  # Files that were joined repeat it.
        if header and len(cells) > max(len(header), text + 1, label + 1):
            raise DataError(
                f"line {line} has {len(cells)} cells, but the header has {len(header)}. "
                "Put quotes around text that contains the separator."
            )
        if len(cells) > max(text, label) and cells[text] and cells[label]:
            examples.append((cells[text], cells[label]))
        else:
            skipped.append(line)
    if skipped:
        _note(f"skipped {len(skipped)} rows without a text or a label, from line {skipped[0]}")
    return _with_one_spelling(examples)


def decode(raw: bytes) -> str:
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError("this is a workbook or an archive. Save or unpack it as CSV.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif raw[:200].count(0) > len(raw[:200]) // 4:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError:
        _note("the file is not UTF-8, so it is read as Windows-1252")
        content = raw.decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", content.replace("\ufeff", "").rstrip("\x1a\x00"))


def _read_json(content: str) -> Corpus:
    layout = 'It should be {"train": [[text, label], ...], "test": [...]}, as CLINC150 is.'
    try:
        splits = json.loads(content)
    except json.JSONDecodeError as error:
        raise DataError(f"not JSON: {error}. {layout}") from None

    def examples(name: str) -> list[Example]:
        items = splits.get(name) if isinstance(splits, dict) else None
        if not isinstance(items, list) or not items:
            raise DataError(f'there is no list called "{name}". {layout}')
        for number, item in enumerate(items, 1):
            match item:
                case [str(), str() | int()]:
                    pass
                case _:
                    raise DataError(f'item {number} of "{name}" is {item!r}. {layout}')
        return [(text, str(label).strip()) for text, label in items]

    return Corpus(examples("train"), examples("test"))


def _rows(content: str) -> list[Row]:
    """The rows that are not blank, under whichever separator makes them most regular."""
    csv.field_size_limit(2**31 - 1)
    declared = re.match(r'"?sep=(.)"?\s*?[\r\n]', content)
    content = content[declared.end() - 1 :] if declared else content
    readings, errors = [], []
    for separator in declared[1] if declared else "\t;,|":
        try:
            readings.append(parse_rows(content, separator))
        except DataError as error:
            errors += [error] if separator in content else []
    best = max(readings, key=_regularity, default=[])
    if _regularity(best) < 0.5:
        raise (
            errors[0]
            if errors
            else DataError(
                "found no table. It needs a column of text and one of labels, "
                "separated by commas, semicolons or tabs."
            )
        )
    return best


def parse_rows(content: str, separator: str) -> list[Row]:
    def read(quoted: bool) -> list[Row]:
        reader = csv.reader(
            io.StringIO(
                re.sub(r'" +(?=[,;\t|\r\n])', '"', content) if quoted else content, newline=""
            ),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        rows, line = [], 1
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                rows += [(line, cells)] if cells else []
                line = reader.line_num + 1
        except csv.Error:
            raise DataError(
                f'line {line} has a stray quote. Inside quotes, write " as "".'
            ) from None
        return rows

    if separator == "\t" and _regularity(plain := read(quoted=False)) == 1:
        # Many programs write TSV without quoting, and then a quote is only a character.
        try:
            rows = read(quoted=True)
        except DataError:
            return plain
        return rows if len(rows) == len(plain) else plain
    return read(quoted=True)


def _regularity(rows: list[Row]) -> float:
    widths = collections.Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.values()) / len(rows) if widths else 0


def _find_columns(
    rows: list[Row], text_column: str | None, label_column: str | None
) -> tuple[list[str], list[Row], int, int]:
    """The header if there is one, the rows under it, and the positions of text and label."""
    wanted = [
        _names([given]) if given else defaults
        for given, defaults in ((text_column, TEXT_NAMES), (label_column, LABEL_NAMES))
    ]
    for place, (_, cells) in enumerate(rows[:30]):
        names = _names(cells)
        text, label = (next((names.index(n) for n in own if n in names), None) for own in wanted)
        if text is not None and label is not None and text != label:
            return cells, rows[place + 1 :], text, label

    width = collections.Counter(len(cells) for _, cells in rows if len(cells) > 1).most_common(1)[
        0
    ][0]
    rows = rows[next(i for i, (_, cells) in enumerate(rows) if len(cells) >= width) :]
    used = [i for i in range(width) if any(cells[i : i + 1] not in ([], [""]) for _, cells in rows)]
    if text_column or label_column or len(used) != 2:
        raise DataError(
            f"cannot tell the text and the label among {rows[0][1]}. Put a header on the first "
            "line, and pass its names as --text-column and --label-column."
        )
    if line := next((line for line, cells in rows if len(cells) > width), None):
        raise DataError(
            f"line {line} has too many cells. Put quotes around text that contains the separator."
        )
    counts = {i: collections.Counter(cells[i] for _, cells in rows if len(cells) > i) for i in used}
    label, text = sorted(used, key=lambda i: (len(counts[i]), sum(map(len, counts[i]))))
    if counts[label][rows[0][1][label]] > 1:
        return [], rows, text, label
    _note(f"took line {rows[0][0]} for a header, and {rows[0][1][label]!r} for the labels")
    return rows[0][1], rows[1:], text, label


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]+", "", cell).casefold() for cell in cells]


def _with_one_spelling(examples: list[Example]) -> list[Example]:
    spellings: dict[str, str] = {}
    merged = [(text, spellings.setdefault(_spelling(label), label)) for text, label in examples]
    if merged != examples:
        _note("labels that differ only in case, spacing or a final period count as one")
    return merged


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


def _note(message: str) -> None:
    print(f"Note: {message}.", file=sys.stderr)

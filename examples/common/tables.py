"""Reading a CSV or TSV file as people and spreadsheets save it."""

import contextlib
import csv
import io
import pathlib
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence

import chardet
import clevercsv

Row = tuple[int, list[str]]  # line number, cells
_RESAVE = "Save it as CSV in UTF-8"


class DataError(Exception):
    """The file cannot be read as it is. The message says what to change."""


def note(path: pathlib.Path, message: str) -> None:
    print(f"Note: {path}: {message}.", file=sys.stderr)


@contextlib.contextmanager
def blaming(path: pathlib.Path) -> Iterator[None]:
    """Puts the file's name before any error in reading it."""
    try:
        yield
    except (DataError, OSError, UnicodeError) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', error)}") from None


def read_text(path: pathlib.Path) -> str:
    raw = path.read_bytes()
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1)["encoding"]
    if encoding is None:
        raise DataError(f"this is a workbook, an archive or another binary file. {_RESAVE}.")
    text = raw.decode(encoding)
    if not encoding.lower().startswith(("ascii", "utf")):
        # Legacy encodings share most of their bytes, so only a person can be sure of the choice.
        words = " ".join(re.findall(r"\w*[^\x00-\x7f]\w*", text)[:3])[:40]
        note(path, f"read as {encoding}. Is {words!r} garbled? {_RESAVE}")
    return unicodedata.normalize("NFC", re.sub("[\0\x1a\ufeff]", "", text))


def read_rows(path: pathlib.Path) -> list[Row]:
    """The rows that are not blank, without padding or trailing empty cells."""
    content = re.sub(r'\A"?sep=[^\r\n]*', "", read_text(path))  # Excel's hint is no row.
    lines = io.StringIO(content, newline=None).readlines()
    sample = lines[:500] + [line for line in lines[500:] if '"' in line][:100]
    dialect = clevercsv.Detector().detect("".join(sample), delimiters=list("\t;,|"))
    separator, quote = (dialect.delimiter or ",", dialect.quotechar) if dialect else (",", "")
    # Many programs write TSV without quoting, and then a quote is only a character.
    quote = None if separator == "\t" and quote != '"' else '"'
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True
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
        raise DataError(f'line {line} has a stray quote. Inside quotes, write " as "".') from None
    return rows


def named_columns(rows: list[Row], names: Sequence[Sequence[str]]) -> list[Row] | None:
    """For each list of names, the column that a header gives one of them. None without such a header."""
    wanted = [_plain(choices) for choices in names]
    for start, (_, cells) in enumerate(rows[:30]):  # A title may come first.
        header = _plain(cells)
        found = [[header.index(name) for name in own if name in header] for own in wanted]
        if all(found) and len({places[0] for places in found}) == len(wanted):
            # Files that were joined repeat their header.
            body = [row for row in rows[start:] if _plain(row[1]) != header]
            return select(body, [places[0] for places in found], len(header))
    return None


def select(rows: list[Row], columns: Sequence[int], width: int) -> list[Row]:
    """Those columns of a table of that width. A cell that a short row lacks is empty."""
    for line, cells in rows:
        if len(cells) > width:
            raise DataError(
                f"line {line} has {len(cells)} cells, but the table has {width} columns. "
                "Put quotes around text that contains the separator."
            )
    return [(line, [(cells + [""] * width)[i] for i in columns]) for line, cells in rows]


def _plain(names: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]+", "", name).casefold() for name in names]

"""Reads a CSV or TSV file as people and spreadsheets save it, and finds its header."""

import contextlib
import csv
import io
import itertools
import pathlib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

import chardet
import clevercsv

Row = tuple[int, list[str]]  # The line number, and the cells.
_HEADER_WITHIN_ROWS = 30  # A title or other notes may stand above the header.
_RESAVE = "Save it as CSV in UTF-8"


class DataError(Exception):
    """Reports a file that cannot be read. The message says what to change in the file."""


def note(path: pathlib.Path, message: str) -> None:
    """Prints a guess or an omission to stderr, so that the user can check it."""
    print(f"Note: {path}: {message}.", file=sys.stderr)


@contextlib.contextmanager
def blaming(path: pathlib.Path) -> Iterator[None]:
    """Turns any error in reading `path` into a `DataError` that begins with the file's name."""
    try:
        yield
    except (DataError, OSError, UnicodeError) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', error)}") from None


def read_text(path: pathlib.Path) -> str:
    """Returns the file's text, in Unicode's composed form and without NULs or byte-order marks."""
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
    """Returns the rows that are not blank, with cells stripped and trailing empty cells removed."""
    content = re.sub(r'\A"?sep=[^\r\n]*', "", read_text(path))  # Drops Excel's separator hint.
    lines = io.StringIO(content, newline=None).readlines()
    sample = lines[:500] + [line for line in lines[500:] if '"' in line][:100]
    dialect = clevercsv.Detector().detect("".join(sample), delimiters=list("\t;,|"))
    separator, quote = (dialect.delimiter or ",", dialect.quotechar) if dialect else (",", "")
    # Many programs write TSV without quoting, and there a quote is an ordinary character.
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


def named_columns(
    rows: list[Row], usual: Sequence[Sequence[str]], chosen: Sequence[str | None] = ()
) -> list[Row] | None:
    """Finds a header by the names in it, and returns the wanted columns of the rows below.

    Names are compared without regard to case, spaces and punctuation.

    Args:
        rows: The file's rows.
        usual: For each wanted column, the names that it often has, the likeliest first.
        chosen: For each wanted column, the name that the user gave in place of those, or None.

    Returns:
        The rows, with their cells in the order of `usual`, or None if no header has those names.

    Raises:
        DataError: If the user chose a name and no header has all the columns.
    """
    names = [[name] if name else common for common, name in itertools.zip_longest(usual, chosen)]
    wanted = [_plain(choices) for choices in names]
    for start, (_, cells) in enumerate(rows[:_HEADER_WITHIN_ROWS]):
        header = _plain(cells)
        found = [[header.index(name) for name in choices if name in header] for choices in wanted]
        if all(found) and len({places[0] for places in found}) == len(wanted):
            # Files that were joined repeat their header.
            body = [row for row in rows[start:] if _plain(row[1]) != header]
            return select(body, [places[0] for places in found], len(header))
    if any(chosen):
        listed = " and ".join(repr(choices[0]) for choices in names)
        raise DataError(
            f"no header names both {listed}. Put a header on the first line, and pass the names of "
            "both columns."
        )
    return None


def without_title(path: pathlib.Path, rows: list[Row]) -> list[Row]:
    """Returns `rows` without the one-cell rows that stand above a table of several columns."""
    start = next((i for i, (_, cells) in enumerate(rows) if len(cells) > 1), 0)
    if start:
        note(path, f"took everything above line {rows[start][0]} for a title")
    return rows[start:]


def without_header(
    path: pathlib.Path,
    rows: list[Row],
    related: Iterable[Row] = (),
    key: Callable[[str], str] = str,
) -> list[Row]:
    """Guesses whether the first row is a header with unknown names, and if so drops it with a note.

    Labels, ids and relations recur in a table, and the names of columns do not. So the first row is
    taken for a header if no different row has any of its values. Copies of the header, which joined
    files have, are dropped too. If other rows also have copies, though, a repeated first row is data.

    Args:
        path: The file to name in the note.
        rows: The file's rows, below any title.
        related: Rows of other files in which the same values may recur.
        key: Gives the form in which two values are compared.

    Returns:
        The rows that hold data.
    """
    if not rows:
        return rows
    line, first = rows[0]
    body = [row for row in rows if row[1] != first]
    values = {
        cell for _, cells in itertools.chain(body, related) if cells != first for cell in cells
    }
    if not set(map(key, filter(None, first))).isdisjoint(map(key, values)):
        return rows
    if len(rows) > len(body) + 1 and len({tuple(cells) for _, cells in body}) < len(body):
        return rows
    note(path, f"took {first} on line {line} for the header")
    return body


def complete(path: pathlib.Path, rows: list[Row], lacking: str) -> list[list[str]]:
    """Returns the cells of the rows that have no empty cell, and notes what the others are `lacking`."""
    if skipped := [line for line, cells in rows if not all(cells)]:
        note(path, f"skipped {len(skipped)} rows without {lacking}, from line {skipped[0]}")
    return [cells for _, cells in rows if all(cells)]


def spelling(name: str) -> str:
    """Returns a form of `name` that ignores case, spacing, full-width letters and a final period."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") or name


def note_similar(path: pathlib.Path, kind: str, names: Iterable[str]) -> None:
    """Notes the first two ids with one `spelling`. They stay apart, since case may matter in an id."""
    seen: dict[str, str] = {}
    for name in dict.fromkeys(names):
        if (other := seen.setdefault(spelling(name), name)) != name:
            note(
                path,
                f"{other!r} and {name!r} count as two {kind}. If they are one, spell them alike",
            )
            return


def select(rows: list[Row], columns: Sequence[int], width: int) -> list[Row]:
    """Returns `columns` of a table that has `width` columns, with "" for cells that a short row lacks."""
    for line, cells in rows:
        if len(cells) > width:
            raise DataError(
                f"line {line} has {len(cells)} cells, but the table has {width} columns. "
                "Put quotes around text that contains the separator."
            )
    return [(line, [(cells + [""] * width)[i] for i in columns]) for line, cells in rows]


def _plain(names: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]+", "", name).casefold() for name in names]

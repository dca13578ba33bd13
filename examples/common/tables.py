"""Reads a table as people, spreadsheets and public data sets save it, and finds its header."""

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


def split_rows(content: str, only_ids: bool = False) -> list[Row]:
    """Finds the separator of a table's text, and splits the text into cells.

    Args:
        content: The result of `read_text`.
        only_ids: Whether the cells hold no sentences, so that "::" or spaces may separate them too.

    Returns:
        The rows that are not blank, with cells stripped and trailing empty cells removed.
    """
    # Excel's hint at the separator is no row, and nor is a fence that was copied from Markdown.
    content = re.sub(r'\A("?sep=|```)[^\r\n]*|[\r\n]```\s*\Z', "", content)
    lines = io.StringIO(content, newline=None).readlines()
    sample = lines[:500] + [line for line in lines[500:] if '"' in line][:100]
    dialect = clevercsv.Detector().detect("".join(sample), delimiters=list("\t;,|"))
    separator, quote = (dialect.delimiter or ",", dialect.quotechar) if dialect else (",", "")
    if only_ids and not _is_common(separator, sample):
        if _is_common("::", sample):
            lines, separator = [line.replace("::", "\t") for line in lines], "\t"
        elif _is_common(" ", sample):
            separator = " "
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

    Names are compared without regard to case, spaces, punctuation and RecBole's types.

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


def place_columns(
    header: list[str], usual: Sequence[Sequence[str]], unwanted: Sequence[str] = ()
) -> list[int]:
    """Finds the wanted columns under a header that names only some of them, or none.

    Args:
        header: The header's cells.
        usual: For each wanted column, the names that it often has.
        unwanted: Names that no wanted column has.

    Returns:
        The position of each wanted column. Those without a known name take the other columns in order.

    Raises:
        DataError: If that order would be a guess between several columns, and is not the file's own.
    """
    names = _plain(header)
    known = [next((names.index(x) for x in _plain(xs) if x in names), None) for xs in usual]
    others = [i for i, name in enumerate(names) if i not in known and name not in _plain(unwanted)]
    columns = [others.pop(0) if i is None and others else i for i in known]
    if None in columns or (others and columns != list(range(len(usual)))):
        listed = " and ".join(repr(xs[0]) for xs in usual)
        raise DataError(
            f"the header {header} does not show which columns are {listed}. Rename them."
        )
    return [i for i in columns if i is not None]


def without_margins(path: pathlib.Path, rows: list[Row]) -> list[Row]:
    """Returns `rows` without one-cell rows above the table, or the row numbers that pandas and R add."""
    start = next((i for i, (_, cells) in enumerate(rows) if len(cells) > 1), 0)
    if start:
        note(path, f"took everything above line {rows[start][0]} for a title")
    rows = rows[start:]
    if len(rows) < 2 or len(header := rows[0][1]) < 3 or header[0] not in ("", "Unnamed: 0"):
        return rows
    # A first row that merely lacks its first id has values that recur. pandas' default names do too.
    numbered = header[1:] == [str(i) for i in range(len(header) - 1)]
    if not numbered and any(set(header[1:]).intersection(cells) for _, cells in rows[1:]):
        return rows
    note(path, "skipped the first column, which has no name")
    return [(line, cells[1:]) for line, cells in rows[numbered:]]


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


def _is_common(separator: str, lines: list[str]) -> bool:
    """Returns whether half of the later lines have `separator`. The earlier ones may be a title."""
    found = [separator in line.strip(" \n") for line in lines if line.strip()]
    later = found[(len(found) - 1) // 2 :]
    return 2 * sum(later) >= len(later)


def _plain(names: Sequence[str]) -> list[str]:
    return [re.sub(r":(token|float)(_seq)?$|[\W_]+", "", name).casefold() for name in names]

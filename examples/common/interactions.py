"""Reads which users used which items, from a table of ids or from Python's standard library."""

import pathlib
import re
import sysconfig
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from common import tables
from common.tables import DataError, Row

USER_NAMES = (
    "user",
    "user_id",
    "uid",
    "customer",
    "customer_id",
    "visitor_id",
    "session_id",
    "reviewer",
    "reviewer_id",
)
ITEM_NAMES = (
    "item",
    "item_id",
    "iid",
    "movie_id",
    "product",
    "product_id",
    "article_id",
    "track_id",
    "asin",
    "isbn",
)
OTHER_NAMES = ("rating", "score", "count", "timestamp", "time", "date")
FEWEST_ITEMS = 3  # One to hold out, one to predict in training, and one to predict it from.


class Interactions(NamedTuple):
    """Holds two boolean matrices, each with a row for each user and a column for each item."""

    train: csr_array
    test: csr_array


def load(
    path: pathlib.Path | None, user_column: str | None = None, item_column: str | None = None
) -> Interactions:
    """Reads interactions, and holds out some of each user's items for testing.

    Args:
        path: A table with a row for each use, or LightGCN's lists. None reads Python's standard library.
        user_column: The name of the column of users, if it is not in `USER_NAMES`.
        item_column: The name of the column of items, if it is not in `ITEM_NAMES`.

    Returns:
        The interactions of the users who have at least `FEWEST_ITEMS` distinct items.

    Raises:
        DataError: If the file cannot be read, or has no such user.
    """
    if path is None:
        return _split(standard_library())
    with tables.blaming(path):
        return _split(read(path, user_column, item_column))


def standard_library() -> list[list[str]]:
    """Returns pairs in which a function is the user, and an attribute that it reads is the item."""
    root, pairs = pathlib.Path(sysconfig.get_path("stdlib")), []
    for file in sorted(root.rglob("*.py")):
        if not re.search("test|-packages", str(file.relative_to(root))):
            functions = re.split(r"\n *def ", file.read_text("utf-8", "replace"))[1:]
            for number, code in enumerate(functions):
                pairs += [[f"{file}:{number}", x] for x in re.findall(r"\w\.([a-zA-Z_]\w+)", code)]
    return pairs


def read(path: pathlib.Path, user_column: str | None, item_column: str | None) -> list[list[str]]:
    """Returns the file's pairs of user and item."""
    rows = tables.split_rows(tables.read_text(path), only_ids=True)
    pairs = tables.named_columns(rows, (USER_NAMES, ITEM_NAMES), (user_column, item_column))
    if pairs is None:
        pairs = _unnamed_columns(path, tables.without_margins(path, rows))
    uses = tables.complete(path, pairs, "both ids")
    tables.note_similar(path, "users", (user for user, _ in uses))
    tables.note_similar(path, "items", (item for _, item in uses))
    return uses


def _unnamed_columns(path: pathlib.Path, rows: list[Row]) -> list[Row]:
    """Returns the pairs of a file whose header, if it has one, does not name both user and item."""
    ragged = len({len(cells) for _, cells in rows}) > 1
    numeric = all(cell.isdigit() for _, cells in rows for cell in cells)
    if ragged and numeric and len({cells[0] for _, cells in rows}) == len(rows):
        tables.note(path, "took each line for a user and that user's items, as in LightGCN's lists")
        return [(line, [user, item]) for line, (user, *items) in rows for item in items]
    body = tables.without_header(path, [(line, cells[:2]) for line, cells in rows])
    user, item = 0, 1
    if len(body) < len(rows) and len(header := rows[0][1]) > 1:
        user, item = tables.place_columns(header, (USER_NAMES, ITEM_NAMES), OTHER_NAMES)
        rows = [row for row in rows if row[1] != header]
    tables.note(
        path,
        f"took column {user + 1} for users and column {item + 1} for items. To choose others, name them "
        "in a header, and pass --user-column and --item-column",
    )
    return tables.select(rows, (user, item), max((len(cells) for _, cells in rows), default=0) + 1)


def _split(pairs: list[list[str]]) -> Interactions:
    """Holds out a random fifth of each user's distinct items, and at least one."""
    users, items = (_numbered([pair[i] for pair in pairs]) for i in (0, 1))
    shape = users.max(initial=0) + 1, items.max(initial=0) + 1
    used = csr_array((np.ones(len(pairs), bool), (users, items)), shape=shape)
    used = used[np.diff(used.indptr) >= FEWEST_ITEMS]
    if used.nnz == 0:
        raise DataError(
            f"no user has {FEWEST_ITEMS} distinct items. Give a row for each use, with the user's id and "
            "the item's, separated by a comma or a tab. Lists of each user's items, as LightGCN has "
            "them, are recognised only if they hold numbers and differ in length."
        )
    used = used[:, np.unique(used.indices)]
    sizes = np.diff(used.indptr)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    shuffled = used.indices[np.lexsort((np.random.default_rng(0).random(used.nnz), owners))]
    held_out = np.arange(used.nnz) - used.indptr[owners] < np.maximum(sizes // 5, 1)[owners]
    train, test = (
        csr_array((kept[kept], (owners[kept], shuffled[kept])), shape=used.shape)
        for kept in (~held_out, held_out)
    )
    return Interactions(train, test)


def _numbered(names: list[str]) -> np.ndarray:
    """Numbers the names from 0, in the order in which they first appear."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32)

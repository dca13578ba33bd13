"""Who used what: a table of user and item ids, or Python's own library."""

import pathlib
import re
import sysconfig
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from common import tables
from common.tables import DataError

USER_NAMES = ("user", "user_id", "uid", "customer", "customer_id", "visitor_id", "session_id")
ITEM_NAMES = (
    "item",
    "item_id",
    "iid",
    "movie_id",
    "product",
    "product_id",
    "article_id",
    "track_id",
)
FEWEST_ITEMS = 3  # One to hold out, one to predict in training, and one to predict it from.


class Interactions(NamedTuple):
    """Boolean matrices with a row for each user and a column for each item."""

    train: csr_array
    test: csr_array


def load(
    path: pathlib.Path | None, user_column: str | None = None, item_column: str | None = None
) -> Interactions:
    if path is None:
        return _split(standard_library())
    with tables.blaming(path):
        return _split(read(path, user_column, item_column))


def standard_library() -> list[list[str]]:
    """Each function is a user, and the methods and attributes that it uses are its items."""
    root, pairs = pathlib.Path(sysconfig.get_path("stdlib")), []
    for file in sorted(root.rglob("*.py")):
        if not re.search("test|-packages", str(file.relative_to(root))):
            functions = re.split(r"\n *def ", file.read_text("utf-8", "replace"))[1:]
            for number, code in enumerate(functions):
                pairs += [[f"{file}:{number}", x] for x in re.findall(r"\w\.([a-zA-Z_]\w+)", code)]
    return pairs


def read(path: pathlib.Path, user_column: str | None, item_column: str | None) -> list[list[str]]:
    rows = tables.read_rows(path)
    names = (
        [user_column] if user_column else USER_NAMES,
        [item_column] if item_column else ITEM_NAMES,
    )
    pairs = tables.named_columns(rows, names)
    if pairs is None:
        if user_column or item_column:
            raise DataError(f"no header names both {names[0][0]!r} and {names[1][0]!r}.")
        # An unknown header becomes a user with one item, and is dropped as such.
        pairs = [(line, [*cells, ""][:2]) for line, cells in rows]
        tables.note(
            path,
            "took the first column for users and the second for items. To choose others, name them in "
            "a header, and pass --user-column and --item-column",
        )
    if skipped := [line for line, cells in pairs if not all(cells)]:
        tables.note(path, f"skipped {len(skipped)} rows without both ids, from line {skipped[0]}")
    return [cells for _, cells in pairs if all(cells)]


def _split(pairs: list[list[str]]) -> Interactions:
    """Holds out a random fifth of each user's distinct items, and at least one."""
    users, items = (_numbered([pair[i] for pair in pairs]) for i in (0, 1))
    shape = users.max(initial=0) + 1, items.max(initial=0) + 1
    used = csr_array((np.ones(len(pairs), bool), (users, items)), shape=shape)
    used = used[np.diff(used.indptr) >= FEWEST_ITEMS]
    if used.nnz == 0:
        raise DataError(
            f"no user has {FEWEST_ITEMS} distinct items. Give a row for each use, with the user's id and "
            "the item's, separated by a comma or a tab."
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
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32)

"""Reads which users used which items, from a table of ids or from Python's standard library."""

import pathlib
import re
import sysconfig

from common import tables
from common.tables import Row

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

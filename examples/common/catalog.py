"""Numbers a recommender's users and items, and splits their interactions for training and testing."""

import pathlib
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from common import interactions, tables
from common.tables import DataError

FEWEST_ITEMS = 3  # One to hold out, one to predict in training, and one to predict it from.


class Interactions(NamedTuple):
    """Holds two boolean matrices, each with a row for each user and a column for each item."""

    train: csr_array
    test: csr_array


class Catalog(NamedTuple):
    """Holds the name of each row, and of each column, of the matrices of interactions."""

    users: list[str]
    items: list[str]


def load(
    path: pathlib.Path | None,
    test_path: pathlib.Path | None = None,
    user_column: str | None = None,
    item_column: str | None = None,
) -> tuple[Interactions, Catalog]:
    """Reads the interactions for training and for testing.

    Args:
        path: A table with a row for each use, or LightGCN's lists. None reads Python's standard library.
        test_path: A file like `path` to test on. None holds out some of each user's items.
        user_column: The name of the column of users, in both files, if it is an unusual one.
        item_column: The name of the column of items, likewise.

    Returns:
        The interactions, and the names of their users and items.

    Raises:
        DataError: If a file cannot be read, or leaves nothing to train or to test on.
    """
    if path is None:
        return _held_out(interactions.standard_library())
    with tables.blaming(path):
        pairs = interactions.read(path, user_column, item_column)
        if test_path is None:
            return _held_out(pairs)
        catalog = _catalog(pairs)
        train = _matrix(pairs, catalog)
        if np.diff(train.indptr).max(initial=0) < 2:
            raise DataError(
                "no user has 2 distinct items, so no item can be predicted from another."
            )
    with tables.blaming(test_path):
        tested = interactions.read(test_path, user_column, item_column)
        test = _matrix(tested, catalog) > train
        if test.nnz == 0:
            raise DataError(
                f"no row pairs a user of {path} with an item of that file that is new to the user. "
                "Spell the ids alike in both files."
            )
    if skipped := len(set(map(tuple, tested))) - test.nnz:
        reason = f"their user or item is not in {path}, or the pair is"
        tables.note(test_path, f"left {skipped} pairs out of the test, since {reason}")
    return Interactions(train, test), catalog


def _held_out(pairs: list[list[str]]) -> tuple[Interactions, Catalog]:
    """Holds out a random fifth of each user's distinct items, and at least one.

    Users with fewer than `FEWEST_ITEMS` items are left out, and so are items that only they used.
    """
    catalog = _catalog(pairs)
    used = _matrix(pairs, catalog)
    users = np.flatnonzero(np.diff(used.indptr) >= FEWEST_ITEMS)
    used = used[users]
    if used.nnz == 0:
        raise DataError(
            f"no user has {FEWEST_ITEMS} distinct items. Give a row for each use, with the user's id and "
            "the item's, separated by a comma or a tab. Lists of each user's items, as LightGCN has "
            "them, are recognised only if they hold numbers and differ in length."
        )
    items = np.unique(used.indices)
    used = used[:, items]
    sizes = np.diff(used.indptr)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    shuffled = used.indices[np.lexsort((np.random.default_rng(0).random(used.nnz), owners))]
    held_out = np.arange(used.nnz) - used.indptr[owners] < np.maximum(sizes // 5, 1)[owners]
    train, test = (
        csr_array((kept[kept], (owners[kept], shuffled[kept])), shape=used.shape)
        for kept in (~held_out, held_out)
    )
    names = Catalog([catalog.users[i] for i in users], [catalog.items[i] for i in items])
    return Interactions(train, test), names


def _catalog(pairs: list[list[str]]) -> Catalog:
    """Lists the users and the items in the order in which they first appear."""
    return Catalog(*(list(dict.fromkeys(pair[i] for pair in pairs)) for i in (0, 1)))


def _matrix(pairs: list[list[str]], catalog: Catalog) -> csr_array:
    """Marks the pairs in a matrix of users by items, leaving out names that `catalog` lacks."""
    users, items = ({name: i for i, name in enumerate(names)} for names in catalog)
    known = [(users[user], items[item]) for user, item in pairs if user in users and item in items]
    places = np.array(known, np.int32).reshape(-1, 2).T
    return csr_array((np.ones(len(known), bool), tuple(places)), shape=(len(users), len(items)))

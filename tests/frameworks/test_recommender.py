import re
import sys

import numpy as np
import pytest

import recommender
from common import interactions
from common.tables import DataError

PAIRS = [(user, item) for user in ("ann", "b 2", "007") for item in ("tea", "é", "7", "07")]


def load(tmp_path, header, row, **options):
    lines = [header, *(row.format(user, item) for user, item in PAIRS + PAIRS[:2]), ""]
    (tmp_path / "uses.csv").write_text("\r\n".join(lines), "utf-8")
    return interactions.load(tmp_path / "uses.csv", **options)


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("user,item", "{},{}", {}),
        ("", "{}\t{}\t5", {}),
        ("Kunde;Ware", "{};{}", {}),
        ("time,movieId,userId", "12,{1},{0}", {}),
        ("n,Ware,Kunde", "1,{1},{0}", {"user_column": "Kunde", "item_column": "ware"}),
    ],
)
def test_every_form_gives_each_user_one_held_out_item(header, row, options, tmp_path):
    train, test = (part.toarray() for part in load(tmp_path, header, row, **options))
    assert train.shape == (3, 4)
    assert (train ^ test).all()
    assert test.sum(1).tolist() == [1, 1, 1]


def test_a_bad_file_names_the_cause(tmp_path):
    with pytest.raises(DataError, match="uses.csv: no user has 3 distinct items"):
        load(tmp_path, "", "{}:{}")
    with pytest.raises(DataError, match="no header names both 'Kunde'"):
        load(tmp_path, "user,item", "{},{}", user_column="Kunde")


def test_recall_leaves_out_used_items_and_counts_the_held_out(monkeypatch):
    monkeypatch.setattr(recommender, "TOP", 1)
    train, test = [[1, 0, 0, 0], [0, 1, 0, 0]], [[0, 1, 1, 0], [0, 0, 0, 1]]
    data = interactions.Interactions(
        *(interactions.csr_array(np.array(x, bool)) for x in (train, test))
    )
    assert recommender.recall(data, lambda _: np.array([4, 3, 2, 1])) == (1 / 2 + 0) / 2


def test_it_finds_the_users_tastes_where_popularity_cannot(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    rows = (f"u{u},{u % 20}-{i}\n" for u in range(600) for i in rng.choice(15, 8, replace=False))
    (tmp_path / "uses.csv").write_text("user,item\n" + "".join(rows))
    monkeypatch.setattr(sys, "argv", ["recommender", "--data", str(tmp_path / "uses.csv")])
    recommender.main()
    ours, popular = re.search(r"@20: (\S+); most popular: (\S+)", capsys.readouterr().out).groups()
    assert float(ours) > 0.9 > 0.2 > float(popular)


def test_the_default_data_is_on_this_machine():
    assert interactions.load(None).train.nnz > 10_000

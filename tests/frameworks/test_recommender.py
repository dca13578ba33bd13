import re
import sys

import numpy as np
import pytest

import recommender
from common import catalog
from common.tables import DataError

PAIRS = [(user, item) for user in ("ann", "b 2", "007") for item in ("tea", "é", "7", "07")]


def load(tmp_path, header, row, **options):
    lines = [header, *(row.format(user, item) for user, item in PAIRS + PAIRS[:2]), ""]
    (tmp_path / "uses.csv").write_text("\r\n".join(lines), "utf-8")
    return catalog.load(tmp_path / "uses.csv", **options)[0]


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
    data = catalog.Interactions(*(catalog.csr_array(np.array(x, bool)) for x in (train, test)))
    assert recommender.recall(data, lambda _: np.array([4, 3, 2, 1])) == (1 / 2 + 0) / 2


def write(path, pairs):
    path.write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in pairs), "utf-8")
    return path


def named(matrix, names):
    return {(names.users[u], names.items[i]) for u, i in zip(*matrix.nonzero(), strict=True)}


def test_the_names_are_those_of_the_users_and_items_that_are_kept(tmp_path):
    kept = [*PAIRS[1:], ("007", "pie")]
    data, names = catalog.load(write(tmp_path / "uses.csv", [("x", "jam"), ("x", "pie"), *kept]))
    assert data.train.shape == (3, 5) and named(data.train + data.test, names) == set(kept)


def test_a_test_file_is_used_as_given(tmp_path, capsys):
    used = [("a", "tea"), ("a", "jam"), ("b", "pie"), ("a", "tea")]
    tested = [("b", "tea"), ("b", "tea"), ("b", "pie"), ("c", "tea"), ("a", "ale")]
    paths = write(tmp_path / "train.csv", used), write(tmp_path / "test.csv", tested)
    data, names = catalog.load(*paths)
    assert (named(data.train, names), named(data.test, names)) == (set(used), {("b", "tea")})
    assert "test.csv: left 3 pairs out" in capsys.readouterr().err
    assert recommender.recall(data, lambda _: np.zeros(3)) == 1  # The user "a" is not tested.
    with pytest.raises(DataError, match="train.csv: no row pairs a user"):
        catalog.load(paths[0], paths[0])
    with pytest.raises(DataError, match="one.csv: no user has 2 distinct items"):
        catalog.load(write(tmp_path / "one.csv", used[1:3]), paths[1])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["recommender", *map(str, options)])
        recommender.main()
        return capsys.readouterr().out

    return run


def test_it_finds_the_users_tastes_where_popularity_cannot_and_recommends_by_them(tmp_path, run):
    rng = np.random.default_rng(0)
    uses = [(f"u{u}", f"{u % 20}-{i}") for u in range(600) for i in rng.choice(15, 8, False)]
    train = write(tmp_path / "train.csv", (x for i, x in enumerate(uses) if i % 8))
    output = run("--data", train, "--test", write(tmp_path / "test.csv", uses[::8]))
    ours, popular = re.search(r"@20: (\S+); most popular: (\S+)", output).groups()
    assert "4200 training and 600 held-out" in output and float(ours) > 0.9 > 0.2 > float(popular)

    train.unlink()
    lines = run("--recommend", "u23", "--top", 8).splitlines()
    items, scores = zip(*(line.split("\t") for line in lines), strict=True)
    used = {item for _, item in uses[23 * 8 + 1 : 24 * 8]}
    assert set(items) == {f"3-{i}" for i in range(15)} - used
    assert list(scores) == sorted(scores, key=float, reverse=True)
    with pytest.raises(SystemExit, match="not trained on a user 'nobody'.*such as 'u0'"):
        run("--recommend", "nobody")


@pytest.mark.parametrize("name", ["absent.npz", "uses.csv", "other.npz"])
def test_a_file_that_is_no_model_is_named(name, tmp_path, run):
    write(tmp_path / "uses.csv", PAIRS), np.savez(tmp_path / "other.npz", x=1)
    with pytest.raises(SystemExit, match=f"{name} is not a saved recommender.*Train one first"):
        run("--recommend", "ann", "--model", name)


def test_the_default_data_is_on_this_machine():
    assert catalog.load(None)[0].train.nnz > 10_000

import contextlib
import csv
import io
import json
import zipfile

import pytest

from common import catalog, interactions, text_files, triples
from common.tables import DataError

EXAMPLES = [
    ("café, please; now", "order"),
    ('say "hi"\nto Zoë', "greet"),
    ("tea", "order"),
    ("hello there", "greet"),
]


def table(rows, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(rows)
    return file.getvalue()


def load(tmp_path, content, name="data.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = text_files.load(tmp_path / name, **options)
    return sorted(corpus.train + corpus.test)


HEADED = [("text", "label"), *EXAMPLES]
FORMS = {
    "plain": table(HEADED),
    "semicolons": table(HEADED, delimiter=";"),
    "tabs": table(HEADED, delimiter="\t", lineterminator="\n"),
    "old_mac": table(HEADED, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "declared": "sep=|\r\n" + table(HEADED, delimiter="|"),
    "byte_order_mark": table(HEADED).encode("utf-8-sig"),
    "unicode_text": table(HEADED, delimiter="\t").encode("utf-16"),
    "windows": table(HEADED).encode("cp1252"),
    "fixed_width": table([(f"{text}\0", label) for text, label in HEADED]),
    "no_header": table(EXAMPLES),
    "label_first": table([row[::-1] for row in EXAMPLES]),
    "other_header": table([("Frase", "Tipo"), *EXAMPLES]),
    "title_and_gaps": table(
        [("Export", ""), ("", ""), (" Text ", "LABEL", ""), *EXAMPLES, ("", "")]
    ),
    "more_columns": table(
        [("", "label", "id", "text"), *(("", b, i, a) for i, (a, b) in enumerate(EXAMPLES))]
    ),
    "joined": table([*HEADED[:3], HEADED[0], *HEADED[3:]]),
    "pandas_index": table([("", "Frase", "Tipo"), *((i, *x) for i, x in enumerate(EXAMPLES))]),
    "pandas_defaults": table([("", 0, 1), *((i, *x) for i, x in enumerate(EXAMPLES))]),
    "respelled_label": table([*HEADED[:-1], ("hello there", " GREET. ")]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(form, tmp_path):
    assert load(tmp_path, FORMS[form]) == sorted(EXAMPLES)


SENTENCES = {
    "cp1251": ["привет, как у тебя дела", "какая завтра будет погода", "закажи столик на вечер"],
    "shift_jis": ["こんにちは、お元気ですか", "明日の天気を教えてください", "駅はどこですか"],
    "cp1250": ["gdzie jest najbliższa stacja", "chciałbym zamówić stolik", "proszę o śniadanie"],
    "cp1252": ["où est le café", "une table à côté de la fenêtre", "ça coûte très cher à Noël"],
}


def sentences(encoding):
    return [(f"{SENTENCES[encoding][i % 3]} {i}", f"label{i % 3}") for i in range(200)]


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_legacy_encoding_is_read_and_noted(encoding, tmp_path, capsys):
    content = table([HEADED[0], *sentences(encoding)])
    assert load(tmp_path, content.encode(encoding)) == sorted(sentences(encoding))
    assert "read as" in capsys.readouterr().err
    assert load(tmp_path, content.encode()) == sorted(sentences(encoding))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("language", SENTENCES)
def test_a_stray_byte_in_utf_8_is_never_silent(language, tmp_path, capsys):
    content = table([HEADED[0], *sentences(language)]).encode() + b"it\x92s,label0\r\n"
    with contextlib.suppress(DataError):
        load(tmp_path, content)
    assert "garbled? Save it as" in capsys.readouterr().err


def test_an_accent_far_down_a_file_decides_its_encoding(tmp_path):
    rows = [*((f"the text of row {i}", "a") for i in range(12_000)), ("un café très fort", "b")]
    for encoding in ("utf-8", "cp1252"):
        assert load(tmp_path, table(rows).encode(encoding)) == sorted(rows)


def test_a_quote_far_down_a_tsv_is_understood(tmp_path):
    rows = [*((f"text {i}", f"label{i % 2}") for i in range(900)), ('"a" and b', "label0")]
    assert load(tmp_path, table(rows, delimiter="\t")) == sorted(rows)
    assert load(tmp_path, "\n".join(map("\t".join, rows))) == sorted(rows)


def test_quotes_in_unquoted_tsv_swallow_nothing(tmp_path):
    assert load(tmp_path, 'text\tlabel\n"a\tx\nb"\ty\n') == [('"a', "x"), ('b"', "y")]


def test_named_columns_and_incomplete_rows(tmp_path, capsys):
    content = "n,Frase,Tipo\n1,a,x\n2,b,\n3,c,y\n"
    assert load(tmp_path, content, text_column="frase", label_column="Tipo") == [
        ("a", "x"),
        ("c", "y"),
    ]
    assert "skipped 1 rows without a text or a label, from line 3" in capsys.readouterr().err


def test_clinc_json_keeps_its_splits_and_leaves_out_the_rest(tmp_path):
    path = tmp_path / "data.json"
    path.write_text(
        json.dumps({"train": EXAMPLES[:3], "test": EXAMPLES[3:], "oos_test": [["?", "oos"]]})
    )
    assert text_files.load(path) == (EXAMPLES[:3], EXAMPLES[3:])


def workbook():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        member = zipfile.ZipInfo("xl/worksheets/sheet1.xml")
        archive.writestr(member, table(sentences("cp1251")), zipfile.ZIP_DEFLATED)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "no table"),
        ("a,b,c\n1,2,3\n", "a.csv", "--text-column"),
        ("text,label\nhi, you,x\nb,y\nc,y\n", "a.csv", "line 2 has 3 cells"),
        ('text,label\n"hi,x\nb,y\n', "a.csv", "line 2 has a stray quote"),
        ("text,label\na,x\nb,x\n", "a.csv", "fewer than two labels"),
        pytest.param(workbook(), "a.xlsx", "workbook.*CSV", id="workbook"),
        ("{", "a.json", "not JSON"),
        ('{"train": [["a"]]}', "a.json", 'item 1 of "train"'),
    ],
)
def test_a_bad_file_names_the_cause(content, name, message, tmp_path):
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        load(tmp_path, content, name)


def test_triples_as_windows_saves_them(tmp_path):
    (tmp_path / "train.txt").write_bytes(
        "head\trelation\ttail\r\na\tr\tb\r\n\r\nb\ts\tc d\t\r\n".encode("utf-16")
    )
    (tmp_path / "wn-test.tsv").write_text("Head\tTail\tRelation\nc d\ta\tr")
    graph = triples.load(tmp_path)
    assert (graph.train.tolist(), graph.test.tolist()) == ([[0, 0, 1], [1, 1, 2]], [[2, 0, 0]])
    (tmp_path / "valid.txt").write_text("a\tr\tb\na r b\n")
    with pytest.raises(DataError, match="valid.txt: line 2"):
        triples.load(tmp_path)


@pytest.mark.parametrize(
    ("header", "noted"),
    [("head\trel\ttail", False), ("source\tedge\ttarget", False), ("Von\tArt\tNach", True)],
)
@pytest.mark.parametrize("separator", "\t,")
def test_a_header_is_no_triple(header, noted, separator, tmp_path, capsys):
    for name, body in {"train.txt": "a\tr\tb\nb\ts\tc", "test.csv": "c\tr\ta"}.items():
        (tmp_path / name).write_text(f"{header}\n{body}\n".replace("\t", separator))
    graph = triples.load(tmp_path)
    assert (graph.train.tolist(), graph.test.tolist()) == ([[0, 0, 1], [1, 1, 2]], [[2, 0, 0]])
    assert ("for the header" in capsys.readouterr().err) == noted


def test_an_unknown_header_is_dropped_from_joined_files(tmp_path, capsys):
    header = ("Frase", "Tipo")
    assert load(tmp_path, table([header, *EXAMPLES[:2], header, *EXAMPLES[2:]])) == sorted(EXAMPLES)
    assert "['Frase', 'Tipo'] on line 1 for the header" in capsys.readouterr().err


def test_a_first_row_that_repeats_like_the_others_is_data(tmp_path):
    rows = [("so good", "yes"), ("so bad", "no")] * 5
    assert load(tmp_path, table(rows)) == sorted(rows)


def test_json_labels_that_differ_in_case_are_one(tmp_path, capsys):
    path = tmp_path / "data.json"
    path.write_text(json.dumps({"train": EXAMPLES[:3], "test": [["hello there", "Greet."]]}))
    assert text_files.load(path) == (EXAMPLES[:3], EXAMPLES[3:])
    assert "count as one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train", "noted"),
    [
        ("My graph\n\na\tr\tb\nb\tr\tc", "above line 3 for a title"),
        ("a\tr\tb\nb\tr\tA", "'a' and 'A' count as two entities"),
        ("a\tb\tr\nb\tc\tr", "the second does not have the fewest"),
        ("a\tb\tr\nb\tc\tr", "The third column looks like the relations"),
        ("r\ta\tb\nr\tb\tc", "The first column looks like the relations"),
    ],
)
def test_a_doubt_about_triples_is_noted(train, noted, tmp_path, capsys):
    (tmp_path / "train.txt").write_text(train)
    (tmp_path / "test.txt").write_text("b\tr\ta")
    assert len(triples.load(tmp_path).train) == 2
    output = capsys.readouterr()
    assert noted in output.err and not output.out


def test_a_missing_file_or_column_is_named(tmp_path):
    with pytest.raises(DataError, match="absent.csv: No such file"):
        text_files.load(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="no header names both 'Frase' and 'label'"):
        load(tmp_path, table(HEADED), text_column="Frase")


@pytest.mark.parametrize(
    "line", ["__label__{1} {0}\n", "__label__{1}\t{0}\r\n", "{0} __label__{1}\r"]
)
def test_fasttext_lines_are_no_table(line, tmp_path, capsys):
    examples = [("cheap, and it works", "pos"), ('"broke; at once', "neg"), ("a, b", "pos")]
    content = "".join(line.format(*example) for example in examples)
    assert load(tmp_path, content, "train.txt") == sorted(examples)
    assert not capsys.readouterr().err


def test_fasttext_lines_with_several_labels_or_none_are_noted(tmp_path, capsys):
    content = "__label__a __label__b x\n\nunlabelled\n__label__b y\n"
    assert load(tmp_path, content) == [("x", "a"), ("y", "b")]
    notes = capsys.readouterr().err
    assert "only the first label" in notes and "from line 3" in notes


USES = [[user, item] for user in ("7", "8", "9") for item in ("11", "12", "13")]


def read_uses(tmp_path, content, user_column=None):
    (tmp_path / "uses.dat").write_text(content)
    return interactions.read(tmp_path / "uses.dat", user_column, None)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{user}::{item}::5::97830076{n}"),
        ("UserID::MovieID", "{user}::{item}"),
        ("", "{user} {item} 1"),
        ("Ratings of May", '  "{user}"   {item} '),
        ("item user", "{item} {user}"),
        (",reviewer,asin", "{n},{user},{item}"),
        ("asin,reviewer", "{item},{user}"),
        (",Kunde,Ware", "{n},{user},{item}"),
        ("Rating,Buch,User-ID", "5,{item},{user}"),
        (",0,1", "{n},{user},{item}"),
        ("Rating,ISBN,User-ID", "5,{item},{user}"),
        ("Ware;user", "{item};{user}"),
        ("Kunde;date;Ware", "{user};May;{item}"),
        ("user,song,plays", "{user},{item},{n}"),
        ("rating:float\titem_id:token\tuser_id:token", "5\t{item}\t{user}"),
    ],
)
def test_every_layout_gives_the_same_uses(header, row, tmp_path):
    lines = [row.format(n=n, user=user, item=item) for n, (user, item) in enumerate(USES)]
    assert read_uses(tmp_path, "\n".join([header, *lines])) == USES


def test_a_chosen_column_is_found_with_or_without_its_recbole_type(tmp_path):
    content = table(
        [("item_id:token", "buyer:token"), *(use[::-1] for use in USES)], delimiter="\t"
    )
    assert (
        read_uses(tmp_path, content, "buyer") == read_uses(tmp_path, content, "buyer:token") == USES
    )


def test_spaces_and_colons_inside_ids_separate_nothing(tmp_path):
    uses = [[f"user {user} b", f"std::item {item}"] for user, item in USES]
    assert read_uses(tmp_path, table(uses)) == uses
    assert read_uses(tmp_path, "a,b 1\nc 1\nc 2\nc 3\n")[0] == ["a,b", "1"]


def test_a_first_row_that_lacks_its_user_is_no_header_of_pandas(tmp_path):
    assert read_uses(tmp_path, table([("", "11", 5), *((*use, 5) for use in USES)])) == USES


def test_a_header_that_leaves_the_items_in_doubt_is_refused(tmp_path):
    with pytest.raises(DataError, match="does not show which columns are 'user' and 'item'"):
        read_uses(tmp_path, table([("Note", "Buch", "User-ID"), *((5, b, a) for a, b in USES)]))


def test_lightgcn_lists_are_read_or_named(tmp_path, capsys):
    assert read_uses(tmp_path, "7 11 12 13\n8 11 12 13 \n6\n9 11 12 13\n") == USES
    assert "LightGCN" in capsys.readouterr().err
    # Lists of one length could as well be numbered rows of user, item and rating.
    (tmp_path / "train.txt").write_text("7 11 12 13\n8 11 12 13\n")
    with pytest.raises(DataError, match="LightGCN"):
        catalog.load(tmp_path / "train.txt")


@pytest.mark.parametrize(
    ("suffix", "train", "test"),
    [
        ("2id.txt", "2\n5 6 5\n6 7 0\n", "1\n7 5 5\n"),
        (".tsv", "```tsv\na\tr\tb\nb\ts\tc\n```\n", "c\tr\ta"),
        (".txt", "a r b\nb s c\n", "c r a\n"),
        (".csv", "Von,Nach,relation\na,b,r\nb,c,s\n", ",Von,Nach,relation\n0,c,a,r\n"),
        (".txt", "tail_id:token\trelation_id:token\thead_id:token\nb\tr\ta\nc\ts\tb", "c\tr\ta"),
    ],
)
def test_every_layout_gives_the_same_graph(suffix, train, test, tmp_path):
    (tmp_path / f"train{suffix}").write_text(train)
    (tmp_path / f"test{suffix}").write_text(test)
    (tmp_path / "entity2id.txt").write_text("1\na\t5\n")
    graph = triples.load(tmp_path)
    assert (graph.train.tolist(), graph.test.tolist()) == ([[0, 0, 1], [1, 1, 2]], [[2, 0, 0]])

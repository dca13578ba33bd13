import contextlib
import csv
import io
import json
import zipfile

import pytest

from common import text_files, triples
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

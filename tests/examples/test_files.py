import csv
import io
import json

import pytest

import text_files
import triples
from text_files import DataError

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


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "no table"),
        ("a,b,c\n1,2,3\n", "a.csv", "--text-column"),
        ("text,label\nhi, you,x\nb,y\nc,y\n", "a.csv", "line 2 has 3 cells"),
        ('text,label\n"hi,x\nb,y\n', "a.csv", "line 2 has a stray quote"),
        ("text,label\na,x\nb,x\n", "a.csv", "fewer than two labels"),
        (b"PK\x03\x04", "a.xlsx", "as CSV"),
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

"""Files and folders as users bring them give the labels that were meant, or a refusal."""

import json

import pytest

from longchar.config import DataConfig
from longchar.data.sources import open_corpus, open_text
from longchar.errors import UserError
from longchar.tasks.outputs import Answers
from longchar.tasks.own_file import own_task, with_labels_found
from longchar.tasks.tables import read_table
from tests.helpers import marked_rows, sentences, write_json_lines, write_table
from tests.test_corpus import documents

ROWS = marked_rows(20)
BODY = "".join(f"{text},{label}\n" for text, label in ROWS)


def task_of(path, **options):
    return own_task(with_labels_found(DataConfig(str(path), **{"label_column": "label"} | options)))


def records(path, **options):
    task = task_of(path, **options)
    return sorted((*r.texts, r.label) for r in task.read("train") + task.read("validation"))


def write_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"text,label\n{BODY}".replace("\n10 ", "\n\ufeffText,label\n10 ")),
        ("a.csv", f"text,label\n{BODY}Total,20\n"),
        ("a.csv", f"text,label\n{BODY}\n,20\n"),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1)),
        ("a.json", json.dumps({"data": [{"text": text, "label": label} for text, label in ROWS]})),
        ("a.json", "".join(json.dumps({"text": t, "label": label}) + "\n" for t, label in ROWS)),
    ],
    ids=["joined files", "total", "bare total", "array", "data", "lines"],
)
def test_a_file_gives_its_rows_and_no_others(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert records(tmp_path / name) == sorted(ROWS)


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("header", ["", "0,1\n"])
def test_columns_without_a_header_go_by_number(tmp_path, name, separator, header):
    (tmp_path / name).write_text((header + BODY).replace(",", separator))
    assert records(tmp_path / name, text_columns=("0",), label_column="1") == sorted(ROWS)
    with pytest.raises(UserError, match="if the table has no header, give its columns' numbers"):
        records(tmp_path / name)


@pytest.mark.parametrize(
    "title", ["Reviews", "Reviews, March", "Reviews,by Ann\n", "Export,2026-03-01", "a,b,c"]
)
@pytest.mark.parametrize("table", ["id,text\n1,hello\n", "text\nhello\n"])
def test_a_title_above_a_header_with_one_known_name(tmp_path, title, table):
    (tmp_path / "a.csv").write_text(f"{title}\n{table}")
    assert [row.texts for row in read_table(f"{tmp_path}/a.csv", ["text"])] == [("hello",)]


@pytest.mark.parametrize(
    ("label", "target", "message"),
    [
        (["a", "b"], "class", "data.target=labels"),
        ("['a', 'b']", "class", "data.target=labels"),
        ("a|b", "class", "data.target=labels"),
        (["O", "B-PER", "O"], "class", "data.target=tags"),
        ("O B-PER O", "class", "data.target=tags"),
        (["The first sentence.", "And the next."], "text", "data.target=text needs one text"),
        ([1, 2], "number", "is a list"),
        ({"text": ["x"]}, "class", "text or answer"),
    ],
)
def test_a_list_is_not_taken_for_a_string(tmp_path, label, target, message):
    rows = [
        {"text": text, "label": i % 2 if target == "number" else x}
        for i, (text, x) in enumerate(ROWS)
    ]
    rows[4] = {"text": "three words here", "label": label}
    with pytest.raises(UserError, match=f"line 5: .*{message}"):
        records(write_json_lines(tmp_path / "a.jsonl", rows), target=target)


def test_scores_and_stray_rows_are_no_classes_unless_listed(tmp_path):
    scores = write_table(tmp_path / "a.csv", [(f"t{i}", i % 26 / 5) for i in range(200)])
    with pytest.raises(UserError, match=r"scores, with 26 values; set data\.target=number"):
        records(scores)
    stray = write_table(tmp_path / "b.csv", [*ROWS, ("Gesamt", 20)])
    with pytest.raises(UserError, match="line 22: only this row has the label '20'"):
        records(stray)
    assert len(records(stray, labels=("a", "b", "20"))) == 21
    with pytest.raises(UserError, match="line 1: only this row has the label 'label'"):
        records(write_table(stray, ROWS), text_columns=("0",), label_column="1")


def test_minus_one_is_a_label_where_the_task_has_it(tmp_path):
    dev = write_table(tmp_path / "dev.csv", [("x", -1)])
    task = task_of(write_table(tmp_path / "a.csv", marked_rows(labels=(-1, 1))), eval_path=str(dev))
    assert task.read_labelled("validation") == [(("x",), "-1")]


def test_the_top_folders_are_the_labels(tmp_path):
    names = [f"{label}/batch{n}/a.txt" for label in ("neg", "pos") for n in (0, 1)]
    write_files(tmp_path, [*names, "pos/desktop.ini", "neg/batch0/Thumbs.db", "README"])
    expected = [(name, name[:3]) for name in names]
    assert records(tmp_path) == records(tmp_path / "*/*/*.txt") == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            "train/pos/a.txt train/neg/a.txt test/pos/a.txt test/neg/a.txt",
            "both 'train' and 'test'",
        ),
        ("pos/train/a.txt neg/train/a.txt pos/dev/a.txt neg/dev/a.txt", "both 'train' and 'dev'"),
        ("train.csv my_test.csv", "both 'train.csv' and 'my_test.csv'"),
        ("2025/pos/a.txt 2025/neg/a.txt 2026/pos/a.txt 2026/neg/a.txt", "list them in data.labels"),
        ("pos/a.txt neg/a.txt unsup/a.txt", "'unsup' in .* is no label"),
        ("pos/a.txt neg/a.txt neg/b.pdf", "b.pdf is in a label's folder"),
    ],
)
def test_a_layout_that_could_mislead_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        records(write_files(tmp_path, names.split()))


def test_listed_labels_say_which_level_is_meant(tmp_path):
    names = [f"{year}/{label}/a.txt" for year in (2025, 2026) for label in ("neg", "pos")]
    expected = [(name, name[5:8]) for name in names]
    assert records(write_files(tmp_path, names), labels=("neg", "pos")) == expected


@pytest.mark.parametrize(
    "answers",
    [
        {"text": ["Jörg"], "answer_start": [7]},
        [{"text": "Jörg", "answer_start": 7}],
        {"text": "Jörg", "answer_start": 7},
        ["Jörg"],
        "Jörg",
    ],
)
def test_squad_as_flat_records(tmp_path, answers):
    rows = [{"question": "Wer?", "context": f"Es war Jörg {i}", "answers": answers} for i in (1, 2)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    write_json_lines(tmp_path / "a.jsonl", rows)
    write_table(tmp_path / "a.csv", [row.values() for row in rows], list(rows[0]))
    label = Answers(("Jörg",), 7 if "7" in str(answers) else -1)
    for path in tmp_path.iterdir():
        assert records(path, target="answer") == [("Wer?", row["context"], label) for row in rows]


def test_rows_of_the_dev_set_are_left_out_of_training_and_counted(tmp_path, log):
    path = write_table(tmp_path / "a.csv", ROWS)
    dev = write_table(tmp_path / "b.csv", [(f"{text} ", label) for text, label in ROWS[:5]])
    assert [(*r.texts, r.label) for r in task_of(path, eval_path=str(dev)).read("train")] == ROWS[
        5:
    ]
    assert "5 of the 20 rows" in log.text
    with pytest.raises(UserError, match=r"20 of the 20 rows .* leaves none to train on"):
        task_of(path, eval_path=str(write_table(dev, ROWS))).read("train")


def test_held_out_documents_are_left_out_of_a_corpus(tmp_path):
    texts = [{"text": text} for text in sentences(9)]
    path, dev = (str(write_json_lines(tmp_path / f"{n}.jsonl", texts[:n])) for n in (9, 2))
    assert documents(open_text(DataConfig(path, dev))[0]) == sentences(9)[2:]
    for copy in path, write_json_lines(tmp_path / "copy.jsonl", texts):
        with pytest.raises(UserError, match=r"data\.eval_path"):
            open_text(DataConfig(path, str(copy)))


def test_a_table_as_a_corpus_gives_its_column(tmp_path):
    path = write_table(tmp_path / "a.csv", [(1, "a, b"), (2, "c\nd")], ("id", "Body"))
    assert documents(open_corpus(str(path), DataConfig(text_field="body"))) == ["a, b", "c\nd"]
    with pytest.raises(UserError, match=r"no field 'text' among \['id', 'Body'\]"):
        open_corpus(str(path))

import csv
import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

from longchar.config import DataConfig, RunConfig
from longchar.data.tokenizer import ByteTokenizer, to_examples
from longchar.errors import UserError
from longchar.experiments.evaluation import FileFormat, named_tasks
from longchar.inference.prediction import evaluate_tasks
from longchar.inference.runner import Runner
from longchar.tasks.catalog import TASKS, find_tasks
from longchar.tasks.glue import GLUE
from longchar.tasks.outputs import Number, Text
from longchar.tasks.own_file import own_task, with_labels_found
from longchar.tasks.tables import read_table
from longchar.tasks.task import Task
from tests.glue_files import ROWS, write_glue


@pytest.fixture(scope="module")
def glue_folders(tmp_path_factory):
    return write_glue(tmp_path_factory.mktemp("glue"))


@pytest.fixture
def glue_downloads(glue_folders, tmp_path, monkeypatch):
    """TFDS's real GLUE builder runs, with the small folders in place of its downloads."""

    def download(manager, url):
        if isinstance(url, dict):
            return {name: glue_folders / "MRPC" / f"raw_{name}.tsv" for name in url}
        if not url.endswith(".zip"):
            return glue_folders / "diagnostic/diagnostic.tsv"
        return shutil.make_archive(tmp_path / "download", "zip", glue_folders)

    monkeypatch.setattr(tfds.download.DownloadManager, "download", download)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


THREE_WAY = "entailment neutral contradiction"


class Oracle:
    """Stands in for a model that writes the right words for each formatted input."""

    config, tokenizer = RunConfig(), ByteTokenizer()
    runner = Runner(config.model, {}, None)

    def __init__(self, answers):
        self.answers = answers

    def decode_examples(self, examples, search):
        answers = [self.answers[self.tokenizer.decode(example.inputs)] for example in examples]
        return [ids[: search.max_length] for ids in self.tokenizer.encode(answers)]


@pytest.mark.parametrize("name", [task.name for task in GLUE])
def test_tfds_and_the_official_folders_give_the_same_examples(
    name, glue_folders, glue_downloads, tmp_path
):
    for split in ["test"] if name == "glue/ax" else ["train", "validation", "test"]:
        records = TASKS[name].read(split, str(glue_folders))
        assert len(records) == ROWS
        assert (records[0].label is None) == (split == "test")
        assert TASKS[name].read(split) == records
        assert TASKS[name].read(split, str(tmp_path / "tfds")) == records


@pytest.mark.parametrize("from_tfds", [False, True])
@pytest.mark.parametrize(
    ("name", "prompt", "words"),
    [
        ("mnli_matched", 'mnli hypothesis: b{0} premise: "a{0} dev_matched', THREE_WAY),
        ("mnli_mismatched", 'mnli hypothesis: b{0} premise: "a{0} dev_mismatched', THREE_WAY),
        ("rte", 'rte sentence1: "a{0} dev sentence2: b{0}', "entailment not_entailment"),
        ("wnli", 'wnli sentence1: "a{0} dev sentence2: b{0}', "not_entailment entailment"),
    ],
)
def test_an_oracle_scores_100(name, prompt, words, from_tfds, glue_folders, glue_downloads):
    task, words = TASKS[f"glue/{name}"], words.split()
    oracle = Oracle({prompt.format(i): words[i % len(words)] for i in range(ROWS)})
    records = task.read("validation", "" if from_tfds else str(glue_folders))
    results = evaluate_tasks(oracle, [(task, records)])[0][task.name]
    assert results == {"accuracy": 100, "examples": ROWS, "truncated": 0, "invalid": 0}


def test_tasks_that_are_decoded_together_keep_their_own_answers(glue_folders):
    cola, stsb, rte = find_tasks(["glue/cola,glue/stsb,glue/rte"])
    summary = Task("summary", "summary", cola.fields, Text(), ("rouge1",), cola.source)
    splits = [(task, task.read("validation", str(glue_folders))) for task in (cola, stsb, rte)]
    splits.insert(1, (summary, splits[0][1][1:]))
    answers = {t.format(r.texts): t.output.to_text(r.label) for t, rows in splits for r in rows}
    _, together = evaluate_tasks(oracle := Oracle(answers), splits)
    assert together == [row for split in splits for row in evaluate_tasks(oracle, [split])[1]]
    assert len(together) == 4 * ROWS - 1


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("cola", [8551, 1043, 1063]),
        ("sst2", [67349, 872, 1821]),
        ("mrpc", [3668, 408, 1725]),
        ("stsb", [5749, 1500, 1379]),
        ("rte", [2490, 277, 3000]),
        ("wnli", [635, 71, 146]),
    ],
)
def test_real_glue_has_every_row(real_data, name, counts):
    read = TASKS[f"glue/{name}"].read
    assert [
        len(read(s, str(real_data / "glue"))) for s in ("train", "validation", "test")
    ] == counts


def test_real_files_with_stray_quotes_keep_their_rows_as_a_users_file_too(real_data):
    for path, columns, count in [
        ("glue/QNLI/dev.tsv", ["question", "sentence"], 5463),
        ("glue/MRPC/train.tsv", ["#1 String"], 3668),
        ("glue_subsets/MNLI/train.tsv", ["sentence1"], 8999),
    ]:
        assert sum(1 for _ in read_table(real_data / path, columns)) == count


def test_names_and_groups():
    assert len(find_tasks(["glue", "GLUE/SST2"])) == 10
    assert [task.name for task in find_tasks(["glue/mnli,glue/ax"])] == [
        "glue/mnli_matched",
        "glue/mnli_mismatched",
        "glue/ax",
    ]
    with pytest.raises(UserError, match="unknown task 'glue/sst-2'; did you mean glue/sst2"):
        find_tasks(["glue/sst-2"])


def test_similarity_is_written_to_the_nearest_fifth():
    output = TASKS["glue/stsb"].output
    assert [output.to_text(x) for x in (0, 2.57, 3.09, 4.75, 5)] == [
        "0.0",
        "2.6",
        "3.0",
        "4.8",
        "5.0",
    ]
    assert [output.from_text(text) for text in ("3.2", "yes", "nan")] == [3.2, None, None]
    prices = Number(-50, 950, 10)
    assert prices.from_head(np.array(prices.to_head(123.0))) == pytest.approx(123)


def test_metrics_by_hand():
    yes, no = "equivalent", "not_equivalent"
    scores = TASKS["glue/mrpc"].score([yes, yes, yes, no, no], [yes, yes, None, None, no])
    assert scores == pytest.approx({"f1": 200 / 3, "accuracy": 60})
    good, bad = "acceptable", "unacceptable"
    assert TASKS["glue/cola"].score([good, bad], [None, None]) == {"matthews": -100}
    assert TASKS["glue/cola"].score([good, bad], [good, good]) == {"matthews": 0}
    similarity = TASKS["glue/stsb"].score([1, 2, 4], [1, 3, 4])
    assert similarity == pytest.approx({"pearson": 1300 / 14, "spearman": 100})
    assert TASKS["glue/stsb"].score([1, 2], [3, 3]) == {"pearson": 0, "spearman": 0}


@pytest.mark.parametrize(("size", "kept", "cut"), [(7, 7, 0), (8, 7, 1), (9, 7, 1)])
def test_eos_counts_towards_the_limit_and_always_stays(size, kept, cut):
    [example], truncated = to_examples(ByteTokenizer(), ["a" * size], limit=8)
    assert (example.inputs.tolist(), truncated) == ([100] * kept + [1], cut)


REVIEWS = [
    ("NA", "good"),
    ('said "no"; twice,\nloudly', "bad"),
    ("007", "good"),
    ("é\tnull", "bad"),
]


def own_records(path, **options):
    [task] = named_tasks([str(path)], DataConfig(label_column="label", **options))
    return [(r.texts[0], r.label) for r in task.read("validation")]


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("untidy", [False, True])
def test_tables_as_people_save_them(tmp_path, name, separator, encoding, untidy):
    rows = [("text", "label"), *REVIEWS]
    if untidy:
        rows = [("All reviews", ""), (), (" Text", "LABEL "), ("", ""), *REVIEWS, ("x", " Good ")]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    (tmp_path / name).write_bytes(text.getvalue().encode(encoding))
    assert own_records(tmp_path / name) == REVIEWS + [("x", "good")] * untidy


def test_json_lines_labels_of_any_type(tmp_path):
    rows = [{"text": "a", "label": 1}, {"text": "b", "label": -1}, {"text": "c", "label": True}]
    rows.append({"text": "d", "label": 1.0})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert own_records(tmp_path / "a.jsonl") == [("a", "1"), ("b", "-1"), ("c", "true"), ("d", "1")]


def test_stray_quotes_in_a_tsv_do_not_swallow_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"opens\t0\nplain\t1\n"a" b\t0\t\n')
    assert own_records(path) == [('"opens', "0"), ("plain", "1"), ('"a" b', "0")]
    path.write_text('text\tlabel\n"opens\t0\nplain\t1\ncloses"\t0\n')
    with pytest.raises(UserError, match="line 3: it could be a row, or part of a quoted field"):
        own_records(path)


def test_a_space_after_each_separator(tmp_path):
    (tmp_path / "a.csv").write_text('label, text\n0, "a, b"\n1, c\n')
    assert own_records(tmp_path / "a.csv") == [("a, b", "0"), ("c", "1")]


def test_decimal_commas(tmp_path):
    (tmp_path / "a.csv").write_text("text;label\na;3,5\nb;-0,125\nc;2\n")
    assert own_records(tmp_path / "a.csv", target="number") == [("a", 3.5), ("b", -0.125), ("c", 2)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("body,label\na,0\n", {}, r"a.csv, line 1: no field 'text' among \['body', 'label'\]"),
        ("text,stars\na,0\n", {}, "no labels in a column 'label'"),
        ("text,label\na,0\n\nb,c,1\n", {}, "a.csv, line 4: 3 fields, but the header has 2"),
        ('text,label\na,0\n"b,1\nc,0\n', {}, "a.csv, line 3: malformed row"),
        ("text,label\na,0\nb,\nc,1\n", {}, "a.csv, line 3: the label is empty"),
        ("text,label\na,x\nb,z\n", {"labels": ("x", "y")}, "a.csv, line 3: unknown label 'z'"),
        ("text;label\na;1\nb;1,234\n", {"target": "number"}, "line 3: .* without a comma"),
        ("text,label\na,0\nb,0\n", {}, "every row"),
        ("text,label\n" + "".join(f"a,{i / 7}\n" for i in range(30)), {}, "set data.target"),
        ("", {}, "is empty"),
        ("id,type,label\n1,text,0\n2,image,1\n", {}, "line 1: no field 'text'"),
    ],
)
def test_bad_tables_are_named(tmp_path, content, options, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        own_records(tmp_path / "a.csv", **options)


def test_held_out_rows_share_no_text_with_training(tmp_path):
    rows = "".join(f"text {i % 50},{i % 2}\n" for i in range(200))
    (tmp_path / "a.csv").write_text("text,label\n" + rows)
    task = own_task(with_labels_found(DataConfig(str(tmp_path / "a.csv"), label_column="label")))
    training, dev = task.read("train"), task.read("validation")
    assert (len(training), len(dev)) == (180, 20)
    assert not set(training) & set(dev)
    assert dataclasses.replace(task, prefix="p").format(["a"]) == "p text: a"


def test_a_dev_file_in_the_training_folder_is_not_trained_on(tmp_path):
    for name in "train", "dev":
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{name},0\n{name},1\n")
    data = DataConfig(str(tmp_path), str(tmp_path / "dev.csv"), label_column="label")
    task = own_task(with_labels_found(data))
    assert {record.texts for record in task.read("train")} == {("train",)}
    with pytest.raises(UserError, match="no test split"):
        task.read("test")


def test_another_files_column_names_do_not_change_the_prompt(tmp_path):
    (tmp_path / "a.csv").write_text("z,a,label\nfirst,second,x\n")
    trained = DataConfig(text_columns=("p", "q"), label_column="label", labels=("x", "y"))
    [task] = named_tasks([str(tmp_path / "a.csv")], trained, FileFormat(("z", "a")))
    assert task.format(task.read("test")[0].texts) == "p: first q: second"


def test_a_dev_set_that_covers_all_training_files_is_refused(tmp_path):
    (path := tmp_path / "train.csv").write_text("text,label\na,0\nb,1\n")
    data = DataConfig(path=str(path), eval_path=str(tmp_path), label_column="label")
    with pytest.raises(UserError, match="every training file"):
        own_task(with_labels_found(data)).read("train")

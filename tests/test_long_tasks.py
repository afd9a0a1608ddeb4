"""Questions, summaries, folders of documents, and the global tokens that tasks choose."""

import dataclasses
import json
import re
import statistics
import string
import zipfile

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer
from scipy.special import softmax
from sklearn.metrics import average_precision_score

import longchar
from longchar.batch import Example, pack
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import DataConfig
from longchar.errors import UserError
from longchar.models.config import ModelConfig
from longchar.models.transformer import Transformer
from longchar.tasks.catalog import TASKS
from longchar.tasks.outputs import Answer, Answers
from longchar.tasks.outputs.text import Text
from longchar.tasks.own_file import own_task, with_labels_found
from longchar.tasks.records import Row
from longchar.tasks.squad import read_squad
from tests.helpers import (
    SMALL_FINETUNING,
    SMALL_MODEL,
    random_params,
    sentences,
    train,
    write_json_lines,
    write_squad,
)


@pytest.mark.parametrize(
    ("language", "answers", "guess", "exact", "f1"),
    [
        ("en", ["The Denver Broncos", "x"], "denver  broncos!", 100, 100),
        ("en", ["Denver Broncos"], "the Broncos", 0, 200 / 3),
        ("de", ["die Katze"], "„Katze“", 100, 100),
        ("zh", ["黑豹队"], "黑豹。", 0, 80),
        ("zh", ["308分"], "308 分", 100, 100),
        ("th", ["สวัสดี"], "สวัส", 0, 600 / 7),
        ("ja", ["東京タワー"], "タワー", 0, 75),
        ("en", [], "", 100, 100),
        ("en", [], "a guess", 0, 0),
    ],
)
def test_answer_scores(language, answers, guess, exact, f1):
    scores = Answer(language=language).score([Answers(tuple(answers))], [guess], ())
    assert scores == pytest.approx({"exact_match": exact, "f1": f1})


@pytest.mark.parametrize(
    ("task", "answer", "guess", "exact", "f1"),
    [
        ("squad", "Bo\u2019s team", "bos team", 0, 50),
        ("xquad/de", "die Katze", "Katze", 0, 200 / 3),
        ("xquad/zh", "黑豹队", "黑豹", 0, 0),
        ("tydiqa/ru", "«кот»", "кот", 0, 0),
        ("mlqa/de", "die Katze", "„Katze“", 100, 100),
        ("mlqa/zh", "黑豹队", "黑豹。", 0, 80),
        ("mlqa/en", "黑豹队", "黑豹", 0, 0),
        ("triviaqa", "Bo\u2019s_team", "bo s team", 100, 100),
    ],
)
def test_each_benchmark_compares_answers_by_its_own_rules(task, answer, guess, exact, f1):
    scores = TASKS[task].output.score([Answers((answer,))], [guess], ())
    assert scores == pytest.approx({"exact_match": exact, "f1": f1})


@pytest.mark.parametrize("language", ["en", "de", "zh", "hi"])
def test_xquad_follows_squads_definition(real_data, language):
    def words(text):
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(a|an|the)\b", " ", bare).split()

    def f1(answer, guess):
        shared = sum(min(answer.count(word), guess.count(word)) for word in set(answer))
        return shared and statistics.harmonic_mean([shared / len(guess), shared / len(answer)])

    rows = read_squad(real_data / f"multilingual/xquad/xquad.{language}.json.gz")
    guesses = [
        r.texts[1][max(r.label.start - i % 7, 0) :][: 10 + i % 9] for i, r in enumerate(rows)
    ]
    pairs = [
        (words(row.label.texts[0]), words(guess)) for row, guess in zip(rows, guesses, strict=True)
    ]
    output = TASKS[f"xquad/{language}"].output
    assert output.score([row.label for row in rows], guesses, ()) == pytest.approx(
        {
            "exact_match": 100 * np.mean([answer == guess for answer, guess in pairs]),
            "f1": 100 * np.mean([f1(*pair) for pair in pairs]),
        }
    )


def test_rouge_is_the_librarys_on_english_and_works_in_any_script():
    label, guess = "The cats sat on mats.\nIt's raining, again.", "Again it rains.\nA cat sat."
    expected = RougeScorer(["rouge1", "rouge2", "rougeLsum"], use_stemmer=True).score(label, guess)
    scores = Text().score([label], [guess.replace("\n", " ")], ())
    assert {name: scores[name] for name in expected} == pytest.approx(
        {name: 100 * score.fmeasure for name, score in expected.items()}
    )
    assert Text().score(["кошка спит", "猫在睡觉"], ["Кошка ест", "猫在吃饭"], ())["rouge1"] == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "latents"), [((0,), {0}), ((30, 31, 32), {10}), ((29, 30), {9, 10}), ((), set())]
)
def test_global_ids_become_the_latents_that_hold_them(positions, latents):
    config = ModelConfig(**SMALL_MODEL).updated({"downsample": 3, "global_slots": 2})
    variables, ids = {"params": random_params(config)}, np.arange(3, 123)
    rows = [[Example(text, global_positions=positions)] for text in (ids, np.append(ids[:-1], 9))]
    first, second = (
        Transformer(config).apply(variables, pack(rows, 120, 1, slots=3), method="encode").latents
    )
    assert set(np.flatnonzero(abs(first - second).max(-1)[:30] > 0).tolist()) == latents


def test_bad_global_positions_are_refused(pretrained):
    model, text = longchar.load(pretrained), ["twenty bytes of text"]
    assert model.encode(text, global_positions=[range(8)])
    with pytest.raises(UserError, match=r"5 global tokens, more than model\.global_slots=4"):
        model.encode(text, global_positions=[range(9)])
    with pytest.raises(UserError, match="position 21 is outside"):
        model.encode(text, global_positions=[[21]])


@pytest.mark.slow
def test_a_head_learns_to_answer_and_is_scored_in_each_language(tmp_path, capsys):
    for name in "squad/train-v1.1", "squad/dev-v1.1", "xquad/xquad.de", "xquad/xquad.th":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_squad(tmp_path / f"{name}.json", 200 if "train" in name else 9)
    wrong = tmp_path / "xquad/xquad.th.json"
    wrong.write_text(wrong.read_text().replace('"text": "\\u03a9mega"', '"text": "other"'))
    settings = SMALL_FINETUNING | {"data.tasks": "squad", "data.dir": str(tmp_path)}
    settings |= {"data.eval_tasks": ("xquad/de", "xquad/th")}
    train(settings, tmp_path / "run")
    row = read_metrics(tmp_path / "run")[-1]
    scores = [row[f"eval/xquad/{name}/exact_match"] for name in ("de", "th", "mean")]
    assert (scores, row["eval/score"]) == ([100, 0, 50], 100)
    main(["report", str(tmp_path / "run")])
    assert "| xquad/mean | exact_match | 50.00 " in capsys.readouterr().out


@pytest.mark.slow
def test_a_decoder_learns_summaries_and_counts_what_it_cuts(tmp_path):
    records = [{"article": f"{i} on {'cats' * 9}", "abstract": "Cats purr."} for i in range(40)]
    settings = SMALL_FINETUNING | {"model.head": "decoder", "data.target": "text"}
    settings |= {"data.path": str(write_json_lines(tmp_path / "papers.jsonl", records))}
    settings |= {"data.text_columns": "article", "data.label_column": "abstract"}
    model = train(settings | {"data.target_length": 5, "data.input_length": 32}, tmp_path / "run")
    row = read_metrics(tmp_path / "run")[-1]
    assert (row["eval/own/rouge1"], row["eval/own/truncated"]) == (pytest.approx(200 / 3), 4)
    assert model.predict(["7 on cats"]) == ["Cats"]
    with pytest.raises(UserError, match="needs a model that writes text"):
        train(settings | {"model.head": "mean"}, tmp_path / "other")


def test_a_folder_per_label_is_a_task(tmp_path):
    for name in "README", "notes.txt", "Good/a.txt", "Good/b.txt", "bad/c.TXT":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(f"\ufeffin\r\n{name}".encode())
    task = own_task(with_labels_found(DataConfig(path=str(tmp_path), label_column="label")))
    assert sorted(task.read("train") + task.read("validation")) == [
        ((f"in\n{name}",), name.partition("/")[0])
        for name in ("Good/a.txt", "Good/b.txt", "bad/c.TXT")
    ]


def test_other_json_is_not_taken_for_squad(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"title": "a"}]}))
    with pytest.raises(UserError, match="not in SQuAD's format: no 'paragraphs'"):
        read_squad(tmp_path / "a.json")


@pytest.mark.slow
def test_real_reviews_and_papers_train_and_are_scored(real_data, tmp_path):
    zipfile.ZipFile(real_data / "longdoc/movie_reviews.zip").extractall(tmp_path)
    brief = SMALL_FINETUNING | {"train.steps": 1, "data.input_length": 64}
    reviews = {"data.path": f"{tmp_path}/movie_reviews", "data.label_column": "label"}
    train(
        brief | reviews | {"data.eval_path": f"{tmp_path}/movie_reviews/*/cv[89]*"}, tmp_path / "a"
    )
    facts = json.loads((tmp_path / "a/tasks.json").read_text())
    assert facts["own"] == {
        "train": 1600,
        "dev": 400,
        "majority": {"accuracy": 50, "f1": pytest.approx(100 / 3)},
    }
    papers = {
        "data.path": str(real_data / "summarization/scisummnet.jsonl.gz"),
        "data.target": "text",
    }
    papers |= {"data.text_columns": "article", "data.label_column": "abstract"}
    train(brief | papers | {"model.head": "decoder", "data.target_length": 16}, tmp_path / "b")
    assert read_metrics(tmp_path / "b")[-1]["eval/own/truncated"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("head", ["mean", "decoder"])
def test_toxicity_is_scored_by_the_area_under_its_precision_recall_curve(
    tmp_path, monkeypatch, head
):
    rows = [Row("", (text,), str(i % 3 // 2)) for i, text in enumerate(sentences(30))]
    task = dataclasses.replace(TASKS["civil_comments"], source=lambda *_: rows)
    monkeypatch.setitem(TASKS, task.name, task)
    model = train(
        SMALL_FINETUNING | {"data.tasks": task.name, "model.head": head, "train.steps": 9}, tmp_path
    )
    prompts = [task.format(row.texts) for row in rows]
    if head == "decoder":
        logits = model.score(prompts, task.output.words)
    else:
        kernel = np.asarray(model.runner.params["head"]["kernel"])
        logits = np.stack([latents.mean(0) @ kernel for latents in model.encode(prompts)])
    expected = average_precision_score([int(row.label) for row in rows], softmax(logits, 1)[:, 1])
    assert read_metrics(tmp_path)[-1]["eval/civil_comments/auc_pr"] == pytest.approx(100 * expected)

import csv
import json
import logging
import shutil
import zipfile

import numpy as np
import pytest

import longchar
from longchar.checkpoints.metrics_file import read_metrics
from longchar.checkpoints.store import saved_steps
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.terminal import printable
from longchar.training.objectives.supervised import Supervised
from tests.glue_files import ROWS, write_glue
from tests.helpers import (
    SMALL_FINETUNING,
    assert_trees_close,
    marked_rows,
    on_file,
    on_two_hosts,
    sentences,
    train,
    train_flags,
    write_table,
)


def write_reviews(path, count, labels=("bad", "not_entailment")):
    texts = [f"{count + i} {text[:4]}" for i, text in enumerate(sentences(count, seed=count))]
    rows = [
        (f"{text} {'????' if i % 2 else '!!!!'}", labels[i % 2]) for i, text in enumerate(texts)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("review", "label"), *rows])
    return rows


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_glue(tmp_path_factory.mktemp("files"))
    write_reviews(folder / "train.csv", 400)
    write_reviews(folder / "dev.csv", 13)
    return folder


def on_reviews(files, **changes):
    data = {"data.path": str(files / "train.csv"), "data.eval_path": str(files / "dev.csv")}
    columns = {"data.text_columns": "review", "data.label_column": "label"}
    return SMALL_FINETUNING | data | columns | changes


@pytest.fixture(scope="module")
def classifier(files, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("classifier")
    train(on_reviews(files) | {"eval.every": 20, "checkpoint.keep": 0}, workdir)
    return workdir


@pytest.fixture(scope="module")
def mixture(files, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("mixture")
    tasks = {"data.tasks": ("glue/mnli", "glue/stsb", "glue/sst2"), "data.dir": str(files)}
    train(SMALL_FINETUNING | tasks | {"train.steps": 300, "eval.every": 1000}, workdir)
    return workdir


def test_a_head_learns_a_users_file(classifier):
    assert read_metrics(classifier)[-1]["eval/own/accuracy"] == 100
    model = longchar.load(classifier)
    inputs = ["a byte !!!!", ("the text ????",), {"Review": "of a !!!!", "id": "7"}]
    assert model.predict(inputs) == ["bad", "not_entailment", "bad"]
    with pytest.raises(UserError, match="no decoder"):
        model.generate(["a"])
    with pytest.raises(UserError, match=r"trained for .*train\.csv, not for glue/sst2"):
        model.predict(["a"], task="glue/sst2")


@pytest.mark.slow
def test_text_to_text_from_a_pretrained_run(pretrained, files, tmp_path):
    settings = {k: v for k, v in on_reviews(files).items() if not k.startswith("model.")}
    train(
        settings | {"init_from": str(pretrained), "train.steps": 120, "model.head": "decoder"},
        tmp_path,
    )
    assert read_metrics(tmp_path)[-1]["step"] == 120
    model = longchar.load(tmp_path)
    assert model.generate(["review: the text ????"]) == ["not_entailment"]
    assert model.predict(["a byte !!!!", "the text ????"]) == ["bad", "not_entailment"]


def test_the_log_names_loaded_and_new_weights(pretrained, classifier, files, tmp_path, caplog):
    logging.getLogger("longchar").propagate = True
    write_reviews(tmp_path / "other.csv", 20, labels=("x", "y"))
    other = {"data.path": str(tmp_path / "other.csv"), "data.eval_path": ""}
    for index, (source, changes) in enumerate([(pretrained, {}), (classifier, other)]):
        caplog.clear()
        with caplog.at_level(logging.INFO, "longchar"):
            changes = changes | {"init_from": str(source), "train.steps": 1}
            train(on_reviews(files) | changes, tmp_path / str(index))
        assert "New: head/kernel\n" in caplog.text
        assert f"Loaded from {source}: encoder/layers/attention," in caplog.text
        assert ("Not used: decoder/layers" in caplog.text) == (source == pretrained)


@pytest.mark.slow
def test_a_mixture_learns_classes_and_numbers_with_one_head(mixture, tmp_path):
    main(["eval", f"--model={mixture}", "--split=train", f"--output={tmp_path}/train.json"])
    scores = json.loads((tmp_path / "train.json").read_text())
    assert scores["glue/mnli_matched"]["accuracy"] == scores["glue/sst2"]["accuracy"] == 100
    assert scores["glue/stsb"]["pearson"] > 95
    model = longchar.load(mixture)
    assert model.predict([('"a2 train', "b2")], "glue/stsb") == [pytest.approx(4.75, abs=0.5)]
    with pytest.raises(UserError, match="name one task"):
        model.predict(["a"])


def test_the_best_checkpoint_is_kept_and_loaded_across_a_restart(files, tmp_path, monkeypatch):
    scores = iter([10, 70, 50, 70, 30, 20])
    monkeypatch.setattr(Supervised, "evaluate", lambda *_: {"score": next(scores)})
    for steps in 3, 6:
        changes = {"train.steps": steps, "eval.every": 1, "checkpoint.keep": 1}
        train(on_reviews(files) | changes, tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [2, 6]
    best, second = longchar.load(tmp_path), longchar.load(tmp_path, step=2)
    assert_trees_close(best.runner.params, second.runner.params)


def test_epochs_shorten_a_run(files, tmp_path):
    assert train(on_reviews(files) | {"train.epochs": 0.25}, tmp_path).config.train.steps == 13


def test_eval_writes_a_table_scores_and_predictions(classifier, files, tmp_path, capsys):
    flags = f"--model={classifier}", f"--tasks={files}/dev.csv", f"--output={tmp_path}/new/a.json"
    main(["eval", *flags])
    assert "| accuracy | 100.00 | 13 " in capsys.readouterr().out
    rows = [json.loads(line) for line in (tmp_path / "new/a.predictions.jsonl").open()]
    assert [row["index"] for row in rows] == list(range(13))
    assert all(row["prediction"] == row["label"] for row in rows)

    main(["eval", *flags, "--input_length=10", "--all_checkpoints"])
    by_step = json.loads((tmp_path / "new/a.json").read_text())
    assert list(by_step) == [str(step) for step in saved_steps(classifier / "checkpoints")]
    [scores] = by_step["60"].values()
    assert scores["truncated"] == 13
    assert scores["accuracy"] < 70


def test_a_split_without_labels_is_not_scored_but_is_predicted(mixture, tmp_path):
    flags = ["eval", f"--model={mixture}", "--tasks=glue/sst2", "--split=test"]
    with pytest.raises(SystemExit, match="no labels; use --predictions"):
        main(flags)
    with pytest.raises(SystemExit, match="no labels; the predictions are in"):
        main([*flags, f"--output={tmp_path}/a.json"])
    assert not (tmp_path / "a.json").exists()
    main([*flags, f"--predictions={tmp_path}/b.jsonl"])
    assert (tmp_path / "a.predictions.jsonl").read_text() == (tmp_path / "b.jsonl").read_text()
    assert len((tmp_path / "b.jsonl").read_text().splitlines()) == ROWS


def test_a_submission_spells_labels_as_the_leaderboard_does(mixture, tmp_path):
    main(["eval", f"--model={mixture}", f"--submission={tmp_path}/glue.zip"])
    archive, found = zipfile.ZipFile(tmp_path / "glue.zip"), {}
    for name in archive.namelist():
        header, *rows = [line.split("\t") for line in archive.read(name).decode().splitlines()]
        assert header == ["index", "prediction"]
        assert [int(row[0]) for row in rows] == list(range(ROWS))
        found[name] = {row[1] for row in rows}
    assert found.pop("SST-2.tsv") <= {"0", "1"}
    assert all(0 <= float(value) <= 5 for value in found.pop("STS-B.tsv"))
    assert set(found) == {"MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"}
    assert set.union(*found.values()) <= {"entailment", "neutral", "contradiction"}


def test_an_export_stands_alone_and_predicts_the_same(classifier, files, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "run")
    main(["export", f"--model={run}", f"--output={tmp_path}/export"])
    shutil.rmtree(run)
    exported = longchar.load(tmp_path / "export")
    assert_trees_close(exported.runner.params, longchar.load(classifier).runner.params)
    assert sorted(p.name for p in (tmp_path / "export").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
    assert str(files) not in (tmp_path / "export/config.json").read_text()
    with pytest.raises(SystemExit, match="already exists"):
        main(["export", f"--model={classifier}", f"--output={tmp_path}/export"])

    rows = write_reviews(tmp_path / "new.csv", 7)
    output = tmp_path / "labels.jsonl"
    flags = ["predict", f"--model={tmp_path}/export", f"--output={output}"]
    main([*flags, f"--input={tmp_path}/new.csv"])
    expected = [{"review": text, "label": label, "prediction": label} for text, label in rows]
    assert [json.loads(line) for line in output.open()] == expected
    (tmp_path / "bad.csv").write_text("review\na,b\n")
    with pytest.raises(SystemExit, match=r"bad\.csv, line 2"):
        main([*flags, f"--input={tmp_path}/bad.csv"])
    assert [json.loads(line) for line in output.open()] == expected


@pytest.mark.slow
def test_two_processes_train_like_one_and_score_a_single_example_once(classifier, files, tmp_path):
    write_reviews(tmp_path / "one.csv", 1)
    on_two_hosts("train.py", *train_flags(on_reviews(files) | {"mesh.fsdp": 0}, tmp_path / "run"))
    flags = f"--model={tmp_path}/run", f"--tasks={tmp_path}/one.csv", f"--output={tmp_path}/a.json"
    first, second = on_two_hosts("eval.py", *flags)
    assert "accuracy" in first.stdout
    assert "accuracy" not in second.stdout
    ours, theirs = read_metrics(tmp_path / "run"), read_metrics(classifier)
    np.testing.assert_allclose(ours[0]["train/loss"], theirs[0]["train/loss"], rtol=1e-3)
    assert ours[-1]["eval/own/examples"] == 13
    assert ours[-1]["eval/score"] == theirs[-1]["eval/score"]
    [scores] = json.loads((tmp_path / "a.json").read_text()).values()
    assert (scores["examples"], scores["accuracy"]) == (1, 100)


def test_predict_adds_probabilities_and_keeps_columns_of_their_names(tmp_path, capsys):
    train(on_file(write_table(tmp_path / "a.csv", marked_rows())), tmp_path / "run")
    rows = [(text, "old") for text, _ in marked_rows(4, seed=1)] + [("", "blank")]
    table = write_table(tmp_path / "new.csv", rows, ("text", "probability"))
    main(["predict", f"--model={tmp_path}/run", f"--input={table}", "--probabilities"])
    *results, blank = map(json.loads, capsys.readouterr().out.splitlines()[-5:])
    for row in results:
        assert row["probability_a"] + row["probability_b"] == pytest.approx(1)
        assert row["probability"] == row[f"probability_{row['prediction']}"] >= 0.5
    assert (blank["probability.1"], blank["probability"]) == ("blank", None)


def test_a_byte_model_embeds_whole_texts_and_fills_gaps(pretrained, capsys):
    model, texts = longchar.load(pretrained), ["the long text " * 20 + "ends", "a"]
    means = [latents.mean(0) for latents in model.encode(texts)]
    np.testing.assert_allclose(model.embed(texts), means, atol=1e-5)
    assert model.embed([]).shape == (0, 32)
    main(["fill", f"--model={pretrained}", "--gap=?", "--max_length=4", "the ? reads"])
    [guess] = model.fill(["the ", " reads"], 4)
    assert capsys.readouterr().out == f"the [{printable(guess)}] reads\n"

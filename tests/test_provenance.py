"""A run knows its data and its parent by their content, and opens only the step that is meant."""

import json
import os
import shutil

import pytest

import longchar
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.experiments.results import gather
from tests.helpers import ROOT, marked_rows, on_file, small_run, train, write_table


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "a.csv", marked_rows())


@pytest.fixture
def run(table, tmp_path):
    train(on_file(table) | {"eval.every": 20}, tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def unfinished(pretrained, tmp_path):
    parent = shutil.copytree(pretrained, tmp_path / "parent")
    shutil.rmtree(parent / "checkpoints/10")
    return parent


def test_swapped_labels_are_refused_and_a_copy_elsewhere_resumes(run, table, tmp_path):
    copy = tmp_path / "b.csv"
    copy.write_text(table.read_text().replace(",", ";"), "utf-16")
    write_table(table, marked_rows(labels=("b", "a")))
    with pytest.raises(UserError, match="the training data has changed"):
        train(on_file(table), run)
    with pytest.raises(SystemExit, match=r"the dev set of .* has changed"):
        main(["eval", f"--model={run}"])
    train(on_file(copy) | {"train.steps": 61}, run)
    assert read_metrics(run)[-1]["step"] == 61


@pytest.mark.slow
def test_an_edited_corpus_is_refused_and_a_moved_one_resumes(corpus, tmp_path):
    (folder := tmp_path / "corp").mkdir()
    text = shutil.copy(corpus, folder)
    train(small_run(folder) | {"train.steps": 2}, tmp_path / "run")
    moved = shutil.copytree(folder, tmp_path / "moved")
    train(small_run(f"{moved}/") | {"train.steps": 3}, tmp_path / "run")
    train(small_run(folder) | {"train.steps": 4}, tmp_path / "run")
    # With the same size and time, as `cp -p` can leave them.
    before, lines = os.stat(text), corpus.read_text().splitlines(keepends=True)
    (folder / corpus.name).write_text("".join(reversed(lines)))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="the training data has changed"):
        train(small_run(folder), tmp_path / "run")
    with pytest.raises(SystemExit, match=r"the held-out text of .* has changed"):
        main(["eval", f"--model={tmp_path}/run"])


def test_a_flag_that_is_left_out_is_not_taken_from_the_earlier_launch(run, table):
    settings = on_file(table)
    del settings["optimizer.learning_rate"]
    with pytest.raises(UserError, match=r"has finished \(optimizer.learning_rate was 0.01"):
        train(settings, run)


@pytest.mark.slow
def test_an_unfinished_parent_needs_a_step(unfinished, table, tmp_path, log):
    settings = on_file(table) | {"train.steps": 1}
    with pytest.raises(UserError, match=r"unfinished, at step 8 of 10.*parent@8"):
        train(settings | {"init_from": str(unfinished)}, tmp_path / "a")
    sweep = f"--config={ROOT}/tests/sweep_config.py", f"--config.init_from={unfinished}"
    with pytest.raises(SystemExit, match="unfinished"):
        main(["sweep", *sweep, f"--workdir={tmp_path}/b"])
    train(settings | {"init_from": f"{unfinished}@4"}, tmp_path / "a")
    with pytest.raises(UserError, match="the model in init_from has changed"):
        train(settings | {"init_from": f"{unfinished}@8"}, tmp_path / "a")
    longchar.load(unfinished)
    assert "Opening step 8" in log.text


def test_two_parents_under_one_name_are_not_two_seeds(unfinished, corpus, table, tmp_path):
    for seed, steps in enumerate([8, 10]):
        train(small_run(corpus) | {"train.steps": steps}, unfinished)
        settings = on_file(table) | {"train.steps": 1, "init_from": str(unfinished), "seed": seed}
        train(settings, tmp_path / f"runs/{seed}")
    [(task, settings)] = gather(tmp_path / "runs").tasks.items()
    assert task == f"{table} label"
    assert [len(setting.results) for setting in settings] == [1, 1]


def test_a_finished_sweep_notices_other_data(table, tmp_path):
    flags = ["sweep", f"--config={ROOT}/tests/sweep_config.py", f"--workdir={tmp_path}/sweep"]
    flags += [f"--config.data.path={table}", "--config.data.label_column=label"]
    flags += [f"--config.sweep.{key}=()" for key in ("data.tasks", "optimizer.learning_rate")]
    main(flags)
    write_table(table, marked_rows(labels=("b", "a")))
    with pytest.raises(SystemExit, match=r"2 of 2 cells failed.*the training data has changed"):
        main(flags)


def test_no_other_step_is_opened_in_place_of_the_best(run, table):
    best = max(read_metrics(run), key=lambda row: row.get("eval/score", -1))["step"]
    assert best < 60
    shutil.move(run / f"checkpoints/{best}", run / "aside")
    with pytest.raises(UserError, match=f"at step {best}, is gone"):
        longchar.load(run)
    shutil.move(run / "aside", run / f"checkpoints/{best}")
    (run / "metrics.jsonl").unlink()
    for attempt in lambda: longchar.load(run), lambda: train(on_file(table), run):
        with pytest.raises(UserError, match="has lost the scores"):
            attempt()
    assert longchar.load(run, step=60).predict(["a !!!!"]) == ["a"]


def test_a_damaged_file_of_a_run_is_named_in_one_line(run):
    last = {key: value for key, value in read_metrics(run)[-1].items() if "own" not in key}
    for name, content in [
        ("metrics.jsonl", b"\xff\xfe\n"),
        ("metrics.jsonl", b'{"step": 60, "eval/score": "high"}\n'),
        ("metrics.jsonl", json.dumps(last).encode() + b"\n"),
        *[("tasks.json", content) for content in (b"", b"[]", b'{"own": 3}')],
        ("provenance.json", b"{"),
    ]:
        whole = (run / name).read_bytes()
        (run / name).write_bytes(content)
        with pytest.raises(SystemExit, match=f"error: .*{name}"):
            main(["report", str(run)])
        (run / name).write_bytes(whole)

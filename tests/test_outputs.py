"""What commands write: every row, in the format asked for, and never over something precious."""

import csv
import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import pytest

from longchar import atomic, terminal
from longchar.cache import cache_folder, prune_cache
from longchar.cli.main import main
from longchar.data.sources import open_corpus
from tests.glue_files import write_glue
from tests.helpers import (
    SMALL_FINETUNING,
    finished,
    marked_rows,
    on_file,
    start_python,
    train,
    train_flags,
    write_json_lines,
    write_table,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signs")
    write_table(folder / "dev.csv", marked_rows(6, labels=(-1, 1), seed=1))
    table = write_table(folder / "train.csv", marked_rows(labels=(-1, 1)))
    train(on_file(table) | {"data.eval_path": str(folder / "dev.csv")}, folder / "run")
    return folder / "run"


def predict(run, source, output):
    main(["predict", f"--model={run}", f"--input={source}", f"--output={output}"])
    return output


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".TSV", "\t")])
def test_a_table_keeps_its_rows_and_columns(run, tmp_path, suffix, separator):
    (source := tmp_path / "new.csv").write_text(
        "New reviews, March\nid,Text,prediction\n007,a !!!!,-2.5\n8,,\n,,\n-9,=b ????,x\n"
    )
    with predict(run, source, tmp_path / f"out{suffix}").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file, delimiter=separator)) == [
            ["id", "Text", "prediction.1", "prediction"],
            ["007", "a !!!!", "-2.5", "-1"],
            ["8", "", "", ""],
            ["", "", "", ""],
            ["-9", "'=b ????", "x", "1"],
        ]


@pytest.mark.parametrize(("name", "header"), [("new.txt", ""), ("new.csv", "text\n")])
def test_blank_lines_stay_rows(run, tmp_path, name, header):
    (tmp_path / name).write_text(header + "a !!!!\n\n \nb ????\n\nc !!!!\n")
    rows = json.loads(predict(run, tmp_path / name, tmp_path / "out.json").read_text())
    assert [row["prediction"] for row in rows] == ["-1", None, None, "1", None, "-1"]


def test_json_values_keep_their_types(run, tmp_path):
    rows = [{"id": 7, "text": "a !!!!"}, {"text": None, "tags": ["é"], "id": -8.5}]
    source = write_json_lines(tmp_path / "new.jsonl", rows)
    with gzip.open(predict(run, source, tmp_path / "out.jsonl.gz")) as file:
        expected = [rows[0] | {"prediction": "-1"}, rows[1] | {"prediction": None}]
        assert [*map(json.loads, file)] == expected
    table = predict(run, source, tmp_path / "out.csv").read_text("utf-8-sig")
    assert table == 'id,text,tags,prediction\n7,a !!!!,,-1\n-8.5,,"[""é""]",\n'
    with pytest.raises(SystemExit, match=r"end its name in \.csv"):
        predict(run, source, tmp_path / "out.xlsx")


@pytest.mark.parametrize("name", ["train.csv", "dev.csv", "link.csv", "run/metrics.jsonl"])
def test_no_command_overwrites_a_models_data_or_files(run, tmp_path, name):
    target, new = run.parent / name, write_table(tmp_path / "new.csv", marked_rows(2, (-1, 1)))
    if name == "link.csv":
        target.symlink_to(run.parent / "train.csv")
    before = target.read_bytes()
    for command in [
        ["eval", f"--model={run}", f"--predictions={target}"],
        ["eval", f"--model={run}", f"--tasks={new}", f"--output={target}"],
        ["predict", f"--model={run}", f"--input={new}", f"--output={target}"],
        ["noise", f"--model={run}", f"--tasks={new}", f"--output={target}"],
        ["report", str(run), f"--output={target}"],
    ]:
        with pytest.raises(SystemExit, match="would be overwritten"):
            main(command)
    assert target.read_bytes() == before


def test_no_split_of_a_built_in_task_is_overwritten(tmp_path):
    data = {"data.tasks": "glue/sst2", "data.dir": str(write_glue(tmp_path)), "train.steps": 1}
    train(SMALL_FINETUNING | data, tmp_path / "run")
    with pytest.raises(SystemExit, match="would be overwritten"):
        main(["eval", f"--model={tmp_path}/run", f"--predictions={tmp_path}/SST-2/train.tsv"])


def test_a_failed_write_through_a_link_leaves_its_target(tmp_path):
    (target := tmp_path / "target").write_text("precious")
    target.chmod(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with pytest.raises(ZeroDivisionError), atomic.replacing(link) as draft:
        draft.write_text(str(1 / draft.write_text("")))
    assert target.read_text() == "precious"
    atomic.write_atomically(link, "new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.slow
def test_a_closed_pipe_ends_predict_quietly(run, tmp_path):
    (tmp_path / "new.txt").write_text("a !!!!\n" * 9000)
    process = start_python(
        "-m", "longchar", "predict", f"--model={run}", f"--input={tmp_path}/new.txt"
    )
    assert json.loads(process.stdout.readline())["prediction"] == "-1"
    process.stdout.close()
    assert not re.search("Traceback|rror", process.stderr.read())
    assert process.wait() == 141


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "export", "eval"])
def test_a_full_disk_is_named_and_nothing_is_left(run, pretrained, tmp_path, command):
    (tmp_path / "new.txt").write_text("a !!!!\n" * 9000)
    flags = {
        "predict": [f"--model={run}", f"--input={tmp_path}/new.txt", f"--output={tmp_path}/out"],
        "export": [f"--model={run}", f"--output={tmp_path}/out"],
        "eval": [f"--model={pretrained}", f"--text={tmp_path}/new.txt"],
    }
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"
    script = f"{limit}; from longchar.cli.main import main; main()"
    environment = {"JAX_ENABLE_COMPILATION_CACHE": "false", "LONGCHAR_CACHE": str(tmp_path)}
    process = start_python("-c", script, command, *flags[command], **environment)
    assert re.search(f"error: cannot write {tmp_path}/(out|corpora)", finished(process, 1).stderr)
    left = [path for path in tmp_path.rglob("*") if path.is_file() and path.parent.name != "locks"]
    assert left == [tmp_path / "new.txt"]


def test_the_drafts_of_a_killed_command_go_with_the_next_write(tmp_path):
    (dead := subprocess.Popen([sys.executable, "-c", ""])).wait()
    here, names = socket.gethostname(), {}
    for owner, stays in [
        (f"{dead.pid}@{here}", False),
        (f"{os.getppid()}@{here}", True),
        (f"{dead.pid}@busy", True),
        (f"{dead.pid}@gone", False),
    ]:
        (draft := tmp_path / f".a.csv.{owner}.partial").touch()
        names[draft.name] = stays
    os.utime(draft, (0, 0))
    atomic.write_atomically(tmp_path / "b", "")
    assert set(os.listdir(tmp_path)) == {"b", *(name for name, stays in names.items() if stays)}


def test_the_cache_mends_and_prunes_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGCHAR_CACHE", str(tmp_path / "cache"))
    for text in "first version", "second version":
        (tmp_path / "a.txt").write_text(text)
        open_corpus(f"{tmp_path}/a.txt")
    [entry] = cache_folder("corpora").iterdir()
    for name, damage in ("index", b"123"), ("index", b"\1" * 16), ("text", b"sec"), ("text", b""):
        (entry / name).write_bytes(damage)
        assert open_corpus(f"{tmp_path}/a.txt").text.tobytes() == b"second version"
    old = [shutil.copytree(entry, entry.with_name("0" * 32)), cache_folder("compiled") / "f-cache"]
    for path in [*old, mine := cache_folder("compiled") / "mine"]:
        path.touch()
        os.utime(path, (0, 0))
    prune_cache(cache_folder(""))
    assert [path.exists() for path in [*old, mine, entry]] == [False, False, True, True]


def test_the_heap_is_set_up_before_a_command_starts_a_thread(monkeypatch):
    before, seen = {*threading.enumerate()}, []
    monkeypatch.setattr(
        "longchar.cli.main.keep_freed_memory", lambda: seen.append({*threading.enumerate()})
    )
    with pytest.raises(SystemExit):
        main(["eval", "--model=./nowhere"])
    assert [threads - before for threads in seen] == [set()]


def test_a_silence_is_broken_by_what_is_going_on(log, monkeypatch):
    monkeypatch.setattr(terminal, "SILENCE_SECONDS", 0.05)
    with terminal.reporting_silences("running"), terminal.activity("compiling") as report:
        report("at step 3")
        deadline = time.monotonic() + 60
        while "Still at step 3" not in log.text and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "Still at step 3" in log.text


def test_the_log_lists_the_labels_and_calls_the_file_by_its_name(tmp_path, log, capsys):
    table = write_table(tmp_path / "a.csv", marked_rows())
    settings = on_file(table) | {"train.steps": 1}
    main(["train", *train_flags(settings, tmp_path / "run")])
    assert re.search(r"a\.csv: 2 labels: 'a' \d+, 'b' \d+", log.text)
    assert not re.search(r"\bown\b", log.text + capsys.readouterr().out)

import csv
import io
import json
import shutil
import zipfile

import pytest

from longchar.checkpoints.config_file import read_config, write_config
from longchar.cli.config_flags import read_config_flags
from longchar.cli.main import main
from longchar.config import RunConfig
from longchar.experiments import sweep
from longchar.experiments.report import report_table
from longchar.experiments.results import gather
from longchar.experiments.tables import Table
from longchar.tasks.catalog import find_tasks
from longchar.training.step import Trainer
from longchar.training.step_meter import StepMeter
from tests.glue_files import write_glue
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def glue(tmp_path_factory):
    return write_glue(tmp_path_factory.mktemp("glue"))


def run_sweep(workdir, glue, *flags):
    config = ROOT / "tests/sweep_config.py"
    main(["sweep", f"--config={config}", f"--workdir={workdir}", f"--data_dir={glue}", *flags])


@pytest.fixture(scope="module")
def unbroken(glue, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    run_sweep(workdir, glue, f"--submission={workdir}/glue.zip")
    return workdir


@pytest.mark.slow
def test_a_sweep_ends_in_a_table_a_plot_and_a_submission(unbroken):
    assert len(list(unbroken.glob("glue-*/optimizer.learning_rate=*/seed=*/finished.json"))) == 8
    assert "| 2 of 9 tasks " in (unbroken / "report.md").read_text()
    assert (unbroken / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert zipfile.ZipFile(unbroken / "glue.zip").namelist() == ["SST-2.tsv", "RTE.tsv"]


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_without_repeats_or_compiling(
    unbroken, glue, tmp_path, monkeypatch
):
    steps, add = [], StepMeter.add

    def interrupted(self, step, *rest):
        steps.append(step)
        if len(steps) == 3 * 8 + 6:
            raise KeyboardInterrupt
        add(self, step, *rest)

    monkeypatch.setattr(StepMeter, "add", interrupted)
    monkeypatch.delattr(Trainer, "_gradients")  # Tracing a step again would fail.
    with pytest.raises(SystemExit, match="130"):
        run_sweep(tmp_path, glue)
    run_sweep(tmp_path, glue)
    assert steps[30:] == [5, 6, 7, 8] + 4 * list(range(1, 9))
    assert (tmp_path / "report.md").read_text() == (unbroken / "report.md").read_text()


@pytest.mark.slow
def test_workers_share_the_grid_and_survive_failing_cells(unbroken, glue, tmp_path):
    data = shutil.copytree(glue, tmp_path / "data", ignore=shutil.ignore_patterns("SST-2"))
    workdir = tmp_path / "sweep"
    with pytest.raises(SystemExit, match=r"2 of 4 cells failed.*SST-2/dev\.tsv does not exist"):
        run_sweep(workdir, data, "--workers=2", "--worker=1")
    assert {path.parent.name for path in workdir.rglob("finished.json")} == {"seed=1"}
    assert "left out: glue-sst2/" in (workdir / "report.md").read_text()
    for worker in 0, 1:
        run_sweep(workdir, glue, "--workers=2", f"--worker={worker}")
    assert (workdir / "report.md").read_text() == (unbroken / "report.md").read_text()
    assert not list(workdir.rglob("error.txt"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.sweep.data.tasks=glue/rte,glue/sst", "did you mean glue/sst2"),
        ("--config.optimizer.learning_rate=0.1", "the sweep varies optimizer.learning_rate"),
        ("--config.sweep.model.width=(32,0)", "model.width must be"),
        ("--worker=1", "--worker must be"),
    ],
)
def test_a_bad_grid_runs_nothing(glue, tmp_path, flag, message):
    with pytest.raises(SystemExit, match=message):
        run_sweep(tmp_path / "sweep", glue, flag)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(("spec", "cells"), [("glue", 81), ("glue:cpu", 36)])
def test_the_shipped_grids(spec, cells):
    assert len(sweep.expand(read_config_flags(spec, []))) == cells


def test_lists_in_flags():
    flags = ["--config.sweep.model.head=mean,first", "--config.sweep.seed", "3,4"]
    settings = read_config_flags("glue:cpu", [*flags, "--config.data.text_columns", "a b,c"])
    assert settings["sweep"]["model"]["head"] == ("mean", "first")
    assert settings["sweep"]["seed"] == (3, 4)
    assert settings["data"]["text_columns"] == ("a b", "c")


def fake_run(root, task, rate, seed, scores):
    folder = root / f"{task}-{rate}-{seed}"
    folder.mkdir(parents=True)
    changes = {"seed": seed, "data": {"tasks": task}, "optimizer": {"learning_rate": rate}}
    write_config(folder, RunConfig().updated(changes))
    tasks = find_tasks([task])
    keys = [f"eval/{t.name}/{metric}" for t in tasks for metric in t.metrics]
    best = {"step": 500, "eval/score": 2.0} | dict(zip(keys, scores, strict=True))
    last = {"step": 1000, "eval/score": 1.0} | dict.fromkeys(keys, 0.0)
    (folder / "metrics.jsonl").write_text(f"{json.dumps(best)}\n{json.dumps(last)}\n")
    facts = {
        t.name: {"train": 9, "dev": 5, "majority": dict.fromkeys(t.metrics, 50.0)} for t in tasks
    }
    (folder / "tasks.json").write_text(json.dumps(facts))


def test_the_report_picks_settings_by_their_mean_and_averages_as_glue_does(tmp_path, capsys):
    root = tmp_path / "$runs^"
    for seed, shift in enumerate([-1.0, 1.0]):
        fake_run(root, "glue/sst2", 0.1, seed, [90 + shift])
        fake_run(root, "glue/sst2", 0.2, seed, [85 + 10 * shift])
        fake_run(root, "glue/mrpc", 0.1, seed, [80.0, 60.0])
        fake_run(root, "glue/mnli", 0.1, seed, [40.0, 60.0])
        fake_run(root, "glue/rte", 0.1, seed, [30.0])
    main(["report", str(root), "--format=csv", f"--plot={tmp_path}/curves.svg"])
    rows = {
        (r["task"], r["metric"]): r for r in csv.DictReader(io.StringIO(capsys.readouterr().out))
    }
    sst2 = rows["glue/sst2", "accuracy"]
    assert (sst2["mean"], sst2["std"], sst2["setting"]) == (
        "90.00",
        "1.41",
        "optimizer.learning_rate=0.1",
    )
    everything, larger = rows["GLUE average", "4 of 9 tasks"], rows["GLUE average", "3 of 9 tasks"]
    assert (everything["mean"], everything["std"]) == ("60.00", "0.35")
    assert (larger["mean"], larger["setting"]) == ("70.00", "sst2, mrpc, mnli")
    assert "$runs^" in (tmp_path / "curves.svg").read_text()


def test_runs_on_different_corpora_are_both_reported(pretrained, tmp_path, capsys):
    for name in "books", "news":
        run = shutil.copytree(pretrained, tmp_path / name)
        write_config(run, read_config(run).updated({"data": {"path": name}}))
    main(["report", str(tmp_path), "--format=csv"])
    table = capsys.readouterr().out
    header, *rows = table.splitlines()
    assert "bits_per_byte,context_gain" in header
    assert [row.split(",")[0] for row in rows] == ["span_corruption books", "span_corruption news"]


def test_text_in_a_table_stays_text():
    table = Table([{"name": "=a|b_c <i> 5% \x1b[0m", "score": -1.5}])
    assert table.csv() == "name,score\n'=a|b_c <i> 5% \\x1b[0m,-1.50\n"
    assert r"| =a\|b_c \<i\> 5% \\x1b\[0m | -1.50 |" in table.markdown()
    assert (
        r"=a\textbar{}b\_c \textless{}i\textgreater{} 5\% \textbackslash{}x1b{[}0m" in table.latex()
    )


def test_an_ablation_changes_one_key_at_a_time():
    cells = sweep.expand(read_config_flags("ablation", ["--config.sweep.seed=(0,1)"]))
    base, *others = (RunConfig().updated(cell).flat() for cell in cells.values())
    changed = [{key for key in base if base[key] != other[key]} - {"seed"} for other in others]
    assert [len(keys) for keys in changed] == [0] + [1] * 22
    assert list(cells)[:3] == ["seed=0", "seed=1", "model.anchor=False/seed=0"]


@pytest.mark.slow
def test_a_task_that_was_only_evaluated_neither_wins_nor_lends_its_score(unbroken, tmp_path):
    for task in "sst2", "rte":
        shutil.copytree(next(unbroken.glob(f"glue-{task}/*/seed=0")), tmp_path / task)
    run = tmp_path / "sst2"
    write_config(run, read_config(run).updated({"data": {"eval_tasks": "glue/rte"}}))
    scores = {"eval/score": 101.0, "eval/glue/sst2/accuracy": 101.0, "eval/glue/rte/accuracy": 1.0}
    (run / "metrics.jsonl").write_text(json.dumps({"step": 8} | scores) + "\n")
    assert gather(tmp_path).tasks["glue/rte"][0].results[0].folder.name == "rte"
    assert report_table([gather(run)]).rows[-1]["mean"] == 51


@pytest.mark.slow
def test_a_file_is_scored_as_the_task_that_the_model_learned(unbroken, glue, tmp_path):
    file, output = shutil.copy(glue / "SST-2/dev.tsv", tmp_path), tmp_path / "scores.json"
    flags = (
        "eval",
        f"--model={next(unbroken.glob('glue-sst2/*/seed=0'))}",
        f"--tasks=glue/sst2,{file}",
    )
    main([*flags, f"--output={output}"])
    built_in, own = json.loads(output.read_text()).values()
    assert own == built_in
    with pytest.raises(SystemExit, match="would be overwritten"):
        main([*flags, f"--predictions={file}"])

"""Weights & Biases, which runs offline here, and a tracker of the user's own."""

import sys

import pytest

import longchar
from longchar.checkpoints.metrics_file import read_metrics
from longchar.errors import UserError
from tests.helpers import run_python, small_run, train, train_flags

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_chart(corpus, tmp_path):
    pytest.importorskip("wandb")
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for steps in 4, 6:
        settings = small_run(corpus) | {"train.trackers": "wandb", "train.steps": steps}
        run_python("train.py", *train_flags(settings, tmp_path / "run"), **OFFLINE | folders)
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    name = (tmp_path / "run/wandb_id.txt").read_text()
    assert [path.name for path in files] == [f"run-{name}.wandb"] * 2
    last = read_metrics(tmp_path / "run")[-1]["eval/bits_per_byte"]
    assert [repr(last).encode() in path.read_bytes() for path in files] == [False, True]


def test_a_tracker_gets_every_row_and_none_runs_unasked(corpus, tmp_path, monkeypatch):
    rows = []

    class Listed(longchar.Writer):
        def __init__(self, workdir, config, start):
            assert start == 0

        def add(self, step, metrics):
            rows.append({"step": step, **metrics})

    monkeypatch.setitem(longchar.TRACKERS, "listed", Listed)
    monkeypatch.setitem(sys.modules, "wandb", None)  # Importing it now fails.
    train(small_run(corpus) | {"train.trackers": "listed"}, tmp_path / "a")
    assert rows == read_metrics(tmp_path / "a")
    for name, complaint in ("wandb", "pip install"), ("wanb", "did you mean wandb"):
        with pytest.raises(UserError, match=complaint):
            train(small_run(corpus) | {"train.trackers": name}, tmp_path / name)

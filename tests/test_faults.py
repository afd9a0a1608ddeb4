"""Runs that are stopped, killed, moved to other hosts, or given a bad disk."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import time

import pytest
import safetensors.numpy

import longchar
from longchar.checkpoints import store
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.training import lock
from longchar.training.preemption import watching_for_preemption
from tests.helpers import (
    assert_trees_close,
    finished,
    run_python,
    small_run,
    start_python,
    start_two_hosts,
    train,
    train_flags,
)
from tests.test_training import column, params_of


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
def test_a_run_killed_twenty_times_ends_bit_identical(corpus, tmp_path):
    settings = small_run(corpus) | {"train.steps": 120, "checkpoint.every": 3, "checkpoint.keep": 1}
    unbroken, run = train(settings, tmp_path / "unbroken"), tmp_path / "run"
    rng, inside_a_save = random.Random(0), 0
    # Each launch is forked from a process that has done the imports, and has not started JAX.
    launcher = multiprocessing.get_context("forkserver")
    launcher.set_forkserver_preload(["longchar.training.loop"])

    def entries(pattern):
        return {(p.name, p.stat().st_ctime_ns) for p in (run / "checkpoints").glob(pattern)}

    # While it starts, inside a save, and a little after one.
    for pattern, longest_wait in [("", 3), ("*-tmp", 0.03), ("*[0-9]", 0.3), ("*-tmp", 0.03)] * 5:
        before = entries(pattern or "*")
        process = launcher.Process(target=main, args=[["train", *train_flags(settings, run)]])
        process.start()
        while pattern and process.is_alive():
            with contextlib.suppress(FileNotFoundError):
                if entries(pattern) - before:
                    break
            time.sleep(0.003)
        time.sleep(rng.uniform(0, longest_wait))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        inside_a_save += pattern == "*-tmp" and bool(entries(pattern) - before)
    assert inside_a_save >= 3
    assert store.saved_steps(run / "checkpoints")[-1] >= 15
    assert_trees_close(train(settings, run).runner.params, unbroken.runner.params)
    assert column(run, "step") == list(range(1, 121))
    assert column(run, "train/loss") == column(tmp_path / "unbroken", "train/loss")


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_sigterm_saves_and_the_run_goes_on_elsewhere(pretrained, corpus, tmp_path, hosts):
    settings = small_run(corpus) | {"checkpoint.every": 10**6, "eval.every": 10**6}
    flags = "train.py", *train_flags(settings | {"train.steps": 10**6}, tmp_path)
    processes = start_two_hosts(*flags) if hosts == 2 else [start_python(*flags)]
    wait_until(lambda: len(read_metrics(tmp_path)) > 9, processes[0])
    processes[-1].terminate()
    first, *_ = (finished(process, 143) for process in processes)
    [step] = store.saved_steps(tmp_path / "checkpoints")
    assert f"saved step {step}" in first.stderr
    train(settings | {"train.steps": step + 2}, tmp_path)
    assert column(tmp_path, "step") == list(range(1, step + 3))
    assert not (tmp_path / "metrics.abandoned.jsonl").exists()
    assert column(tmp_path, "train/loss")[:10] == pytest.approx(
        column(pretrained, "train/loss"), 1e-4
    )


@pytest.mark.slow
def test_ctrl_c_stops_a_command_at_any_moment(corpus, tmp_path):
    flags = train_flags(small_run(corpus) | {"train.steps": 10**6}, tmp_path)
    # It says when the command has begun, since until then the signal is Python's own affair.
    script = "import signal, longchar.cli.main as m; run = m._run\n"
    # A shell's background jobs are born deaf to it.
    script += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += "m._run = lambda flags: print(flush=True) or run(flags); m.main()"
    for delay in 0, 0.3, 0.8, 1.5, 2.5, None:
        process = start_python("-c", script, "train", *flags)
        process.stdout.readline()
        if delay is None:
            wait_until(lambda: len(read_metrics(tmp_path)) > 2, process)
        time.sleep(delay or 0)
        process.send_signal(signal.SIGINT)
        stderr = finished(process, 130).stderr
        assert "Traceback" not in stderr
    assert f"saved step {store.saved_steps(tmp_path / 'checkpoints')[-1]}" in stderr


def test_a_signal_after_the_last_step_still_stops_what_would_follow():
    with pytest.raises(SystemExit, match="143"), watching_for_preemption():
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_a_disk_that_takes_no_more_is_named_and_keeps_the_checkpoint(pretrained, corpus, tmp_path):
    run = shutil.copytree(pretrained, tmp_path / "run")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"
    script = f"{limit}; from longchar.cli.main import main; main()"
    flags = train_flags(small_run(corpus) | {"train.steps": 12}, run)
    process = start_python("-c", script, "train", *flags, JAX_ENABLE_COMPILATION_CACHE="false")
    stderr = finished(process, code=1).stderr
    assert re.search(r"error: cannot save a checkpoint in \S*run/checkpoints", stderr)
    assert not re.search(r'File ".*/longchar/(cli|training|checkpoints)/', stderr)
    assert_trees_close(params_of(run), params_of(pretrained))


def test_a_workdir_that_cannot_be_made_is_named(corpus, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"Not a directory.*file/run"):
        main(["train", *train_flags(small_run(corpus), tmp_path / "file/run")])


def test_no_flipped_bit_changes_a_loaded_model(pretrained, tmp_path):
    run, rng, refused = shutil.copytree(pretrained, tmp_path / "run"), random.Random(0), 0
    largest = max((run / "checkpoints/10/params").rglob("d/*"), key=os.path.getsize)
    whole, expected = largest.read_bytes(), params_of(run)
    for _ in range(4):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        largest.write_bytes(damaged)
        try:
            assert_trees_close(params_of(run), expected)
        except UserError as error:
            refused += "checkpoints/10" in str(error)
    assert refused >= 3


def test_a_damaged_export_is_named(pretrained, tmp_path):
    main(["export", f"--model={pretrained}", f"--output={tmp_path}"])
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\0\0\0\1")
    assert safetensors.numpy.load_file(path)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        longchar.load(tmp_path)


@pytest.mark.slow
def test_a_split_sequence_trains_as_a_whole_one_and_is_never_gathered():
    for name, row in json.loads(run_python("-m", "tests.split_sequence", devices=8).stdout).items():
        assert row["error"] < 1e-4, name
        assert not row["whole"], name
        # Weights are gathered, and none has a side above 384.
        sides = [
            int(side) for shape in row["gathered"] for side in re.findall(r"[\[,](\d+)", shape)
        ]
        assert max(sides, default=0) <= 384, row["gathered"]


@pytest.mark.slow
def test_the_train_command_splits_a_sequence_and_profiles_it(pretrained, corpus, tmp_path):
    settings = small_run(corpus) | {
        "mesh.sequence": 2,
        "model.dropout": 0.0,
        "train.profile_step": 2,
    }
    run_python("train.py", *train_flags(settings, tmp_path / "split"), devices=4)
    train(settings | {"mesh.sequence": 1, "train.profile_step": 0}, tmp_path / "whole")
    split, whole = (read_metrics(tmp_path / name)[-1] for name in ("split", "whole"))
    for key in "train/loss", "eval/bits_per_byte":
        assert split[key] == pytest.approx(whole[key], 1e-3)
    assert list((tmp_path / "split/tensorboard").rglob("*.xplane.pb"))
    too_wide = train_flags(settings | {"model.radius": "(99,)"}, tmp_path / "other")
    assert (
        "a window reaches 99" in finished(start_python("train.py", *too_wide, devices=2), 1).stderr
    )


def test_a_lease_keeps_out_a_second_launch_until_the_first_has_ended_or_died(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    with lock._lease(tmp_path), pytest.raises(FileExistsError), lock._lease(tmp_path):
        pass
    with lock._lease(tmp_path):
        pass
    (tmp_path / "2").write_text("the last beat of a killed launch")
    with lock._lease(tmp_path):
        assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]

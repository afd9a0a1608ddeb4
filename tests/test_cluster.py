"""A first launch on several hosts: data from the hub, signals, and faults on one host alone."""

import errno
import fcntl
import gzip
import json
import signal
import subprocess
import sys
import time

import jax
import pytest
from tensorboardX.proto.event_pb2 import Event

from benchmarks import rehearsal
from benchmarks.slow_hub import serving
from longchar import cluster
from longchar.checkpoints import store
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.errors import UserError
from longchar.tfrecord import read_framed
from longchar.training import lock
from tests.helpers import (
    finished,
    free_port,
    run_python,
    sentences,
    small_run,
    start_python,
    start_two_hosts,
    train,
    train_flags,
)
from tests.test_faults import wait_until
from tests.test_published_data import write
from tests.test_training import column


@pytest.mark.slow
def test_the_rehearsal_gives_an_unbroken_runs_batches_after_a_kill_and_an_early_sigterm(tmp_path):
    settings = "train.batch_size=8", "train.steps=30", "checkpoint.every=5", "eval.max_examples=2"
    settings += "data.input_length=128", "model.scan=False", "model.precision=float32"
    flags, run = [f"--config.{setting}" for setting in settings], tmp_path / "run"
    with serving(rehearsal.made_up_c4(200_000)) as hub:
        with rehearsal.two_hosts(hub, run, *flags) as hosts:
            wait_until(lambda: store.saved_steps(run / "checkpoints"), hosts[0])
        assert len(hub.requests) < 500
        before = store.saved_steps(run / "checkpoints")[-1]
        hub.requests.clear()
        with rehearsal.two_hosts(hub, run, *flags) as hosts:
            wait_until(lambda: hub.requests, hosts[0])
            hosts[1].terminate()
            for host in hosts:
                finished(host, 143)
        assert before < store.saved_steps(run / "checkpoints")[-1] <= before + 3
        # The rest, and the unbroken run, on one host.
        for workdir in run, tmp_path / "unbroken":
            command = "train.py", "--config=pretrain:base", f"--workdir={workdir}", *flags
            more = *rehearsal.SMALL_MODEL, "--config.train.log_every=1"
            finished(rehearsal.start([*command, *more], hub.environment))
    assert column(run, "train/loss") == pytest.approx(
        column(tmp_path / "unbroken", "train/loss"), 1e-4
    )


def test_mc4_parquet_and_labels_come_from_the_hub_and_a_failed_read_is_retried(tmp_path):
    def shard(count):
        return gzip.compress(
            "".join(json.dumps({"text": t}) + "\n" for t in sentences(count)).encode()
        )

    files = {"README.md": b"# A card"}
    for language in "bg", "bg-Latn", "de":
        files[f"multilingual/c4-{language}.tfrecord-00000-of-00001.json.gz"] = shard(90)
        files[f"multilingual/c4-{language}-validation.tfrecord-00000-of-00001.json.gz"] = shard(9)
    rows = [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(sentences(20))]
    files["data/train-00000.parquet"] = write(tmp_path / "a.parquet", rows).read_bytes()
    script = """if True:
        import huggingface_hub.utils._http as client
        from longchar.config import DataConfig
        from longchar.config_files import read_settings
        from longchar.data.sources import open_corpora, open_corpus
        from longchar.errors import UserError
        from longchar.tasks.own_file import found_labels
        settings = read_settings("mc4:base", ["--config.data.languages=bg,de"])
        data = DataConfig().updated(settings["data"])
        print([len(corpus.documents) for part in open_corpora(data) for corpus in part.values()])
        print(found_labels(DataConfig("hf://datasets/a/b/data", label_column="label")))
        client.time.sleep = lambda seconds: None
        for path in "multilingual/c4-bg-Latn.*", "nothing/*.parquet":
            try:
                open_corpus(f"hf://datasets/a/b/{path}")
            except UserError as error:
                print(error)
    """
    with serving(files) as hub:
        hub.failures["data/train-00000.parquet"] = 1
        hub.failures["multilingual/c4-bg-Latn.tfrecord-00000-of-00001.json.gz"] = 99
        sizes, labels, failed, missing = run_python(
            "-c", script, **hub.environment
        ).stdout.splitlines()
    assert (sizes, labels) == ("[81, 81, 9, 9]", "{'labels': ('a', 'b')}")
    assert failed.startswith("cannot read hf://datasets/a/b/multilingual/c4-bg-Latn.tfrecord")
    assert missing.startswith("no files found")


def test_nothing_is_written_to_the_hub(corpus):
    with pytest.raises(SystemExit, match="the hub is only read"):
        main(["train", *train_flags(small_run(corpus), "hf://datasets/a/b")])


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [0, 1])
def test_an_error_on_one_host_ends_all_with_its_cause(corpus, tmp_path, faulty):
    """Each host also has a cache of its own."""
    address, hosts = f"--coordinator=127.0.0.1:{free_port()}", []
    for host in range(2):
        settings = small_run(tmp_path / "not mounted" if host == faulty else corpus)
        flags = *train_flags(settings, tmp_path / "run"), address, "--hosts=2", f"--host={host}"
        cache = str(tmp_path / f"cache {host}")
        hosts.append(start_python("train.py", *flags, JAX_COMPILATION_CACHE_DIR=cache))
    logs = [finished(host, 1).stderr for host in hosts]
    assert "error: no files found" in logs[faulty]
    assert f"error: on host {faulty}: no files found" in logs[1 - faulty]
    assert "not every host sees" in logs[0]


@pytest.mark.slow
def test_sigterm_stops_an_evaluation_on_all_hosts(pretrained, tmp_path):
    plugin = tmp_path / "signalled.py"
    plugin.write_text("import signal, time\nsignal.raise_signal(signal.SIGTERM)\ntime.sleep(1)")
    for host in start_two_hosts("eval.py", f"--model={pretrained}", f"--plugin={plugin}"):
        assert "bits_per_byte" not in finished(host, 143).stdout


def test_a_host_that_waits_for_the_others_stops_on_sigterm(corpus, tmp_path):
    cluster = f"--coordinator=127.0.0.1:{(port := free_port())}", "--hosts=2", "--host=0"
    process = start_python("train.py", *train_flags(small_run(corpus), tmp_path), *cluster)
    listens = [
        sys.executable,
        "-c",
        f"import socket; socket.create_connection(('127.0.0.1', {port}))",
    ]
    wait_until(lambda: subprocess.run(listens, capture_output=True).returncode == 0, process)
    time.sleep(0.5)
    process.send_signal(signal.SIGTERM)
    finished(process, 143)


def test_a_pod_without_multi_host_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match="4 hosts; give each --multi_host"):
        cluster.require_joined()


def test_tensorboard_has_the_logged_numbers_and_its_failure_spares_the_run(
    pretrained, corpus, tmp_path, log
):
    with next((pretrained / "tensorboard").iterdir()).open("rb") as file:
        events = [Event.FromString(record) for record in read_framed(file)]
    losses = [v.simple_value for e in events for v in e.summary.value if v.tag == "train/loss"]
    assert losses == pytest.approx(column(pretrained, "train/loss"))
    assert (events[0].file_version, events[1].session_log.status) == ("brain.Event:2", 1)
    (tmp_path / "tensorboard").touch()
    train(small_run(corpus), tmp_path)
    assert read_metrics(tmp_path)[-1]["step"] == 10
    assert len({record for record in log.records if "TensorBoard will" in record.msg}) == 1


def test_without_file_locks_a_second_launch_is_refused_but_not_after_a_kill(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    with (
        lock.locked(tmp_path),
        pytest.raises(UserError, match="another run"),
        lock.locked(tmp_path),
    ):
        pass
    (tmp_path / "leases/1").write_text("the last beat of a killed launch")
    with lock.locked(tmp_path):
        assert (tmp_path / "leases/2").exists()


def test_processes_that_share_a_cache_index_a_corpus_once(tmp_path):
    (tmp_path / "a.txt").write_text("text " * 10**7)
    script = "import logging, sys; from longchar.data.sources import open_corpus\n"
    script += (
        "logging.basicConfig(level='INFO'); print(flush=True); input(); open_corpus(sys.argv[1])"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    both = [subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert sum(finished(process).stderr.count(b"Indexing") for process in both) == 1


@pytest.mark.slow
def test_the_accelerator_check_writes_one_report(tmp_path):
    command = "-m", "benchmarks.accelerator", f"--output={tmp_path}/report.md"
    assert "sees no accelerator" in finished(start_python(*command), 1).stderr
    small = "--config.data.input_length=64", "--config.eval.max_examples=2"
    run_python(*command, "--allow_cpu", "--only=base preset", *rehearsal.SMALL_MODEL, *small)
    report = (tmp_path / "report.md").read_text()
    assert "utilization and evaluation: passed" in report
    assert all(part in report for part in (f"jax {jax.__version__}", "train/flops_per_second"))

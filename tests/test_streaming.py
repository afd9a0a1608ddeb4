"""Streamed corpora, and mixtures."""

import collections
import re
import tracemalloc

import numpy as np
import pytest

from longchar.checkpoints import store
from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import DataConfig
from longchar.data import streaming
from longchar.data.pretraining import TrainingBatches
from longchar.data.schedule import Schedule
from longchar.data.shards import Shard
from longchar.data.sources import open_corpora, open_text
from longchar.data.streaming import StreamedCorpus
from longchar.errors import UserError
from longchar.training.objectives.language_model import NextByte
from longchar.vocabulary import FIRST_BYTE
from tests.helpers import assert_trees_close, sentences, small_run, train, write_json_lines
from tests.test_corpus import documents
from tests.test_training import column


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK_BYTES", (1, 1))


def numbered(shards, each, opened=None):
    """Every document has 8 bytes, and so is one row."""

    def shard(number):
        def pieces(skip):
            if opened is not None:
                opened.append(number)
            return (b"%04d%04d" % (number, at) for at in range(skip, each))

        return Shard(f"shard {number}", 8 * each, pieces, True, "")

    return StreamedCorpus([*map(shard, range(shards))])


def stream(corpus, rows=range(32), seed=0, batch_size=32):
    return TrainingBatches({"": corpus}, NextByte(8), 1, seed, batch_size, rows)


def rows_of(batch):
    return [bytes((row - FIRST_BYTE).astype(np.uint8)) for row in batch.inputs]


def test_an_epoch_has_every_document_once_and_is_shuffled():
    batches = stream(numbered(128, 100))
    first, second = (
        [row for s in range(at, at + 400) for row in rows_of(batches[s])] for at in (0, 400)
    )
    assert len(set(first)) == len(set(second)) == 12800
    assert first != second
    assert len({row[:4] for row in first[:32]}) == 32
    places = [int(row[4:]) for row in first[::32][:64]]
    assert abs(np.corrcoef(places, range(64))[0, 1]) < 0.4
    assert rows_of(stream(numbered(128, 100), seed=1)[0]) != first[:32]


@pytest.mark.parametrize("hosts", [2, 4, 32])
def test_hosts_share_the_batch_and_each_reads_only_its_shards(hosts):
    whole, opened = stream(numbered(64, 50)), [[] for _ in range(hosts)]
    parts = [
        stream(numbered(64, 50, own), rows)
        for own, rows in zip(opened, np.split(np.arange(32), hosts), strict=True)
    ]
    for step in range(120):
        assert [row for part in parts for row in rows_of(part[step])] == rows_of(whole[step])
    assert [len(set(own)) for own in opened] == [64 // hosts] * hosts


@pytest.mark.parametrize("seed", range(4))
def test_a_bookmark_resumes_exactly_without_reading_what_came_before(seed):
    rng, opened = np.random.default_rng(seed), []
    shards, each, step = (
        int(rng.integers(300, 400)),
        int(rng.integers(60, 200)),
        int(rng.integers(900)),
    )
    unbroken, resumed = stream(numbered(shards, each)), stream(numbered(shards, each, opened))
    expected = [rows_of(unbroken[at]) for at in range(step + 9)]
    resumed.add_bookmarks(unbroken.bookmarks(step))
    assert [rows_of(resumed[at]) for at in range(step, step + 9)] == expected[step:]
    assert len(opened) <= 32 * 5
    assert rows_of(stream(numbered(shards, each))[step]) == expected[step], "without a bookmark"
    assert rows_of(resumed[3]) == expected[3], "going back"


def test_memory_does_not_grow_as_a_stream_is_read():
    batches, sizes = stream(numbered(64, 9000)), []
    tracemalloc.start()
    for step in range(400):
        batches[step]
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] < sizes[100] + 100_000


@pytest.mark.parametrize("seed", range(5))
def test_a_schedule_gives_each_lane_its_share_and_numbers_its_rows(seed):
    rng = np.random.default_rng(seed)
    weights, size = rng.random(rng.integers(1, 50)) ** 4, int(rng.integers(1, 70))
    schedule, numbers = Schedule(weights, size), collections.defaultdict(list)
    for step in range(4200):
        sources = schedule.sources(step, np.arange(size))
        assert sources[0][0] in schedule.lanes_of(np.arange(1)) or step > 20
        for lane, number in sources:
            numbers[lane].append(number)
    assert all(own == list(range(len(own))) for own in numbers.values())
    counts = [len(numbers[lane]) for lane in range(len(weights))]
    np.testing.assert_allclose(counts, 4200 * size * weights / weights.sum(), atol=6)


def write_shards(folder, count, each=12, seed=0):
    folder.mkdir()
    texts = [f"{folder.name}{n} {text}" for n, text in enumerate(sentences(count * each, seed))]
    for number in range(count):
        own = texts[number * each : (number + 1) * each]
        write_json_lines(folder / f"{number:03}.jsonl", [{"text": text} for text in own])
    return texts


def test_held_out_documents_and_their_copies_are_never_streamed(tmp_path):
    texts = write_shards(tmp_path / "a", 64)
    write_json_lines(tmp_path / "a/0 copy.jsonl", [{"text": texts[-12]}, {"text": "own"}])
    (tmp_path / "a/0 empty.jsonl").touch()
    training, held_out = open_text(DataConfig(str(tmp_path / "a")))
    assert isinstance(training, StreamedCorpus)
    assert documents(held_out)[0] == texts[-12]
    batches = TrainingBatches({"": training}, NextByte(4096), 1, 0, 32, range(32))
    seen = b" ".join(row for step in range(3) for row in rows_of(batches[step])).decode(
        errors="ignore"
    )
    assert {text for text in texts if text in seen} == set(texts) - set(documents(held_out))


@pytest.mark.slow
def test_a_streamed_run_resumes_bit_identically_in_stages_and_copies_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGCHAR_CACHE", str(tmp_path / "cache"))
    write_shards(tmp_path / "a", 64)
    settings = small_run(tmp_path / "a") | {"train.stages": (6,)}
    unbroken = train(settings, tmp_path / "unbroken")
    for steps in 4, 6, 8, 10:
        resumed = train(settings | {"train.steps": steps}, tmp_path / "run")
    assert_trees_close(resumed.runner.params, unbroken.runner.params)
    assert len(store.read_bookmarks(tmp_path / "run/checkpoints", 10)) == 8
    assert not list(tmp_path.glob("cache/corpora/*"))
    (tmp_path / "a/007.jsonl").write_text('{"text": "another"}')
    with pytest.raises(UserError, match="training data has changed"):
        train(settings | {"train.steps": 12}, tmp_path / "run")


@pytest.mark.slow
def test_a_damaged_shard_stops_the_run_and_keeps_its_checkpoint(tmp_path):
    write_shards(tmp_path / "a", 64, each=100)
    (path := tmp_path / "a/005.jsonl").write_text(
        path.read_text().replace('"text": "a590', '"text"; "a590')
    )
    settings = small_run(tmp_path / "a") | {"train.steps": 2000, "checkpoint.every": 50}
    with pytest.raises(UserError, match=r"005\.jsonl, line 91: not JSON"):
        train(settings | {"train.log_every": 50}, tmp_path / "run")
    assert store.saved_steps(tmp_path / "run/checkpoints")


def test_a_mixture_follows_its_weights_and_logs_shares_and_epochs(tmp_path, corpus, log, capsys):
    write_shards(tmp_path / "web", 64)
    code = write_json_lines(tmp_path / "code.jsonl", [{"content": f"X{n}" * 99} for n in range(9)])
    mixture = str(tmp_path / "web"), f"{code}#content"
    corpora, _ = open_corpora(DataConfig(mixture=mixture))
    batches = TrainingBatches(corpora, NextByte(64), 1, 0, 5, range(5), weights=(3, 1))
    assert sum(b"X" in row for step in range(40) for row in rows_of(batches[step])) == 50

    settings = small_run(corpus) | {"data.mixture": mixture, "data.weights": (3, 1)}
    train(settings, tmp_path / "run")
    assert "75% of the rows, streamed from" in log.text
    planned = float(re.search(r"code.jsonl\): 25% of the rows, ([\d.]+) epochs", log.text)[1])
    last = read_metrics(tmp_path / "run")[-1]
    assert last["train/epochs/corpus2"] == pytest.approx(planned, 0.01)
    main(["eval", f"--model={tmp_path}/run"])
    assert f"{last['eval/corpus1/bits_per_byte']:.2f}" in capsys.readouterr().out
    main(["export", f"--model={tmp_path}/run", f"--output={tmp_path}/export"])
    assert str(tmp_path) not in (tmp_path / "export/config.json").read_text()
    assert column(tmp_path / "run", "step")[-1] == 10
    with pytest.raises(UserError, match="weights needs one for each"):
        DataConfig(mixture=mixture, weights=(1,))

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from tensorboardX.record_writer import RecordWriter

from longchar.batch import Example
from longchar.checkpoints.metrics_file import read_metrics
from longchar.config import DataConfig
from longchar.data.corpus import FlatCorpus
from longchar.data.corruption import SpanCorruption
from longchar.data.pretraining import TrainingBatches, held_out_examples
from longchar.data.sources import PYTHON_DOCS, open_corpus, open_text
from longchar.data.tfds import prepared_builder, read_split
from longchar.errors import UserError
from tests.helpers import (
    assert_trees_close,
    prepare_tfds_notes,
    sentences,
    small_run,
    train,
    write_json_lines,
)
from tests.test_corruption import restore

TEXT = "Première ligne\nsecond\u2028line\n"


def batches_of(corpus, length, *sampling, mean_span=20):
    return TrainingBatches({"corpus": corpus}, SpanCorruption(0.15, mean_span, length), *sampling)


def documents(corpus):
    return [
        part.tobytes().decode() for part in np.split(corpus.text, corpus.documents["start"][1:])
    ]


def read(path):
    return documents(open_corpus(str(path)))


def texts_in(batch):
    return [
        restore(Example(inputs[input_segments == segment], targets[target_segments == segment]))
        for inputs, input_segments, targets, target_segments in zip(*batch[:4], strict=True)
        for segment in range(1, input_segments.max() + 1)
    ]


@pytest.mark.parametrize("name", ["a.txt", "é b.TXT.GZ", "a[1].jsonl", "a.JSON.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, name, encoding, newline):
    line = json.dumps({"id": 1, " Text": TEXT}, ensure_ascii=False)
    content = f"\n{line}\n \n" if "json" in name.lower() else TEXT
    content = content.replace("\n", newline).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name.lower() else content)
    assert read(tmp_path / name) == [TEXT]


def test_folders_and_globs_are_sorted_and_skip_hidden_files(tmp_path):
    for name in "b.txt", "a.md", "sub/c.txt", ".DS_Store", ".git/config":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a.md", "b.txt", "sub/c.txt"]
    assert read(tmp_path / "**/*.txt") == ["b.txt", "sub/c.txt"]
    (tmp_path / "b.txt").write_text("edited")
    assert read(tmp_path)[1] == "edited"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"ok\ncaf\xe9 noir", r"a.txt, line 2: not UTF-8"),
        ("a.txt", b"", "is empty"),
        ("a.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "cannot read .*a.gz"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no field 'text' among \['body'\]"),
        ("a.jsonl", b'{"text": null}', "line 1: .* not a string"),
        ("a.json", b'[{"text": "a"}, "b"]', "record 2: expected a JSON object"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_a_large_file_streams(tmp_path):
    with gzip.open(tmp_path / "large.gz", "wb", compresslevel=1) as file:
        for _ in range(64):
            file.write(b"0123456789abcde\n" * 2**16)
    tracemalloc.start()
    corpus, _ = open_text(DataConfig(path=str(tmp_path)))
    batch = batches_of(corpus, 1024, 12, 0, 4, range(4))[1000]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert batch.input_segments.all()
    assert peak < 20 << 20


@pytest.mark.parametrize("seed", range(5))
def test_windows_hold_every_byte_once(seed):
    rng = np.random.default_rng(seed)
    corpus = FlatCorpus.from_documents(rng.bytes(rng.integers(200)) for _ in range(40))
    length, gap = int(rng.integers(30, 150)), int(rng.integers(15))
    windows = [corpus.window(index, length, gap) for index in range(corpus.count(length, gap))]
    assert b"".join(piece.tobytes() for w in windows for piece in w) == corpus.text.tobytes()
    assert all(sum(map(len, w)) + gap * (len(w) - 1) <= length for w in windows)


def test_held_out_text_is_not_trained_on():
    lines = [f"<{number:04}>" * 4 for number in range(400)]
    corpus = FlatCorpus.from_documents(line.encode() for line in [*lines, lines[7]])
    training, held_out = corpus.hold_out()
    assert "".join(documents(training) + documents(held_out)) == "".join(lines)
    assert len(held_out.documents) >= 19


def test_a_held_out_file_in_the_training_folder_is_not_trained_on(tmp_path):
    for name in "train.txt", "valid.txt":
        (tmp_path / name).write_text(name)
    training, held_out = open_text(DataConfig(str(tmp_path), str(tmp_path / "valid.txt")))
    assert (documents(training), documents(held_out)) == (["train.txt"], ["valid.txt"])


def test_packed_rows_restore_their_documents_and_start_on_the_period():
    texts = [f"{number:010}".encode() for number in range(300)]
    batch = batches_of(FlatCorpus.from_documents(texts), 128, 12, 0, 8, range(8), mean_span=3)[0]
    assert batch.input_segments.max() >= 4
    assert all(any(piece in text for text in texts) for piece in texts_in(batch))
    assert batch.text_bytes.sum() == sum(map(len, texts_in(batch)))
    for row in batch.input_segments:
        assert all((row == segment).argmax() % 12 == 0 for segment in range(1, row.max() + 1))


def test_a_batch_depends_on_seed_and_step_alone_and_hosts_share_it():
    corpus = FlatCorpus.from_documents(bytes([letter]) * 2000 for letter in b"ab")

    def batch(step, seed=0, rows=range(16)):
        return batches_of(corpus, 64, 12, seed, 16, rows)[step]

    assert_trees_close(batch(10**9), batch(10**9))
    assert (batch(3).inputs != batch(4).inputs).any()
    assert (batch(3).inputs != batch(3, seed=1).inputs).any()
    shares = batch(3, rows=range(8)), batch(3, rows=range(8, 16))
    np.testing.assert_array_equal(np.concatenate([s.inputs for s in shares]), batch(3).inputs)
    assert {text[:1] for text in texts_in(batch(0))} == {b"a", b"b"}, "sorted input is mixed"


@pytest.fixture
def tfds_texts(tmp_path, monkeypatch):
    texts = [f"{number}: {text}" for number, text in enumerate(sentences(100))]
    records = [{"text": text, "stars": 1} for text in texts]
    prepare_tfds_notes({"train": records, "test": records[:5]}, tmp_path / "tfds", shards=4)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    return texts


def test_a_run_trains_from_tfds(tfds_texts, tmp_path):
    train(small_run("tfds:notes"), tmp_path / "run")
    rows = read_metrics(tmp_path / "run")
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] - 1


@pytest.mark.parametrize("stream", ["never", "always"])
def test_the_end_of_tfds_records_is_held_out(tfds_texts, stream):
    training, held_out = open_text(DataConfig("tfds:notes", stream=stream))
    assert documents(held_out) == tfds_texts[95:]
    assert documents(open_text(DataConfig("tfds:notes", "tfds:notes@test"))[1]) == tfds_texts[:5]
    batches = batches_of(training, 48, 12, 0, 8, range(8))
    seen = [piece for step in range(40) for piece in texts_in(batches[step])]
    assert all(any(piece in text.encode() for text in tfds_texts[:95]) for piece in seen)
    assert {int(n) for piece in seen for n in re.findall(rb"(\d\d):", piece)} > {10, 50}


def test_tfds_data_in_its_default_format_is_read_without_tensorflow(tfds_texts, tmp_path):
    """TFDS's own reader for ArrayRecord is the oracle, and tensorboardX frames the records."""
    builder = prepared_builder("notes")
    expected, folder = list(builder.as_data_source("train[10:90]")), Path(builder.data_dir)
    assert list(read_split(builder, "train[10:90]")) == expected
    for path in folder.glob("*.array_record-*"):
        writer = RecordWriter(str(path).replace(".array_record-", ".tfrecord-"))
        for record in ArrayRecordReader(str(path)).read_all():
            writer.write(record)
        writer.close()
        path.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert list(read_split(prepared_builder("notes"), "train[10:90]")) == expected
    assert read("tfds:notes") == tfds_texts
    last = max(folder.glob("*train.tfrecord-*"))
    last.write_bytes(last.read_bytes().replace(b"97: ", b"79: "))
    with pytest.raises(UserError, match=rf"{last.name}, after record \d+: .*checksum"):
        read("tfds:notes")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataConfig("tfds:c4/en"), "tfds build c4/en"),
        (DataConfig("tfds:notes@tset"), "did you mean test"),
        (DataConfig("tfds:notes", text_field="body"), "no field 'body'"),
        (DataConfig("tfds:notes", text_field="stars"), "not text"),
    ],
)
def test_bad_tfds_sources_are_named(tfds_texts, data, message):
    with pytest.raises(UserError, match=message):
        open_text(data)


def test_held_out_examples_are_fixed_and_limited(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [{"text": text} for text in sentences(200)])
    corpus, data = open_corpus(str(path)), SpanCorruption(0.15, 20, 64)
    assert len(held_out_examples(corpus, data, 13)) == 13
    assert_trees_close(held_out_examples(corpus, data, 13), held_out_examples(corpus, data, 13))


def test_python_ships_enough_english():
    text = open_corpus(PYTHON_DOCS).text.tobytes()
    assert len(text) > 400_000
    assert text.count(b" the ") > len(text) / 200


def test_real_novels_lose_their_marks_and_carriage_returns(real_data):
    novels = read(real_data / "corpus/novels/validation")
    assert len(novels) == 3
    assert not any("\r" in novel or novel.startswith("\ufeff") for novel in novels)

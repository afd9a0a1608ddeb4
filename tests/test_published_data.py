"""Parquet, Arrow and Zstandard files, written by pyarrow as publishers write them."""

import datetime
import gzip
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from longchar.checkpoints.metrics_file import read_metrics
from longchar.cli.main import main
from longchar.config import DataConfig
from longchar.data.shards import file_shards
from longchar.data.sources import open_corpus
from longchar.errors import UserError
from longchar.tasks.tagged_files import read_tagged
from tests.helpers import marked_rows, on_file, sentences, train
from tests.test_corpus import documents, read

TEXTS = [f"{number} {text}" for number, text in enumerate(sentences(700))]
FORMATS = "a.parquet", "A.PARQUET", "a.arrow", "a.feather", "a.jsonl.zst", "a.json.gz"


def write(path, records, features=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = path.suffix.lower()
    if kind in (".zst", ".gz"):
        with (
            pa.CompressedOutputStream(path, "zstd")
            if kind == ".zst"
            else gzip.open(path, "w") as file
        ):
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())
        return path
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    table = pa.Table.from_pylist(records, metadata=metadata)
    if kind == ".parquet":
        parquet.write_table(table, path, row_group_size=300, write_page_checksum=True)
    else:
        with (pa.ipc.new_stream if kind == ".arrow" else pa.ipc.new_file)(
            path, table.schema
        ) as file:
            file.write_table(table, max_chunksize=300)
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_documents_from_any_record(tmp_path, name):
    path = write(tmp_path / name, [{"id": 1, "Text": text} for text in TEXTS])
    assert read(path) == TEXTS
    [shard] = file_shards(str(path), "text")
    for skip in 1, 299, 300, 557, 700:
        assert [piece.decode() for piece in shard.pieces(skip)] == TEXTS[skip:]
    with pytest.raises(UserError, match=r"no field 'body' among \['id', 'Text'\]"):
        open_corpus(str(path), DataConfig(text_field="body"))


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    path = write(tmp_path / name, [{"text": text} for text in TEXTS])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        read(path)


def test_damage_inside_a_shard_is_named_with_its_record(tmp_path):
    path = write(tmp_path / "a.parquet", [{"text": text} for text in TEXTS])
    at = parquet.read_metadata(path).row_group(1).column(0).dictionary_page_offset + 500
    path.write_bytes((whole := path.read_bytes())[:at] + b"!!!!" + whole[at + 4 :])
    with pytest.raises(UserError, match=r"a\.parquet, after record 300"):
        read(path)


def test_a_saved_data_set_is_read_without_its_notes_and_keeps_its_splits_apart(tmp_path):
    for split, texts in ("train", ["a", None, "b"]), ("test", ["c"]):
        write(tmp_path / split / "data-00000-of-00001.arrow", [{"text": text} for text in texts])
        write(tmp_path / split / "cache-0a1b.arrow", [{"text": "mapped"}])
        for name in "state.json", "dataset_info.json", "../dataset_dict.json", "../README.md":
            (tmp_path / split / name).write_text("{}")
    assert read(tmp_path / "train") == ["a", "b"]
    with pytest.raises(UserError, match="holds both 'train' and 'test'"):
        read(tmp_path)
    assert documents(open_corpus(str(tmp_path), excluding=str(tmp_path / "test"))) == ["a", "b"]


def test_labelled_parquet_trains_and_predicts_with_the_names_of_its_classes(tmp_path):
    day = datetime.date(2020, 2, 3)
    rows = [
        {"text": text, "label": label, "day": day} for text, label in marked_rows(labels=(0, 1))
    ]
    features = {"label": {"_type": "ClassLabel", "names": ["sad", "glad"]}}
    path = write(tmp_path / "a.parquet", [*rows, dict.fromkeys(rows[0])], features)
    train(on_file(path), tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["eval/own/accuracy"] == 100
    main(["predict", f"--model={tmp_path}/run", f"--input={path}", f"--output={tmp_path}/b.json"])
    *predicted, blank = json.loads((tmp_path / "b.json").read_text())
    assert [row["prediction"] for row in predicted] == ["sad", "glad"] * 30
    assert (predicted[0]["day"], blank["prediction"]) == ("2020-02-03", None)


def test_tags_are_named_by_the_schema(tmp_path):
    tags = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-PER"]}}
    rows = [{"tokens": ["Hi", "Åsa"], "ner_tags": [0, 1]}]
    [row] = read_tagged(write(tmp_path / "a.parquet", rows, {"ner_tags": tags}), "text", "label")
    assert row.label == [{"start": 3, "end": 6, "label": "PER"}]

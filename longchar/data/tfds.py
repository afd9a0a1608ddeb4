"""Reads prepared `tensorflow-datasets` in long runs of records, without TensorFlow."""

import contextlib
import functools
import itertools
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

from longchar.atomic import draft_beside
from longchar.cache import cache_folder
from longchar.data.corpus import HELD_OUT_SHARE
from longchar.data.files import find_field, naming_read_failures, open_stored
from longchar.data.shards import Shard
from longchar.errors import UserError
from longchar.paths import to_path
from longchar.settings import unknown
from longchar.tfrecord import read_framed

MAX_HELD_OUT_RECORDS = 4096
_RECORDS_AT_ONCE = 2048


class _Stretch(NamedTuple):
    file: str
    records: range


def prepared_builder(name: str, data_dir: str | None = None, download: bool = False) -> Any:
    # Imported here because it takes a second, and most runs on local files never need it.
    from tensorflow_datasets.core import constants, read_only_builder, registered

    data_dir = data_dir or constants.get_default_data_dir()
    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except registered.DatasetNotFoundError:
        if download:
            return _download_and_prepare(name, data_dir)
        raise UserError(
            f"the TFDS data set {name!r} is not prepared in {data_dir}; "
            f"`tfds build {name}` does that, where TensorFlow and Apache Beam are installed"
        ) from None


def _download_and_prepare(name: str, data_dir: str) -> Any:
    import tensorflow_datasets as tfds
    import tensorflow_datasets.text  # Registers GLUE.

    builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
    with draft_beside(cache_folder("scratch") / "tfds") as scratch:

        def download_and_unpack(manager: Any, url: str) -> Path:
            shutil.unpack_archive(manager.download(url), scratch, "zip")
            return scratch

        # TFDS's own unpacking imports TensorFlow, and its progress goes to standard output.
        with (
            mock.patch.object(
                tfds.download.DownloadManager, "download_and_extract", download_and_unpack
            ),
            contextlib.redirect_stdout(sys.stderr),
        ):
            try:
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                builder.download_and_prepare(download_config=config)
            except (OSError, tfds.download.DownloadError) as error:
                cause = str(error).splitlines()[0]
                raise UserError(
                    f"cannot download {name}; give --data_dir instead ({cause})"
                ) from None
    return builder


def read_split(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    for stretch in _stretches(builder, split):
        yield from map(builder.info.features.deserialize_example_np, _serialized(stretch))


def tfds_shards(
    spec: str, field: str, data_dir: str, part: Literal["all", "training", "held out"] = "all"
) -> list[Shard]:
    """`spec` is a data set's name, then `@split` unless that is "train". Its end is held out."""
    name, _, split = spec.partition("@")
    builder, split = prepared_builder(name, data_dir), split or "train"
    features, stretches = builder.info.features, _stretches(builder, split)
    field = find_field(field, list(features), f"TFDS data set {name}")
    if type(features[field]).__name__ not in ("Text", "Tensor", "Scalar") or (
        features[field].shape or features[field].np_dtype not in (object, str, bytes)
    ):
        raise UserError(f"the TFDS field {field!r} is not text; set data.text_field")
    whole = builder.info.splits[split.partition("[")[0]]
    record_bytes = int(whole.num_bytes) / max(whole.num_examples, 1)
    count = sum(len(stretch.records) for stretch in stretches)
    before_cut = count - min(math.ceil(HELD_OUT_SHARE * count), MAX_HELD_OUT_RECORDS)
    shards = []
    for file, records in stretches:
        cut, before_cut = max(before_cut, 0), before_cut - len(records)
        if own := {"all": records, "training": records[:cut], "held out": records[cut:]}[part]:
            pieces = functools.partial(_texts, _Stretch(file, own), field)
            size = math.ceil(record_bytes * len(own))
            shards.append(Shard(to_path(file), size, pieces, True, f"{field} {own}"))
    return shards


def _stretches(builder: Any, split: str) -> list[_Stretch]:
    if (whole := split.partition("[")[0]) not in builder.info.splits:
        raise unknown(f"split of {builder.name}", whole, builder.info.splits)
    return [
        _Stretch(str(part.filename), range(part.skip, part.skip + part.take))
        for part in builder.info.splits[split].file_instructions
    ]


def _texts(stretch: _Stretch, field: str, skip: int) -> Iterator[bytes]:
    from tensorflow_datasets.proto import tf_example_pb2

    # Many times quicker than decoding every feature.
    for record in _serialized(stretch._replace(records=stretch.records[skip:])):
        features = tf_example_pb2.Example.FromString(record).features
        yield features.feature[field].bytes_list.value[0]


def _serialized(stretch: _Stretch) -> Iterator[bytes]:
    kind = stretch.file.rpartition(".")[2].partition("-")[0]
    if kind not in _READERS:
        raise UserError(f"cannot read {stretch.file}: TFDS data must be TFRecord or ArrayRecord")
    done = stretch.records.start
    with naming_read_failures(lambda: f"{stretch.file}, after record {done}"):
        for record in _READERS[kind](*stretch):
            yield record
            done += 1
        if done < stretch.records.stop:
            raise EOFError("it ends too soon")


def _array_records(file: str, records: range) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(file, "readahead_buffer_size:0", file_reader_buffer_size=1 << 22)
    with contextlib.closing(reader):
        for first in records[::_RECORDS_AT_ONCE]:
            yield from reader.read(first, min(first + _RECORDS_AT_ONCE, records.stop))


def _tf_records(file: str, records: range) -> Iterator[bytes]:
    with open_stored(to_path(file)) as stored:
        yield from itertools.islice(read_framed(stored), records.start, records.stop)


_READERS = {"array_record": _array_records, "tfrecord": _tf_records}

"""From the data's settings to corpora: the training text and the held-out text of each."""

import contextlib
import dataclasses
import gzip
import zlib
from collections.abc import Callable, Sequence

from longchar.config import LANGUAGE, DataConfig
from longchar.data.corpus import Corpus, FlatCorpus
from longchar.data.indexing import index_shards, without_documents_of
from longchar.data.python_docs import python_docs
from longchar.data.shards import Shard, file_shards
from longchar.data.streaming import READERS, StreamedCorpus, is_worth_streaming
from longchar.data.tfds import tfds_shards
from longchar.errors import UserError
from longchar.paths import to_path
from longchar.settings import unknown

PYTHON_DOCS = "builtin:python-docs"
_RAW, _TFDS = "raw:", "tfds:"
_RAW_SPLITS = {"train": (0, 90), "validation": (90, 95), "test": (95, 100)}


def open_corpora(data: DataConfig) -> tuple[dict[str, Corpus], dict[str, FlatCorpus]]:
    """The training text and the held-out text, by the names of `corpus_settings`."""
    opened = _for_each(open_text, _with_one_way_of_reading(data))
    corpora = {name: corpus for name, (corpus, _) in opened.items()}
    held_out = {name: text for name, (_, text) in opened.items()}
    if data.mixture and data.eval_path:
        return corpora, {"": next(iter(held_out.values()))}
    if data.mixture:
        # Corpora from the web overlap.
        for owner, text in held_out.items():
            corpora |= {n: _without(text, corpus) for n, corpus in corpora.items() if n != owner}
    return corpora, held_out


def open_held_out(data: DataConfig) -> dict[str, FlatCorpus]:
    if data.mixture and data.eval_path:
        data = dataclasses.replace(data, path=data.eval_path, mixture=(), weights=())
    return _for_each(_held_out, _with_one_way_of_reading(data))


def corpus_settings(data: DataConfig) -> dict[str, DataConfig]:
    """Each language or corpus of a mixture by itself. A single corpus has the name ""."""
    alone = {"languages": (), "mixture": (), "weights": ()}
    if data.mixture:
        entries = [entry.partition("#") for entry in data.mixture]
        return {
            f"corpus{number}": data.updated(alone | {"path": path, "text_field": field or None})
            for number, (path, _, field) in enumerate(entries, 1)
        }
    return {
        language: data.updated(
            alone
            | {key: getattr(data, key).replace(LANGUAGE, language) for key in ("path", "eval_path")}
        )
        for language in data.languages or [""]
    }


def _with_one_way_of_reading(data: DataConfig) -> DataConfig:
    """Languages are weighed by size, so all are streamed or none is."""
    if not data.languages or data.stream != "auto" or data.path.startswith(_RAW):
        return data
    shards = (_shards(one.path, one, one.eval_path) for one in corpus_settings(data).values())
    with contextlib.suppress(UserError):  # Opening them will name the language.
        if any(map(is_worth_streaming, shards)):
            return dataclasses.replace(data, stream="always")
    return data


def _for_each[T](function: Callable[[DataConfig], T], data: DataConfig) -> dict[str, T]:
    def named(name: str, one: DataConfig) -> T:
        try:
            return function(one)
        except UserError as error:
            raise UserError(f"language {name!r}: {error}" if data.languages else error) from None

    settings = corpus_settings(data)
    first, *others = settings
    # The first goes alone, and leaves its folder's listing for the others.
    results = [named(first, settings[first])]
    each = READERS.map if data.stream == "always" else map
    results += each(named, others, [settings[name] for name in others])
    return dict(zip(settings, results, strict=True))


def open_text(data: DataConfig) -> tuple[Corpus, FlatCorpus]:
    """The training text and the held-out text of one corpus."""
    if not data.path:
        raise UserError("data.path is not set: give a file, a folder, a glob or tfds:NAME")
    if data.path.startswith(_TFDS) and not data.eval_path:
        shards = tfds_shards(data.path.removeprefix(_TFDS), data.text_field, data.dir, "training")
        return _without(held_out := _held_out(data), _corpus_of(shards, data.path, data)), held_out
    corpus = open_corpus(data.path, data, data.eval_path)
    if not data.eval_path and not data.path.startswith(_RAW):
        return corpus.hold_out()
    corpus = _without(held_out := _held_out(data), corpus)
    is_used_up = isinstance(corpus, FlatCorpus) and not len(corpus.text)
    if is_used_up or data.eval_path in (data.path, f"{data.path}@train"):
        raise UserError(
            f"all of {data.path} is also in data.eval_path; without that, its end is held out"
        )
    return corpus, held_out


def _held_out(data: DataConfig) -> FlatCorpus:
    if data.eval_path:
        return open_corpus(data.eval_path, data).sample()
    if data.path.startswith(_RAW):
        return open_corpus(f"{data.path.partition('@')[0]}@validation", data).sample()
    if data.path.startswith(_TFDS):
        shards = tfds_shards(data.path.removeprefix(_TFDS), data.text_field, data.dir, "held out")
        return FlatCorpus.from_documents(text for shard in shards for text in shard.pieces(0))
    return open_text(data)[1]


def _without(held_out: FlatCorpus, corpus: Corpus) -> Corpus:
    if isinstance(corpus, StreamedCorpus):
        return corpus.without(held_out)
    return without_documents_of(held_out, corpus.sample())


def open_corpus(path: str, data: DataConfig = DataConfig(), excluding: str = "") -> Corpus:  # noqa: B008
    """`data` says how to read it. Files that `excluding` names are left out."""
    if path == PYTHON_DOCS:
        return FlatCorpus.from_documents(python_docs())
    if path.startswith(_RAW):
        return _open_raw(path.removeprefix(_RAW))
    return _corpus_of(_shards(path, data, excluding), path, data)


def _shards(path: str, data: DataConfig, excluding: str) -> list[Shard]:
    if path.startswith(_TFDS):
        return tfds_shards(path.removeprefix(_TFDS), data.text_field, data.dir)
    names_files = not excluding.startswith((_TFDS, _RAW, PYTHON_DOCS))
    return file_shards(path, data.text_field, excluding if names_files else "")


def _corpus_of(shards: Sequence[Shard], path: str, data: DataConfig) -> Corpus:
    if data.stream == "always" or (data.stream == "auto" and is_worth_streaming(shards)):
        if filled := [shard for shard in shards if shard.size]:
            return StreamedCorpus(filled)
    elif len((corpus := index_shards(shards)).text):
        return corpus
    raise UserError(f"the corpus at {path!r} is empty")


def _open_raw(spec: str) -> FlatCorpus:
    """One file's bytes exactly as they are, split 90, 5 and 5 as enwik8 and text8 are."""
    name, _, split = spec.partition("@")
    if (split := split or "train") not in _RAW_SPLITS:
        raise unknown("split", split, _RAW_SPLITS)
    raw = to_path(name).read_bytes()
    if raw.startswith(b"PK\x03\x04"):
        raise UserError(f"{name} is an archive; unpack it")
    try:
        raw = gzip.decompress(raw) if name.lower().endswith(".gz") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {name}: {error}") from None
    start, stop = (len(raw) * percent // 100 for percent in _RAW_SPLITS[split])
    return FlatCorpus.from_documents([raw[start:stop]])

"""Gives a corpus random access, by copying it once into the cache as plain bytes."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from longchar.atomic import draft_beside, naming_failures
from longchar.cache import cache_folder, remove
from longchar.data.corpus import DOCUMENT, FlatCorpus, write_documents
from longchar.data.shards import Shard
from longchar.locks import file_lock
from longchar.paths import is_remote
from longchar.terminal import activity

log = logging.getLogger(__name__)

Documents = Iterable[Iterable[bytes]]


def index_shards(shards: Sequence[Shard]) -> FlatCorpus:
    """A text file is one document, and so is each record of a table."""
    names = [(str(shard.path.resolve()), shard.selection) for shard in shards]
    return _cached(names, [_stamp(shard.path) for shard in shards], lambda: _documents(shards))


def without_documents_of(held_out: FlatCorpus, corpus: FlatCorpus) -> FlatCorpus:
    is_shared = np.isin(corpus.documents["digest"], held_out.documents["digest"])
    if not is_shared.any():
        return corpus
    log.warning("%d held-out document(s) have a copy that is left out of training", is_shared.sum())

    def others() -> Documents:
        return ([corpus.document(index).tobytes()] for index in np.flatnonzero(~is_shared).tolist())

    return _cached(corpus.fingerprint(), held_out.fingerprint(), others)


def _stamp(path: Any) -> object:
    """A copy can keep the size and the time of writing, but not the time of the last change."""
    if is_remote(path):
        return path.fs.ukey(path.path)
    facts = path.stat()
    return facts.st_size, facts.st_mtime, facts.st_ctime_ns


def _cached(source: object, version: object, documents: Callable[[], Documents]) -> FlatCorpus:
    """One version of each source is kept. A damaged one is made again."""
    family, own = (hashlib.sha256(repr(x).encode()).hexdigest()[:32] for x in (source, version))
    folder = cache_folder("corpora") / f"{family}-{own}"
    # Of the processes that share this cache, one does the work.
    with (
        activity("waiting for another process to index"),
        file_lock(cache_folder("locks") / family, True),
    ):
        if (corpus := _open(folder)) is not None:
            os.utime(folder)  # In use, so not to be pruned.
            return corpus
        for stale in folder.parent.glob(f"{family}-*"):
            if stale != folder or _open(folder) is None:
                remove(stale)
        _write(folder, documents())
        return _mapped(folder)


def _write(folder: Path, documents: Documents) -> None:
    log.info("Indexing the corpus into %s", folder)
    with activity("indexing"), naming_failures(folder), draft_beside(folder) as draft:
        draft.mkdir()
        with (draft / "text").open("wb") as text, (draft / "index").open("wb") as index:
            write_documents(documents, text, index)
        (draft / "fingerprint").write_text(_mapped(draft).fingerprint())
        try:
            os.rename(draft, folder)
        except OSError:
            if not folder.exists():  # Otherwise there are no locks, and another was quicker.
                raise


def _open(folder: Path) -> FlatCorpus | None:
    try:
        corpus = _mapped(folder)
        return corpus if corpus.fingerprint() == (folder / "fingerprint").read_text() else None
    except (OSError, ValueError):
        return None


def _mapped(folder: Path) -> FlatCorpus:
    if not (folder / "text").stat().st_size:
        return FlatCorpus.from_documents([])
    text_map = np.memmap(folder / "text", np.uint8, "r")
    index_map = np.memmap(folder / "index", DOCUMENT, "r")
    return FlatCorpus(np.asarray(text_map), np.asarray(index_map))


def _documents(shards: Sequence[Shard]) -> Iterator[Iterable[bytes]]:
    with activity("indexing") as report:
        for number, shard in enumerate(shards, 1):
            report(f"indexing, at file {number} of {len(shards)}")
            yield from shard.documents()

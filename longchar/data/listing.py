"""Finds the files that a path, a folder or a glob names."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from longchar.data.files import is_columnar, naming_read_failures
from longchar.data.tables import is_table
from longchar.errors import UserError
from longchar.paths import is_on_hub, is_remote, to_path

# What Windows, macOS and office programs leave in folders.
_LITTER = re.compile(r"(^|/)(desktop\.ini|thumbs\.db|~\$[^/]*|icon\r|__macosx/.*)$", re.IGNORECASE)
# What the hub, `save_to_disk` and Spark put beside a data set's shards.
_NOTES = re.compile(
    r"readme\.md|licen[sc]e(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow"
    r"|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|dev|val(id(ation)?)?)(?![a-z])", re.IGNORECASE)


def find_files(pattern: str, held_out: str = "") -> list[Path]:
    return list(file_sizes(pattern, held_out))


def file_sizes(pattern: str, held_out: str = "") -> dict[Path, int]:
    """Sorted, without hidden files, and without those that `held_out` names."""
    path = to_path(pattern)
    sizes = dict(_remote_files(path) if is_remote(path) else _local_files(path))
    has_notes = is_published(sizes)
    files = [
        file
        for file in sizes
        if file == path
        or not (_LITTER.search(str(file)) or (has_notes and _NOTES.fullmatch(file.name)))
    ]
    if not files:
        raise UserError(f"no files found at {pattern!r}")
    if held_out:
        excluded = {file.resolve() for file in find_files(held_out)}
        if not (files := [file for file in files if file.resolve() not in excluded]):
            raise UserError(
                "data.eval_path names every training file; without it, a part of them is held out"
            )
    return {file: sizes[file] for file in sorted(files)}


def is_published(files: Iterable[Path]) -> bool:
    """Whether they are in a form that only a data set's shards have."""
    return any(is_columnar(file) or is_on_hub(file) or file.suffix == ".zst" for file in files)


def _local_files(path: Path) -> Iterator[tuple[Path, int]]:
    for match in [str(path)] if path.exists() else glob.glob(str(path), recursive=True):
        inside = glob.glob(os.path.join(glob.escape(match), "**"), recursive=True)
        for name in filter(os.path.isfile, [match, *inside]):
            yield Path(name), os.path.getsize(name)


def _remote_files(path: Any) -> Iterator[tuple[Path, int]]:
    """Sizes come with the listing. Asking for each would take a request."""
    with naming_read_failures(lambda: str(path)):
        for match, facts in path.fs.glob(path.path, detail=True).items():
            is_file = facts["type"] == "file"
            found = {match: facts} if is_file else path.fs.find(match, detail=True)
            for name, own in found.items():
                below = name[len(match.rpartition("/")[0]) :]
                if "/." not in below and not name.endswith("/"):
                    yield to_path(f"{path.protocol}://{name}"), own["size"]


def refuse_mixed_splits(files: Sequence[Path], pattern: str, has_documents: bool) -> None:
    """For the files of the training set. A document's own name says nothing of its split."""
    names = {
        name
        for path, parts in zip(files, below_common_folder(files), strict=True)
        for name in (parts[:-1] if has_documents and not is_table(path) else parts)
    }
    training, held_out = (sorted(filter(kind.search, names)) for kind in (_TRAINING, _HELD_OUT))
    if training and held_out and training != held_out:
        raise UserError(
            f"{pattern} holds both {training[0]!r} and {held_out[0]!r}; give only the training "
            "part as data.path, and the dev set as data.eval_path"
        )


def below_common_folder(files: Sequence[Path]) -> list[tuple[str, ...]]:
    levels = list(zip(*(path.parent.parts for path in files), strict=False))
    depth = next((at for at, names in enumerate(levels) if len(set(names)) > 1), len(levels))
    return [path.parts[depth:] for path in files]

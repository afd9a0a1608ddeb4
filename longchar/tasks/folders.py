"""Labels from the names of folders."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from longchar.data.files import format_of
from longchar.data.listing import below_common_folder
from longchar.data.tables import is_table
from longchar.errors import UserError
from longchar.tasks.records import spelling

_UNLABELLED = re.compile(r"unsup|unlabell?ed", re.IGNORECASE)


def folder_labels(files: Sequence[Path], root: Path, known: Sequence[str]) -> dict[Path, str]:
    """Each text file's label, if there is a folder for each. A README above them is no example."""
    inside = [path for path in files if path.parent != root]
    documents = [path for path in inside if format_of(path) == ".txt"]
    if not documents or any(map(is_table, inside)):
        return {}
    if other := next((path for path in inside if format_of(path) != ".txt"), None):
        raise UserError(f"{other} is in a label's folder, which should hold only .txt files")
    if known:
        words = set(map(spelling, known))
        named = {p: [f.name for f in p.parents if spelling(f.name) in words] for p in documents}
        if any(named.values()):
            return {path: (names or [path.parent.name])[0] for path, names in named.items()}
    folders = [parts[:-1] for parts in below_common_folder(documents)]
    if not any(folders):
        return {}
    if () in folders:
        raise UserError(f"{documents[folders.index(())]} is in no label's folder")
    _require_one_level(set(folders), root)
    return {path: label for path, (label, *_) in zip(documents, folders, strict=True)}


def _require_one_level(folders: set[tuple[str, ...]], root: Path) -> None:
    """The top level holds the labels, unless a lower one could as well."""
    upper = sorted({label for label, *_ in folders})
    if unlabelled := next(filter(_UNLABELLED.fullmatch, upper), None):
        raise UserError(f"the folder {unlabelled!r} in {root} is no label; leave it out by a glob")
    homes = collections.defaultdict(set)
    for label, *lower in folders:
        for name in lower:
            homes[name].add(label)
    shared = sorted(name for name, labels in homes.items() if len(labels) > 1)

    def are_batches(names: Sequence[str]) -> bool:
        return all(re.fullmatch(r"\D+\d+|\d{3,}", name) for name in names)

    if len(shared) > 1 and (are_batches(upper) or not are_batches(shared)):
        raise UserError(
            f"the labels in {root} could be {upper[:5]} or {shared[:5]}; list them in data.labels"
        )

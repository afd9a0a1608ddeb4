"""`provenance.json`: fingerprints of a run's data and parent, and the keys that it was given."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from longchar.atomic import write_json
from longchar.errors import UserError

PROVENANCE_FILE = "provenance.json"
PARENT = "model in init_from"
TRAINING_DATA = "training data"
HELD_OUT_TEXT = "held-out text"


class Provenance(NamedTuple):
    """Both are empty for a run in format 1."""

    fingerprints: dict[str, str]
    given: list[str]

    def differences(self, fingerprints: Mapping[str, str]) -> list[str]:
        return [
            name for name, new in fingerprints.items() if self.fingerprints.get(name, new) != new
        ]


def dev_key(task: str) -> str:
    return "dev set" if task == "own" else f"dev set of {task}"


def write_provenance(workdir: Path, provenance: Provenance) -> None:
    write_json(workdir / PROVENANCE_FILE, provenance._asdict())


def read_provenance(workdir: Path) -> Provenance:
    try:
        stored = json.loads((workdir / PROVENANCE_FILE).read_bytes())
        return Provenance(dict(stored["fingerprints"]), list(stored["given"]))
    except FileNotFoundError:
        return Provenance({}, [])
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{workdir / PROVENANCE_FILE} is damaged; without it, the run's data is known only by "
            "its path"
        ) from None


def records_fingerprint(*splits: Iterable[Any]) -> str:
    """Of the examples themselves, whatever file holds them and however it is saved."""
    digest = hashlib.sha256()
    for records in splits:
        for record in records:
            digest.update(json.dumps(record).encode())
    return digest.hexdigest()[:32]


def files_fingerprint(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]

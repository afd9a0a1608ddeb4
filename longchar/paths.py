"""Local paths, `gs://` paths and the Hugging Face hub's data sets behind pathlib's interface."""

import os
from pathlib import Path
from typing import cast

from longchar.errors import UserError

_HUB = "hf://datasets/"


def to_path(text: str | os.PathLike[str]) -> Path:
    if "://" not in (text := str(text)):
        return Path(text).expanduser()
    if not text.startswith(("gs://", _HUB)):
        raise UserError(f"{text} is not a local path, and starts with neither gs:// nor {_HUB}")
    from upath import UPath

    if text.startswith(_HUB):
        return cast(Path, UPath(text))
    # Orbax and other hosts write behind this client's back.
    return cast(Path, UPath(text, use_listings_cache=False))


def to_output_path(text: str | os.PathLike[str]) -> Path:
    if is_on_hub(path := to_path(text)):
        raise UserError(f"cannot write to {text}: the hub is only read")
    return path


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def is_on_hub(path: Path) -> bool:
    return str(path).startswith("hf://")


def make_folder(path: Path) -> None:
    """A bucket needs no folders, and asking for one could create the bucket."""
    if not is_remote(path):
        path.mkdir(parents=True, exist_ok=True)

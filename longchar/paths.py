"""Local paths, `gs://` paths and the Hugging Face hub's data sets behind pathlib's interface."""

import functools
import os
from pathlib import Path
from typing import Any, cast

from longchar.errors import UserError

_HUB = "hf://datasets/"


def to_path(text: str | os.PathLike[str]) -> Path:
    if "://" not in (text := str(text)):
        return Path(text).expanduser()
    if not text.startswith(("gs://", _HUB)):
        raise UserError(f"{text} is not a local path, and starts with neither gs:// nor {_HUB}")
    if text.startswith(_HUB):
        return _hub_root().with_segments(text)
    from upath import UPath

    # Orbax and other hosts write behind this client's back.
    return cast(Path, UPath(text, use_listings_cache=False))


@functools.cache
def _hub_root() -> Any:
    """Paths made from it share one client. Each thread would otherwise copy all the listings."""
    from upath import UPath

    root = UPath(_HUB)
    _ = root.fs  # It is made on first use, and passed on only after that.
    return root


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

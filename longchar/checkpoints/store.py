"""Numbered Orbax checkpoints in one folder. A checkpoint appears whole or not at all."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp

from longchar.checkpoints.checksum import checksum
from longchar.errors import UserError
from longchar.paths import is_remote


def saved_steps(folder: Path) -> list[int]:
    # Orbax marks a checkpoint as complete by its bare number on a disk, and by a file in a bucket.
    if is_remote(folder):
        paths = [marker.parent for marker in folder.glob("*/commit_success.txt")]
    else:
        paths = list(folder.glob("*"))
    return sorted(int(path.name) for path in paths if path.name.isdecimal())


def checksums_file(folder: Path, step: int) -> Path:
    return folder / str(step) / "checksums" / "metadata"


def read_bookmarks(folder: Path, step: int) -> Any:
    """None unless the run streams its data."""
    path = folder / str(step) / "bookmarks" / "metadata"
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        raise UserError(f"the checkpoint {folder / str(step)} has damaged bookmarks") from None


def restore(folder: Path, step: int, **shapes: Any) -> dict[str, Any]:
    """Reads the named items into the given shapes and shardings, whatever mesh wrote them."""
    items: dict[str, Any] = {k: ocp.args.StandardRestore(v) for k, v in shapes.items()}
    wanted = ocp.args.Composite(checksums=ocp.args.JsonRestore(), **items)
    path = folder.resolve() / str(step)
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
            items = dict(reader.restore(str(path), wanted).items())
    except Exception as error:  # Orbax and TensorStore raise many kinds, the base class included.
        raise UserError(f"cannot read the checkpoint {path}: {_summary(error)}") from error
    expected = items.pop("checksums")
    if damaged := [name for name, tree in items.items() if checksum(tree) != expected.get(name)]:
        raise UserError(f"the checkpoint {path} is damaged: {damaged[0]} fails its checksum")
    return items


class CheckpointWriter:
    """Saves in the background. A failure is raised by the next save, or on leaving the block.

    It keeps the `keep` newest checkpoints, or all for 0, and the one at `best_step`.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        self.best_step: int | None = None
        self._folder, self._keep = folder.resolve(), keep
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(str(self._folder), options=options)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {self.best_step, *sorted(steps)[-self._keep :]}
        return [step in kept for step in steps]

    def save(self, step: int, bookmarks: Any = None, **items: Any) -> None:
        checksums = ocp.args.JsonSave({name: checksum(tree) for name, tree in items.items()})
        parts: dict[str, Any] = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        if bookmarks:
            parts["bookmarks"] = ocp.args.JsonSave(bookmarks)
        saved = ocp.args.Composite(checksums=checksums, **parts)
        try:
            self._manager.save(step, args=saved, force=True)
        except Exception as error:
            raise self._failure(error) from error

    def wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            raise self._failure(error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._manager.close()
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> UserError:
        return UserError(f"cannot save a checkpoint in {self._folder}: {_summary(error)}")


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300]

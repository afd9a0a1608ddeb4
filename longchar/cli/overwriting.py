"""Keeps a command's outputs off its inputs, off the model's data, and off any model's own files."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from longchar.atomic import is_stream
from longchar.errors import UserError
from longchar.paths import is_remote

if TYPE_CHECKING:
    from longchar.config import DataConfig

_MODEL_FILES: tuple[str, ...] = (
    "config.json",
    "metrics.jsonl",
    "provenance.json",
    "tasks.json",
    "tokenizer.json",
)
_MODEL_FILES += ("task_definitions.json", "generation_config.json")


def refuse_overwriting(
    outputs: Iterable[Path | None],
    inputs: Iterable[str | Path | None] = (),
    data: "DataConfig | None" = None,
) -> None:
    """`inputs` are files, folders or globs. Those that name no files are passed over."""
    files = [path for path in outputs if path and not is_stream(path)]
    if len({path.resolve() for path in files}) < len(files):
        raise UserError(f"two outputs would be written to {files[-1]}")
    if not (existing := [path for path in files if path.exists()]):
        return
    protected = set(map(_identity, _files_of([*inputs, *_paths_of(data)])))
    for path in existing:
        if _identity(path) in protected:
            raise UserError(f"{path} is an input, and would be overwritten")
        real = path.resolve()
        if real.name in _MODEL_FILES and (real.parent / _MODEL_FILES[0]).exists():
            raise UserError(f"{path} belongs to a model, and would be overwritten")


def with_other_splits(read: Iterable[Path]) -> list[Path]:
    """A built-in task keeps its splits side by side, in files of one kind."""
    return [other for path in set(read) for other in path.parent.glob(f"*{path.suffix}")]


def _paths_of(data: "DataConfig | None") -> list[str]:
    from longchar.config import LANGUAGE

    paths = [*(data.mixture or [data.path]), data.eval_path] if data else []
    paths += [path.partition("#")[0] for path in paths if "#" in path]
    return [path.replace(LANGUAGE, "*") for path in paths]


def _files_of(inputs: Iterable[str | Path | None]) -> Iterable[Path]:
    from longchar.data.listing import find_files

    for name in map(str, filter(None, inputs)):
        if name.startswith("hf://"):  # No output can go there.
            continue
        with contextlib.suppress(UserError):
            yield from find_files(name[4:].partition("@")[0] if name.startswith("raw:") else name)


def _identity(path: Path) -> object:
    """The same through any link."""
    return str(path) if is_remote(path) else (path.stat().st_dev, path.stat().st_ino)

"""A self-contained folder: `config.json`, `model.safetensors`, and a tokenizer if there is one."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from longchar.atomic import draft_beside, naming_failures
from longchar.cache import cache_folder
from longchar.checkpoints.checksum import checksum
from longchar.checkpoints.config_file import write_config
from longchar.checkpoints.generation_file import write_generation
from longchar.checkpoints.saved import SavedModel, place
from longchar.checkpoints.tasks_file import write_task_definitions
from longchar.errors import UserError
from longchar.mesh import make_mesh
from longchar.paths import is_remote

WEIGHTS_FILE = "model.safetensors"


def export(saved: SavedModel, folder: Path) -> None:
    # An export is for sharing, so it does not say where the files were on this machine.
    data = dataclasses.replace(
        saved.config.data, path="", eval_path="", dir="", mixture=(), weights=()
    )
    with new_folder(folder) as draft:
        params = saved.read_params(make_mesh())
        write_config(draft, dataclasses.replace(saved.config, init_from="", data=data))
        write_task_definitions(draft, saved.task_definitions)
        write_generation(draft, saved.generation)
        saved.tokenizer.save(draft)
        metadata = {"checksum": str(checksum(params))}
        write_tensors(draft, flatten_dict(jax.device_get(params), sep="/"), metadata)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill, which becomes the folder if nothing is raised."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists; choose a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with naming_failures(folder), draft_beside(folder) as draft:
        draft.mkdir()
        yield draft
        draft.replace(folder)


def write_tensors(folder: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, metadata))


def read_tensors(files: Iterable[Path]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The files' arrays, and their metadata."""
    tensors: dict[str, np.ndarray] = {}
    metadata: dict[str, str] = {}
    for path in files:
        try:
            with _local_copy(path) as local, safetensors.safe_open(local, "numpy") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata |= file.metadata() or {}
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"cannot read {path}: {error}") from None
    return tensors, metadata


def read_weights(folder: Path, shapes: Any) -> Any:
    tensors, metadata = read_tensors([folder / WEIGHTS_FILE])
    params = place(tensors, shapes, str(folder))
    # Other tools drop the checksum when they edit the weights.
    if "checksum" in metadata and metadata["checksum"] != str(checksum(params)):
        raise UserError(f"{folder / WEIGHTS_FILE} is damaged: it does not match its checksum")
    return params


@contextlib.contextmanager
def _local_copy(path: Path) -> Iterator[str | Path]:
    if not is_remote(path):
        yield path
        return
    with draft_beside(cache_folder("scratch") / path.name) as draft:
        with naming_failures(draft), draft.open("wb") as copy, path.open("rb") as original:
            shutil.copyfileobj(original, copy)
        yield draft

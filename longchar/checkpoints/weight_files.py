"""A Hugging Face folder's weights, from safetensors or Flax's msgpack. Neither can hold code."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from longchar.checkpoints.export import WEIGHTS_FILE, read_tensors
from longchar.checkpoints.json_file import read_json
from longchar.errors import UserError

FLAX_FILE = "flax_model.msgpack"
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"


def weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / _INDEX_FILE).get("weight_map", {"": WEIGHTS_FILE})
    files = [folder / Path(name).name for name in sorted(set(shards.values()))]
    return next((found for found in (files, [folder / FLAX_FILE]) if found[0].exists()), [])


def read_weight_files(files: Sequence[Path]) -> dict[str, np.ndarray]:
    """Under the names that transformers has today."""
    tensors = _read_flax(files[0]) if files[0].name == FLAX_FILE else read_tensors(files)[0]
    return {
        re.sub(
            r"\.beta$", ".bias", re.sub(r"\.(gamma|kernel|embedding|scale)$", ".weight", name)
        ): x
        for name, x in tensors.items()
    }


def _read_flax(path: Path) -> dict[str, np.ndarray]:
    try:
        arrays = flatten_dict(serialization.msgpack_restore(path.read_bytes()), sep=".")
        return {name: x.T if name.endswith(".kernel") else x for name, x in arrays.items()}
    except (ValueError, TypeError, AttributeError, AssertionError) as error:
        raise UserError(f"cannot read {path}: {error}") from None

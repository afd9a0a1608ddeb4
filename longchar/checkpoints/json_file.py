"""The optional JSON files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from longchar.errors import UserError


def read_json(path: Path, kind: type = dict) -> Any:
    """Empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else kind()
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise UserError(
            f"{path} is damaged: it is not a JSON {'object' if kind is dict else 'list'}"
        )
    return value

"""`config.json`: a folder's settings as plain data, with the version of the folder's format."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from longchar.atomic import write_json
from longchar.config import DataConfig, RunConfig
from longchar.errors import UserError

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"


def write_config(folder: Path, config: RunConfig) -> None:
    values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}
    write_json(folder / CONFIG_FILE, values)


def read_config(folder: Path) -> RunConfig:
    path = folder / CONFIG_FILE
    try:
        values = json.loads(path.read_bytes())
        version = int(values.pop("format_version"))
    except FileNotFoundError:
        raise UserError(f"{folder} is not a longchar folder: it has no {CONFIG_FILE}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or was not written by longchar") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}; upgrade longchar to read it")
    # Before there was a key for it, sentinels were always numbered.
    config = RunConfig(data=DataConfig(numbered_sentinels=True)).updated(values)
    if version == 1 and config.data.is_supervised:
        return _fine_tuned_in_format_1(config)
    if version == 1 and not config.data.path.startswith("tfds:"):
        # Files were always copied, and a stream would hold out other text.
        return config.updated({"data": {"stream": "never"}})
    return config


def _fine_tuned_in_format_1(config: RunConfig) -> RunConfig:
    """Spells out what that format left to be understood."""
    data: dict[str, Any] = {"template": "verbatim", "unanswerable": True}
    if config.data.label_range:
        data["target"] = "number"
    outputs = 2 if config.model.head == "span" else config.model.head_outputs
    return config.updated({"data": data, "model": {"head_outputs": outputs}})

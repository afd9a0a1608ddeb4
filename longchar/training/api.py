"""Training from Python."""

import os

from ml_collections import ConfigDict

from longchar.config import settings_of
from longchar.config_files import read_settings
from longchar.errors import UserError
from longchar.inference.model import Model, load
from longchar.paths import to_output_path
from longchar.training import loop


def train(config: ConfigDict | str | os.PathLike[str], workdir: str | os.PathLike[str]) -> Model:
    """Trains or resumes a run as `longchar train` does, and gives what `load(workdir)` gives.

    `config` is a ConfigDict, or what `--config` takes: a name or a path, with any ":variant".
    """
    if not isinstance(config, ConfigDict | str | os.PathLike):
        raise UserError(f"the config must be a ConfigDict or a name, not a {type(config).__name__}")
    settings = settings_of(config) if isinstance(config, ConfigDict) else read_settings(str(config))
    if "sweep" in settings:
        raise UserError("the config describes a sweep; run it with `longchar sweep`")
    loop.train(settings, to_output_path(workdir))
    return load(workdir)

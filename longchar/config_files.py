"""Loads `NAME_OR_PATH[:VARIANT]`, with any `--config.key=value` overrides, as plain settings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from flax.traverse_util import flatten_dict
from ml_collections import config_flags

from longchar import configs
from longchar.config import settings_of
from longchar.errors import UserError
from longchar.settings import unknown

_TEXT_TUPLES: tuple[str, ...] = (
    "tasks",
    "data.text_columns",
    "data.labels",
    "data.languages",
    "noise.kinds",
)
_TEXT_TUPLES += ("model.dropout_on", "train.freeze", "train.trackers", "data.mixture")
_LITERALS = re.compile(r"([\d.,e+ -]|True|False)*")


def read_settings(spec: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    name, colon, variant = spec.partition(":")
    arguments = ["longchar", f"--config={_find(name)}{colon}{variant}"]
    values = flags.FlagValues()
    try:
        # Once without the overrides, to name a misspelt key better than ml_collections does.
        config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=arguments)
        values(arguments)
        overrides = _checked(settings_of(values.config), overrides)
        arguments, values = [*arguments, *overrides], flags.FlagValues()
        config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=arguments)
        _, *stray = values(arguments)
    except (flags.Error, AttributeError, KeyError) as error:
        lines = [line for line in str(error).strip().splitlines() if line]
        # ml_collections puts a whole traceback in the message, with the cause last.
        cause = lines[-1] if "Traceback" in str(error) else " ".join(lines)
        raise UserError(f"{name}: {cause.removeprefix('longchar.errors.UserError: ')}") from None
    except (SyntaxError, NameError, ImportError) as error:
        raise UserError(f"{name} does not run as a Python config: {error}") from None
    if stray:
        raise UserError(f"unexpected argument {stray[0]!r}")
    return settings_of(values.config)


def _find(name: str) -> Path:
    if Path(name).is_file():
        if not name.endswith(".py"):
            raise UserError(f"{name} is not a Python file, which a config must be")
        return Path(name)
    shipped = {
        path.stem: path
        for folder in configs.__path__
        for path in Path(folder).glob("*.py")
        if path.stem not in ("__init__", "models")
    }
    if (stem := name.removesuffix(".py")) not in shipped:
        raise unknown("config", name, sorted(shipped))
    return shipped[stem]


def _checked(config: dict[str, Any], overrides: Sequence[str]) -> list[str]:
    """Refuses unknown keys, and lets `a,b` stand for a tuple of texts without quotes."""
    keys, checked = flatten_dict(config, sep="."), []
    for override in _with_values_attached(overrides):
        if match := re.fullmatch(r"(--?(?:no)?config\.([^=]*))(?:=(.*))?", override):
            flag, key, value = match.groups("")
            if key not in keys:
                raise unknown("config key", key, keys)
            if keys.get(f"sweep.{key}") and not keys.get("sweep.one_at_a_time"):
                raise UserError(f"the sweep varies {key}; change --config.sweep.{key} instead")
            is_axis = key.startswith("sweep.") and isinstance(keys[key], tuple)
            swept_text = is_axis and not _LITERALS.fullmatch(value)
            if (key.endswith(_TEXT_TUPLES) or swept_text) and value[:1] not in "([":
                override = f"{flag}={tuple(part.strip() for part in value.split(','))!r}"
        checked.append(override)
    return checked


def _with_values_attached(arguments: Sequence[str]) -> list[str]:
    """Turns `--flag value` into `--flag=value`."""
    joined: list[str] = []
    for argument in arguments:
        if joined and "=" not in joined[-1] and not argument.startswith("-"):
            argument = f"{joined.pop()}={argument}"
        joined.append(argument)
    return joined

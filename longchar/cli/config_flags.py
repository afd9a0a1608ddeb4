"""`--config=NAME_OR_PATH[:VARIANT]` and its `--config.key=value` overrides."""

import argparse
from typing import Any


def add_config_argument(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="CONFIG[:VARIANT]",
        help="a config file, or the name of a shipped one; change a key with --config.KEY=VALUE",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--workdir", required=True, help="the local or gs:// folder for all that is written"
    )
    parser.add_argument(
        "--data_dir", help="the tasks' official folders, or TFDS data (sets data.dir)"
    )


def read_run_flags(flags: argparse.Namespace) -> dict[str, Any]:
    settings = read_config_flags(flags.config, flags.overrides)
    if flags.data_dir:
        settings.setdefault("data", {})["dir"] = flags.data_dir
    return settings


def read_config_flags(spec: str, overrides: list[str]) -> dict[str, Any]:
    # Imported here, so that --help does not wait for it.
    from longchar.config_files import read_settings

    return read_settings(spec, overrides)

"""Write a model as a small, self-contained folder.

examples:
  longchar export --model=runs/a --output=my-model
  longchar export --model=runs/roberta-sst2 --output=my-model --format=transformers
"""

import argparse

from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_model_arguments
from longchar.errors import UserError
from longchar.paths import is_remote, to_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--output", required=True, type=to_path, help="a new or empty folder")
    parser.add_argument("--format", choices=["longchar", "transformers"], default="longchar")


def run(flags: argparse.Namespace) -> None:
    start_process()
    from longchar.checkpoints.export import export
    from longchar.checkpoints.sources import open_saved
    from longchar.experiments.transformers_export import export_to_transformers

    if is_remote(flags.output):
        raise UserError("export to a local folder, and then copy it to the bucket")
    write = export_to_transformers if flags.format == "transformers" else export
    write(open_saved(flags.model, flags.step), flags.output.resolve())

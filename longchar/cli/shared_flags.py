"""Flags that several commands take."""

import argparse
from pathlib import Path

from longchar.paths import make_folder, to_output_path


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, help="a run, an export, a Hugging Face folder or a hub id"
    )
    parser.add_argument("--step", type=int, help="a run's checkpoint; by default its best or last")


def add_runtime_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--attention", default="auto", help="the back end: xla, splash, hopper or cudnn")
    add("--precision", help="float32, mixed, bfloat16 or int8; by default the model's own")


def picture_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return output_file(text)


def output_file(text: str) -> Path:
    """Makes the file's folder now, so that long work cannot end with nowhere to write."""
    path = to_output_path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder, not a file")
    try:
        make_folder(path.parent)
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path

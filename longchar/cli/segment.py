"""Show which blocks of bytes a model weighs most as a heat map, and a byteified one's chunks.

examples:
  longchar segment --model=runs/a "on subword tokenization"
  longchar segment --model=runs/a --output=map.svg "Größe 大小"
"""

import argparse
import shutil

from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_model_arguments, picture_file
from longchar.errors import UserError
from longchar.limits import PICTURE_BYTES, require_within
from longchar.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text", help="the text to segment")
    parser.add_argument("--output", type=picture_file, help="also draw a .png, .svg or .pdf file")


def run(flags: argparse.Namespace) -> None:
    if not flags.text:
        raise UserError("the text is empty")
    if flags.output:
        size = len(flags.text.encode(errors="replace"))
        require_within(PICTURE_BYTES, size, "the number of bytes in a picture")
    start_process()
    from longchar.experiments import heat_map
    from longchar.inference.model import load

    model = load(flags.model, step=flags.step, attention="xla")
    weights = model.segment(flags.text)
    chunks = model.chunks(flags.text) if model.has_chunks else []
    if chunks:
        weights = weights[:, : max(len(chunk.text.encode()) for chunk in chunks)]
    print(heat_map.as_text(flags.text, weights, shutil.get_terminal_size().columns))
    if chunks:
        print("\nchunks:  " + "|".join(printable(chunk.text) for chunk in chunks))
        print("read as: " + "|".join(printable(chunk.subword or chunk.text) for chunk in chunks))
    if flags.output:
        heat_map.draw(flags.text, weights, flags.output)

"""Fill the gaps of a text with a pre-trained model, of longchar's, T5's or BERT's kind.

example:
  longchar fill --model=google-t5/t5-small "The ___ walks in ___ park."
"""

import argparse

from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_model_arguments, add_runtime_arguments
from longchar.errors import UserError
from longchar.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_runtime_arguments(parser)
    parser.add_argument("texts", nargs="+", help="each is printed with its [gaps] filled")
    parser.add_argument("--gap", default="___", help="what marks a gap; by default ___")
    parser.add_argument("--max_length", type=int, default=64, help="the most ids in a gap")


def run(flags: argparse.Namespace) -> None:
    if not flags.gap or not all(flags.gap in text for text in flags.texts):
        raise UserError(f"a text has no gap; mark each with {flags.gap or '___'}, or set --gap")
    start_process()
    from longchar.inference.model import load

    model = load(flags.model, step=flags.step, attention=flags.attention, precision=flags.precision)
    for text in flags.texts:
        first, *others = pieces = text.split(flags.gap)
        guesses = model.fill(pieces, flags.max_length)
        print(printable("".join([first, *map("[{}]{}".format, guesses, others)])))

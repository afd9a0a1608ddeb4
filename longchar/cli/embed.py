"""Write a vector for each row of a file, as one NumPy array.

A .txt file has one text on each line. Row n of the array is row n of the input, blank or not.

example:
  longchar embed --model=sentence-transformers/all-MiniLM-L6-v2 --input=texts.csv --output=v.npy
"""

import argparse
import functools

from longchar.atomic import replacing
from longchar.cli.chunks import in_chunks
from longchar.cli.overwriting import refuse_overwriting
from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_model_arguments, add_runtime_arguments, output_file
from longchar.errors import UserError
from longchar.paths import to_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_runtime_arguments(parser)
    parser.add_argument("--input", required=True, type=to_path, help="the file of texts")
    parser.add_argument("--output", required=True, type=output_file, help="a .npy file")
    parser.add_argument("--text_columns", default="text", help="several are joined by a space")


def run(flags: argparse.Namespace) -> None:
    if flags.output.suffix.lower() != ".npy":
        raise UserError(f"cannot write {flags.output}; end its name in .npy")
    start_process()
    from numpy.lib import format as npy

    from longchar.inference.model import load
    from longchar.tasks.outputs import Output

    read = functools.partial(Output.read_unlabelled, flags.input, flags.text_columns.split(","))
    # The header needs the count, and a bad row is found before the model has run for hours.
    rows = sum(1 for _ in read())
    model = load(flags.model, step=flags.step, attention=flags.attention, precision=flags.precision)
    refuse_overwriting([flags.output], [flags.input], model.config.data)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, model.config.model.width)}
    with replacing(flags.output) as draft, draft.open("wb") as file:
        npy.write_array_header_1_0(file, header)
        for chunk in in_chunks(read()):
            file.write(model.embed(" ".join(entry.texts) for entry in chunk).astype("<f4").data)

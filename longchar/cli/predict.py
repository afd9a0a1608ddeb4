"""Label each row of a file with a fine-tuned model.

A CSV, TSV or JSON file has the columns that the model was trained on. A .txt file has one text on
each line. The output has every row, in order, with its columns and `prediction`. It is CSV, TSV or
a JSON array if its name ends in .csv, .tsv or .json, and otherwise JSON Lines.

example:
  longchar predict --model=runs/sst2 --input=reviews.csv --output=predictions.jsonl
"""

import argparse
import functools
import itertools
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

from longchar.cli.chunks import in_chunks
from longchar.cli.overwriting import refuse_overwriting
from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_model_arguments, add_runtime_arguments, output_file
from longchar.paths import to_path

if TYPE_CHECKING:
    from longchar.data.tables import Entry

PREDICTION = "prediction"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_runtime_arguments(parser)
    parser.add_argument("--input", required=True, type=to_path, help="the file to label")
    parser.add_argument("--output", type=output_file, help="by default, standard output")
    parser.add_argument("--task", help="needed unless the model was fine-tuned on just one")
    parser.add_argument("--text_columns", help="the input's text columns, if they have other names")
    parser.add_argument("--probabilities", action="store_true", help="add columns for them")


def run(flags: argparse.Namespace) -> None:
    start_process()
    from longchar.experiments.record_files import require_writable_format, write_records
    from longchar.inference.model import load

    require_writable_format(flags.output)
    model = load(flags.model, step=flags.step, attention=flags.attention, precision=flags.precision)
    refuse_overwriting([flags.output], [flags.input], model.config.data)
    task = model.find_task(flags.task)
    fields = flags.text_columns.split(",") if flags.text_columns else task.fields
    read = functools.partial(task.output.read_unlabelled, flags.input, fields)
    # A first pass finds every column, and any bad row before the model has run for hours.
    names = dict.fromkeys(name for entry in read() for name in entry.cells)
    added = [PREDICTION, *(task.output.probability_columns if flags.probabilities else ())]
    renamed = {name: _spare_name(name, names) for name in added}

    def records() -> Iterator[dict[str, Any]]:
        for chunk in in_chunks(read()):
            texts = [entry.texts for entry in chunk if _has_text(entry)]
            results = model.predict(texts, flags.task, probabilities=flags.probabilities)
            rows = iter(results) if flags.probabilities else ({PREDICTION: x} for x in results)
            for entry in chunk:
                cells = {renamed.get(name, name): value for name, value in entry.cells.items()}
                yield cells | (next(rows) if _has_text(entry) else dict.fromkeys(added))

    columns = [renamed.get(name, name) for name in names or fields]
    write_records(flags.output, [*columns, *added], records())


def _spare_name(name: str, taken: Container[str]) -> str:
    return next(spare for n in itertools.count(1) if (spare := f"{name}.{n}") not in taken)


def _has_text(entry: "Entry") -> bool:
    return any(text.strip() for text in entry.texts)

"""Make a table and learning curves from runs and sweeps.

examples:
  longchar report runs/glue runs/glue-t5 --format=latex --plot=curves.png
  longchar report runs/scaling --scaling --plot=scaling.png
  longchar report runs/scratch runs/pretrained --compare
  longchar report google-t5/t5-small runs/bytes --compare --tasks=glue/sst2
"""

import argparse
import sys
from typing import TYPE_CHECKING

from longchar.atomic import write_atomically
from longchar.cli.overwriting import refuse_overwriting
from longchar.cli.process import start_process
from longchar.cli.shared_flags import output_file, picture_file
from longchar.errors import UserError
from longchar.paths import to_path
from longchar.terminal import printable

if TYPE_CHECKING:
    from longchar.experiments.tables import Table

_FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", help="runs, sweeps, or folders of them")
    add("--format", choices=_FORMATS.values(), help="by default, as --output ends, or markdown")
    add("--output", type=output_file, help="by default, standard output")
    add("--plot", type=picture_file, help="a .png, .svg or .pdf file for the curves")
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--every_setting", action="store_true", help="show more than each task's best setting")
    kind("--scaling", action="store_true", help="fit loss against compute")
    kind("--compare", action="store_true", help="score two folders, and bound their difference")
    add("--tasks", help="to compare on: task names and labelled files, by commas")
    add("--split", choices=["validation", "test"], help="to compare on; by default validation")
    add("--data_dir", help="the tasks' official folders, or TFDS data")


def run(flags: argparse.Namespace) -> None:
    table = _comparison(flags) if flags.compare else _results(flags)
    style = flags.format or _FORMATS.get(flags.output and flags.output.suffix.lower(), "markdown")
    text = getattr(table, style)()
    if style == "csv":  # Which has no place for notes.
        print(*map(printable, table.notes), sep="\n", file=sys.stderr)
    if flags.output:
        write_atomically(flags.output, text)
    else:
        print(text, end="")


def _results(flags: argparse.Namespace) -> "Table":
    from longchar.experiments import scaling
    from longchar.experiments.curves import plot_curves
    from longchar.experiments.report import report_table
    from longchar.experiments.results import gather

    if flags.tasks or flags.split or flags.data_dir:
        raise UserError("--tasks, --split and --data_dir are for --compare")
    gathered = [gather(to_path(folder)) for folder in flags.folders]
    if not any(found.tasks for found in gathered):
        raise UserError("no run has finished yet")
    settings = (
        setting for found in gathered for rivals in found.tasks.values() for setting in rivals
    )
    for data in {result.config.data for setting in settings for result in setting.results}:
        refuse_overwriting([flags.output, flags.plot], data=data)
    if flags.scaling:
        ladders = scaling.find_ladders(gathered)
        if flags.plot:
            scaling.plot_ladders(ladders, flags.plot)
        return scaling.scaling_table(ladders)
    if flags.plot:
        plot_curves(gathered, flags.plot)
    return report_table(gathered, flags.every_setting)


def _comparison(flags: argparse.Namespace) -> "Table":
    start_process()
    from longchar.data.files import noting_reads
    from longchar.experiments.comparison import Examples, comparison_table

    if len(flags.folders) != 2 or flags.plot:
        raise UserError("--compare takes two folders or models, and draws no plot")
    tasks = flags.tasks.split(",") if flags.tasks else ()
    first, second = flags.folders
    with noting_reads() as read:
        table = comparison_table(
            first, second, Examples(tasks, flags.split or "validation", flags.data_dir)
        )
    refuse_overwriting([flags.output], read)
    return table

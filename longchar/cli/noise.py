"""Sweep the level of typos in a task's inputs, and compare models.

example:
  longchar noise --model=runs/sst2 --model=google-t5/t5-small --tasks=glue/sst2 --plot=noise.png
"""

import argparse

from longchar.atomic import write_json
from longchar.cli.overwriting import refuse_overwriting
from longchar.cli.process import start_process
from longchar.cli.shared_flags import add_runtime_arguments, output_file, picture_file

LEVELS = "0,0.02,0.05,0.1,0.15,0.2,0.3"


def levels(text: str) -> list[float]:
    return sorted(float(level) for level in text.split(","))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, action="append", help="a model; repeat it for each curve")
    add("--tasks", required=True, help="task names and labelled files, by commas")
    add("--data_dir", help="the tasks' official folders, or TFDS data")
    add("--split", choices=["validation", "test"], default="validation")
    add("--levels", type=levels, default=LEVELS, help="chances of a typo at each character")
    add("--kinds", help="as noise.kinds; by default swap,drop,repeat,keyboard,case,space")
    add("--output", type=output_file, help="a JSON file for the scores")
    add("--plot", type=picture_file, help="a .png, .svg or .pdf file for the curves")
    add_runtime_arguments(parser)


def run(flags: argparse.Namespace) -> None:
    start_process()
    from longchar.config import NoiseConfig
    from longchar.data.files import noting_reads
    from longchar.experiments.evaluation import named_tasks
    from longchar.experiments.robustness import noise_curve, plot_noise_curves
    from longchar.experiments.tables import Table
    from longchar.inference.model import load

    kinds = flags.kinds.split(",") if flags.kinds else NoiseConfig.kinds
    rows = []
    for source in flags.model:
        model = load(source, attention=flags.attention, precision=flags.precision)
        data = model.config.data.updated({"dir": flags.data_dir})
        tasks = named_tasks(flags.tasks.split(","), data, stored=model.task_definitions)
        with noting_reads() as read:
            splits = [(task, task.read_labelled(flags.split, data.dir)) for task in tasks]
        refuse_overwriting([flags.output, flags.plot], read, data)
        rows += [{"model": source} | row for row in noise_curve(model, splits, flags.levels, kinds)]
    print(Table([row | {"noise": f"{row['noise']:g}"} for row in rows]).markdown(), end="")
    if flags.output:
        write_json(flags.output, rows)
    if flags.plot:
        plot_noise_curves(rows, flags.plot)

"""Train a model. The same command again resumes it.

examples:
  longchar train --config=quickstart --workdir=runs/a --config.data.path=my_texts/
  longchar train --config=finetune --workdir=runs/b --config.init_from=runs/a \\
      --config.data.tasks=glue/sst2
"""

import argparse

from longchar.cli.config_flags import add_run_arguments, read_run_flags
from longchar.cli.hosts import add_host_arguments
from longchar.cli.process import start_process
from longchar.errors import UserError
from longchar.paths import to_output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_host_arguments(parser)


def run(flags: argparse.Namespace) -> None:
    settings = read_run_flags(flags)
    if "sweep" in settings:
        raise UserError(f"{flags.config} describes a sweep; run it with `longchar sweep`")
    workdir = to_output_path(flags.workdir)
    start_process()
    import jax

    from longchar.checkpoints.metrics_file import best_row, read_metrics
    from longchar.training.loop import prepare, train_prepared
    from longchar.training.metrics_log import shown_name

    prepared = prepare(settings, workdir)
    passage = prepared.objective.show(train_prepared(prepared, workdir))
    if jax.process_index() == 0:
        rows = read_metrics(workdir)
        for name, value in (best_row(rows) or rows[-1]).items():
            if not name.startswith("train/"):
                print(f"{shown_name(name)}: {round(value, 3)}")
        if passage:
            print(passage)

"""Train a grid of configs, and report on it. The same command again resumes it.

examples:
  longchar sweep --config=glue --workdir=runs/glue --config.init_from=runs/base
  longchar sweep --config=glue:cpu --workdir=runs/small --config.sweep.seed='(0,1,2)'
"""

import argparse
import logging

from longchar.cli.config_flags import add_run_arguments, read_run_flags
from longchar.cli.hosts import add_host_arguments
from longchar.cli.process import start_process
from longchar.cli.shared_flags import output_file
from longchar.errors import UserError
from longchar.paths import to_output_path

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--workers", type=int, default=1, help="how many commands share the grid")
    parser.add_argument("--worker", type=int, default=0, help="which of them this is, from 0")
    parser.add_argument("--submission", type=output_file, help="end by writing GLUE's zip")
    add_host_arguments(parser)


def run(flags: argparse.Namespace) -> None:
    if not 0 <= flags.worker < flags.workers:
        raise UserError(f"--worker must be from 0 to {flags.workers - 1}, below --workers")
    if flags.submission and flags.workers > 1:
        raise UserError("when all workers have finished, use `longchar eval --submission`")
    settings, workdir = read_run_flags(flags), to_output_path(flags.workdir)
    start_process()
    import jax

    from longchar.atomic import write_atomically
    from longchar.experiments import submission
    from longchar.experiments.curves import plot_curves
    from longchar.experiments.report import report_table
    from longchar.experiments.results import gather
    from longchar.experiments.sweep import ERROR_FILE, expand, run_cells
    from longchar.inference.model import load

    cells = dict(list(expand(settings).items())[flags.worker :: flags.workers])
    if not cells:
        return
    if not any(cell.get("init_from") for cell in cells.values()):
        log.warning("init_from is not set, so every cell trains from scratch")
    failures = run_cells(cells, workdir)
    gathered = gather(workdir)
    if gathered.tasks and jax.process_index() == 0:
        print(table := report_table([gathered]).markdown(), end="")
        write_atomically(workdir / "report.md", table)
        plot_curves([gathered], workdir / "curves.png")
    if failures:
        name, cause = next(iter(failures.items()))
        raise UserError(
            f"{len(failures)} of {len(cells)} cells failed, each with an {ERROR_FILE}. "
            f"The first is {name}: {cause}"
        )
    if flags.submission:
        runs = submission.best_runs(workdir)
        tasks, data_dir = submission.submitted_tasks(runs), settings["data"]["dir"]
        submission.write_submission(
            flags.submission, tasks, lambda t: load(runs[t.prefix]), data_dir
        )

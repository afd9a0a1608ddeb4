"""What each case of a sweep learns in the same time, as the mean over its seeds.

python -m benchmarks.recipe --seconds=30 --config=ablation:recipe --config.data.path=my_texts/

A case's step is timed first, which gives its number of steps. Its schedule then runs to the end.
"""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from longchar.cli.config_flags import add_config_argument, read_config_flags
from longchar.cli.process import keep_freed_memory, start_process
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.experiments.sweep import case_of, expand
from longchar.experiments.tables import Table
from longchar.inference.model import Model
from longchar.inference.runner import Runner
from longchar.mesh import to_devices
from longchar.paths import to_path
from longchar.training.objectives import objective_for
from longchar.training.optimizer import learning_rate
from longchar.training.setup import Launch, mesh_for, resolve
from longchar.training.step import trainer_for

TIMED_STEPS = 20


def trained(config: RunConfig, steps: int, scores: bool = True) -> dict[str, float]:
    """Times leave out the first step, which compiles."""
    config = config.updated({"train": {"steps": steps}})
    mesh, tokenizer, seed = mesh_for(config), ByteTokenizer(), config.seed
    text = objective_for(config, tokenizer)
    text.load(Launch(config, None, frozenset(), frozenset()), mesh)
    with jax.set_mesh(mesh):
        trainer = trainer_for(config, text, mesh)
        state, seconds = trainer.init(seed), []
        for step in range(1, steps + 1):
            start, rate = time.perf_counter(), learning_rate(config.optimizer, step, steps)
            batch = to_devices(mesh, text.batches[step - 1])
            state, _ = jax.block_until_ready(trainer.step(state, batch, seed, step, rate))
            seconds.append(time.perf_counter() - start)
        if not scores:
            return {"seconds": statistics.median(seconds[1:])}
        model = Model(config, tokenizer, Runner(config.model, state.params, mesh))
        return text.evaluate(model) | {"seconds": statistics.fmean(seconds[1:]) * steps}


def rows(settings: dict[str, Any], seconds: float, only: list[str]) -> Iterator[dict[str, Any]]:
    by_setting = collections.defaultdict(list)
    for name, cell in expand(settings).items():
        if not only or case_of(to_path(name)) in only:
            by_setting[name.partition("seed=")[0]].append(resolve(cell).config)
    for name, configs in by_setting.items():
        steps = max(round(seconds / trained(configs[0], TIMED_STEPS, scores=False)["seconds"]), 2)
        runs = [trained(config, steps) for config in configs]
        row = {"case": case_of(to_path(name)), "rate": configs[0].optimizer.learning_rate}
        row |= {"seeds": len(runs), "steps": steps}
        for key in "seconds", "bits_per_byte", "context_gain":
            values = [run[key] for run in runs]
            row[key] = statistics.fmean(values)
            row[f"{key} std"] = statistics.stdev(values) if len(runs) > 1 else None
        print(row, file=sys.stderr, flush=True)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipe", description=__doc__)
    add_config_argument(parser)
    parser.add_argument("--seconds", type=float, required=True, help="of training, for each run")
    parser.add_argument("--case", action="append", default=[], help="by default, all of them")
    flags, overrides = parser.parse_known_args()
    keep_freed_memory()
    start_process()
    settings = {"sweep": {"seed": (0, 1, 2)}} | read_config_flags(flags.config, overrides)
    print(Table([*rows(settings, flags.seconds, flags.case)], decimals=3).markdown(), end="")


if __name__ == "__main__":
    main()

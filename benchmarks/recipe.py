"""What a pre-training recipe learns in a fixed time, for each of three seeds.

python -m benchmarks.recipe --seconds=50 --config=pretrain:tiny --config.data.path=my_texts/
"""

import argparse
import time

import jax

from longchar.cli.config_flags import add_config_argument, read_config_flags
from longchar.cli.process import keep_freed_memory, start_process
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.experiments.tables import Table
from longchar.inference.model import Model
from longchar.inference.runner import Runner
from longchar.mesh import to_devices
from longchar.training.objectives import objective_for
from longchar.training.optimizer import learning_rate
from longchar.training.setup import Launch, mesh_for
from longchar.training.step import trainer_for


def trained_for(seconds: float, config: RunConfig) -> dict[str, float]:
    """The schedule follows the clock, which starts once the step is compiled."""
    mesh, tokenizer, seed = mesh_for(config), ByteTokenizer(), config.seed
    text = objective_for(config, tokenizer)
    text.load(Launch(config, None, frozenset(), frozenset()), mesh)
    with jax.set_mesh(mesh):
        trainer = trainer_for(config, text, mesh)
        state, step, share, start = trainer.init(seed), 0, 1e-9, 0.0
        while share < 1:
            batch, step = to_devices(mesh, text.batches[step]), step + 1
            rate = learning_rate(config.optimizer, step, round(step / share))
            state, _ = jax.block_until_ready(trainer.step(state, batch, seed, step, rate))
            start = start or time.perf_counter()
            share = max((time.perf_counter() - start) / seconds, 1e-9)
        model = Model(config, tokenizer, Runner(config.model, state.params, mesh))
        return {"seed": seed, "steps": step} | text.evaluate(model)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipe", description=__doc__)
    add_config_argument(parser)
    parser.add_argument("--seconds", type=float, required=True, help="of training, for each seed")
    flags, overrides = parser.parse_known_args()
    keep_freed_memory()
    start_process()
    config = RunConfig().updated(read_config_flags(flags.config, overrides))
    config = config.updated({"train": {"steps": 10**9}})
    rows = [trained_for(flags.seconds, config.updated({"seed": seed})) for seed in range(3)]
    print(Table(rows).markdown(), end="")


if __name__ == "__main__":
    main()

"""How well the cosine of two sentences' vectors ranks STS-B's dev pairs, with and without typos.

python -m benchmarks.similarity --data_dir=glue_data PARENT runs/bytes
"""

import argparse

import numpy as np
from scipy import stats

from longchar.cli.process import keep_freed_memory, start_process
from longchar.config import NoiseConfig
from longchar.experiments.tables import Table
from longchar.inference.model import Model, load
from longchar.tasks.catalog import TASKS
from longchar.tasks.records import Record

LEVELS = 0.0, 0.1


def spearman(model: Model, records: list[Record]) -> float:
    vectors = model.embed(text for record in records for text in record.texts)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = (vectors[::2] * vectors[1::2]).sum(1)
    return 100 * float(stats.spearmanr(cosines, [record.label for record in records]).statistic)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.similarity", description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data_dir", required=True)
    flags = parser.parse_args()
    keep_freed_memory()
    start_process()
    task, rows = TASKS["glue/stsb"], []
    clean = task.read("validation", flags.data_dir)
    for source in flags.models:
        model = load(source)
        noisy = {f"noise {x:g}": task.with_noise(clean, NoiseConfig(), x) for x in LEVELS}
        rows.append({"model": source} | {k: spearman(model, v) for k, v in noisy.items()})
    print(Table(rows).markdown(), end="")


if __name__ == "__main__":
    main()

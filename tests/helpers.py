import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import tensorflow_datasets as tfds
from flax.traverse_util import unflatten_dict

from longchar.checkpoints.config_file import read_config
from longchar.cli.main import main
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.mesh import make_mesh
from longchar.models.transformer import param_shapes
from longchar.training import loop
from longchar.training.objectives import objective_for
from longchar.training.step import trainer_for

ROOT = Path(__file__).parents[1]
WORDS = ["the", "long", "byte", "reads", "a", "café", "window", "slowly", "of", "text"]
SMALL_MODEL = {
    "width": 32,
    "heads": 2,
    "head_dim": 8,
    "mlp_width": 128,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "radius": (4,),
    "downsample": 2,
    "ngram_rows": 256,
    # Runs on different meshes are compared more closely than bfloat16 would allow.
    "precision": "float32",
}


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(4, 16))) for _ in range(count)]


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def small_run(corpus):
    return {f"model.{key}": value for key, value in SMALL_MODEL.items()} | {
        "model.dropout": 0.1,
        "data.path": str(corpus),
        "data.input_length": 48,
        "data.mean_span": 3.0,
        "train.steps": 10,
        "train.batch_size": 8,
        "train.log_every": 1,
        "optimizer.learning_rate": 0.01,
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 2,
        "checkpoint.every": 4,
    }


def train(settings, workdir):
    return loop.train(unflatten_dict(settings, sep="."), workdir)


def train_flags(settings, workdir):
    """The arguments that make the `train` command use exactly `settings`."""
    config = ROOT / "tests" / "default_config.py"
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    return [f"--config={config}", f"--workdir={workdir}", *overrides]


def start_python(*arguments, devices=1, **environment):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}"
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"XLA_FLAGS": flags} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(process, code=0):
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == code, stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def run_python(*arguments, **options):
    return finished(start_python(*arguments, **options))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def start_two_hosts(*arguments):
    cluster = f"--coordinator=127.0.0.1:{free_port()}", "--hosts=2"
    return [start_python(*arguments, *cluster, f"--host={host}") for host in range(2)]


def on_two_hosts(*arguments):
    return [finished(process) for process in start_two_hosts(*arguments)]


def random_params(config, seed=0):
    """Nothing is zero, as some weights are at first, so that every path shows in the output."""
    rng = np.random.default_rng(seed)

    def draw(path, array):
        noise = rng.standard_normal(array.shape, np.float32)
        return 1 + noise / 10 if path[-1].key == "scale" else noise / 4

    return jax.tree.map_with_path(draw, param_shapes(config))


def assert_trees_close(actual, expected, atol=0.0):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=0), actual, expected)


def prepare_tfds_notes(splits, data_dir, shards=None):
    """Writes the data set "notes" with TFDS's own writer."""

    class Notes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "stars": np.int32})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(records) for name, records in splits.items()}

        def _generate_examples(self, records):
            yield from enumerate(records)

    builder = Notes(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=shards))


SMALL_FINETUNING = {f"model.{key}": value for key, value in SMALL_MODEL.items()} | {
    "model.head": "mean",
    "model.dropout": 0.0,
    "eval.every": 1000,
    "optimizer.decay_fraction": 0.5,
    "train.steps": 60,
    "train.batch_size": 8,
    "train.log_every": 10,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 0.01,
    "optimizer.embedding_factor": 1.0,
    "optimizer.warmup_steps": 2,
}


def write_squad(path, count=200):
    """Every answer is the word "Ωmega", somewhere in its context."""
    paragraphs = []
    for index, text in enumerate(sentences(count)):
        words = text.split()[:8]
        words.insert(index % len(words), "Ωmega")
        answer = {"text": "Ωmega", "answer_start": (context := " ".join(words)).index("Ω")}
        question = {"id": str(index), "question": "which one?", "answers": [answer]}
        paragraphs.append({"context": context, "qas": [question]})
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return path


def write_table(path, rows, header=("text", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows] if header else rows)
    return path


def marked_rows(count=60, labels=("a", "b"), seed=0):
    """Distinct short texts, whose last characters tell their label."""
    texts = sentences(count, seed)
    return [(f"{i} {text[:6]} {'!?'[i % 2] * 4}", labels[i % 2]) for i, text in enumerate(texts)]


def on_file(path, **changes):
    return SMALL_FINETUNING | {"data.path": str(path), "data.label_column": "label"} | changes


def finetune(workdir, config="finetune", **settings):
    """The shipped config through the command, as a user runs it. "__" stands for a dot."""
    flags = (f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items())
    main(["train", f"--config={config}", f"--workdir={workdir}", *flags])
    return read_config(workdir)


def trainer_of(config, mesh=None):
    return trainer_for(config, objective_for(config, ByteTokenizer()), mesh or make_mesh())


def adamw_trainer(model, accumulation=1):
    optimizer = {"name": "adamw", "clip_norm": 0.0, "embedding_factor": 1.0}
    settings = {"optimizer": optimizer, "train": {"accumulation": accumulation}}
    return trainer_of(RunConfig(model=model).updated(settings))

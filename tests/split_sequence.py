"""One step with the sequence split over devices, beside one without. Run on eight by a test."""

import json
import re

import jax
import numpy as np

from longchar.batch import Example, pack
from longchar.config import RunConfig
from longchar.data.corruption import SpanCorruption
from longchar.training.objectives.language_model import NextByte
from longchar.training.setup import mesh_for, splittable
from tests.helpers import SMALL_MODEL, random_params, trainer_of

LENGTH = 4800
rng = np.random.default_rng(0)
texts = [
    [rng.integers(256, size=n, dtype=np.uint8) for n in row] for row in ([6000], [900, 50, 1500])
]
spans = SpanCorruption(0.15, 20, LENGTH)
gaps = pack(
    [spans.fill_row(row, 12, rng) for row in texts], LENGTH, spans.target_length, 12, slots=4
)
question = Example(np.arange(4000) % 250 + 3, np.arange(3, 40), global_positions=(0, 2222))
summaries = pack([[question], []], LENGTH, 40, slots=2)
every_byte = pack(
    [NextByte(LENGTH).fill_row([row[0][:LENGTH]], 1) for row in texts], LENGTH, LENGTH
)
WINDOWS = {"dilation": (3,), "dilated_heads": 1, "decoder_radius": (9,), "cross_radius": 6}
CASES = {
    "span corruption": (WINDOWS | {"scan": True, "remat": True}, gaps, {"sequence": 8}),
    "summaries": (WINDOWS | {"cross_radius": 0}, summaries, {"sequence": 4, "fsdp": 2}),
    "language model": (WINDOWS | {"head": "next", "gbst": False}, every_byte, {"sequence": 4}),
}

report = {}
for name, (model, batch, mesh_keys) in CASES.items():
    settings = {"model": SMALL_MODEL | model, "optimizer": {"name": "adamw"}, "mesh": mesh_keys}
    config = RunConfig().updated(settings | {"train": {"batch_size": 2}})
    split = mesh_for(config)
    single = jax.sharding.Mesh(split.devices[:1, :1, :1, :1], split.axis_names, split.axis_types)
    results = []
    for mesh, rows in (single, batch), (split, splittable(batch, config)):
        with jax.set_mesh(mesh):
            trainer = trainer_of(config, mesh)
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trainer.shapes)
            arguments = zeros._replace(params=random_params(config.model)), rows, 0, 1, 0.01
            step = trainer.step.lower(*arguments).compile()
            state, metrics = jax.device_get(step(*arguments))
        # Adam's moments hold the gradient.
        results.append([*metrics.loss_terms.values(), *jax.tree.leaves(state.optimizer)])
    errors = [
        np.linalg.norm(a - b) / (np.linalg.norm(a) or 1) for a, b in zip(*results, strict=True)
    ]
    lines = step.as_text().splitlines()
    gathers = [
        line.split(" all-gather")[0] for line in lines if re.search(r" all-gather\S*\(", line)
    ]
    report[name] = {
        "error": float(np.max(errors)),
        "gathered": re.findall(r"\w+\[[\d,]*\]", " ".join(gathers)),
        "whole": sorted(
            set(re.findall(rf"f32\[\d+,(?:{LENGTH}|{LENGTH // 2}),[\d,]+\]", step.as_text()))
        ),
    }
print(json.dumps(report))

"""Two steps of Muon on meshes of eight devices, beside one device. A test runs it."""

import json

import jax
import numpy as np

from longchar.batch import pack
from longchar.config import RunConfig
from longchar.data.corruption import SpanCorruption
from longchar.training.collectives import collectives_in
from longchar.training.setup import mesh_for, splittable
from tests.helpers import SMALL_MODEL, random_params, trainer_of

MODEL = SMALL_MODEL | {"width": 64, "heads": 4, "head_dim": 16, "mlp_width": 160}
MODEL |= {"encoder_layers": 2, "dilation": (3,), "dilated_heads": 1, "ngram_rows": 1000}
MODEL |= {"scan": True, "remat": True, "decoder_radius": (9,), "cross_radius": 6}
MESHES = {
    "tensor": {"tensor": 4},
    "tensor and fsdp": {"tensor": 2, "fsdp": 0},
    "all three": {"tensor": 2, "fsdp": 2, "sequence": 2},
}
rng, spans = np.random.default_rng(0), SpanCorruption(0.15, 5, 240)
texts = [[rng.integers(256, size=n, dtype=np.uint8) for n in (70, 300)] for _ in range(8)]
batch = pack([spans.fill_row(row, 12, rng) for row in texts], 240, spans.target_length, 12, slots=2)


def changes(config, mesh):
    with jax.set_mesh(mesh):
        trainer, first = trainer_of(config, mesh), random_params(config.model)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trainer.shapes)
        state, rows = zeros._replace(params=first), splittable(batch, config)
        step = trainer.step.lower(state, rows, 0, 1, 0.01).compile()
        for number in 1, 2:
            state, _ = step(state, rows, 0, number, 0.01)
    moved = jax.tree.map(np.subtract, jax.device_get(state.params), first)
    return jax.tree.leaves(moved), state, collectives_in(step.as_text())


config = RunConfig().updated({"model": MODEL, "train": {"batch_size": 8}})
all_eight = mesh_for(config)
single = jax.sharding.Mesh(all_eight.devices[:1], all_eight.axis_names, all_eight.axis_types)
expected, report = changes(config, single)[0], {}
for name, keys in MESHES.items():
    split = config.updated({"mesh": keys})
    moved, state, traffic = changes(split, mesh_for(split))
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(moved, expected, strict=True)
    ]
    up = state.params["encoder"]["layers"]["mlp"]["up"]["kernel"]
    report[name] = {
        "error": float(np.max(errors)),
        "shard": up.sharding.shard_shape(up.shape),
        "whole matrices gathered": [
            one.source
            for one in traffic
            if "/optimizer/" not in one.source
            and ("64,160]" in one.shapes or "160,64]" in one.shapes)
        ],
    }
print(json.dumps(report))

"""The Charformer paper's model and recipe, on C4: `charformer.py:small`, `:base` or `:tall`.

`:tiny` has the width and depth of longchar's tiny preset, to compare the two on a CPU.
"""

from dataclasses import asdict
from typing import Any

from longchar.configs.models import preset
from longchar.configs.pretrain import C4
from ml_collections import ConfigDict

from longchar.config import default_config

_OPTIMIZER = {
    "name": "adafactor",
    "schedule": "inverse_sqrt",
    "learning_rate": 0.01,
    "warmup_steps": 10_000,
    "clip_norm": 0.0,
}


def get_config(size: str = "base", family: str = "charformer") -> ConfigDict:
    config = default_config(preset(f"{family}_{size}"))
    config.data.update(path=f"{C4}/en/c4-train.*.json.gz", input_length=1024)
    config.train.update(steps=1_000_000, batch_size=64)
    config.optimizer.update(_OPTIMIZER)
    config.eval.every = config.checkpoint.every = 5000
    return config


def as_case(**model: Any) -> dict[str, Any]:
    """What turns `pretrain.py:tiny` into this recipe, tuned for short runs, in `sweep.cases`."""
    tuned = {"schedule": "linear", "learning_rate": 0.03, "warmup_steps": 50}
    return {
        "model": {k: v for k, v in asdict(preset("charformer_tiny")).items() if k != "precision"}
        | model,
        "train": {"span_warmup": 0.0, "next_byte_weight": 0.0},
        "optimizer": _OPTIMIZER | {"weight_decay": 0.0, "transfer": False} | tuned,
    }

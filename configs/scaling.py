"""Scaling ladders of longchar's recipe and of Charformer's, for `longchar report --scaling`.

`scaling.py` suits a CPU, and `scaling.py:large` an accelerator. `scaling.py:rates` tries a grid of
learning rates at several widths and depths.
"""

from typing import Any

from ml_collections import ConfigDict

from longchar.config import with_sweep
from longchar.configs import charformer, pretrain
from longchar.settings import unknown

# Widths, the first rung's steps, batch size and input length.
_LADDERS = {
    "cpu": ((32, 48, 64, 96, 128), 150, 8, 512),
    "large": ((128, 256, 384, 512, 768), 1000, 32, 2048),
}


def get_config(scale: str = "cpu") -> ConfigDict:
    if scale not in (*_LADDERS, "rates"):
        raise unknown("scale", scale, [*_LADDERS, "rates"])
    config = with_sweep(pretrain.get_config("tiny"))
    config.optimizer.warmup_steps, config.checkpoint.keep = 20, 1
    if scale == "rates":
        return _rates(config)
    widths, first_steps, config.train.batch_size, config.data.input_length = _LADDERS[scale]
    cases = {}
    for width in widths:
        # Text grows in step with the weights (Hoffmann et al., 2022).
        model, train = _of_width(width), {"steps": round(first_steps * (width / widths[0]) ** 2)}
        paper = charformer.as_case(**model)
        cases[f"longchar-{width}"] = {"model": model, "train": train}
        cases[f"charformer-{width}"] = paper | {"train": paper["train"] | train}
    config.sweep.cases = cases
    return config


def _rates(config: ConfigDict) -> ConfigDict:
    config.preset.ngram_rows, config.data.input_length = 8192, 256
    config.train.update(steps=200, batch_size=8)
    config.sweep.optimizer.learning_rate = (3e-3, 6e-3, 1.2e-2, 2.4e-2)
    cases = {f"width-{width}": {"model": _of_width(width)} for width in (64, 128, 256, 512)}
    deep = _of_width(128) | {"encoder_layers": 12, "decoder_layers": 8, "scan": True}
    config.sweep.cases = cases | {"deep": {"model": deep}}
    return config


def _of_width(width: int) -> dict[str, Any]:
    heads = width // 32
    return {"width": width, "heads": heads, "head_dim": width // heads, "mlp_width": 3 * width}

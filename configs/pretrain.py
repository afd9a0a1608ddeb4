"""longchar's own recipe, on C4: `pretrain.py:tiny`, `:small`, `:base` or `:large`.

`:small_long`, `:base_long` and `:large_long` read 16,384 bytes, in a quarter as many rows.
"""

from longchar.configs.models import preset
from ml_collections import ConfigDict

from longchar.config import default_config
from longchar.settings import unknown

C4 = "hf://datasets/allenai/c4"

# Input length, batch size, steps and learning rate.
_SIZES = {
    "tiny": (1024, 16, 20_000, 3e-3),
    "small": (4096, 128, 100_000, 2e-3),
    "base": (4096, 256, 200_000, 1e-3),
    "large": (4096, 512, 200_000, 7e-4),
    "small_long": (16384, 32, 100_000, 2e-3),
    "base_long": (16384, 64, 200_000, 1e-3),
    "large_long": (16384, 128, 200_000, 7e-4),
}


def get_config(size: str = "base") -> ConfigDict:
    if size not in _SIZES:
        raise unknown("size", size, _SIZES)
    length, batch_size, steps, rate = _SIZES[size]
    size = size.removesuffix("_long")
    config = default_config(preset(size))
    config.data.update(path=f"{C4}/en/c4-train.*.json.gz", input_length=length)
    config.train.update(steps=steps, batch_size=batch_size)
    config.optimizer.update(learning_rate=rate, warmup_steps=steps // 100, weight_decay=0.05)
    config.eval.every = config.checkpoint.every = 2000
    config.mesh.fsdp = 0 if size in ("base", "large") else 1
    return config

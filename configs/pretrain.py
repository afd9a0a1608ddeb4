"""longchar's own recipe, on C4: `pretrain.py:tiny`, `:small`, `:base` or `:large`.

`:small_long`, `:base_long` and `:large_long` read 16,384 bytes, in a quarter as many rows.
"""

from longchar.configs.models import preset
from ml_collections import ConfigDict

from longchar.config import default_config
from longchar.settings import unknown

C4 = "hf://datasets/allenai/c4"

# Input length, batch size and steps.
_SIZES = {
    "tiny": (1024, 16, 20_000),
    "small": (4096, 128, 100_000),
    "base": (4096, 256, 200_000),
    "large": (4096, 512, 200_000),
    "small_long": (16384, 32, 100_000),
    "base_long": (16384, 64, 200_000),
    "large_long": (16384, 128, 200_000),
}
# Chosen on the tiny preset. With `optimizer.transfer`, it suits any width and depth.
_RATE = 6e-3


def get_config(size: str = "base") -> ConfigDict:
    if size not in _SIZES:
        raise unknown("size", size, _SIZES)
    length, batch_size, steps = _SIZES[size]
    size = size.removesuffix("_long")
    config = default_config(preset(size))
    config.data.update(path=f"{C4}/en/c4-train.*.json.gz", input_length=length)
    config.train.update(steps=steps, batch_size=batch_size, span_warmup=1.0, next_byte_weight=0.5)
    # Noisy steps add up as the root of their number, so a longer run takes smaller ones.
    rate = float(f"{_RATE * (_SIZES['tiny'][2] / steps) ** 0.5:.2g}")
    config.optimizer.update(learning_rate=rate, transfer=True, weight_decay=0.05)
    config.optimizer.update(warmup_steps=steps // 100, decay_fraction=0.9)
    config.eval.every = config.checkpoint.every = 2000
    config.mesh.fsdp = 0 if size in ("base", "large") else 1
    return config

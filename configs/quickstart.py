"""The tiny preset learns to fill short gaps, in a few minutes on a laptop, with no download."""

from longchar.configs.models import preset
from ml_collections import ConfigDict

from longchar.config import default_config


def get_config() -> ConfigDict:
    config = default_config(preset("tiny"))
    # Short gaps want fine latents, and so little text cannot fill a large table.
    config.preset.update(downsample=2, ngram_rows=16384)
    # A decoder whose windows span its whole target learns to count, and fails on a longer one.
    config.preset.decoder_radius = (16,)
    config.data.update(path="builtin:python-docs", input_length=252, mean_span=3.0)
    config.train.update(steps=1000, batch_size=16, next_byte_weight=0.5)
    config.optimizer.update(learning_rate=4e-3, warmup_steps=30)
    config.eval.update(every=250, max_examples=512)
    config.checkpoint.every = 250
    return config

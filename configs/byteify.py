"""Gives `init_from`, a model that reads subwords, a front end for bytes; see `docs/byteify.md`.

`byteify.py:merge` goes on from a byteified model, and makes it use fewer positions than subwords.
"""

from ml_collections import ConfigDict

from longchar.config import default_config
from longchar.settings import unknown


def get_config(stage: str = "") -> ConfigDict:
    if stage not in ("", "merge"):
        raise unknown("variant", stage, ["merge"])
    config = default_config()
    config.objective = "byteify"
    config.data.update(input_length=None, template=None)
    config.train.update(steps=3500, batch_size=16)
    config.optimizer.update(learning_rate=5e-3, embedding_factor=2.0, warmup_steps=20)
    config.eval.update(every=1000, max_examples=256)
    config.checkpoint.keep = 1
    if stage:
        config.objective = "merge_chunks"
        config.model.merge = 0.4
        config.train.update(steps=150, batch_size=8)
    return config

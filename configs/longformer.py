"""The Longformer paper's conversion of RoBERTa, continued with masked tokens.

Loading `init_from` into a longer model tiles its positions, and copies its query, key and value
projections into the global ones.
"""

from longchar.configs.pretrain import C4
from ml_collections import ConfigDict

from longchar.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "FacebookAI/roberta-base"
    config.model.update(radius=(256,), max_positions=4096, global_slots=512)
    config.model.update(dropout=0.1, remat=True, scan=True)
    config.data.update(path=f"{C4}/realnewslike/c4-train.*.json.gz", input_length=4096)
    config.train.update(steps=65_000, batch_size=64)
    config.optimizer.update(name="adamw", learning_rate=3e-5, embedding_factor=1.0)
    config.optimizer.update(warmup_steps=500, decay_fraction=1.0, weight_decay=0.01)
    return config

"""`pretrain.py` on the languages of mC4, sampled by temperature: `mc4.py:base`, or another size."""

from longchar.configs.pretrain import C4
from longchar.configs.pretrain import get_config as pretrain
from ml_collections import ConfigDict
from tensorflow_datasets.text.c4 import MC4_LANGUAGES


def get_config(size: str = "base") -> ConfigDict:
    config = pretrain(size)
    config.data.update(
        path=C4 + "/multilingual/c4-{language}.tfrecord-*.json.gz",
        eval_path=C4 + "/multilingual/c4-{language}-validation.tfrecord-*.json.gz",
        languages=tuple(MC4_LANGUAGES),
    )
    config.eval.max_examples = 32 * len(MC4_LANGUAGES)
    return config

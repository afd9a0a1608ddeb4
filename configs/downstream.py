"""Brief fine-tuning over three seeds, to see what pre-training adds: `downstream.py:TASK`.

TASK is sst2 or emotion; or for a file at `data.path`, tags or pronunciation. Run it with and
without `init_from`, and give both folders to `longchar report --compare`.
"""

from longchar.configs.finetune import get_config as finetune
from ml_collections import ConfigDict

from longchar.config import with_sweep
from longchar.settings import unknown

_DATA = {
    "sst2": {"tasks": ("glue/sst2",)},
    "emotion": {"tasks": ("tweeteval/emotion",)},
    "tags": {"target": "tags"},
    "pronunciation": {"target": "text", "text_columns": ("0",), "label_column": "1"},
}


def get_config(task: str = "sst2") -> ConfigDict:
    if task not in _DATA:
        raise unknown("task", task, _DATA)
    config = with_sweep(finetune("tiny"))
    config.data.update(_DATA[task])
    config.train.update(steps=800, batch_size=32)
    config.eval.every, config.sweep.seed = 200, (0, 1, 2)
    if task == "pronunciation":
        # What a model from scratch gets by default, so that both have it.
        config.model.update(downsample=1, ngram_rows=0, dropout=0.2)
        config.optimizer.update(learning_rate=4e-3, weight_decay=0.1, embedding_factor=10.0)
        config.eval.every = 400
    return config

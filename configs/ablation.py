"""One part changed at a time. Set `data.path` to a corpus.

`ablation.py` varies the quickstart's GBST and attention. `ablation.py:recipe` takes back each of
`pretrain.py:tiny`'s departures from the papers, and `ablation.py:paper` all of them at once.
"""

from longchar.configs.quickstart import get_config as quickstart
from ml_collections import ConfigDict

from longchar.config import with_sweep
from longchar.configs import charformer, pretrain
from longchar.settings import unknown

_DEPARTURES = {
    "longchar": {},
    "numbered sentinels": {"data": {"numbered_sentinels": True}},
    "no span warm-up": {"train": {"span_warmup": 0.0}},
    "no next-byte loss": {"train": {"next_byte_weight": 0.0}},
    "no n-grams": {"model": {"ngram_rows": 0}},
    "no anchor": {"model": {"anchor": False}},
    "full decoder attention": {"model": {"decoder_radius": (), "cross_radius": 0}},
    "full encoder attention": {"model": {"radius": ()}},
    "downsampling by 2": {"model": {"downsample": 2}},
    "relative positions": {"model": {"positions": "relative"}},
    "no QK-norm": {"model": {"qk_norm": False}},
    "plain ReLU": {"model": {"activation": "relu"}},
    "random outputs": {"model": {"zero_init_outputs": False}},
    "tied embeddings": {"model": {"tie_embeddings": True}},
    "AdamW": {"optimizer": {"name": "adamw"}},
    "one rate for embeddings": {"optimizer": {"embedding_factor": 1.0}},
}
_RECIPES = {
    "longchar": {},
    "longchar without n-grams": _DEPARTURES["no n-grams"],
    "charformer": charformer.as_case(),
    # It has as many weights as the tiny preset with its n-gram table.
    "charformer at equal weights": charformer.as_case(width=384, heads=6, mlp_width=1152),
}
_CASES = {"recipe": _DEPARTURES, "paper": _RECIPES}


def get_config(variant: str = "") -> ConfigDict:
    if not variant:
        return _of_quickstart()
    if variant not in _CASES:
        raise unknown("variant", variant, _CASES)
    config = with_sweep(pretrain.get_config("tiny"))
    config.train.update(steps=2000, batch_size=8)
    config.optimizer.warmup_steps, config.sweep.seed = 20, (0, 1, 2)
    config.sweep.cases = _CASES[variant]
    return config


def _of_quickstart() -> ConfigDict:
    config = with_sweep(quickstart())
    config.train.steps = config.eval.every = config.checkpoint.every = 400
    config.sweep.one_at_a_time = True
    # With blocks of one byte, GBST is a convolution and mean pooling.
    config.sweep.model.update(gbst=(False,), max_block_size=(1, 6), downsample=(4,))
    config.sweep.model.update(calibrate=(True,), ngram_rows=(0,), anchor=(False,))
    config.sweep.model.update(radius=((4,), ()), dilation=(4,), global_slots=(0,))
    return config

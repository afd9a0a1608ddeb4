"""How a sentence-transformers model makes one vector of a text."""

import logging
from pathlib import Path
from typing import Any

from longchar.checkpoints.config_file import CONFIG_FILE
from longchar.checkpoints.json_file import read_json

log = logging.getLogger(__name__)

_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
_MODES |= {"max": "max", "max_tokens": "max"}


def pooling_settings(source: str, folder: Path) -> dict[str, Any]:
    """Keys of `ModelConfig`. The modules' names are only compared, and never imported."""
    modules = read_json(folder / "modules.json", list)
    paths = {str(module.get("type")).rpartition(".")[2]: module.get("path") for module in modules}
    if "Pooling" not in paths:
        return {}
    settings = read_json(folder / Path(str(paths["Pooling"])).name / CONFIG_FILE)
    flags = (key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on)
    mode = "+".join(key.removeprefix("pooling_mode_") for key in flags)
    mode = str(settings.get("pooling_mode", mode))
    others = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or mode not in _MODES:
        layout = ", ".join([f"{mode} pooling", *others])
        log.warning("%s makes its vectors by %s, which is not supported", source, layout)
        return {"pooling": "none"}
    return {"pooling": _MODES[mode], "unit_vectors": "Normalize" in paths}


def longest_input(folder: Path) -> int | None:
    return read_json(folder / "sentence_bert_config.json").get("max_seq_length")

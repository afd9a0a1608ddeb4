"""`generation_config.json`: how a checkpoint asks to be decoded, in transformers' words."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longchar.atomic import write_json
from longchar.checkpoints.json_file import read_json

log = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"
_OPTIONS = {
    "num_beams": "beams",
    "max_new_tokens": "max_length",
    "min_new_tokens": "min_length",
    "length_penalty": "length_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "early_stopping": "early_stopping",
    "top_p": "top_p",
    "forced_bos_token_id": "first_id",
}
_KEYS = (*_OPTIONS, "max_length", "min_length", "forced_eos_token_id")
_KEYS += ("do_sample", "temperature", "top_k")
# Each with the value at which it does nothing.
_UNSUPPORTED = {"repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "num_beam_groups": 1}
_UNSUPPORTED |= {"typical_p": 1, "min_p": 0, "bad_words_ids": 0, "suppress_tokens": 0}


def read_generation(folder: Path, otherwise: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Older checkpoints have these keys in their config, which is then `otherwise`."""
    settings = read_json(folder / GENERATION_FILE) or otherwise or {}
    return {key: settings[key] for key in (*_KEYS, *_UNSUPPORTED) if settings.get(key) is not None}


def write_generation(folder: Path, settings: Mapping[str, Any]) -> None:
    if settings:
        write_json(folder / GENERATION_FILE, dict(settings))


def decode_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names of `DecodeOptions`."""
    if ignored := [k for k, inert in _UNSUPPORTED.items() if (settings.get(k) or inert) != inert]:
        log.warning("%s has %s, which longchar does not apply", GENERATION_FILE, ", ".join(ignored))
    # These two count the id that a decoder starts from.
    options = {
        key: max(settings[key] - 1, 0) for key in ("max_length", "min_length") if key in settings
    }
    options |= {ours: settings[theirs] for theirs, ours in _OPTIONS.items() if theirs in settings}
    if settings.get("do_sample"):
        options |= {
            "temperature": settings.get("temperature", 1.0),
            "top_k": settings.get("top_k", 50),
        }
    return options | {"ends_at_limit": "forced_eos_token_id" in settings}

"""Writes a model of an imported family as a folder that transformers loads."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from longchar.atomic import write_json
from longchar.checkpoints.config_file import CONFIG_FILE
from longchar.checkpoints.export import new_folder, write_tensors
from longchar.checkpoints.families import FAMILIES, Family
from longchar.checkpoints.generation_file import write_generation
from longchar.checkpoints.hugging_face import PLAIN
from longchar.checkpoints.saved import SavedModel
from longchar.checkpoints.tokenizer_files import SETTINGS_FILE
from longchar.data.tokenizer import SubwordTokenizer
from longchar.errors import UserError
from longchar.experiments.model_card import write_model_card
from longchar.mesh import make_mesh
from longchar.models.config import RUNTIME_KEYS, ModelConfig
from longchar.tasks.catalog import tasks_of
from longchar.tasks.outputs import Output

# What a family's settings need not give back: it is checked in another way, or is no weight.
_APART = (
    *(*RUNTIME_KEYS, "tokenizer", "eos_id", "pooling", "unit_vectors"),
    *("head", "head_outputs", "pooler", "radius", "dilation", "dilated_heads", "global_slots"),
)
# These stand beside the base model, and so have no prefix.
_HEADS = ("classifier.", "qa_outputs.", "cls.", "lm_head.", "final_logits_bias")


def export_to_transformers(saved: SavedModel, folder: Path) -> None:
    model, tasks = saved.config.model, tasks_of(saved.config.data, saved.task_definitions)
    if model.head_outputs and len({task.prefix for task in tasks}) > 1:
        raise _no_class(saved, "a head for several tasks")
    output = tasks[0].output if tasks and not model.predicts_ids else None
    family = _family(saved, output)
    with new_folder(folder) as draft:
        write_json(draft / CONFIG_FILE, family.settings)
        write_tensors(draft, _tensors(saved, family, output), {"format": "pt"})
        saved.tokenizer.save(draft)
        write_json(draft / SETTINGS_FILE, _tokenizer_settings(saved))
        if model.has_decoder:
            ids = {k: v for k, v in family.settings.items() if k.endswith("_token_id")}
            length = {"max_new_tokens": saved.config.data.target_length} if tasks else {}
            write_generation(draft, {**ids, **length, **saved.generation})
        write_model_card(draft, saved, tasks, family.settings["architectures"][0])


def _no_class(saved: SavedModel, what: str) -> UserError:
    return UserError(
        f"{saved.source} has {what}, for which transformers has no class; "
        "export it with --format=longchar"
    )


def _family(saved: SavedModel, output: Output | None) -> Family:
    """Whatever the family's settings do not give back, its class would lose."""
    model = saved.config.model
    if model.front_end_name != "lookup" or model.tokenizer == "bytes":
        raise _no_class(saved, f"model.tokenizer={model.tokenizer} behind {model.front_end_name}")
    claims = {name: kind.settings_for(model, saved.tokenizer) for name, kind in FAMILIES.items()}
    name = next((name for name in reversed(claims) if claims[name]), None)
    if name is None:
        raise _no_class(saved, f"model.block={model.block} with these subwords")
    kind = FAMILIES[name]
    if model.head not in kind.classes or (model.head == "first" and not model.pooler):
        pooler = " without model.pooler" if model.head in kind.classes else ""
        raise _no_class(saved, f"model.head={model.head}{pooler} on a {name} model")
    settings = {"model_type": name, "architectures": [kind.classes[model.head]]}
    settings |= claims[name] or {}
    if output:
        if (labels := output.for_transformers()) is None:
            raise _no_class(saved, f"the output {type(output).__name__}")
        settings |= labels
    family = kind(saved.source, settings, ())
    theirs = ModelConfig().updated(PLAIN | family.model_settings())
    lost = [
        f"{key}={value}"
        for key, value in model.flat().items()
        if value != theirs.flat()[key] and key.removeprefix("model.") not in _APART
    ]
    if (model.encoder_windows, model.has_globals) != (theirs.encoder_windows, theirs.has_globals):
        keys = "radius", "dilation", "global_slots"
        lost += [f"model.{key}={getattr(model, key)}" for key in keys]
    if lost:
        raise _no_class(saved, f"{', '.join(lost)} on a {name} model")
    return family


def _tensors(saved: SavedModel, family: Family, output: Output | None) -> dict[str, np.ndarray]:
    model = saved.config.model
    weights = flatten_dict(jax.device_get(saved.read_params(make_mesh())), sep="/")
    if output and family.settings.get("problem_type") == "regression":
        # Our head's outputs are scaled to the range of the labels, and theirs are the labels.
        at_zero, at_one = (output.from_head(np.array([x])) for x in (0.0, 1.0))
        weights["head/kernel"] = weights["head/kernel"] * np.float32(at_one - at_zero)
        weights["head/bias"] = weights["head/bias"] * np.float32(at_one - at_zero) + np.float32(
            at_zero
        )
    tensors = family.inert_tensors(model)
    for tensor in family.tensors(model):
        tensors |= tensor.exported(weights)
    # T5 is its own base model.
    prefix = "" if model.head == "none" or model.block == "t5" else family.prefix
    return {(name if name.startswith(_HEADS) else prefix + name): x for name, x in tensors.items()}


def _tokenizer_settings(saved: SavedModel) -> dict[str, Any]:
    model, tokenizer = saved.config.model, saved.tokenizer
    length = {"model_max_length": saved.config.data.input_length}
    if not isinstance(tokenizer, SubwordTokenizer):
        return length | {"tokenizer_class": "ByT5Tokenizer"}
    *opening, end = map(tokenizer.backend.id_to_token, tokenizer.encode([""])[0].tolist())
    tokens = {role: tokenizer.special(role) for role in ("pad", "unk", "mask")} | {"eos": end}
    tokens |= {"cls": opening[0], "bos": opening[0], "sep": end} if opening else {}
    types = ["token_type_ids"] if model.second_type else []
    return length | {
        # A family's own class would rebuild the tokenizer from its defaults.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *types, "attention_mask"],
        **{f"{role}_token": token for role, token in tokens.items() if token},
    }

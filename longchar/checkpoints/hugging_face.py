"""Reads Hugging Face models: only settings and arrays, so no code of theirs runs."""

from pathlib import Path
from typing import Any

from longchar.checkpoints.config_file import CONFIG_FILE
from longchar.checkpoints.export import WEIGHTS_FILE
from longchar.checkpoints.families import FAMILIES
from longchar.checkpoints.generation_file import read_generation
from longchar.checkpoints.json_file import read_json
from longchar.checkpoints.pooling_files import longest_input, pooling_settings
from longchar.checkpoints.saved import SavedModel, place
from longchar.checkpoints.weight_files import read_weight_files, weight_files
from longchar.config import RunConfig
from longchar.data.tokenizer import ByteTokenizer
from longchar.errors import UserError

# No public model has longchar's additions.
PLAIN: dict[str, Any] = {
    **dict.fromkeys(("qk_norm", "zero_init_outputs", "gbst", "anchor"), False),
    **dict.fromkeys(("ngram_rows", "cross_radius", "global_slots"), 0),
    **dict.fromkeys(("radius", "decoder_radius"), ()),
}


def is_model(folder: Path) -> bool:
    return "model_type" in read_json(folder / CONFIG_FILE)


def open_model(source: str, folder: Path) -> SavedModel:
    settings = read_json(folder / CONFIG_FILE)
    if (name := settings["model_type"]) not in FAMILIES:
        raise UserError(f"{source} is a {name!r} model; only these load: {', '.join(FAMILIES)}")
    if "quantization_config" in settings:
        raise UserError(f"{source} has a layout that is not supported: its weights are quantized")
    if not (files := weight_files(folder)):
        raise UserError(
            f"{source} has no {WEIGHTS_FILE}. Pickled weights such as pytorch_model.bin can run "
            "code, and are not read"
        )
    kind = FAMILIES[name]
    tensors = {key.removeprefix(kind.prefix): x for key, x in read_weight_files(files).items()}
    for tied, others in kind.aliases.items():
        if stored := next((key for key in (tied, *others) if key in tensors), None):
            tensors[tied] = tensors[stored]
    family = kind(source, settings, tensors.keys())
    tokenizer = family.tokenizer(folder)
    reads_bytes = isinstance(tokenizer, ByteTokenizer)
    model = PLAIN | {"tokenizer": "byt5" if reads_bytes else "subwords"}
    model["eos_id"] = int(tokenizer.encode([""])[0][-1])
    try:
        model |= family.model_settings() | pooling_settings(source, folder)
    except KeyError as error:
        raise UserError(f"the config of {source} has no {error}") from None
    length = model.get("max_positions", 1024 if reads_bytes else 512)
    data = {"input_length": min(longest_input(folder) or length, length), "template": kind.template}
    config = RunConfig().updated({"model": model, "data": data | family.data_settings()})

    def read(shapes: Any) -> Any:
        try:
            renamed = {
                tensor.ours: tensor.imported(tensors) for tensor in family.tensors(config.model)
            }
        except KeyError as error:
            raise UserError(
                f"{source} has a layout that is not supported: a {name!r} model with its config "
                f"has the tensor {error}, and it has not"
            ) from None
        except (ValueError, IndexError) as error:
            raise UserError(f"{source} does not fit its config: tensor {error}") from None
        return place(renamed, shapes, source)

    generation = read_generation(folder, settings)
    return SavedModel(source, config, tokenizer, read, files, generation=generation)

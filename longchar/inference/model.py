"""A trained model that takes and gives text."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from longchar import vocabulary
from longchar.batch import Example
from longchar.checkpoints.generation_file import decode_options
from longchar.checkpoints.sources import open_saved
from longchar.data.byteified import ByteifiedTokenizer
from longchar.data.files import find_field
from longchar.data.tokenizer import id_of_each_byte, to_examples
from longchar.errors import UserError
from longchar.inference import filling, imported_filling, programs
from longchar.inference.base import BaseModel
from longchar.inference.prediction import predict_tasks
from longchar.inference.runner import Runner
from longchar.limits import INPUT_IDS
from longchar.mesh import make_mesh
from longchar.models.front_ends import front_end_of
from longchar.models.front_ends.chunks import Chunks
from longchar.models.kernel_check import check_kernel
from longchar.models.quantized import quantize
from longchar.models.transformer import param_declarations
from longchar.tasks.borders import passages_for
from longchar.tasks.catalog import find_tasks
from longchar.tasks.inputs import InputEncoder
from longchar.tasks.outputs.text import Text
from longchar.tasks.task import Task
from longchar.tasks.templates import Layout

log = logging.getLogger(__name__)


class Chunk(NamedTuple):
    """`subword` is the likeliest of the parent's, and is empty where the parent has none."""

    text: str
    subword: str
    probability: float


class Model(BaseModel):
    """Only `predict` and `embed` truncate. A sample depends on the seed and the text's place."""

    def encode(
        self, texts: Iterable[str], *, global_positions: Iterable[Sequence[int]] | None = None
    ) -> list[Float[np.ndarray, "positions width"]]:
        """The encoder's output for each text: a position for each latent, EOS included.

        `global_positions` has, for each text, the indices of its global ids; by default the first.
        """
        examples = self._examples(texts, global_positions)
        return self.runner.map(programs.latents, examples, packs=True, trim=_without_padding)

    def hidden_states(
        self, texts: Iterable[str], *, global_positions: Iterable[Sequence[int]] | None = None
    ) -> list[Float[np.ndarray, "layers+1 positions width"]]:
        """For each text, what enters each layer of the encoder, and last what `encode` gives."""
        examples = self._examples(texts, global_positions)
        rows = self.runner.map(programs.hidden_states, examples, trim=_without_padding)
        return [states.swapaxes(0, 1) for states in rows]

    def embed(self, texts: Iterable[str]) -> Float[np.ndarray, "texts width"]:
        """A vector for each text: the mean of its latents, or what `model.pooling` says."""
        model, data, texts = self.config.model, self.config.data, _as_list(texts)
        if model.pooling == "none":
            raise UserError("this model makes its vectors in a way that is not supported")
        reads_any_length = model.radius and model.positions != "learned"
        length = INPUT_IDS if reads_any_length else data.input_length
        bare = data.updated({"template": "pair", "input_length": length})
        encoder = InputEncoder("embed", Layout("", ("text",)), self.tokenizer, bare)
        inputs = [(text,) for text in texts]
        passages, cut = passages_for(model, Text(), encoder, inputs, self.runner.with_borders)
        if cut:
            log.warning("%d input(s) were cut to %d ids", cut, length)
        rows = self.runner.map(programs.vectors, [own[0].example for own in passages], packs=True)
        return np.array(rows, np.float32).reshape(len(texts), model.width)

    def generate(
        self,
        texts: Iterable[str],
        max_length: int | None = None,
        *,
        beams: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_length: int | None = None,
        no_repeat_ngram_size: int | None = None,
        length_penalty: float | None = None,
        early_stopping: bool | str | None = None,
        seed: int = 0,
        global_positions: Iterable[Sequence[int]] | None = None,
    ) -> list[str]:
        """Decodes greedily, by beam search with `beams` > 1, or by sampling at a `temperature`.

        An option that is not given follows the checkpoint's `generation_config.json`.
        """
        given = {
            **{"max_length": max_length, "min_length": min_length, "beams": beams},
            **{"temperature": temperature, "top_k": top_k, "top_p": top_p},
            **{"length_penalty": length_penalty, "early_stopping": early_stopping},
            "no_repeat_ngram_size": no_repeat_ngram_size,
        }
        options = decode_options(self.generation)
        # Asking for one way of decoding turns off the checkpoint's other way.
        if temperature:
            options.pop("beams", None)
        elif beams:
            options.pop("temperature", None)
        options |= {name: value for name, value in given.items() if value is not None}
        search = programs.DecodeOptions(**options)
        if top_p is not None and top_p < 1 and not search.temperature:
            raise UserError("top_p is for sampling; give a temperature too")
        outputs = self.decode_examples(self._examples(texts, global_positions), search, seed)
        cut = sum(len(ids) == search.max_length for ids in outputs)
        if cut and self.config.model.has_decoder:
            limit = search.max_length
            log.warning("%d output(s) reached max_length=%d before their end", cut, limit)
        return [self.tokenizer.decode(ids) for ids in outputs]

    def score(
        self, texts: Iterable[str], choices: Iterable[str]
    ) -> Float[np.ndarray, "texts choices"]:
        """The log-probability of each choice as the whole output for each text."""
        return self.score_examples(self._examples(texts), _as_list(choices))

    def predict(
        self,
        inputs: Iterable[str | Sequence[str] | Mapping[str, str]],
        task: str | None = None,
        *,
        probabilities: bool = False,
    ) -> list[Any]:
        """Each input's label, number, list of labels or spans, or text; None if it is unreadable.

        An input is a text, or for a task with several fields, a tuple or a dict of texts. With
        `probabilities`, each result is a dict of the "prediction" and of its probabilities.
        """
        chosen = self.find_task(task)

        def texts_of(item: str | Sequence[str] | Mapping[str, str]) -> Sequence[str]:
            if isinstance(item, Mapping):
                return [item[find_field(field, list(item), "an input")] for field in chosen.fields]
            return [item] if isinstance(item, str) else item

        texts = [texts_of(item) for item in _as_list(inputs)]
        data = self.config.data
        if data.optional_pair and texts and len(texts[0]) == 2:
            chosen = dataclasses.replace(chosen, fields=("text", "text_pair"))
        [(labels, cut, _, chances)] = predict_tasks(
            self, [(chosen, texts)], "choices", probabilities
        )
        if inputs_cut := cut["truncated"]:
            log.warning("%d input(s) were cut to %d ids", inputs_cut, data.input_length)
        if outputs_cut := cut.get("truncated_outputs"):
            log.warning("%d output(s) were cut to %d ids", outputs_cut, data.target_length)
        if probabilities:
            return [{"prediction": label} | own for label, own in zip(labels, chances, strict=True)]
        return labels

    def segment(self, text: str) -> Float[np.ndarray, "bytes block_sizes"]:
        """For each UTF-8 byte, the weight on the block of 1, 2, ... bytes that holds it."""
        [weights] = self.runner.map(programs.block_weights, self._examples([text]))
        return weights[id_of_each_byte(self.tokenizer, text)]

    @property
    def has_chunks(self) -> bool:
        return issubclass(front_end_of(self.config.model), Chunks)

    def chunks(self, text: str) -> list[Chunk]:
        """How a byteified model cuts the text, and what it takes each piece for."""
        if not (self.has_chunks and isinstance(self.tokenizer, ByteifiedTokenizer)):
            raise UserError("only a byteified model has chunks")
        [example] = self.runner.with_borders(self._examples([text]))
        [(subwords, probabilities)] = self.runner.map(programs.chunk_readings, [example])
        assert example.borders is not None
        pieces = np.split(example.inputs, np.flatnonzero(example.borders)[1:])
        spellings = self.tokenizer.subwords.spellings
        return [
            Chunk(vocabulary.decode(piece), vocabulary.decode(spellings[subword]), float(chance))
            for piece, subword, chance in zip(pieces, subwords, probabilities, strict=False)
            if vocabulary.is_byte(piece).all()
        ]

    def fill(self, pieces: Iterable[str], max_length: int = 256) -> list[str]:
        """A guess of up to `max_length` ids for each gap between the `pieces` of one text."""
        model, pieces = self.config.model, _as_list(pieces)
        if max_length < 1:
            raise UserError(f"max_length must be at least 1, not {max_length}")
        if model.predicts_masked:
            return imported_filling.fill_masks(self, pieces)
        if model.tokenizer == "bytes":
            return filling.fill(self, pieces, max_length)
        return imported_filling.fill_sentinels(self, pieces, max_length)

    def find_task(self, name: str | None) -> Task:
        """The named task, or else the one that the model was fine-tuned on."""
        tasks = self.tasks
        if name:
            tasks = [task for task in tasks if task.name == name] or find_tasks(
                [name], self.task_definitions
            )
        if len({task.prefix for task in tasks}) != 1:
            trained = ", ".join(task.title for task in tasks) or "no task"
            raise UserError(f"name one task: the model is fine-tuned on {trained}")
        return tasks[0]

    def _examples(
        self, texts: Iterable[str], global_positions: Iterable[Sequence[int]] | None = None
    ) -> list[Example]:
        examples, _ = to_examples(self.tokenizer, _as_list(texts))
        if global_positions is None:
            return examples
        chosen = [tuple(dict.fromkeys(positions)) for positions in global_positions]
        if len(chosen) != len(examples):
            raise UserError(f"global_positions has {len(chosen)} lists for {len(examples)} texts")
        for example, positions in zip(examples, chosen, strict=True):
            if outside := [at for at in positions if not 0 <= at < len(example.inputs)]:
                length = len(example.inputs)
                raise UserError(f"global position {outside[0]} is outside a text of {length} ids")
            if positions and not self.config.model.has_globals:
                raise UserError("this model has no global tokens")
            model, slots = self.config.model, self.config.model.global_slots
            if (count := len(front_end_of(model).one_per_latent(model, positions))) > slots:
                raise UserError(
                    f"an input has {count} global tokens, more than model.global_slots={slots}"
                )
        return [e._replace(global_positions=at) for e, at in zip(examples, chosen, strict=True)]


def _without_padding(row: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    values, is_real = row
    return values[is_real]


def _as_list[T](items: Iterable[T]) -> list[T]:
    if isinstance(items, str):
        raise UserError("expected a list of texts, not one string")
    return list(items)


def load(
    source: str | os.PathLike[str],
    *,
    step: int | None = None,
    attention: str = "auto",
    precision: str | None = None,
) -> Model:
    """Opens a run folder, an export, a Hugging Face folder or a hub id.

    A run opens at `step`, or else at its best checkpoint if fine-tuned, or else at its last.
    `attention` and `precision` take the values of the model's config keys of those names.
    """
    saved, mesh = open_saved(str(source), step), make_mesh()
    config = saved.config.updated({"model": {"attention": attention, "precision": precision}})
    check_kernel(config.model)
    params = saved.read_params(mesh)
    if config.model.precision == "int8":
        params = quantize(config.model, params, param_declarations(config.model))
    runner = Runner(config.model, params, mesh)
    return Model(config, saved.tokenizer, runner, saved.task_definitions, saved.generation)

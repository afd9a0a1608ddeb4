"""A trained model that takes and gives text."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from longchar import vocabulary
from longchar.batch import Example, bucket
from longchar.checkpoints.sources import open_saved
from longchar.data.byteified import ByteifiedTokenizer
from longchar.data.corruption import SpanCorruption, require_span_corruption
from longchar.data.files import find_field
from longchar.data.tokenizer import id_of_each_byte, to_examples
from longchar.errors import UserError
from longchar.inference import filling, programs
from longchar.inference.base import BaseModel
from longchar.inference.prediction import predict_tasks
from longchar.inference.runner import Runner
from longchar.mesh import make_mesh
from longchar.models.front_ends import front_end_of
from longchar.models.front_ends.chunks import Chunks
from longchar.models.kernel_check import check_kernel
from longchar.tasks.catalog import find_tasks
from longchar.tasks.task import Task
from longchar.vocabulary import FIRST_SENTINEL

log = logging.getLogger(__name__)

T = TypeVar("T")


class Chunk(NamedTuple):
    """`subword` is the likeliest of the parent's, and is empty where the parent has none."""

    text: str
    subword: str
    probability: float


class Model(BaseModel):
    """Only `predict` truncates. A sample depends on the seed and the text's place in the list."""

    def encode(
        self, texts: Iterable[str], *, global_positions: Iterable[Sequence[int]] | None = None
    ) -> list[Float[np.ndarray, "positions width"]]:
        """The encoder's output for each text: a position for each latent, EOS included.

        `global_positions` has, for each text, the indices of its global ids; by default the first.
        """
        rows = self.runner.map(programs.latents, self._examples(texts, global_positions))
        return [latents[is_real] for latents, is_real in rows]

    def hidden_states(
        self, texts: Iterable[str], *, global_positions: Iterable[Sequence[int]] | None = None
    ) -> list[Float[np.ndarray, "layers+1 positions width"]]:
        """For each text, what enters each layer of the encoder, and last what `encode` gives."""
        rows = self.runner.map(programs.hidden_states, self._examples(texts, global_positions))
        return [states[is_real].swapaxes(0, 1) for states, is_real in rows]

    def generate(
        self,
        texts: Iterable[str],
        max_length: int = 256,
        *,
        beams: int = 1,
        temperature: float = 0.0,
        top_k: int = 0,
        seed: int = 0,
        global_positions: Iterable[Sequence[int]] | None = None,
    ) -> list[str]:
        """Decodes greedily, by beam search with `beams` > 1, or by sampling at a `temperature`."""
        search = programs.DecodeOptions(max_length, beams, temperature, top_k)
        outputs = self.decode_examples(self._examples(texts, global_positions), search, seed)
        cut = sum(len(ids) == max_length for ids in outputs)
        if cut and self.config.model.has_decoder:
            log.warning("%d output(s) reached max_length=%d before their end", cut, max_length)
        return [self.tokenizer.decode(ids) for ids in outputs]

    def score(
        self, texts: Iterable[str], choices: Iterable[str]
    ) -> Float[np.ndarray, "texts choices"]:
        """The log-probability of each choice as the whole output for each text."""
        return self.score_examples(self._examples(texts), _as_list(choices))

    def predict(
        self, inputs: Iterable[str | Sequence[str] | Mapping[str, str]], task: str | None = None
    ) -> list[Any]:
        """Each input's label, number, list of labels or spans, or text; None if it is unreadable.

        An input is a text, or for a task with several fields, a tuple or a dict of texts.
        """
        chosen = self.find_task(task)

        def texts_of(item: str | Sequence[str] | Mapping[str, str]) -> Sequence[str]:
            if isinstance(item, Mapping):
                return [item[find_field(field, list(item), "an input")] for field in chosen.fields]
            return [item] if isinstance(item, str) else item

        texts = [texts_of(item) for item in _as_list(inputs)]
        [(labels, cut, _)] = predict_tasks(self, [(chosen, texts)], "choices")
        data = self.config.data
        if inputs_cut := cut["truncated"]:
            log.warning("%d input(s) were cut to %d ids", inputs_cut, data.input_length)
        if outputs_cut := cut.get("truncated_outputs"):
            log.warning("%d output(s) were cut to %d ids", outputs_cut, data.target_length)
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
        """A guess of up to `max_length` bytes for each gap between the `pieces` of one text."""
        require_span_corruption(self.config.model)
        if max_length < 1:
            raise UserError(f"max_length must be at least 1, not {max_length}")
        corruption = SpanCorruption.of(self.config)
        examples = list(filling.passages(_as_list(pieces), corruption))
        gaps = max((np.count_nonzero(e.inputs >= FIRST_SENTINEL) for e in examples), default=0)
        length = bucket(int(gaps), smallest=1) * (max_length + 1) + 1
        options = length, max_length, corruption.distinct_sentinels
        rows = self.runner.map(filling.fill_gaps, examples, *options, decoded=length)
        return [guess for row in rows for guess in vocabulary.split_at_sentinels(row)[1:]]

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


def _as_list(items: Iterable[T]) -> list[T]:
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
    runner = Runner(config.model, saved.read_params(mesh), mesh)
    return Model(config, saved.tokenizer, runner, saved.task_definitions)

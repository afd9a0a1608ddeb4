"""A trained model as it runs on examples. `Model` adds the methods that take text."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from longchar.batch import Example
from longchar.config import RunConfig
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.inference import programs
from longchar.inference.runner import Runner
from longchar.models.capacity import require_lengths
from longchar.tasks.catalog import Definitions, tasks_of
from longchar.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class BaseModel:
    config: RunConfig
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    runner: Runner = dataclasses.field(repr=False)
    task_definitions: Definitions = dataclasses.field(default_factory=dict, repr=False)
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def tasks(self) -> list[Task]:
        """Those that it was fine-tuned on."""
        return tasks_of(self.config.data, self.task_definitions)

    def decode_examples(
        self, examples: Sequence[Example], search: programs.DecodeOptions, seed: int = 0
    ) -> list[Int[np.ndarray, "length"]]:
        """Each output's ids, up to its EOS."""
        model = self.config.model
        if not model.is_causal:
            self._require_decoder()
        elif search.beams > 1:
            raise UserError("a language model continues greedily or by sampling, without beams")
        else:
            require_lengths(
                model, max((len(e.inputs) for e in examples), default=0) + search.max_length - 1
            )
        search.check()
        rows = self.runner.map(
            programs.generate,
            examples,
            search,
            seed=seed,
            copies=search.beams,
            decoded=search.max_length,
            # Or the keys and values of each text's padding would be made, and read at every step.
            packs=model.folds_cross_attention(search.max_length),
        )
        if model.is_causal:
            pairs = zip(rows, examples, strict=True)
            rows = [row[len(example.inputs) - 1 :][: search.max_length] for row, example in pairs]
        return [row[np.cumsum(row == model.eos_id) == 0] for row in rows]

    def score_examples(
        self, examples: Sequence[Example], choices: Sequence[str]
    ) -> Float[np.ndarray, "examples choices"]:
        self._require_decoder()
        if not choices:
            return np.zeros((len(examples), 0), np.float32)
        ids = tuple(tuple(choice.tolist()) for choice in self.tokenizer.for_targets.encode(choices))
        rows = self.runner.map(
            programs.choice_scores,
            examples,
            ids,
            copies=len(ids),
            decoded=max(map(len, ids)),
            packs=True,
        )
        return np.reshape(rows, (len(examples), len(ids)))

    def _require_decoder(self) -> None:
        if not self.config.model.has_decoder:
            raise UserError("this model has no decoder; use encode or predict")

"""BERT's masked tokens: most chosen ids are hidden, a tenth replaced, and a tenth left alone."""

import math

import numpy as np
from jaxtyping import Float

from longchar.batch import Example
from longchar.config import RunConfig
from longchar.data.corpus import FlatCorpus, Text
from longchar.data.pretraining import held_out_examples
from longchar.data.tokenizer import Tokenizer, to_examples
from longchar.inference import programs
from longchar.inference.model import Model
from longchar.training.objectives.text import TextObjective, bits


class MaskedTokens(TextObjective):
    default_for_head = "masked"

    def example_maker(self, config: RunConfig, sample: FlatCorpus) -> "TokenMasking":
        config.model.require(config.model.predicts_masked, "head must be masked for masked tokens")
        data = config.data
        return TokenMasking(self.tokenizer, data.noise_density, data.input_length, sample.text)

    def score(self, model: Model, text: FlatCorpus, limit: int) -> dict[str, float]:
        losses = self.passage_losses(model, text, limit)
        return {"bits_per_token": bits(*losses.sum(0)), "examples": len(losses)}

    def passage_losses(
        self, model: Model, text: FlatCorpus, limit: int
    ) -> Float[np.ndarray, "passages 2"]:
        examples = held_out_examples(text, self.example_maker(model.config, text), limit)
        pairs = zip(model.runner.map(programs.losses, examples), examples, strict=True)
        return np.array([(row.sum(dtype=float), len(example.targets)) for row, example in pairs])


class TokenMasking:
    """`sample` shows how many bytes the tokenizer puts in an id."""

    def __init__(
        self, tokenizer: Tokenizer, density: float, input_length: int, sample: Text
    ) -> None:
        self._tokenizer, self._density = tokenizer, density
        self._mask, self._ordinary = tokenizer.masking_ids()
        sample = sample[: 1 << 16]
        self._bytes_per_id = len(sample) / len(tokenizer.encode([_text(sample)])[0])
        self.input_length, self.target_length = input_length, math.ceil(density * input_length)
        # A little short, so that few rows overflow and lose their end.
        self.raw_length = max(int(0.95 * input_length * self._bytes_per_id), 2)

    def gap(self, alignment: int) -> int:
        return min(math.ceil(2 * self._bytes_per_id), self.raw_length // 2)

    def fill_row(
        self, pieces: list[Text], alignment: int, rng: np.random.Generator
    ) -> list[Example]:
        input_room, target_room, examples = self.input_length, self.target_length, []
        for piece in pieces:
            if input_room < 3 or not target_room:
                break
            [example], _ = to_examples(self._tokenizer, [_text(piece)], input_room)
            examples.append(example := self._masked(example, target_room, rng))
            input_room -= len(example.inputs)
            target_room -= len(example.targets)
        return examples

    def _masked(self, example: Example, most: int, rng: np.random.Generator) -> Example:
        ids = example.inputs.copy()
        candidates = np.flatnonzero(np.isin(ids, self._ordinary, kind="table"))
        count = min(max(round(self._density * len(candidates)), 1), len(candidates), most)
        chosen, fate = np.sort(rng.choice(candidates, count, replace=False)), rng.random(count)
        targets = ids[chosen]
        replacements = [np.array(self._mask), rng.choice(self._ordinary, count)]
        ids[chosen] = np.select([fate < 0.8, fate < 0.9], replacements, targets)
        return example._replace(inputs=ids, targets=targets, target_positions=chosen)


def _text(raw: Text) -> str:
    # A window may start or end inside a character.
    return raw.tobytes().decode(errors="ignore")

"""Filling gaps as public models learned to: by T5's sentinels, or with a token for each mask."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from longchar import vocabulary
from longchar.batch import Example
from longchar.data.tokenizer import SubwordTokenizer, Tokenizer
from longchar.errors import UserError
from longchar.inference import programs
from longchar.inference.base import BaseModel

_MOST_GAPS = 100
# For all gaps together. T5 was trained to write far less.
_LONGEST_OUTPUT = 1024


def fill_sentinels(model: BaseModel, pieces: Sequence[str], max_length: int) -> list[str]:
    """A gap that the model passes over stays empty."""
    if (gaps := len(pieces) - 1) < 1:
        return []
    if gaps > _MOST_GAPS:
        raise UserError(f"the text has {gaps} gaps, and T5 has sentinels for {_MOST_GAPS}")
    tokenizer = model.tokenizer.for_targets
    marks = _sentinels(tokenizer)
    if isinstance(tokenizer, SubwordTokenizer):
        names = [*(f" <extra_id_{number}> " for number in range(gaps)), ""]
        [ids] = model.tokenizer.encode(["".join(map(str.__add__, pieces, names))])
    else:
        ids = vocabulary.joined(pieces, marks[:gaps])
    length = min(gaps * (max_length + 1) + 1, max(_LONGEST_OUTPUT, max_length + 1))
    [written] = model.decode_examples([Example(ids)], programs.DecodeOptions(length))
    runs = np.split(written, np.flatnonzero(np.isin(written, marks[: gaps + 1])))[1:]
    guesses = {run[0]: tokenizer.decode(run[1 : max_length + 1]) for run in reversed(runs)}
    return [guesses.get(mark, "") for mark in marks[:gaps]]


def _sentinels(tokenizer: Tokenizer) -> Int[np.ndarray, "sentinels"]:
    if not isinstance(tokenizer, SubwordTokenizer):
        # ByT5 was trained with the ids of the last bytes, counting down.
        return vocabulary.FIRST_SENTINEL - 1 - np.arange(_MOST_GAPS)
    find = tokenizer.backend.token_to_id
    names = (f"<extra_id_{number}>" for number in range(_MOST_GAPS))
    marks = [find(f"\u2581{name}") or find(name) for name in names]
    if None in marks:
        raise UserError("this model fills no gaps: it has neither T5's sentinels nor a masked head")
    return np.array(marks)


def fill_masks(model: BaseModel, pieces: Sequence[str]) -> list[str]:
    if len(pieces) < 2:
        return []
    tokenizer, (mask, _) = model.tokenizer, model.tokenizer.masking_ids()
    if isinstance(tokenizer, SubwordTokenizer):
        # A subword brings the space before it.
        bare = [*(piece.rstrip(" ") for piece in pieces[:-1]), pieces[-1]]
        [ids] = tokenizer.encode([str(tokenizer.special("mask")).join(bare)])
    else:
        ids = vocabulary.joined(pieces, np.full(len(pieces) - 1, mask))
    if len(places := np.flatnonzero(ids == mask)) != len(pieces) - 1:
        raise UserError("the text has the model's own mask token in it; make that a gap")
    example = Example(ids, ids[places], target_positions=places)
    [guesses] = model.runner.map(programs.likeliest_ids, [example])
    return [tokenizer.decode(guess[None]).strip() for guess in guesses[: len(places)]]

"""A task's labelled records as training examples, for a decoder or for an encoder head."""

import logging
import unicodedata
from collections.abc import Sequence
from typing import Any

from longchar.batch import Example
from longchar.config import RunConfig
from longchar.data.tokenizer import Tokenizer, to_examples
from longchar.errors import UserError
from longchar.tasks.borders import WithBorders, passages_for
from longchar.tasks.records import Record
from longchar.tasks.task import Task, head_slices

log = logging.getLogger(__name__)


def training_examples(
    config: RunConfig,
    tokenizer: Tokenizer,
    mixture: Sequence[Task],
    task: Task,
    records: Sequence[Record],
    with_borders: WithBorders,
) -> list[Example]:
    output, writes = task.output, config.model.has_decoder
    # Seed 0 is the noise of evaluation.
    records = task.with_noise(records, config.noise, config.noise.train, config.seed + 1)
    inputs, labels = zip(*records, strict=True)
    encoder = task.encoder(tokenizer, config.data)
    passages, truncated = passages_for(config.model, output, encoder, inputs, with_borders)
    by_record = [
        [*output.passage_labels(*pair, writes)] for pair in zip(passages, labels, strict=True)
    ]
    if not (pairs := [pair for own in by_record for pair in own]):
        raise UserError(f"no input of {task.title} holds its label")
    counts = len(pairs), truncated, 100 * truncated / len(records)
    log.info("%s: %d training examples, %d truncated (%.1f%%)", task.title, *counts)
    if left_out := sum(not own for own in by_record):
        log.info("%s: %d left out, whose input does not hold their label", task.title, left_out)
    if writes:
        examples, labels = (
            [passage.example for passage, _ in pairs],
            tuple(label for _, label in pairs),
        )
        return _with_written_targets(config, tokenizer.for_targets, task, examples, labels)
    offset = head_slices(mixture)[task.prefix].start
    return [output.head_example(*pair)._replace(head_offset=offset) for pair in pairs]


def _with_written_targets(
    config: RunConfig,
    tokenizer: Tokenizer,
    task: Task,
    examples: Sequence[Example],
    labels: Sequence[Any],
) -> list[Example]:
    texts = [task.output.to_text(label) for label in labels]
    is_label = not task.output.is_free_text
    distinct = list(dict.fromkeys(texts))
    written = zip(distinct, map(tokenizer.decode, tokenizer.encode(distinct)), strict=True)
    lost = {
        text: back
        for text, back in written
        if (back != text if is_label else _letters(back) != _letters(text))
    }
    unwritable = sum(text in lost for text in texts)
    # A benchmark is not the user's to mend, so a few of its examples may go.
    if lost and (is_label or task.file or 2 * unwritable > len(texts)):
        text, back = next(iter(lost.items()))
        remedy = "set model.head=mean" if is_label else "start from a model that reads bytes"
        raise UserError(
            f"the tokenizer cannot write {unwritable} of the targets in {task.title}: "
            f"{text[:200]!r} would become {back[:200]!r}; {remedy}"
        )
    if lost:
        log.info("%s: %d left out, which the tokenizer cannot write", task.title, unwritable)
    targets, truncated = to_examples(
        tokenizer, texts, None if is_label else config.data.target_length
    )
    if truncated:
        log.info("%s: %d targets truncated", task.title, truncated)
    return [
        example._replace(targets=target.inputs)
        for example, target, text in zip(examples, targets, texts, strict=True)
        if text not in lost
    ]


def _letters(text: str) -> str:
    """Without what SentencePiece changes in every text: white space and compatibility forms."""
    return "".join(unicodedata.normalize("NFKC", text).split())

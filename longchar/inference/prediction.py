"""A model's answers to a task, and their scores."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from longchar.batch import Example
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.inference import programs
from longchar.inference.base import BaseModel
from longchar.models.config import ModelConfig
from longchar.tasks.borders import passages_for
from longchar.tasks.inputs import Passage
from longchar.tasks.metrics import language_means
from longchar.tasks.outputs import Output
from longchar.tasks.records import Record
from longchar.tasks.task import Task, head_slices

Decoding = Literal["greedy", "beam", "choices"]
Inputs = Sequence[Sequence[str]]
Scores = dict[str, dict[str, float]]

BEAMS = 4
# What results hold beside their metrics.
COUNTS = ("examples", "truncated", "truncated_outputs", "invalid")
TRUNCATED_SHARE = "% truncated"
# Room for a number and for most labels.
_LONGEST_LABEL = 24


class Predictions(NamedTuple):
    """A label of None stands for an output that is not one. `counts` says what was cut."""

    labels: list[Any]
    counts: dict[str, int]
    outputs: Sequence[np.ndarray]
    probabilities: Sequence[dict[str, Any]] = ()


def truncated_share(counts: Mapping[str, float]) -> float | None:
    """In percent, or None where nothing was cut."""
    return 100 * counts["truncated"] / counts["examples"] if counts.get("truncated") else None


def require_fitting_head(model: ModelConfig, trained: Sequence[Task], task: Task) -> None:
    output = task.output
    if model.has_decoder and not output.is_written:
        raise UserError(f"{task.title} needs an encoder head (model.head={output.heads[0]})")
    if model.has_decoder:
        return
    if not output.heads:
        raise UserError(f"{task.title} needs a model that writes text (model.head=decoder)")
    if model.head not in output.heads or task.prefix not in {other.prefix for other in trained}:
        names = ", ".join(other.title for other in trained) or "no task"
        raise UserError(f"the model's head was trained for {names}, not for {task.title}")


def predict_tasks(
    model: BaseModel,
    jobs: Sequence[tuple[Task, Inputs]],
    decoding: Decoding,
    probabilities: bool = False,
) -> Iterator[Predictions]:
    """Tasks that decode alike are batched together, which saves compilations and padding."""
    config, prepared = model.config, []
    alike: dict[programs.DecodeOptions, list[Example]] = collections.defaultdict(list)
    for task, inputs in jobs:
        require_fitting_head(config.model, [] if config.model.has_decoder else model.tasks, task)
        encoder = task.encoder(model.tokenizer, config.data)
        passages, truncated = passages_for(
            config.model, task.output, encoder, inputs, model.runner.with_borders
        )
        examples = [passage.example for own in passages for passage in own]
        if options := _decode_options(config, task.output, decoding):
            alike[options] += examples
        prepared.append((task, passages, examples, options, {"truncated": truncated}))
    decoded = {
        options: iter(model.decode_examples(pool, options)) for options, pool in alike.items()
    }
    for task, passages, examples, options, counts in prepared:
        output = task.output
        is_ranked = any(metric in output.ranking_metrics for metric in task.metrics)
        rows = _outputs(model, task, examples) if is_ranked or not options else []
        if not options:
            by_input = _by_input(rows, passages)
            labels = [*map(output.from_passages, passages, by_input, itertools.repeat(config.data))]
            chances = map(output.probabilities, passages, by_input, labels) if probabilities else []
            yield Predictions(labels, counts, rows, [*chances])
            continue
        written = list(itertools.islice(decoded[options], len(examples)))
        if output.is_free_text:
            counts["truncated_outputs"] = sum(len(ids) == options.max_length for ids in written)
        needs_scores = probabilities or len(examples) > len(passages)
        scores = (
            _log_probabilities(model, examples, written) if needs_scores else [0.0] * len(written)
        )
        texts = _by_input([*map(model.tokenizer.decode, written)], passages)
        labels = [*map(output.from_texts, texts, by_input := _by_input(scores, passages))]
        chances = map(_probability_of_text, texts, by_input) if probabilities else []
        yield Predictions(labels, counts, rows, [*chances])


def _probability_of_text(texts: Sequence[str], scores: Sequence[float]) -> dict[str, Any]:
    """Of the surest window that wrote something, if any did."""
    _, score = max(zip((bool(text.strip()) for text in texts), scores, strict=True))
    return {"probability": math.exp(score)}


def _by_input(items: Sequence[Any], passages: Sequence[Sequence[Passage]]) -> list[list[Any]]:
    in_order = iter(items)
    return [list(itertools.islice(in_order, len(own))) for own in passages]


def _decode_options(
    config: RunConfig, output: Output, decoding: Decoding
) -> programs.DecodeOptions | None:
    """How the predictions are written, if they are."""
    if not config.model.has_decoder or (output.choices and decoding == "choices"):
        return None
    # A subword model may spell a label in more pieces than the tokenizer would.
    longest = max([_LONGEST_LABEL, *(len(word.encode()) + 2 for word in output.choices)])
    length = config.data.target_length if output.is_free_text else longest
    return programs.DecodeOptions(length, beams=BEAMS if decoding == "beam" else 1)


def _outputs(model: BaseModel, task: Task, examples: Sequence[Example]) -> list[np.ndarray]:
    """For each example, the head's outputs for the task, or a decoder's score for each choice."""
    if model.config.model.has_decoder:
        return list(model.score_examples(examples, task.output.choices))
    own = head_slices(model.tasks)[task.prefix]
    rows = model.runner.map(programs.head_outputs, examples, packs=True)
    return [row[..., own] for row in rows]


def _log_probabilities(
    model: BaseModel, examples: Sequence[Example], outputs: Sequence[Int[np.ndarray, "length"]]
) -> list[float]:
    eos, longest = model.config.model.eos_id, model.config.data.target_length
    pairs = zip(examples, outputs, strict=True)
    whole = [
        example._replace(targets=np.append(ids, np.int32(eos))[:longest]) for example, ids in pairs
    ]
    return [-float(row.sum()) for row in model.runner.map(programs.losses, whole, packs=True)]


def evaluate_tasks(
    model: BaseModel, splits: Sequence[tuple[Task, list[Record]]], decoding: Decoding = "greedy"
) -> tuple[Scores, list[dict[str, Any]]]:
    """Each task's results, then the means over languages; and a row for every prediction."""
    noise, scores, rows = model.config.noise, {}, []
    splits = [(task, task.with_noise(records, noise, noise.eval)) for task, records in splits]
    jobs = [(task, [record.texts for record in records]) for task, records in splits]
    answers = predict_tasks(model, jobs, decoding)
    for (task, records), (predictions, cut, outputs, _) in zip(splits, answers, strict=True):
        labels = [record.label for record in records]
        metrics = {} if labels[0] is None else task.score(labels, predictions, outputs)
        invalid = sum(prediction is None for prediction in predictions)
        scores[task.name] = metrics | {"examples": len(records), **cut, "invalid": invalid}
        rows += [
            {"task": task.name, "index": index, "prediction": prediction}
            | {"label": None if label is None else task.output.to_json(label)}
            for index, (label, prediction) in enumerate(zip(labels, predictions, strict=True))
        ]
    return scores | language_means([task for task, _ in splits], scores), rows

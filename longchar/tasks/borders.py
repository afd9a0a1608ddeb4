"""A task's passages for a front end that finds its own borders, and so its number of latents."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from longchar.batch import Example
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders
from longchar.tasks.inputs import InputEncoder, Passage
from longchar.tasks.outputs import Output

WithBorders = Callable[[Sequence[Example]], list[Example]]


def passages_for(
    model: ModelConfig,
    output: Output,
    encoder: InputEncoder,
    inputs: Sequence[Sequence[str]],
    with_borders: WithBorders,
) -> tuple[list[list[Passage]], int]:
    """As `output.passages`, for any front end.

    An input with more latents than the model has positions is cut or windowed again, more shortly.
    """
    passages, truncated = output.passages(encoder, inputs)
    if not finds_borders(model):
        return passages, truncated
    limits, pending = [encoder.data.input_length] * len(inputs), list(range(len(inputs)))

    def encode_one(index: int) -> tuple[list[list[Passage]], int]:
        data = dataclasses.replace(encoder.data, input_length=limits[index])
        return output.passages(dataclasses.replace(encoder, data=data), [inputs[index]])

    while pending:
        examples = iter(with_borders([p.example for index in pending for p in passages[index]]))
        crowded = []
        for index in pending:
            passages[index] = [
                _by_chunk(p._replace(example=next(examples))) for p in passages[index]
            ]
            fullest = max((p.example for p in passages[index]), key=lambda example: example.size)
            if model.positions == "learned" and fullest.size > model.max_positions:
                truncated -= encode_one(index)[1]
                limits[index] = len(fullest.inputs) * model.max_positions // (fullest.size + 1)
                [passages[index]], is_cut = encode_one(index)
                truncated += is_cut
                crowded.append(index)
        pending = crowded
    return passages, truncated


def _by_chunk(passage: Passage) -> Passage:
    """A chunk's first id stands for all of its characters, less white space, as a subword does."""
    assert passage.example.borders is not None
    is_text = np.array([not passage.text[at].isspace() for at in passage.starts.tolist()], bool)
    chunk_starts = np.flatnonzero(passage.example.borders).astype(np.int32)
    chunks = np.searchsorted(chunk_starts, passage.positions[is_text], "right") - 1
    distinct, firsts, counts = np.unique(chunks, return_index=True, return_counts=True)
    return passage._replace(
        positions=chunk_starts[distinct],
        starts=passage.starts[is_text][firsts],
        ends=passage.ends[is_text][firsts + counts - 1],
    )

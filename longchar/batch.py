"""What passes from the data to the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

# The bit of a border that starts a latent. A front end may use the others for notes of its own.
NEW_LATENT = 1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Room:
    """How many latents a row can hold. Under `jit` it stays a number, and so can be a shape."""

    latents: int


class Example(NamedTuple):
    """One text as ids, and how many bytes of raw text it stands for.

    A decoder learns `targets`. Masked tokens and tags are targets too, which stand at
    `target_positions` of the input. A head for whole texts learns `label`. In a mixture of tasks,
    `head_offset` is the first of the head's outputs that are this example's. `borders` are for a
    front end that chooses its own, and are 0 at an id that starts nothing. `notes` are what it
    has already worked out about the text after each border.
    """

    inputs: Int[np.ndarray, "input"]
    targets: Int[np.ndarray, "target"] = np.zeros(0, np.int32)
    text_bytes: int = 0
    label: Sequence[float] = ()
    head_offset: int = 0
    global_positions: Sequence[int] = (0,)
    target_positions: Int[np.ndarray, "target"] | None = None
    borders: Int[np.ndarray, "input"] | None = None
    notes: Float[np.ndarray, "borders note"] | None = None

    @property
    def size(self) -> int:
        """What it is batched by: its number of latents if that is known, or else of ids."""
        if self.borders is None:
            return len(self.inputs)
        return int(np.count_nonzero(self.borders & NEW_LATENT))


class Batch(NamedTuple):
    """Rows of examples. Segment n of a row's targets belongs to segment n of its inputs.

    -1 marks an empty row's `head_offsets`, an unused slot, and a target without an anchor. An
    objective may set `anchors`, which point each target at a position of the input. With `room`,
    the front end keeps to `borders`, and does not look for its own. `notes` stand at the borders.
    With `packed`, the encoder reads that in the place of `inputs`.
    """

    inputs: Int[Any, "batch input"]
    input_segments: Int[Any, "batch input"]
    targets: Int[Any, "batch target"]
    target_segments: Int[Any, "batch target"]
    text_bytes: Int[Any, "batch"]
    labels: Float[Any, "batch label"]
    head_offsets: Int[Any, "batch"]
    global_positions: Int[Any, "batch slots"]
    target_positions: Int[Any, "batch target"]
    borders: Int[Any, "batch input"]
    anchors: Int[Any, "batch target"] | None = None
    room: Room | None = None
    notes: Float[Any, "batch input note"] | None = None
    packed: Any = None


class Packed(NamedTuple):
    """A batch's inputs in fewer rows, and where each starts in its device's rows, end to end."""

    rows: Batch
    starts: Int[Any, "batch"]


def pack(
    rows: Sequence[Sequence[Example]],
    input_length: int,
    target_length: int,
    alignment: int = 1,
    *,
    slots: int = 1,
    label_size: int = 1,
    latents: int = 0,
    note_size: int = 0,
) -> Batch:
    """Lays out each row's examples, with every input starting on a multiple of `alignment`.

    A row's first `slots` global positions are kept. `latents` is the room in a row, for examples
    with borders.
    """
    inputs_shape, targets_shape = (len(rows), input_length), (len(rows), target_length)
    batch = Batch(
        inputs=np.zeros(inputs_shape, np.int32),
        input_segments=np.zeros(inputs_shape, np.int32),
        targets=np.zeros(targets_shape, np.int32),
        target_segments=np.zeros(targets_shape, np.int32),
        text_bytes=np.array([sum(example.text_bytes for example in row) for row in rows], np.int32),
        labels=np.zeros((len(rows), label_size), np.float32),
        head_offsets=np.array([row[0].head_offset if row else -1 for row in rows], np.int32),
        global_positions=np.full((len(rows), slots), -1, np.int32),
        target_positions=np.zeros(targets_shape, np.int32),
        borders=np.zeros(inputs_shape, np.int8),
        room=Room(latents) if latents else None,
        notes=np.zeros((*inputs_shape, note_size), np.float32) if note_size else None,
    )
    for row, examples in enumerate(rows):
        if latents and (needed := sum(example.size for example in examples)) > latents:
            raise ValueError(f"a row has {needed} latents, and room for {latents}")
        input_at = target_at = 0
        global_positions: list[int] = []
        for segment, example in enumerate(examples, 1):
            inputs = slice(input_at, input_at + len(example.inputs))
            targets = slice(target_at, target_at + len(example.targets))
            batch.inputs[row, inputs] = example.inputs
            batch.input_segments[row, inputs] = segment
            batch.targets[row, targets] = example.targets
            batch.target_segments[row, targets] = segment
            global_positions += [input_at + at for at in example.global_positions]
            if example.borders is not None:
                batch.borders[row, inputs] = example.borders
                if batch.notes is not None:
                    batch.notes[row, input_at + np.flatnonzero(example.borders)] = example.notes
            if len(example.label):
                batch.labels[row, : len(example.label)] = example.label
            if example.target_positions is not None:
                batch.target_positions[row, targets] = input_at + example.target_positions
            input_at, target_at = round_up(inputs.stop, alignment), targets.stop
        batch.global_positions[row, : len(global_positions)] = global_positions[:slots]
    return batch


def padded(batch: Batch, input_multiple: int, target_multiple: int) -> Batch:
    """The batch with both of its lengths rounded up."""
    multiples = dict.fromkeys(("inputs", "input_segments", "borders"), input_multiple)
    multiples |= dict.fromkeys(("targets", "target_segments", "target_positions"), target_multiple)
    return batch._replace(
        room=batch.room and Room(round_up(batch.room.latents, input_multiple)),
        **{
            name: np.pad(array, ((0, 0), (0, -array.shape[1] % multiples[name])))
            for name, array in batch._asdict().items()
            if name in multiples
        },
    )


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def bucket(length: int, smallest: int = 32) -> int:
    """The padded length for `length`, from 32, 48, 64, 96, 128, 192, 256 and so on.

    Each distinct length is a compilation, but padding is dearer still for very long inputs, which
    so get more lengths.
    """
    power = max(smallest, 1 << max(length - 1, 0).bit_length())
    if length <= 32:
        return power
    return round_up(length, power // 4 if length <= 16384 else min(power // 32, 8192))

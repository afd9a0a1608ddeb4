"""GBST's weights as the Charformer paper draws them: a row per block size, a column per byte."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib import font_manager

from longchar.experiments.plots import plot_to

Weights = Float[np.ndarray, "bytes block_sizes"]

PICTURE_BYTES_PER_LINE = 64
_SHADES = " ░▒▓█"


class Character(NamedTuple):
    """It labels all of its `size` bytes, the first of which is in column `start` of its line."""

    label: str
    start: int
    size: int


def as_text(text: str, weights: Weights, columns: int) -> str:
    """Each byte is two columns wide, which leaves room for a wide character."""
    blocks, margin = [], len(str(weights.shape[1])) + 1
    for characters, part in _lines(text, weights, max((columns - margin) // 2, 4)):
        shades = np.rint(part.T * (len(_SHADES) - 1)).astype(int)
        rows = [
            str(i).ljust(margin) + "".join(2 * _SHADES[x] for x in row)
            for i, row in enumerate(shades, 1)
        ]
        labels = (
            label + ("─" if size > 1 else " ") * (2 * size - _columns(label))
            for label, _, size in characters
        )
        blocks.append("\n".join([*rows, " " * margin + "".join(labels)]))
    return "\n\n".join(blocks)


def draw(text: str, weights: Weights, path: Path) -> None:
    lines, sizes = list(_lines(text, weights, PICTURE_BYTES_PER_LINE)), weights.shape[1]
    width = max(len(part) for _, part in lines)
    # An SVG keeps its labels as text, and the viewer finds their fonts.
    glyphs = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
    with plot_to(path, 1.6 + 0.2 * width, len(lines) * (0.7 + 0.2 * sizes)) as figure:
        for index, (characters, part) in enumerate(lines, 1):
            axes = figure.add_subplot(len(lines), 1, index, ylabel="block size")
            extent = 0, len(part), sizes + 0.5, 0.5
            image = axes.imshow(part.T, vmin=0, vmax=1, cmap="Blues", aspect="auto", extent=extent)
            axes.set(xlim=(0, width), xticks=[], yticks=range(1, sizes + 1), frame_on=False)
            for label, start, size in characters:
                is_drawable = path.suffix.lower() == ".svg" or ord(label[-1]) in glyphs
                shown = label if is_drawable else f"U+{ord(label[-1]):04X}"
                place = {"ha": "center", "va": "top", "size": 11 if is_drawable else 7}
                axes.text(start + size / 2, sizes + 0.8, shown, place)
                axes.axvline(start, color="white", linewidth=1)
        figure.colorbar(image, ax=figure.axes, label="weight", aspect=8 * len(lines), pad=0.01)


def _lines(text: str, weights: Weights, width: int) -> Iterator[tuple[list[Character], Weights]]:
    """Breaks between characters, so that none is split."""
    line: list[Character] = []
    first = filled = 0
    for character in text:
        if filled + (size := len(character.encode(errors="replace"))) > width:
            yield line, weights[first : first + filled]
            line, first, filled = [], first + filled, 0
        line.append(Character(_label(character), filled, size))
        filled += size
    yield line, weights[first:]


def _label(character: str) -> str:
    if unicodedata.category(character).startswith("M"):
        return f"◌{character}"
    return character if character.isprintable() else "·"


def _columns(label: str) -> int:
    return 2 if unicodedata.east_asian_width(label[0]) in "WF" else 1

"""Typing mistakes, random case and lost spaces."""

import string
from collections.abc import Sequence

import numpy as np

from longchar.keyboard import NEIGHBOURS


def noisy_pieces(
    text: str, level: float, kinds: Sequence[str], rng: np.random.Generator
) -> list[str]:
    """What each character becomes. With probability `level`, it suffers one of the `kinds`.

    With the same generator, the characters hit at one level are also hit at every higher one.
    """
    hits, choices, keys = rng.random((3, len(text)))
    pieces, swapped = list(text), -1
    for at in np.flatnonzero(hits < level).tolist():
        edits = _edits(text[at], text[at + 1 : at + 2], keys[at])
        if at != swapped and (possible := [kind for kind in kinds if kind in edits]):
            kind = possible[int(choices[at] * len(possible))]
            pieces[at] = edits[kind]
            if kind == "swap":
                pieces[swapped := at + 1] = text[at]
    return pieces


def _edits(character: str, following: str, draw: float) -> dict[str, str]:
    if character.isspace():
        return {"space": ""}
    edits = {"drop": "", "repeat": 2 * character}
    if following.strip() and following != character:
        edits["swap"] = following
    if near := NEIGHBOURS.get(character.lower()):
        key = near[int(draw * len(near))]
        edits["keyboard"] = key.upper() if character.isupper() else key
    if (letter := string.ascii_lowercase[int(draw * 26)]) != character and character.isalpha():
        edits |= {"insert": character + letter, "replace": letter}
    if character.swapcase() != character:
        edits["case"] = character.swapcase()
    return edits

"""Examples for byteifying: text with typos, whose bytes remember which subword they came from."""

import string
from collections.abc import Sequence
from typing import get_args

import numpy as np

from longchar import vocabulary
from longchar.batch import NEW_LATENT, Example
from longchar.config import TYPOS, NoiseKind
from longchar.data.byteified import Subwords
from longchar.data.corpus import Text
from longchar.data.noise import noisy_pieces
from longchar.models.chunks.lexicon import LONGEST_CHUNK

_LEVELS = 0.0, 0.0, 0.0, 0.02, 0.05, 0.1, 0.1, 0.15, 0.2, 0.25
# Shares of the passages.
_OTHER_KINDS, _PROMPTED, _ALL_RARE = 0.25, 0.4, 0.03
# Of the words in any other passage.
_RARE_WORDS = 0.01
_ALPHABETS = (
    *(string.ascii_lowercase, string.ascii_letters + string.digits, string.digits),
    *(string.punctuation, string.ascii_lowercase + "_./-=(){}"),
)
# Latin, Greek and Cyrillic letters; most other alphabets; Chinese; emoji.
_SCRIPTS = (0xC0, 0x500), (0x500, 0x2000), (0x4E00, 0x9FFF), (0x1F300, 0x1F650)


class SubwordRows:
    """Each example's `borders` and `targets` are the parent's for the text without its typos.

    With a `level` of noise, the corpus's text is used as it is. Without one, as in training, the
    level varies, and made-up strings show that a rare spelling may well be meant.
    """

    input_length, target_length, raw_length = 512, 128, 480

    def __init__(self, subwords: Subwords, level: float | None = None) -> None:
        self._subwords, self._level = subwords, level

    def gap(self, alignment: int) -> int:
        return 8

    def fill_row(
        self, pieces: list[Text], alignment: int, rng: np.random.Generator
    ) -> list[Example]:
        byte_room, chunk_room, examples = self.input_length, self.target_length, []
        for piece in pieces:
            # A window may start or end inside a character.
            ids, starts, targets = self._passage(piece.tobytes().decode(errors="ignore"), rng)
            # Whole chunks are kept, as many as there is room for before EOS.
            kept = min(int(np.searchsorted(starts, byte_room)) - 1, chunk_room - 1)
            if kept < 1:
                break
            ids = np.append(ids[: starts[kept]], ids[-1])
            borders = np.zeros(len(ids), np.int8)
            borders[starts[: kept + 1]] = NEW_LATENT
            targets = np.append(targets[:kept], targets[-1])
            examples.append(Example(ids, targets, len(ids) - 1, borders=borders))
            byte_room, chunk_room = byte_room - len(ids), chunk_room - len(targets)
        return examples

    def _passage(self, text: str, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Its byte ids, where each chunk starts, and each chunk's subword, or -1."""
        level, kinds, prompt = self._level, TYPOS, ""
        if level is None:
            level, text = rng.choice(_LEVELS), self._with_rare_words(text, rng)
            if rng.random() < _OTHER_KINDS:
                level, kinds = level / 2, tuple(rng.choice(get_args(NoiseKind), 4).tolist())
            if rng.random() < _PROMPTED:
                prompt = _prompt(text, rng)
        subwords, spellings = self._spelt(prompt + text)
        clean, sizes = np.concatenate(spellings), np.array([*map(len, spellings)])
        ids, moved = _with_typos(clean, level, kinds, len(prompt), rng)
        edges = moved[np.append(0, sizes.cumsum())]
        starts: list[int] = []
        targets: list[int] = []
        for subword, start, end in zip(subwords, edges.tolist(), edges[1:].tolist(), strict=False):
            parts = range(start, end, LONGEST_CHUNK)
            starts += parts
            targets += [subword if len(parts) == 1 else -1] * len(parts)
        return ids, np.array(starts), np.array(targets, np.int32)

    def _spelt(self, text: str) -> tuple[list[int], list[np.ndarray]]:
        """Each character that the parent cannot spell is its unknown id, with its own bytes."""
        own, subwords = self._subwords, []
        spellings: list[np.ndarray] = []
        encoded = own.parent.backend.encode(text)
        for subword, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            if subword == own.unknown:
                characters = (" " if own.splits_words else "") + text[start:end].strip()
                subwords += [subword] * len(characters)
                spellings += map(vocabulary.encode, characters)
            else:
                subwords.append(subword)
                spellings.append(own.spellings[subword])
        return subwords, spellings

    def _with_rare_words(self, text: str, rng: np.random.Generator) -> str:
        words, share = text.split(" "), 1 if rng.random() < _ALL_RARE else _RARE_WORDS
        for at in np.flatnonzero(rng.random(len(words)) < share):
            words[at] = self._rare_word(rng)
        return " ".join(words)

    def _rare_word(self, rng: np.random.Generator) -> str:
        spellings, kind = self._subwords.spellings, rng.random()
        if kind < 0.7:
            chosen = rng.integers(len(spellings), size=rng.integers(1, 3))
            return "".join(vocabulary.decode(spellings[one]).strip() for one in chosen)
        if kind < 0.9:
            return _drawn(_ALPHABETS[rng.integers(len(_ALPHABETS))], rng.integers(1, 9), rng)
        script = _SCRIPTS[rng.integers(len(_SCRIPTS))]
        return "".join(map(chr, rng.integers(*script, rng.integers(1, 4))))


def _drawn(options: Sequence[str], count: int | np.integer, rng: np.random.Generator) -> str:
    return "".join(options[at] for at in rng.integers(len(options), size=count).tolist())


def _prompt(text: str, rng: np.random.Generator) -> str:
    """Such as "qzt2 house: ". A prompt has no typos, however many the text after it has."""
    name = _drawn(string.ascii_lowercase, rng.integers(2, 6), rng)
    word = str(rng.choice([word for word in text.split() if word.isalpha()] or ["text"]))
    if rng.random() < 0.5:
        # Short names are often within a typo of a word.
        name = "".join(noisy_pieces(word[:4].lower(), 0.3, TYPOS, rng)).lower()
    numbers = (_drawn(string.digits, rng.binomial(1, 0.3), rng) for _ in range(2))
    return f"{name}{next(numbers)} {word.lower()}{next(numbers)}: "


def _with_typos(
    ids: np.ndarray, level: float, kinds: Sequence[str], spared: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The ids with typos after the first `spared` characters, and where each old position went."""
    if not level:
        return ids, np.arange(len(ids) + 1)
    # Special ids pass as lone surrogates, which no text holds.
    is_special = ids < vocabulary.FIRST_BYTE
    raw = np.where(is_special, 0xF8 + ids, ids - vocabulary.FIRST_BYTE).astype(np.uint8)
    text = raw.tobytes().decode(errors="surrogateescape")
    pieces = [
        *text[: spared + 1],
        *noisy_pieces(text[spared + 1 : -1], level, kinds, rng),
        text[-1],
    ]
    noisy = np.frombuffer("".join(pieces).encode(errors="surrogateescape"), np.uint8)
    old, new = (
        np.cumsum([0, *(len(piece.encode(errors="surrogateescape")) for piece in each)])
        for each in (text, pieces)
    )
    # A subword may start inside a character.
    character = np.searchsorted(old, positions := np.arange(len(ids) + 1), "right") - 1
    moved = np.minimum(
        new[character] + positions - old[character], np.append(new[1:], new[-1])[character]
    )
    noisy_ids = noisy.astype(np.int32)
    return np.where(noisy >= 0xF8, noisy_ids - 0xF8, noisy_ids + vocabulary.FIRST_BYTE), moved

"""Text to ids and back: bytes for longchar and ByT5, or a public model's own subwords."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import tokenizers
from jaxtyping import Int

from longchar import vocabulary
from longchar.atomic import write_atomically
from longchar.batch import Example
from longchar.errors import UserError

TOKENIZER_FILE = "tokenizer.json"


class Tokenizer(Protocol):
    @property
    def for_targets(self) -> "Tokenizer":
        """The tokenizer of what a decoder writes, which `decode` reads."""

    def encode(self, texts: Sequence[str]) -> list[Int[np.ndarray, "length"]]:
        """Each text's ids, with EOS last."""

    def decode(self, ids: Int[np.ndarray, "length"]) -> str: ...

    def spans(self, text: str) -> Int[np.ndarray, "length 2"]:
        """For each id, the characters that it comes from. A special id has an empty span."""

    def separator(self) -> Int[np.ndarray, "length"]:
        """The ids between the two texts of a pair."""

    def masking_ids(self) -> tuple[int, Int[np.ndarray, "ordinary"]]:
        """The id that hides a token, and those that stand for text."""

    def save(self, folder: Path) -> None: ...


class ByteTokenizer:
    @property
    def for_targets(self) -> Tokenizer:
        return self

    def encode(self, texts: Sequence[str]) -> list[Int[np.ndarray, "length"]]:
        return [np.append(vocabulary.encode(text), np.int32(vocabulary.EOS)) for text in texts]

    def decode(self, ids: Int[np.ndarray, "length"]) -> str:
        return vocabulary.decode(ids)

    def spans(self, text: str) -> Int[np.ndarray, "length 2"]:
        raw = vocabulary.encode(text) - vocabulary.FIRST_BYTE
        ends = np.cumsum(raw & 0xC0 != 0x80)
        return np.stack([np.append(ends - 1, 0), np.append(ends, 0)], axis=1)

    def separator(self) -> Int[np.ndarray, "length"]:
        return np.array([vocabulary.EOS], np.int32)

    def masking_ids(self) -> tuple[int, Int[np.ndarray, "ordinary"]]:
        mask = vocabulary.FIRST_SENTINEL
        return mask, np.arange(vocabulary.FIRST_BYTE, mask)

    def save(self, folder: Path) -> None:
        """Bytes need no file."""


class SubwordTokenizer:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer

    @property
    def for_targets(self) -> Tokenizer:
        return self

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return self._tokenizer

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls(tokenizers.Tokenizer.from_buffer((folder / TOKENIZER_FILE).read_bytes()))
        except Exception as error:  # The library raises the base class.
            raise UserError(f"cannot read {folder / TOKENIZER_FILE}: {error}") from None

    @property
    def kind(self) -> str:
        """BPE, Unigram or WordPiece."""
        return type(self._tokenizer.model).__name__

    def special(self, role: str) -> str | None:
        """How it spells the token for "pad", "unk" or "mask", if it has one."""
        spellings = f"<{role}>", f"[{role.upper()}]"
        return next((s for s in spellings if self._tokenizer.token_to_id(s) is not None), None)

    def ignoring_extra_spaces(self) -> Self:
        """As SentencePiece does, although some converted `tokenizer.json` files do not."""
        parts = tokenizers.pre_tokenizers
        self._tokenizer.pre_tokenizer = parts.Sequence([parts.WhitespaceSplit(), parts.Metaspace()])
        return self

    def encode(self, texts: Sequence[str]) -> list[Int[np.ndarray, "length"]]:
        encoded = self._tokenizer.encode_batch([*map(whole, texts)])
        return [np.array(text.ids, np.int32) for text in encoded]

    def decode(self, ids: Int[np.ndarray, "length"]) -> str:
        return self._tokenizer.decode(ids.tolist())

    def spans(self, text: str) -> Int[np.ndarray, "length 2"]:
        return np.array(self._tokenizer.encode(whole(text)).offsets)

    def separator(self) -> Int[np.ndarray, "length"]:
        single, pair = self._tokenizer.encode("").ids, self._tokenizer.encode("", "").ids
        return np.array(pair[len(single) - 1 : -1], np.int32)

    def masking_ids(self) -> tuple[int, Int[np.ndarray, "ordinary"]]:
        if (mask := self._tokenizer.token_to_id(self.special("mask") or "<mask>")) is None:
            raise UserError("the tokenizer has no <mask>, which masked-token training needs")
        special = [*self._tokenizer.get_added_tokens_decoder(), mask]
        return mask, np.setdiff1d(np.arange(self._tokenizer.get_vocab_size()), special)

    def save(self, folder: Path) -> None:
        write_atomically(folder / TOKENIZER_FILE, self._tokenizer.to_str())


def whole(text: str) -> str:
    """JSON can hold half of a surrogate pair, which `tokenizers` refuses."""
    return text.encode(errors="replace").decode()


def id_of_each_byte(tokenizer: Tokenizer, text: str) -> Int[np.ndarray, "bytes"]:
    """For a tokenizer of bytes. White space that it leaves out goes with the next id."""
    characters, ends = ByteTokenizer().spans(text)[:-1, 0], tokenizer.spans(text)[:, 1]
    place = np.arange(len(characters)) - np.searchsorted(characters, characters)
    first = np.searchsorted(np.maximum.accumulate(ends), characters, "right")
    return (first + place).clip(max=len(ends) - 1)


def to_examples(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int | None = None
) -> tuple[list[Example], int]:
    """An example per text, and how many were cut to `limit` ids. A cut text keeps its EOS."""
    examples, truncated = [], 0
    # In chunks, so that long texts are never all held uncut.
    chunks = (texts[first : first + 1024] for first in range(0, len(texts), 1024))
    encoded = itertools.chain.from_iterable(map(tokenizer.encode, chunks))
    for text, ids in zip(texts, encoded, strict=True):
        size = len(text.encode(errors="replace"))
        if limit and len(ids) > limit:
            size, truncated = size * limit // len(ids), truncated + 1
            ids = np.append(ids[: limit - 1], ids[-1])
        examples.append(Example(ids, text_bytes=size))
    return examples, truncated

"""A byteified model reads bytes and writes its parent's subwords. Here is how they are spelt."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers
from jaxtyping import Float, Int

from longchar import vocabulary
from longchar.data.tokenizer import ByteTokenizer, SubwordTokenizer, Tokenizer, whole
from longchar.errors import UserError

Ids = Int[np.ndarray, "length"]

_NO_IDS = np.zeros(0, np.int32)
# GPT-2's byte-level subwords write these bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


class Subwords:
    """A parent's vocabulary, in terms of byte ids.

    Attributes:
      joins_spaces: whether the parent starts with a space, and takes any white space as one.
      splits_words: whether it also sets punctuation and Chinese characters apart, as BERT does.
      specials: the byte ids that stand for the parent's ids around a text.
      unknown: its id for what it cannot spell.
    """

    def __init__(self, parent: SubwordTokenizer) -> None:
        self.parent, backend = parent, parent.backend
        self._decoder = type(backend.decoder).__name__
        if self._decoder not in ("Metaspace", "ByteLevel", "WordPiece"):
            raise UserError(f"subwords with a {self._decoder} decoder cannot be byteified")
        self.joins_spaces = self._decoder != "ByteLevel"
        self.splits_words = self._decoder == "WordPiece"
        *opening, eos = parent.encode([""])[0].tolist()
        self.specials = dict.fromkeys(opening, vocabulary.BOS) | {eos: vocabulary.EOS}
        if (unknown := backend.token_to_id(parent.special("unk") or "<unk>")) is None:
            raise UserError("subwords without an <unk> cannot be byteified")
        self.unknown: int = unknown

    @functools.cached_property
    def spellings(self) -> list[Ids]:
        backend = self.parent.backend
        added = backend.get_added_tokens_decoder()

        def spelling(subword: int) -> Ids:
            piece = backend.id_to_token(subword) or ""
            if subword in self.specials:
                return np.array([self.specials[subword]], np.int32)
            if piece in ("<pad>", "<unk>", "[PAD]", "[UNK]") or piece.startswith("[unused"):
                return _NO_IDS
            if self.splits_words:
                return vocabulary.encode(piece[2:] if re.match("##.", piece) else f" {piece}")
            if self._decoder == "ByteLevel" and subword not in added:
                return np.array([_BYTE_OF[c] + vocabulary.FIRST_BYTE for c in piece], np.int32)
            return vocabulary.encode(piece.replace("\u2581", " "))

        return [*map(spelling, range(backend.get_vocab_size()))]

    def preferences(self) -> Float[np.ndarray, "vocab"]:
        """A unigram model's log probabilities, or Zipf's law by the order of BPE's merges."""
        backend = self.parent.backend
        model, scores = json.loads(backend.to_str())["model"], np.zeros(backend.get_vocab_size())
        if model["type"] == "Unigram":
            scores[: len(model["vocab"])] = [score for _, score in model["vocab"]]
            return scores
        if self.splits_words:
            # WordPiece takes the longest piece first, which these scores come close to.
            sizes = np.array([*map(len, self.spellings)])
            opens = np.array([vocabulary.decode(ids[:1]) == " " for ids in self.spellings])
            return np.where(opens, 0.4 * sizes, 0.01 * sizes**2) - 12
        ranks = np.zeros(len(scores))
        for rank, pair in enumerate(model["merges"]):
            ranks[model["vocab"]["".join(pair)]] = rank
        return -np.log(10 * (ranks + 256))

    def words(self, text: str) -> list[tuple[str, int, int]]:
        """What it puts a space before, each with its start and end in the text.

        An uncased BERT's words have lost their case and their accents.
        """
        if not self.splits_words:
            return [(word[0], *word.span()) for word in re.finditer(r"\S+", text)]
        backend, parts = self.parent.backend, tokenizers.PreTokenizedString(whole(text))
        if backend.normalizer:
            parts.normalize(backend.normalizer.normalize)
        backend.pre_tokenizer.pre_tokenize(parts)
        return [(word, *span) for word, span, _ in parts.get_splits("original", "char")]


class ByteifiedTokenizer:
    """Bytes, between the same marks as the parent puts around a text. No subword is looked up."""

    def __init__(self, parent: SubwordTokenizer) -> None:
        self.subwords = Subwords(parent)
        self._space = vocabulary.encode(" ") if self.subwords.joins_spaces else _NO_IDS
        self._opening = np.append(self._marks(parent.encode([""])[0][:-1]), self._space)

    @property
    def for_targets(self) -> Tokenizer:
        return self.subwords.parent

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        texts = [*map(self._spaced, texts)]
        return [np.append(self._opening, ids) for ids in ByteTokenizer().encode(texts)]

    def decode(self, ids: Ids) -> str:
        return self.for_targets.decode(ids)

    def spans(self, text: str) -> Int[np.ndarray, "length 2"]:
        spans = ByteTokenizer().spans(self._spaced(text))[:-1]
        if self.subwords.joins_spaces:
            origins: list[tuple[int, int]] = []
            for word, start, end in self.subwords.words(text):
                if origins:  # A space that the text lacks has an empty span.
                    after = origins[-1][1]
                    origins.append((after, min(after + 1, start)))
                firsts = [min(start + at, end - 1) for at in range(len(word))]
                origins += [*((first, first + 1) for first in firsts[:-1]), (firsts[-1], end)]
            spans = np.array(origins, int).reshape(-1, 2)[spans[:, 0]]
        return np.pad(spans, ((len(self._opening), 1), (0, 0)))

    def separator(self) -> Ids:
        return np.append(self._marks(self.for_targets.separator()), self._space)

    def masking_ids(self) -> tuple[int, Int[np.ndarray, "ordinary"]]:
        raise UserError("a byteified model cannot learn masked tokens; train its parent first")

    def save(self, folder: Path) -> None:
        self.for_targets.save(folder)

    def _spaced(self, text: str) -> str:
        if self.subwords.splits_words:
            return " ".join(word for word, _, _ in self.subwords.words(text))
        return " ".join(text.split()) if self.subwords.joins_spaces else text

    def _marks(self, subwords: Ids) -> Ids:
        return np.array([self.subwords.specials[one] for one in subwords.tolist()], np.int32)

"""The ids of byte models: padding, end and start of text, 256 bytes, then the sentinels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

PAD = 0
EOS = 1
# Only a byteified model uses it, where its parent has such an id.
BOS = 2
FIRST_BYTE = 3
FIRST_SENTINEL = FIRST_BYTE + 256
VOCAB_SIZE = 384
SENTINELS = VOCAB_SIZE - FIRST_SENTINEL


def encode(text: str) -> Int[np.ndarray, "length"]:
    """The text's UTF-8 bytes as ids, without EOS. No spelling stands for a special id."""
    return np.frombuffer(text.encode(errors="replace"), np.uint8) + np.int32(FIRST_BYTE)


def decode(ids: Int[ArrayLike, "length"]) -> str:
    """The text of the byte ids. Other ids are dropped, and broken UTF-8 becomes U+FFFD."""
    ids = np.asarray(ids, np.int32)
    return (ids[is_byte(ids)] - FIRST_BYTE).astype(np.uint8).tobytes().decode(errors="replace")


def is_byte(ids: Any) -> Any:
    return (ids >= FIRST_BYTE) & (ids < FIRST_SENTINEL)


def sentinels(count: int, distinct: int = SENTINELS) -> Int[np.ndarray, "count"]:
    """One id per span. They repeat after `distinct`, where their order still tells them apart."""
    return FIRST_SENTINEL + np.arange(count, dtype=np.int32) % distinct


def joined(pieces: Sequence[str], marks: Int[np.ndarray, "gaps"]) -> Int[np.ndarray, "length"]:
    """The pieces' ids, with a mark in each gap and EOS last."""
    ends = np.array([*marks, EOS], np.int32)
    return np.concatenate([*map(np.append, map(encode, pieces), ends)])


def split_at_sentinels(ids: Int[np.ndarray, "length"]) -> list[str]:
    """The text before the first sentinel, and after each one."""
    return [decode(run) for run in np.split(ids, np.flatnonzero(ids >= FIRST_SENTINEL))]

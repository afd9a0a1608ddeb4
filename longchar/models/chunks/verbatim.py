"""Which bytes are read as they stand, however much they look like typos."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from longchar.models.chunks.blocks import Ids
from longchar.models.gbst import shifted
from longchar.vocabulary import FIRST_BYTE

Flags = Bool[Array, "batch length"]

# In bytes.
_STATEMENT_REACH, _NOISE_REACH = 48, 128
_ANY_DISTANCE = 1 << 29


def find_verbatim(ids: Ids, segments: Ids, is_misspelt: Flags) -> Flags:
    """Words with a digit, and those of code or URLs; in clean text, also names and identifiers.

    A word is what stands between white space. `is_misspelt` marks the chunks that spell no subword.
    """
    codes = ids - FIRST_BYTE
    is_capital, is_digit = _between(codes, b"AZ"), _between(codes, b"09")
    is_letter, is_gap = is_capital | _between(codes, b"az"), codes <= ord(" ")
    after_letter, before_letter = (shifted(is_letter, segments, step) != 0 for step in (-1, 1))
    is_statement = _among(codes, b"=_") | (_among(codes, b"([") & after_letter)
    is_code = is_statement | is_digit | (_among(codes, b"./\\@#") & before_letter)
    words = jnp.cumsum(is_gap | (shifted(segments, segments, -1) == 0), axis=1)
    marks = jnp.stack([is_code, is_capital & ~after_letter, is_capital & after_letter])
    in_code, has_initial, has_inner_capital = _is_near(marks, words, _ANY_DISTANCE)
    may_be_name = has_initial & ~has_inner_capital
    may_be_name |= _is_near(is_statement, segments, _STATEMENT_REACH)
    is_noisy = _is_near(is_misspelt & ~in_code & ~may_be_name, segments, _NOISE_REACH)
    return (in_code | (may_be_name & ~is_noisy)) & ~is_gap


def _between(codes: Ids, ends: bytes) -> Flags:
    return (codes >= ends[0]) & (codes <= ends[1])


def _among(codes: Ids, characters: bytes) -> Flags:
    return jnp.isin(codes, np.frombuffer(characters, np.uint8))


def _is_near(flags: Bool[Array, "*kinds batch length"], runs: Ids, reach: int) -> Array:
    """Whether a flag stands at most `reach` positions away, in the same run of equal numbers."""
    index, axis = jnp.arange(runs.shape[1]), flags.ndim - 1
    before = jax.lax.cummax(jnp.where(flags, index, -2 * _ANY_DISTANCE), axis)
    after = jax.lax.cummin(jnp.where(flags, index, 2 * _ANY_DISTANCE), axis, reverse=True)
    nearest = jnp.stack([before, after])
    theirs = jnp.take_along_axis(jnp.broadcast_to(runs, nearest.shape), nearest.clip(0), -1, "clip")
    return ((abs(nearest - index) <= reach) & (theirs == runs)).any(0)

"""The parts of the front end for learned borders, each against a plain, slow version."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

from longchar import vocabulary
from longchar.data.noise import noisy_pieces
from longchar.keyboard import NEIGHBOURS
from longchar.models.chunks import borders
from longchar.models.chunks.edits import edit_counts
from longchar.models.chunks.lexicon import LONGEST_CHUNK, Lexicon, lexicon_weights
from longchar.models.chunks.matching import find_candidates
from longchar.models.chunks.verbatim import find_verbatim

COSTS = {"case": 1, "space": 1, "repeat": 2, "swap": 3, "drop": 3, "keyboard": 3}
COSTS |= {"replace": 5, "insert": 5}


def spelt(words):
    rows = [vocabulary.encode(word)[::-1] for word in words]
    return np.array([np.pad(row, (0, LONGEST_CHUNK - len(row))) for row in rows])


def random_words(count, rng, letters="abcdefghijklmnopqrstuvwxyz", longest=12):
    words = ("".join(rng.choice([*letters], rng.integers(3, longest))) for _ in range(count))
    return list(dict.fromkeys(words))


@pytest.mark.parametrize("seed", range(3))
def test_the_lattice_equals_a_sum_over_every_way_to_cut(seed):
    length = 8
    scores = np.random.default_rng(seed).normal(size=(length, LONGEST_CHUNK))
    scores[np.arange(LONGEST_CHUNK) > np.arange(length)[:, None]] = -1e9
    ways = [(True, *rest) for rest in itertools.product([False, True], repeat=length - 1)]
    blocks = [[*itertools.pairwise([*np.flatnonzero(way), length])] for way in ways]
    totals = np.array([sum(scores[b - 1, b - a - 1] for a, b in own) for own in blocks])
    weights = np.zeros_like(scores)
    for chance, own in zip(np.exp(totals - logsumexp(totals)), blocks, strict=True):
        for start, end in own:
            weights[start:end, end - start - 1] += chance

    batch = jnp.asarray(scores[None], jnp.float32)
    assert borders.log_partition(batch) == pytest.approx(logsumexp(totals), abs=1e-4)
    starts = borders.best_starts(batch)
    assert tuple(starts[0].tolist()) == ways[totals.argmax()]
    assert batch.sum(where=borders.chosen_blocks(starts)) == pytest.approx(totals.max(), abs=1e-4)
    np.testing.assert_allclose(borders.block_weights(batch)[0], weights, atol=1e-5)


def cheapest_edits(chunk, subword):
    low, lower = chunk.lower(), subword.lower()

    @functools.cache
    def cost(i, j):
        options = [0] if i == j == 0 else []
        if i and j:
            kind = "keyboard" if lower[j - 1] in NEIGHBOURS.get(low[i - 1], ()) else "replace"
            kind = "case" if low[i - 1] == lower[j - 1] else kind
            options.append(cost(i - 1, j - 1) + COSTS[kind] * (chunk[i - 1] != subword[j - 1]))
        if i:
            is_repeat = low[i - 1] in low[max(i - 2, 0) : i - 1] + low[i : i + 1]
            options.append(cost(i - 1, j) + COSTS["repeat" if is_repeat else "insert"])
        if j:
            options.append(cost(i, j - 1) + COSTS["space" if subword[j - 1] == " " else "drop"])
        if min(i, j) > 1 and low[i - 2 : i] == lower[j - 2 : j][::-1]:
            options.append(cost(i - 2, j - 2) + COSTS["swap"])
        return min(options)

    return cost(len(chunk), len(subword))


def test_edits_are_the_cheapest_ones():
    rng = np.random.default_rng(0)
    words = [" " + word for word in random_words(300, rng, "abcdE", LONGEST_CHUNK - 4)]
    kinds = "swap", "drop", "repeat", "keyboard", "case", "space", "insert", "replace"
    pairs = [("".join(noisy_pieces(word, 0.15, kinds, rng)), word) for word in words]
    pairs = [pair for pair in pairs if cheapest_edits(*pair) < 8]
    counts = edit_counts(*(spelt(side).T for side in zip(*pairs, strict=True)))
    assert counts.any(0).all()
    costs = np.asarray(counts) @ [*COSTS.values()]
    assert costs.tolist() == [cheapest_edits(*pair) for pair in pairs]


@pytest.mark.slow
def test_every_subword_is_found_by_its_spelling_and_nearly_always_after_a_typo():
    rng = np.random.default_rng(0)
    words = ["", *random_words(5000, rng), *map(chr, range(33, 127))]
    frequencies = -np.log(10 * np.arange(1.0, len(words) + 1))
    weights = lexicon_weights([*map(vocabulary.encode, words)], frequencies, frequencies, 0)
    lexicon = Lexicon(len(words)).bind({"params": jax.tree.map(jnp.float32, weights)})

    def candidates(texts):
        return np.asarray(find_candidates(lexicon, jnp.asarray(spelt(texts))[None]))[0]

    found = candidates(words[1:])
    assert found[:, 0].tolist() == [*range(1, len(words))]
    assert all(len({*row[row >= 0]}) == (row >= 0).sum() for row in found)
    assert (candidates([word + "7" for word in words[1:]])[:, 0] <= 0).all()
    long = np.flatnonzero([len(word) > 5 and word[0] != word[1] for word in words])[:500]
    for typo in "{1}{0}{2}", "{0}{2}", "{0}{0}{1}{2}", "{0}7{2}", "{0}7{1}{2}", " {0}{1}{2}":
        texts = [typo.format(*words[at][:2], words[at][2:].upper()) for at in long]
        assert (candidates(texts) == long[:, None]).any(1).mean() > 0.98, typo


@pytest.mark.parametrize(
    ("texts", "spared"),
    [
        (["see http://t.co/xqz or teh 2nn4ee, teh end."], "http://t.co/xqz 2nn4ee,"),
        (["we met Ogxqz, and Eminxqz"], "Ogxqz, Eminxqz"),
        (["we met Ogxqz at teh station"], ""),
        (["we met Ogxqz", "teh station"], "Ogxqz"),
        (["we met Ogxqz" + " at" * 50 + " teh station"], "Ogxqz"),
        (["WE MEXQZ oGXqz"], ""),
        (["kwxqz = ord(x)", "kwxqz"], "kwxqz = ord(x)"),
        (["teh", "a1", "teh"], "a1"),
    ],
)
def test_code_is_spared_and_so_are_names_in_clean_text(texts, spared):
    row = "".join(texts)
    segments = np.repeat(np.arange(len(texts)) + 1, [*map(len, texts)])
    is_misspelt = [row[: at + 1].lower().endswith(("xqz", "teh")) for at in range(len(row))]
    arrays = vocabulary.encode(row), segments, np.array(is_misspelt)
    [flags] = jax.jit(find_verbatim)(*(array[None] for array in arrays))
    assert "".join(np.where(flags, [*row], " ")).split() == spared.split()

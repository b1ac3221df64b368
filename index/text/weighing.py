"""From a batch's words to weights on their features. Rarity is that in the generation, whichever ads are searched."""

import math
from typing import NamedTuple, Self

import numpy as np

from index.text.lexicon import Lexicon, features_of, holders_of, prefetch_terms
from index.text.reading import AdWords
from index.text.terms import (
    ANYWHERE,
    BOOSTS,
    IMPACT_OF_A_LEVEL,
    IN_TITLE,
    LEVEL_BITS,
    PLAIN_LEVEL,
    TITLE_FORM,
    TITLE_PAIR,
    TOP_LEVEL,
    rarity,
    term_key,
)
from kernels.jit import jit
from kernels.search.words import FULL_RELEVANCE, FULL_STRENGTH, STRENGTH_SHIFT, WordWeights, split_words
from towers.names import hash_packed
from towers.packed import Packed

_UNKNOWN_WEIGHT = math.sqrt(3)  # a word that no ad has counts against a match as one that every twentieth ad has
_LEAST_KNOWN = FULL_RELEVANCE // 3  # where bids count, a query with less of its weight in known words matches no text
_LIKE_TERMS = 64
_KINDS = len(BOOSTS)

_rarity = jit(inline="always")(rarity)


class Asked(NamedTuple):
    """A batch's words. Each query has a row of `options`, with the columns below."""

    options: np.ndarray  # float64
    typed: Packed  # each word, and then its stem
    like_keys: np.ndarray  # of further terms, which add to the score alone
    like_weights: np.ndarray


_WORDS, _UNKNOWN_WORDS, _LIKE_KEYS, _LEAST_RELEVANCE, _SHARE_OF_BEST = range(5)


class WeightedTerms(NamedTuple):
    """Query `q` has the distinct terms from `offsets[q]` up to `offsets[q + 1]`."""

    offsets: np.ndarray
    keys: np.ndarray
    figures: np.ndarray  # for each term, the columns below
    floors: np.ndarray  # int32: each query's least relevance, and then its `WordWeights.floor_shares`

    @classmethod
    def of(cls, lexicon: Lexicon, ads: int, asked: Asked) -> Self:
        return cls._make(_weigh(*lexicon.table, ads, *asked))

    def in_columns(self, lexicon: Lexicon, first_column: int) -> WordWeights:
        keys, _, buckets, shift = lexicon.table
        return WordWeights._make(_in_columns(keys, buckets, shift, first_column, *self))


_WEIGHT = 0  # in the score, for each level
_SHARE = 1  # of the relevance, at any level
_STRENGTH = 2  # of the best score that the typed words could give, for each level


def like_terms(lexicon: Lexicon, ads: int, examples: AdWords, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """The keys and weights of the terms that say most about these examples, each of which then scores about 1."""
    matrix = examples.matrix
    features = examples.keys[matrix.indices[matrix.indptr[rows.start] : matrix.indptr[rows.stop]]]
    terms, places = np.unique(features >> LEVEL_BITS << LEVEL_BITS, return_inverse=True)
    levels = np.bincount(places, features & np.uint64(TOP_LEVEL), len(terms)) / (rows.stop - rows.start)
    holders = lexicon.count_holders(terms)
    weights = rarity(holders, ads) * levels
    kept = np.lexsort((-weights, holders <= 1))[:_LIKE_TERMS]  # a term that only the example has finds nothing
    return terms[kept], weights[kept] / (weights[kept] @ levels[kept] or 1)


@jit()
def _weigh(
    table_keys: np.ndarray,
    holders: np.ndarray,
    buckets: np.ndarray,
    shift: np.uint64,
    ads: int,
    options: np.ndarray,
    typed: np.ndarray,
    like_keys: np.ndarray,
    like_weights: np.ndarray,
) -> tuple[np.ndarray, ...]:
    hashes = hash_packed(typed)[0]
    room, count, first_word, first_like = _KINDS * len(hashes) // 2 + len(like_keys), 0, 0, 0
    offsets, floors = np.zeros(len(options) + 1, np.int64), np.zeros((2, len(options)), np.int32)
    keys, figures = np.empty(room, np.uint64), np.zeros((room, 3))
    typed_keys = np.array(
        [_typed_key(kind, hashes, word) for word in range(len(hashes) // 2) for kind in range(_KINDS)]
    )
    prefetch_terms(table_keys, buckets, shift, typed_keys)
    prefetch_terms(holders, buckets, shift, typed_keys)
    for q in range(len(options)):
        first, best, words = count, 0.0, int(options[q, _WORDS])
        for word in range(first_word, first_word + words):
            for kind in range(_KINDS):
                if kind == TITLE_PAIR and word == first_word:
                    continue
                keys[count] = typed_keys[_KINDS * word + kind]
                if _place_among(keys, first, count) < count:
                    continue
                own_rarity = _rarity(holders_of(table_keys, holders, buckets, shift, keys[count]), ads)
                figures[count, _WEIGHT] = BOOSTS[kind] * own_rarity * IMPACT_OF_A_LEVEL
                figures[count, _SHARE] = math.sqrt(own_rarity) if kind == ANYWHERE else 0.0
                best += figures[count, _WEIGHT] * (TOP_LEVEL if kind <= IN_TITLE else PLAIN_LEVEL)
                count += 1
        known = _to_shares(figures[first:count], best, options[q, _UNKNOWN_WORDS])
        floors[0, q] = max(1, _units(options[q, _LEAST_RELEVANCE]))
        if options[q, _SHARE_OF_BEST] and known < _LEAST_KNOWN:
            floors[0, q] = _LEAST_KNOWN
        elif words > 1:  # all that match one word match it equally
            floors[1, q] = _units(options[q, _SHARE_OF_BEST])
        for at in range(first_like, first_like + int(options[q, _LIKE_KEYS])):
            keys[count] = like_keys[at]
            place = _place_among(keys, first, count)
            figures[place, _WEIGHT] += like_weights[at]
            count += place == count
        offsets[q + 1] = count
        first_word += words
        first_like += int(options[q, _LIKE_KEYS])
    return offsets, keys, figures, floors


@jit()
def _to_shares(figures: np.ndarray, best: float, unknown_words: float) -> int:
    """Scale one query's, and return the sum of the shares. Rounding keeps that of all its words exactly whole."""
    whole, so_far, given = figures[:, _SHARE].sum() + unknown_words * _UNKNOWN_WEIGHT, 0.0, 0
    for term in figures:
        so_far += term[_SHARE]
        term[_SHARE] = round(FULL_RELEVANCE * so_far / whole) - given
        given += int(term[_SHARE])
        term[_STRENGTH] = FULL_STRENGTH * term[_WEIGHT] / best
    return given


@jit()
def _units(relevance: float) -> int:
    """The fewest that an answer would give as this much or more."""
    units = round(relevance * FULL_RELEVANCE)
    return units + (units / FULL_RELEVANCE < relevance)


@jit(inline="always")
def _typed_key(kind: int, hashes: np.ndarray, word: int) -> np.uint64:
    if kind == TITLE_PAIR:
        return term_key(kind, hashes[2 * word - 1], hashes[2 * word + 1])
    return term_key(kind, hashes[2 * word + (kind != TITLE_FORM)], np.uint64(0))


@jit(inline="always")
def _place_among(keys: np.ndarray, first: int, last: int) -> int:
    """The first place of `keys[last]`."""
    place = first
    while keys[place] != keys[last]:
        place += 1
    return place


@jit()
def _in_columns(
    table_keys: np.ndarray,
    buckets: np.ndarray,
    shift: np.uint64,
    first_column: int,
    term_offsets: np.ndarray,
    keys: np.ndarray,
    figures: np.ndarray,
    floors: np.ndarray,
) -> tuple[np.ndarray, int, int]:
    queries, spans = len(term_offsets) - 1, np.empty((term_offsets[-1], 2), np.int64)
    for term in range(len(spans)):
        spans[term, 0], spans[term, 1] = features_of(table_keys, buckets, shift, keys[term])
    words = np.zeros(2 * queries + 1 + 3 * (spans[:, 1] - spans[:, 0]).sum(), np.int32)
    offsets, floor_shares, columns, weights, marks = split_words(words, queries)
    floor_shares[:], count = floors[1], 0
    for q in range(queries):
        for term in range(term_offsets[q], term_offsets[q + 1]):
            weight, share, strength = figures[term, _WEIGHT], figures[term, _SHARE], figures[term, _STRENGTH]
            for feature in range(spans[term, 0], spans[term, 1]):
                level = np.int64(table_keys[feature] & np.uint64(TOP_LEVEL))
                columns[count], weights[count] = first_column + feature, level * weight
                marks[count] = round(level * strength) << STRENGTH_SHIFT | int(share)
                count += 1
        offsets[q + 1] = count
    return words, queries, np.diff(offsets).max()

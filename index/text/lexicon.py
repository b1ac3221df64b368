"""The words' features that a set of ads has, and the columns of its inverted list that hold them."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index.text.reading import AdWords
from index.text.spelling import filed_with, filed_words, is_typo
from index.text.terms import ANYWHERE, IN_TITLE, LEVEL_BITS, stem_terms, term_key
from kernels.jit import jit
from kernels.search.simd import prefetch_row
from towers.names import hash_packed
from towers.packed import END, Packed, unpack_texts
from towers.storage import read_arrow, write_arrow

_FEATURES, _WORDS = "features.arrow", "words.arrow"
_KEYS_A_BUCKET = 4
_HELD = -1


class Table(NamedTuple):
    """What compiled code reads. A key's upper bits name its bucket, so a lookup misses the cache twice."""

    keys: np.ndarray  # uint64, ascending
    holders: np.ndarray  # int32: how many ads have each
    buckets: np.ndarray  # int32: where each starts
    shift: np.uint64


class Lexicon:
    """Feature `n` of the table is the `n`th of the words' columns, which are an inverted list's last."""

    def __init__(self, keys: np.ndarray, holders: np.ndarray, words: pa.Array) -> None:
        bits = max(1, (len(keys) // _KEYS_A_BUCKET).bit_length())
        shift = np.uint64(64 - bits)
        buckets = np.append(0, np.bincount((keys >> shift).astype(np.int64), minlength=1 << bits).cumsum())
        self.table = Table(np.array(keys), np.array(holders, np.int32), buckets.astype(np.int32), shift)
        self._words, self._entries = filed_words(words)

    def __len__(self) -> int:
        return len(self.table.keys)

    @classmethod
    def of(cls, words: AdWords) -> Self:
        return cls(words.keys, _holders(words), words.words)

    @classmethod
    def load(cls, folder: Path) -> Self:
        features, words = read_arrow(folder / _FEATURES), read_arrow(folder / _WORDS)["word"].combine_chunks()
        return cls(features["key"].to_numpy(), features["holders"].to_numpy(), words)

    @classmethod
    def empty(cls) -> Self:
        return cls.of(AdWords.joined([]))

    def count_holders(self, terms: np.ndarray) -> np.ndarray:
        """How many ads have each of these terms, at any level."""
        return _count_each(*self.table, terms)

    def lacking(self, typed: Packed) -> list[list[int]]:
        """Of words that each have their stem after them: the bytes at which those start and end that no ad has."""
        return _lacking(self.table.keys, self.table.buckets, self.table.shift, typed).tolist()

    def add_near(self, typed: Packed, near: list[list[str] | None]) -> None:
        """To the list of each such word, those that it may be a typo of. It becomes None if some ad has the word."""
        keys, _, buckets, shift = self.table
        found = _look_up(keys, buckets, shift, self._entries, typed).tolist()
        words = unpack_texts(typed)[::2] if found else []
        for number, other in found:
            if other == _HELD:
                near[number] = None
            elif (own := near[number]) is not None:
                word = self._words[other : self._words.index(END, other)].decode()
                if word not in own and is_typo(words[number], word):
                    own.append(word)


def write_lexicon(folder: Path, words: AdWords) -> None:
    folder.mkdir()
    write_arrow(folder / _FEATURES, pa.table({"key": words.keys, "holders": _holders(words)}))
    write_arrow(folder / _WORDS, pa.table({"word": words.words}))


def _holders(words: AdWords) -> np.ndarray:
    return np.bincount(words.matrix.indices, minlength=len(words.keys)).astype(np.int32)


@jit()
def features_of(keys: np.ndarray, buckets: np.ndarray, shift: np.uint64, term: np.uint64) -> tuple[np.int64, np.int64]:
    """Where a term's levels start and end."""
    first, limit = np.int64(buckets[term >> shift]), buckets[(term >> shift) + np.uint64(1)]
    while first < limit and keys[first] < term:
        first += 1
    end = first
    while end < limit and keys[end] >> LEVEL_BITS == term >> LEVEL_BITS:
        end += 1
    return first, end


@jit()
def prefetch_terms(table: np.ndarray, buckets: np.ndarray, shift: np.uint64, terms: np.ndarray) -> None:
    """Where they lie in the keys or the holders. The loops have no branch, so that the cache misses overlap."""
    rows = table.reshape(-1, 1)
    for first in buckets[terms >> shift]:
        prefetch_row(rows, first)


@jit()
def holders_of(keys: np.ndarray, holders: np.ndarray, buckets: np.ndarray, shift: np.uint64, term: np.uint64) -> int:
    first, end = features_of(keys, buckets, shift, term)
    count = 0
    for feature in range(first, end):
        count += holders[feature]
    return count


@jit()
def _count_each(
    keys: np.ndarray, holders: np.ndarray, buckets: np.ndarray, shift: np.uint64, terms: np.ndarray
) -> np.ndarray:
    counts = np.empty(len(terms), np.int64)
    for at, term in enumerate(terms):
        counts[at] = holders_of(keys, holders, buckets, shift, term)
    return counts


@jit()
def _has_stem(keys: np.ndarray, buckets: np.ndarray, shift: np.uint64, hashed: np.uint64) -> bool:
    """An ad's keywords are terms of its title alone."""
    first, end = features_of(keys, buckets, shift, term_key(ANYWHERE, hashed, np.uint64(0)))
    if first == end:
        first, end = features_of(keys, buckets, shift, term_key(IN_TITLE, hashed, np.uint64(0)))
    return first < end


@jit()
def _lacking(keys: np.ndarray, buckets: np.ndarray, shift: np.uint64, typed: np.ndarray) -> np.ndarray:
    hashes, starts, ends = hash_packed(typed)
    prefetch_terms(keys, buckets, shift, stem_terms(hashes[1::2]))
    spans, count = np.empty((len(hashes) // 2, 2), np.int64), 0
    for word in range(0, len(hashes), 2):
        if not _has_stem(keys, buckets, shift, hashes[word + 1]):
            spans[count, 0], spans[count, 1] = starts[word], ends[word + 1] + 1
            count += 1
    return spans[:count]


@jit()
def _look_up(
    keys: np.ndarray, buckets: np.ndarray, shift: np.uint64, entries: np.ndarray, typed: np.ndarray
) -> np.ndarray:
    """Rows of a typed word's number, and `_HELD` or the first byte of a word that may be near it."""
    hashes, starts, ends = hash_packed(typed)
    near = filed_with(entries, typed, starts[::2], ends[::2])
    found, count = np.empty((len(near) + len(hashes) // 2, 2), np.int64), 0
    for number in range(len(hashes) // 2):
        found[count, 0], found[count, 1] = number, _HELD
        count += _has_stem(keys, buckets, shift, hashes[2 * number + 1])
    for at in range(len(near)):
        found[count + at, 0], found[count + at, 1] = near[at, 0], near[at, 1]
    return found[: count + len(near)]

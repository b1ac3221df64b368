"""The words that lie one slip from a typed one.

Two such words are equal once at most one letter is left out of each. So each word is filed under itself and under
every such shortening, and a typed word is looked up under its own.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernels.jit import jit
from towers.names import last_at_most
from towers.packed import END, pack_texts

_LEAST_LENGTH = 4  # at this length only a swap counts: most other slips would turn `beer` into `beef`
_HALF, _LOWER_HALF = np.uint64(32), np.uint64(0xFFFFFFFF)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def filed_words(words: pa.Array) -> tuple[bytes, np.ndarray]:
    """Those that are long enough, packed, and their entries in order."""
    packed = pack_texts(words.filter(pc.greater_equal(pc.utf8_length(words), _LEAST_LENGTH)).to_pylist())
    return packed.tobytes(), np.sort(entries_of(packed))


def is_typo(typed: str, word: str) -> bool:
    """Two neighbouring letters are swapped; or, past the first, one is wrong, missing or extra."""
    same = next((at for at, pair in enumerate(zip(typed, word, strict=False)) if pair[0] != pair[1]), None)
    same = min(len(typed), len(word)) if same is None else same
    rest, other = typed[same:], word[same:]
    if rest == other or not typed.isalpha():
        return False
    if rest[1::-1] + rest[2:] == other:
        return len(typed) >= _LEAST_LENGTH
    return len(typed) > _LEAST_LENGTH and same > 0 and (rest[1:] in (other, other[1:]) or rest == other[1:])


@jit(nogil=True)
def entries_of(packed: np.ndarray) -> np.ndarray:
    """For each word and each of its shortenings: a hash in the upper half, and the word's first byte in the lower."""
    entries, count, start = np.empty(len(packed), np.uint64), 0, 0
    for end in range(len(packed)):
        if packed[end] != END:
            continue
        gap = start
        while gap <= end:
            after = gap + 1
            while after < end and packed[after] & 0xC0 == 0x80:  # the rest of a letter of several bytes
                after += 1
            hashed = np.uint64(0)
            for at in range(start, end):
                if not gap <= at < after:
                    hashed = (hashed + np.uint64(packed[at])) * _MULTIPLIER
            entries[count] = hashed >> _HALF << _HALF | np.uint64(start)
            count += 1
            gap = after
        start = end + 1
    return entries[:count]


@jit()
def filed_with(entries: np.ndarray, typed: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Rows of the number of one of these typed words, and the first byte of a word that shares an entry with it."""
    wanted, numbers, count = np.empty(len(typed), np.uint64), np.empty(len(typed), np.int64), 0
    for number in range(len(starts)):
        for entry in entries_of(typed[starts[number] : ends[number] + 1]):
            wanted[count], numbers[count] = entry | _LOWER_HALF, number
            count += 1
    lasts, found = last_at_most(entries, wanted[:count]), [0 for _ in range(0)]
    for at in range(count if len(entries) else 0):
        for place in range(lasts[at], -1, -1):
            if entries[place] | _LOWER_HALF != wanted[at]:
                break
            other = int(np.int64(entries[place] & _LOWER_HALF))
            if not found or found[-2] != numbers[at] or found[-1] != other:  # a swap shares two entries with its word
                found.append(numbers[at])
                found.append(other)
    return np.array(found, np.int64).reshape(-1, 2)

"""Indexing the distinct leaves of many rules, so that a user's values lead straight to the ones that they meet."""

import json
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.rules.language import COMPARISONS, text_of
from index.rules.pieces import join_numbered, map_pieces, number_distinct
from index.rules.quantities import FEW, sort_keys
from index.rules.scanner import split_leaves
from kernels.masks.programs import ATOM_SHIFT, MAX_ATOMS
from towers.columns import text_column
from towers.errors import InputError
from towers.tables.arrays import matching

_KEYS = {key: number for number, key in enumerate((*COMPARISONS, "field", "in", "exists", "all"))}
_NOTHING = pa.scalar("", pa.string())
_HIGHEST_RANK = np.iinfo(np.int32).max


class FieldTests(NamedTuple):
    """How rules test one field."""

    name: str
    listed: bool  # with `in`
    required: bool  # with `exists`
    first_range: int  # the atoms that test it with a range
    end_range: int


class Lookup(NamedTuple):
    """What turns a user into jobs."""

    fields: list[FieldTests]
    terms: pa.Array  # `term_prefix` of a field, then a value; or no value, for the field's presence
    term_offsets: np.ndarray  # int64 [terms + 1], into the postings
    bounds: np.ndarray  # the distinct `sort_key`s in order. Bound i has rank 2i + 1, and the gaps have even ranks


class Atoms(NamedTuple):
    literals: np.ndarray  # uint32 for each leaf: the step that tests it
    postings: np.ndarray
    ranges: np.ndarray
    lookup: Lookup


class _Leaves(NamedTuple):
    """A piece of the leaves, read. Pairs are as `number_distinct` gives them."""

    fields: tuple[pa.Array, np.ndarray]  # an empty group has none, and so is never met
    negated: np.ndarray
    terms: tuple[pa.Array, np.ndarray]
    term_leaves: np.ndarray
    term_listed: np.ndarray
    bounds: np.ndarray
    bound_leaves: np.ndarray
    bound_keys: np.ndarray


def term_prefix(field: str) -> str:
    return f"{len(field)}:{field}"


def index_leaves(leaves: pa.Array) -> Atoms:
    """Atom 0 is never met. Ranges come next and then the rest, each by field, which keeps a term's atoms close."""
    if len(leaves) >= MAX_ATOMS:
        raise InputError(f"the ads' rules hold {len(leaves):,} different tests; one index takes {MAX_ATOMS - 1:,}")
    pieces = map_pieces(_read_leaves, leaves)
    starts = np.cumsum([0, *(len(piece.negated) for piece in pieces[:-1])], dtype=np.int32)
    names, field_of = join_numbered([piece.fields for piece in pieces])
    terms, term_of = join_numbered([piece.terms for piece in pieces])
    term_leaves = np.concatenate([piece.term_leaves + start for piece, start in zip(pieces, starts, strict=True)])
    bound_leaves = np.concatenate([piece.bound_leaves + start for piece, start in zip(pieces, starts, strict=True)])
    negated, term_listed, bounds, bound_keys = (
        np.concatenate([getattr(piece, part) for piece in pieces])
        for part in ("negated", "term_listed", "bounds", "bound_keys")
    )
    del pieces

    kinds = field_of + np.int32(len(names) + 1)
    kinds[bound_leaves] = field_of[bound_leaves]
    atom_of = np.empty(len(leaves), np.uint32)
    atom_of[np.argsort(kinds, kind="stable")] = np.arange(1, len(leaves) + 1, dtype=np.uint32)
    edges = [1, *(1 + np.bincount(kinds, minlength=len(names))[: len(names)].cumsum()).tolist()]

    tested = np.zeros((len(names), 2), np.bool_)
    tested[field_of[term_leaves], term_listed.view(np.uint8)] = True
    fields = [
        FieldTests(name, listed, required, edges[number], edges[number + 1])
        for number, (name, (required, listed)) in enumerate(zip(names.to_pylist(), tested.tolist(), strict=True))
    ]
    bounds, ranges = _ranges(bounds, atom_of[bound_leaves], bound_keys, edges[-1])
    term_offsets, postings = _postings(term_of, atom_of[term_leaves], len(terms))
    return Atoms(atom_of << ATOM_SHIFT | negated, postings, ranges, Lookup(fields, terms, term_offsets, bounds))


def _read_leaves(leaves: pa.Array) -> _Leaves:
    tokens, owners, key_at = split_leaves(leaves)
    distinct, numbers = number_distinct(tokens)

    def read(positions: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        chosen, found = number_distinct(pa.array(numbers[positions]))
        return distinct.take(chosen), found

    key_tokens, key_of = read(key_at)
    keys = np.array([_KEYS.get(key, -1) for key in _decode(key_tokens)], np.int8)[key_of]
    negated = np.zeros(len(leaves), np.bool_)
    negated[owners[keys == _KEYS["all"]]] = True
    keys[key_at] = -1  # from here on, only the values under a key count
    named, listed, required = (np.flatnonzero(keys == _KEYS[key]) for key in ("field", "in", "exists"))
    compared = np.flatnonzero((keys >= 0) & (keys < len(COMPARISONS)))

    name_tokens, name_of = read(named)
    names, field_of = _decode(name_tokens), np.full(len(leaves), -1, np.int32)
    field_of[owners[named]] = name_of
    truth_tokens, truth_of = read(required)
    negated[owners[required]] = ~np.array(_decode(truth_tokens), np.bool_)[truth_of]

    value_tokens, value_of = read(listed)
    prefixes = pa.array([term_prefix(name) for name in names], pa.string())
    texts = pa.concat_arrays([_texts(value_tokens), pa.array([""], pa.string())])
    term_leaves = owners[np.concatenate([listed, required])]
    text_of_term = np.concatenate([value_of, np.full(len(required), len(value_tokens))])
    pairs, term_of = number_distinct(pa.array(field_of[term_leaves].astype(np.int64) * len(texts) + text_of_term))
    term_fields, term_texts = np.divmod(pairs.to_numpy(), len(texts))
    terms = pc.binary_join_element_wise(prefixes.take(term_fields), texts.take(term_texts), _NOTHING)

    bound_tokens, bound_of = read(compared)
    return _Leaves(
        fields=(pa.array(names, pa.large_string()), field_of),
        negated=negated,
        terms=(terms, term_of),
        term_leaves=term_leaves,
        term_listed=np.arange(len(term_leaves)) < len(listed),
        bounds=sort_keys(_texts(bound_tokens))[bound_of],
        bound_leaves=owners[compared],
        bound_keys=keys[compared],
    )


def _decode(tokens: pa.Array) -> list[Any]:
    return json.loads(f"[{','.join(tokens.to_pylist())}]")


def _texts(tokens: pa.Array) -> pa.Array:
    """`as_text` of each token's value. Whole numbers and text without escapes need no Python, which threads share."""
    if len(tokens) <= FEW:
        return pa.array([text_of(value) for value in _decode(tokens)], pa.string())
    others = pc.invert(matching(tokens, r'"[^\\]*"|0|-?[1-9][0-9]*'))
    decoded = pa.array([text_of(value) for value in _decode(tokens.filter(others))], pa.string())
    return pc.replace_with_mask(text_column(pc.ascii_trim(tokens, '"')), others, decoded)


def _ranges(bounds: np.ndarray, atoms: np.ndarray, keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct bounds, and each atom's range of ranks among them. Ranks compare exactly, in 32 bits."""
    distinct, positions = np.unique(bounds if bounds.imag.any() else bounds.real, return_inverse=True)
    ranks = (2 * positions + 1).astype(np.int32)
    ranges = np.tile(np.array([0, _HIGHEST_RANK], np.int32), (count, 1))
    for key, side, shift in (("gt", 0, 1), ("gte", 0, 0), ("lt", 1, -1), ("lte", 1, 0)):
        chosen = keys == _KEYS[key]
        tighter = np.minimum if side else np.maximum
        ranges[atoms[chosen], side] = tighter(ranges[atoms[chosen], side], ranks[chosen] + shift)
    return distinct.astype(np.complex128), ranges


@numba.njit(cache=True, nogil=True)
def _postings(terms: np.ndarray, atoms: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each term's atoms as words of 32, so that a term in most of a field's atoms costs 2 bits for each.

    A term's atoms arrive in order, so counting its words and then filling them needs no sort.
    """
    offsets, last_words = np.zeros(count + 1, np.int64), np.full(count, -1, np.int32)
    for at, term in enumerate(terms):
        offsets[term + 1] += last_words[term] != atoms[at] >> 5
        last_words[term] = atoms[at] >> 5
    for term in range(count):
        offsets[term + 1] += offsets[term]
        last_words[term] = -1
    postings, ends = np.zeros((offsets[-1], 2), np.uint32), offsets.copy()
    for at, term in enumerate(terms):
        ends[term] += last_words[term] != atoms[at] >> 5
        last_words[term] = postings[ends[term] - 1, 0] = atoms[at] >> 5
        postings[ends[term] - 1, 1] |= 1 << (atoms[at] & 31)
    return offsets, postings

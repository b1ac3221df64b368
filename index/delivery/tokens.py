"""The token of a recommended ad: all that its events need to know, so that serving writes nothing.

A token is a serial number and its content under AES-GCM-SIV, in URL-safe base 64. The serial is the nonce. It starts
with the second at which the ad was served, so the ledger's receipts are written, and later removed, in order.
"""

import binascii
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

from index.delivery.money import MAX_AMOUNT, MILLION
from towers.errors import InputError

MAX_FIELD_BYTES = 1024  # of a request's fields, as JSON
_TIME_BYTES, _SERIAL_BYTES = 4, 12
_PADDED_TO = 16  # bytes, so that a token's length does not spell out the length of the user's values
_OTHER_BYTES = 96  # of a token, beside its user and fields
_TO_URL, _FROM_URL = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")


class BadTokenError(InputError):
    code = "bad_token"


class Served(msgspec.Struct, array_like=True, gc=False):
    """A token's content. Tokens outlast upgrades, so a new key goes last and has a default."""

    ad: str
    advertiser: str  # empty for none, like `campaign` and `user`
    campaign: str
    rank: int  # in its answer, from 1
    ctr: float
    price: int  # millionths
    generation: str
    ranker: str
    user: str
    fields: bytes  # JSON, padded with spaces
    cell: tuple[int, int] | None = None  # a trial's id, and where it counted the request
    bid: float = 0.0  # only with a cell


class Occasion(NamedTuple):
    """What the ads of one answer have in common."""

    time: float
    generation: str
    ranker: str
    user: str | None
    fields: Mapping[str, Any]
    cell: tuple[int, int] | None = None
    bids: Sequence[float] = ()  # of its ads, if it has a cell


class Tokens:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCMSIV(key)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Served).decode

    def issue(self, occasion: Occasion, ads: Iterable[tuple[str, str, str, float, float]]) -> list[str]:
        """For each id, advertiser, campaign, ctr and price, best first."""
        generation, ranker, user = occasion.generation, occasion.ranker, occasion.user or ""
        fields = _as_json(occasion.fields)
        fields += b" " * (-(len(user.encode()) + len(fields)) % _PADDED_TO)
        # Each ad adds its rank to 63 random bits.
        first = int(occasion.time) << 64 | int.from_bytes(os.urandom(8)) >> 1
        encrypt, encode, tokens = self._cipher.encrypt, self._encode, []
        for rank, (ad, advertiser, campaign, ctr, price) in enumerate(ads, 1):
            if not (ctr >= 0 and 0 <= price <= MAX_AMOUNT):  # nothing that is not a number may reach the sums
                ctr = ctr if ctr >= 0 else 0.0
                price = MAX_AMOUNT if price > MAX_AMOUNT else 0.0
            charge = round(price * MILLION)
            trial = (occasion.cell, min(occasion.bids[rank - 1], MAX_AMOUNT)) if occasion.cell else ()
            content = encode((ad, advertiser, campaign, rank, ctr, charge, generation, ranker, user, fields, *trial))
            serial = (first + rank).to_bytes(_SERIAL_BYTES)
            tokens.append(_as_text(serial + encrypt(serial, content, None)))
        return tokens

    def open(self, token: str) -> tuple[str, int, Served]:
        """Its serial in hex, the second at which it was issued, and its content."""
        try:
            raw = binascii.a2b_base64(token.encode().translate(_FROM_URL) + b"==")
            serial = raw[:_SERIAL_BYTES]
            if _as_text(raw) == token:  # base 64 would overlook a stray character, and a change to the last bits
                served = self._decode(self._cipher.decrypt(serial, raw[_SERIAL_BYTES:], None))
                return serial.hex(), int.from_bytes(serial[:_TIME_BYTES]), served
        except (ValueError, InvalidTag):
            pass
        raise BadTokenError("the token was changed or cut short, or is another workspace's")


def token_length(user: str | None, fields: Mapping[str, Any]) -> int:
    """About, in characters, for an ad with short ids."""
    return (_OTHER_BYTES + len((user or "").encode()) + len(_as_json(fields))) * 4 // 3


def first_serial(second: int) -> str:
    """Serials of earlier tokens sort before this text, and the others after it."""
    return second.to_bytes(_TIME_BYTES).hex()


def _as_text(raw: bytes) -> str:
    return binascii.b2a_base64(raw).translate(_TO_URL, b"=\n").decode()


def _as_json(fields: Mapping[str, Any]) -> bytes:
    """Without the largest, if they do not all fit."""
    text = msgspec.json.encode(fields)
    if len(text) <= MAX_FIELD_BYTES:
        return text
    sizes = {name: len(msgspec.json.encode({name: value})) - 1 for name, value in fields.items()}
    kept, room = {}, MAX_FIELD_BYTES - 1
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room >= 0:
            kept[name] = fields[name]
    return msgspec.json.encode(kept)

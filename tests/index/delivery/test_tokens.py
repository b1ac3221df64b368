import base64
import json

import pytest

from index.delivery.tokens import MAX_FIELD_BYTES, BadTokenError, Occasion, Tokens

TOKENS = Tokens(bytes(32))


def issue(user="someone@example.com", price=0.8, **fields):
    return TOKENS.issue(Occasion(1.8e9, "g1", "default", user, fields), [("ad", "acme", "winter", 0.1, price)])[0]


def test_no_change_to_a_token_passes_nor_another_key():
    token = issue()
    changed = [token[:place] + new + token[place + 1 :] for place in range(len(token)) for new in ("A", "B", "", "é")]
    for text in {*changed, "", token + "=", token + "A", f" {token}", token[:16], token[:8] + "\n" + token[8:]} - {
        token
    }:
        with pytest.raises(BadTokenError):
            TOKENS.open(text)
    with pytest.raises(BadTokenError):
        Tokens(b"k" * 32).open(token)
    assert TOKENS.open(token)[1] == 1.8e9


def test_a_token_shows_nothing_of_its_content_and_is_never_repeated():
    raw = base64.urlsafe_b64decode(issue(city="Berlin") + "==")
    assert not any(word in raw for word in (b"someone", b"Berlin", b"winter"))
    assert len({TOKENS.open(issue())[0] for _ in range(1000)}) == 1000
    assert len(issue("u1")) == len(issue("u1234567")) == len(issue(None))


def test_the_largest_fields_are_left_out_and_a_price_has_a_limit():
    served = TOKENS.open(issue(price=1e21, long="x" * MAX_FIELD_BYTES, large=2**70, tags=["a"]))[2]
    assert (json.loads(served.fields), served.price) == ({"large": 2**70, "tags": ["a"]}, 10**15)
    assert TOKENS.open(issue(price=float("nan")))[2].price == 0

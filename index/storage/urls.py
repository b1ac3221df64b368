"""Keeping a URL's password and signature out of whatever is shown, stored or logged."""

import re
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer

# The first form is for a password with a slash that was not escaped. A port is no password.
_USER = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+(?:[/?#\s:,'\"]|$))[^\s]{0,512}@|[^/\s]{0,512}@)")
# Outside the web, a question mark with no `=` after it belongs to a glob. The sentence's own punctuation stays.
_QUERY = re.compile(r"(https?://[^\s?]{0,2048}|://[^\s?]{0,2048}(?=\?[^\s=]{0,256}=))\?\S*[^\s:;,.)'\"]", re.I)


def redact(text: str) -> str:
    """`text`, with the user, the password and the query taken out of each URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text


Redacted = Annotated[str, AfterValidator(redact), PlainSerializer(redact, return_type=str)]
"""A message in a stored record. It is redacted when read too, since an earlier release may have written it."""

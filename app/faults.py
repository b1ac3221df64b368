"""pydantic's findings as one sentence that names each place, and never echoes a whole input."""

from pydantic import ValidationError

_SHOWN = 3


def describe_faults(error: ValidationError) -> str:
    sentences = []
    for fault in error.errors(include_url=False, include_input=False)[:_SHOWN]:
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in fault["loc"]).lstrip(".")
        unknown = fault["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "unknown key" if unknown else fault["msg"].removeprefix("Value error, ")
        sentences.append(cause if cause.startswith(place) else f"{place}: {cause}")
    more = error.error_count() - _SHOWN
    return "; ".join(sentences) + (f"; and {more:,} more" if more > 0 else "")

"""The default ranker: retrieval's score, corrected by what a search cannot compute."""

from towers.stack.model import DOCUMENT, AnyRanker, Stack, load_any

__all__ = ["DOCUMENT", "AnyRanker", "Stack", "load_any"]

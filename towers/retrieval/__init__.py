"""score(user, ad) = two towers + IPNN + HitMatch, trained together."""

from towers.retrieval.model import RetrievalModel

__all__ = ["RetrievalModel"]

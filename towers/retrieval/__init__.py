"""score(user, ad) = two towers + IPNN + HitMatch, trained together."""

from towers.retrieval.model import RetrievalModel, UserQueries

__all__ = ["RetrievalModel", "UserQueries"]

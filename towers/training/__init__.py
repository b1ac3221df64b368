"""From a log to a retrieval model and a ranker, and how good the two are together."""

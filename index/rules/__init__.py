"""Rules in both directions: ads' targeting tested against users, and a request's filter tested against ads."""

from index.rules.ad_values import AdValues
from index.rules.language import MAX_DEPTH, check_rule, empty_range, failing_clause, passes, tested_fields, texts_of
from index.rules.targeting import Targeting

__all__ = [
    "MAX_DEPTH",
    "AdValues",
    "Targeting",
    "check_rule",
    "empty_range",
    "failing_clause",
    "passes",
    "tested_fields",
    "texts_of",
]

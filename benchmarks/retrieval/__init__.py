"""Retrieval beside its peers, on the `ads-N` workload."""

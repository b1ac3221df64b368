"""Generations on disk: what one holds, how it is built and gated, and where it is kept."""

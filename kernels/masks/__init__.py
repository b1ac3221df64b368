"""Masks of rows: int32 words in which bit `i % 32` of word `i // 32` says that row `i` passes. Spare bits are 0."""

"""Masks of rows: int32 words in which bit `i % 32` of word `i // 32` says that row `i` passes. Spare bits are 0."""

from kernels.masks.codes import CodeColumn, full_mask, pack_mask
from kernels.masks.programs import Programs
from kernels.masks.rules import rule_masker

__all__ = ["CodeColumn", "Programs", "full_mask", "pack_mask", "rule_masker"]

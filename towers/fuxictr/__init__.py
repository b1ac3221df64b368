"""Rankers from FuxiCTR checkpoints, which give FuxiCTR's own predictions from raw cells or are refused."""

from towers.fuxictr.importing import import_checkpoint

__all__ = ["import_checkpoint"]

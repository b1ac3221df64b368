"""Raw values to a model's inputs. Training and serving use the same encoder, so that they cannot disagree."""

from towers.encoder.coders import PADDING, UNKNOWN, Coder
from towers.encoder.encoder import Encoded, Encoder, FieldLayout

__all__ = ["PADDING", "UNKNOWN", "Coder", "Encoded", "Encoder", "FieldLayout"]

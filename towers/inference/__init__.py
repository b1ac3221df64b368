"""What the columns of sample tables mean, with a note of each choice that a user may want to change."""

from towers.inference.roles import Inference, infer_flat, infer_schema

__all__ = ["Inference", "infer_flat", "infer_schema"]

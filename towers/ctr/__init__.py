"""The four click models, in ordinary PyTorch. Speed is a separate step that is applied to them."""

from towers.ctr.embeddings import FieldEmbeddings, Slot, count_columns, example_inputs
from towers.ctr.models import DCN, MODELS, ClickModel, DCNv2, DeepFM, WideDeep

__all__ = [
    "DCN",
    "MODELS",
    "ClickModel",
    "DCNv2",
    "DeepFM",
    "FieldEmbeddings",
    "Slot",
    "WideDeep",
    "count_columns",
    "example_inputs",
]

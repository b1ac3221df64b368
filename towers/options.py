"""The settings of training."""

from dataclasses import dataclass

from towers.errors import InputError

CLICK_MODELS = ("dcn", "dcnv2", "widedeep", "deepfm")  # those of `towers.ctr`, which settings are read without


@dataclass(frozen=True)
class TrainingOptions:
    dim: int = 128  # of an ad's vector: half for the towers, and half for IPNN
    epochs: int = 40  # at most; training stops when validation stops improving
    seed: int = 0
    history_length: int = 1000  # the latest clicks of a user that count
    window_days: float | None = None  # the latest days of the log that count; all of it by default
    ranker: str = "deepfm"
    ipnn: bool = True
    hitmatch: bool = True

    def __post_init__(self) -> None:
        for name, least in (("dim", 8), ("epochs", 1), ("seed", 0), ("history_length", 1)):
            if getattr(self, name) < least:
                raise InputError(f"the training setting {name} is {getattr(self, name)}, and must be at least {least}")
        if self.window_days is not None and not self.window_days > 0:
            raise InputError(f"the training setting window_days is {self.window_days:g}, and must be more than 0")
        if self.ranker not in CLICK_MODELS:
            raise InputError(f"the training setting ranker is {self.ranker!r}: use one of {', '.join(CLICK_MODELS)}")


DEFAULT_TRAINING = TrainingOptions()

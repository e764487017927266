"""The calibration parameters that are stored with a classifier."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The defaults describe an uncalibrated classifier.

    Attributes:
        temperature: The divisor of the logits before the softmax.
        acceptance_thresholds: The minimum probability of an accepted prediction, by class name.
    """

    temperature: float = 1.0
    acceptance_thresholds: dict[str, float] | None = None

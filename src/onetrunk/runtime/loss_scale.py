"""The factor on an fp16 loss that keeps small gradients from rounding to zero."""

from dataclasses import dataclass

_STEPS_TO_GROW = 200


@dataclass
class LossScale:
    """Unlike torch's scaler, this one lets a batch that overflowed be done again.

    An RL run has few optimizer steps, and each batch is used only a few times.
    """

    value: float = 2.0**14
    good_steps: int = 0

    def back_off(self) -> bool:
        """False once the scale cannot be the cause."""
        if self.value <= 1:
            return False
        self.value, self.good_steps = max(self.value / 4, 1.0), 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps % _STEPS_TO_GROW == 0:
            self.value *= 2

"""Training progress: current step, total steps and first adaptation step."""

from dataclasses import dataclass


def convert_fraction_to_steps(fraction: float, steps: int) -> int:
    """Returns ``fraction * steps`` rounded down, tolerating float error: 3 / 7 of 700 is 300."""
    return min(int(fraction * steps + 1e-6), steps - 1)


@dataclass(frozen=True)
class TrainingProgress:
    """Training progress in optimiser steps. The loop holds it, and checkpoints store it.

    Attributes:
        step, total: The number of completed steps, and of all steps of the run.
        adapting_from: The first step after the burn-in, which trains on the source only.
        teacher_loaded: Whether ``load_from`` supplied a trained teacher, which needs no warm-up.
    """

    step: int = 0
    total: int = 1
    adapting_from: int = 0
    teacher_loaded: bool = False

    @property
    def adapting(self) -> bool:
        return self.step >= self.adapting_from

    @property
    def adapted(self) -> int:
        """The number of steps since the end of the burn-in."""
        return self.step - self.adapting_from

    @property
    def progress(self) -> float:
        """The fraction of the adaptation steps that are complete."""
        return self.adapted / (self.total - self.adapting_from)

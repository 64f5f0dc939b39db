"""Learning rate schedules as functions of the step, whose lengths follow the run's."""

from collections.abc import Sequence
from typing import Any

from mmengine.optim import _ParamScheduler

from mmplda.openmmlab.registries import PARAM_SCHEDULERS
from mmplda.ranges import Fraction, FractionBelowOne, NonNegativeFloat
from mmplda.runs.training_progress import convert_fraction_to_steps


class _WarmupSchedule(_ParamScheduler):
    """A decay, times a linear warm-up.

    Args:
        warmup_share: The warm-up's length as a fraction of the run.
        start_factor: The warm-up's first factor.
        end: The runner passes ``train_cfg.max_iters``, if ``by_epoch=False``.
    """

    def __init__(
        self,
        optimizer: Any,
        end: int,
        warmup_share: Fraction,
        start_factor: Fraction = 1e-6,
        by_epoch: bool = False,
    ) -> None:
        self.warmup_steps = round(warmup_share * end)
        self.start_factor = start_factor
        super().__init__(optimizer, "lr", end=end, by_epoch=by_epoch)

    def decay(self, step: int) -> float:
        raise NotImplementedError

    def _get_value(self) -> list[float]:
        step = self._global_step
        factor = self.decay(step)
        if step < self.warmup_steps:
            factor *= self.start_factor + (1 - self.start_factor) * step / self.warmup_steps
        return [base * factor for base in self.base_values]

    def state_dict(self) -> dict:
        return {"step": self._global_step}

    def load_state_dict(self, state_dict: dict) -> None:
        """Loads only the step, so that a run resumed with more steps follows the new length."""
        self._global_step = state_dict["step"]
        for group, value in zip(self.optimizer.param_groups, self._get_value(), strict=True):
            group["lr"] = value


@PARAM_SCHEDULERS.register_module()
class WarmupLinearDecay(_WarmupSchedule):
    """Decays linearly to 0 at the run's end."""

    def decay(self, step: int) -> float:
        return 1 - step / self.end


@PARAM_SCHEDULERS.register_module()
class WarmupStepDecay(_WarmupSchedule):
    """Multiplies the rate by 0.1 at each of ``drop_shares``, which are fractions of the run."""

    def __init__(self, optimizer: Any, drop_shares: Sequence[Fraction], **kwargs: Any) -> None:
        self.drop_shares = drop_shares
        super().__init__(optimizer, **kwargs)

    def decay(self, step: int) -> float:
        return 0.1 ** sum(step >= max(round(drop * self.end), 1) for drop in self.drop_shares)


@PARAM_SCHEDULERS.register_module()
class InverseDecay(_WarmupSchedule):
    """``(1 + growth × p) ^ -power``, where p runs from 0 to 1 over the run."""

    def __init__(
        self,
        optimizer: Any,
        growth: NonNegativeFloat,
        power: NonNegativeFloat,
        warmup_share: Fraction = 0.0,
        **kwargs: Any,
    ) -> None:
        self.growth, self.power = growth, power
        super().__init__(optimizer, warmup_share=warmup_share, **kwargs)

    def decay(self, step: int) -> float:
        return (1 + self.growth * step / self.end) ** -self.power


@PARAM_SCHEDULERS.register_module()
class TwoStageDecay(_WarmupSchedule):
    """Decays polynomially to 0 in the source stage, then starts the rounds at the base rate.

    Args:
        source_share: The source stage's fraction of the run. ``RoundLoop`` fills in a None.
        source_factor: Its first rate, as a multiple of the rounds'.
        rounds_power: The exponent of the decay during the rounds. At 0 their rate is constant.
    """

    def __init__(
        self,
        optimizer: Any,
        end: int,
        source_share: FractionBelowOne | None,
        source_factor: NonNegativeFloat,
        power: NonNegativeFloat,
        rounds_power: NonNegativeFloat = 0.0,
        warmup_share: Fraction = 0.0,
        **kwargs: Any,
    ) -> None:
        self.source_steps = convert_fraction_to_steps(source_share or 0.0, end)
        self.source_factor, self.power, self.rounds_power = source_factor, power, rounds_power
        super().__init__(optimizer, end, warmup_share, **kwargs)

    def decay(self, step: int) -> float:
        if step >= self.source_steps:
            return ((self.end - step) / (self.end - self.source_steps)) ** self.rounds_power
        return self.source_factor * (1 - step / self.source_steps) ** self.power

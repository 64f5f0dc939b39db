"""Sharpness-aware minimisation (Foret, Kleiner, Mobahi, Neyshabur, ICLR 2021)."""

from typing import Any

import torch
from torch import Tensor

from mmplda.engine.optim.wrapper import StepOptimWrapper
from mmplda.openmmlab.registries import OPTIM_WRAPPERS
from mmplda.ranges import NonNegativeFloat


@OPTIM_WRAPPERS.register_module()
class SAMOptimWrapper(StepOptimWrapper):
    """Steps with the gradient at the student's weights perturbed by ``rho`` along the gradient.

    ``SelfTraining`` runs all of a step's batches, calls ``perturb``, and replays them. Only the
    student is perturbed, by each process's local gradient. ``rho=0`` disables the perturbation.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, rho: NonNegativeFloat, **kwargs: Any
    ) -> None:
        super().__init__(optimizer, **kwargs)
        self.rho = rho
        self._perturbed: list[Tensor] = []
        self._originals: list[Tensor] = []

    @torch.no_grad()
    def perturb(self) -> None:
        parameters = self.select_parameters(lambda part: part == "student")
        self._perturbed = [parameter for parameter in parameters if parameter.grad is not None]
        gradients = [parameter.grad for parameter in self._perturbed if parameter.grad is not None]
        self._originals = [torch.empty_like(parameter) for parameter in self._perturbed]
        torch._foreach_copy_(self._originals, self._perturbed)
        # A loss scale cancels out here. After an overflow, the perturbation is 0.
        factor = self.rho / torch.nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, factor.nan_to_num(0, 0, 0))
        if self.scaler.is_enabled():
            gradients = [gradient.nan_to_num_(0, 0, 0) for gradient in gradients]
        torch._foreach_add_(self._perturbed, gradients)
        self.zero_grad()

    def step(self, **kwargs: Any) -> None:
        if self._perturbed:
            with torch.no_grad():
                torch._foreach_copy_(self._perturbed, self._originals)
        self._perturbed, self._originals = [], []
        super().step(**kwargs)

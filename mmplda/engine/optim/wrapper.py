"""The optimiser wrapper for steps with several backward passes, and its parameter groups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce, all_reduce_params, get_world_size
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import Tensor, nn

from mmplda.errors import UserError
from mmplda.models.hardware import has_bfloat16
from mmplda.openmmlab.registries import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from mmplda.ranges import PositiveInt


@OPTIM_WRAPPERS.register_module()
class StepOptimWrapper(OptimWrapper):
    """Counts optimiser steps where mmengine's wrapper counts backward calls.

    It also exchanges the gradients between processes once a step, which stock DDP cannot do over
    several backward passes.

    Args:
        accumulative_counts: The number of batches in one optimiser step.
        clip_grad: As in mmengine. PLDA's modellers are not clipped.
        amp: Run passes in bfloat16; on a GPU without it, in float16 with loss scaling. None
            does so only on a GPU with bfloat16.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        accumulative_counts: PositiveInt = 1,
        clip_grad: dict | None = None,
        amp: bool | None = None,
    ) -> None:
        super().__init__(optimizer, clip_grad=clip_grad)
        self.batches_per_step = accumulative_counts
        self.device_type = optimizer.param_groups[0]["params"][0].device.type
        self.amp = has_bfloat16(self.device_type) if amp is None else bool(amp)
        float16_only = self.device_type == "cuda" and not has_bfloat16(self.device_type)
        self.dtype = torch.float16 if float16_only else torch.bfloat16
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.amp and float16_only)

    @property
    def precision(self) -> str:
        return str(self.dtype if self.amp else torch.float32).removeprefix("torch.")

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with torch.autocast(self.device_type, self.dtype, enabled=self.amp):
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.scaler.scale(loss).backward(**kwargs)

    def select_parameters(self, predicate: Callable[[str], bool]) -> list[Tensor]:
        """Returns the parameters of the parts (``student``, ``terms``, ``plda``) that match."""
        groups = (group for group in self.optimizer.param_groups if predicate(group["part"]))
        return [parameter for group in groups for parameter in group["params"]]

    def _exchange_gradients(self) -> None:
        """Averages gradients. A parameter with none in any process keeps None: no weight decay."""
        parameters = [p for p in self.select_parameters(lambda part: True) if p.requires_grad]
        has_grad = [parameter.grad is not None for parameter in parameters]
        counts = torch.tensor(has_grad).int().to(parameters[0].device, non_blocking=True)
        all_reduce(counts)
        if not all(has_grad):  # reading the counts synchronises with the device
            for parameter, count in zip(parameters, counts.tolist(), strict=True):
                if count and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        all_reduce_params([p.grad for p in parameters if p.grad is not None], op="mean")

    def step(self, **kwargs: Any) -> None:
        if get_world_size() > 1:
            self._exchange_gradients()
        if self.clip_grad_kwargs:
            self.scaler.unscale_(self.optimizer)
            self.clip_func(
                self.select_parameters(lambda part: part != "plda"), **self.clip_grad_kwargs
            )
        self.scaler.step(self.optimizer, **kwargs)
        self.scaler.update()

    def state_dict(self) -> dict:
        return {**super().state_dict(), "loss_scaler": self.scaler.state_dict()}

    def load_state_dict(self, state_dict: dict) -> None:
        if scaler := state_dict.pop("loss_scaler"):
            self.scaler.load_state_dict(scaler)
        super().load_state_dict(state_dict)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class StepOptimConstructor(DefaultOptimWrapperConstructor):
    """Reads ``paramwise_cfg`` as mmengine does, but makes one group for each set of settings.

    mmengine makes a group for each tensor, which defeats the optimisers' batched kernels.
    """

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        # With no paramwise_cfg at all, mmengine would pass the teacher to the optimiser too.
        super().__init__(optim_wrapper_cfg, {"custom_keys": {}, **(paramwise_cfg or {})})
        optimizer_cfg = optim_wrapper_cfg["optimizer"]
        if optimizer_cfg["type"] in ("Adam", "AdamW") and "foreach" not in optimizer_cfg:
            self.optimizer_cfg = {"fused": True, **optimizer_cfg}

    def add_params(self, params: list, module: nn.Module, prefix: str = "", **kw: Any) -> None:
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return
        if prefix:
            super().add_params(params, module, prefix, **kw)
            return
        tensor_groups: list[dict] = []
        super().add_params(tensor_groups, module, prefix, **kw)
        parts = {parameter: name.split(".")[0] for name, parameter in module.named_parameters()}
        factors = self.get_lr_factors(module)
        groups: dict[str, dict] = {}
        for settings in tensor_groups:
            (parameter,) = settings.pop("params")
            if factors.get(parameter, 1) != 1 and (rate := settings.get("lr", self.base_lr)):
                settings["lr"] = rate * factors[parameter]
            settings["part"] = parts[parameter]
            group = groups.setdefault(repr(sorted(settings.items())), {**settings, "params": []})
            group["params"].append(parameter)
        params.extend(groups.values())

    def get_lr_factors(self, model: Any) -> dict[Tensor, float]:
        """Returns learning rate multipliers by parameter, applied on top of ``paramwise_cfg``."""
        if (plda := getattr(model, "plda", None)) is None:
            return {}
        factor = plda.get_probe_lr_factor(uses_adam="Adam" in str(self.optimizer_cfg["type"]))
        return dict.fromkeys(plda.probe_parameters(), factor)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(StepOptimConstructor):
    """Each block of a ViT learns at ``paramwise_cfg.layer_decay`` times the next one's rate.

    The last block keeps the rate that the rest of ``paramwise_cfg`` gives it. The embeddings count
    as one more block before the first.
    """

    def get_lr_factors(self, model: Any) -> dict[Tensor, float]:
        factors, decay = super().get_lr_factors(model), self.paramwise_cfg.get("layer_decay")
        vits = [part for part in model.student.modules() if hasattr(part, "get_layer_depth")]
        if decay is None or not vits:
            raise UserError(
                "LayerDecayConstructor needs paramwise_cfg.layer_decay, and a backbone that "
                "numbers its layers, such as mmplda.DINOv2."
            )
        for name, parameter in vits[0].named_parameters():
            depth, count = vits[0].get_layer_depth(name)
            last_block = count - 2  # mmpretrain also counts the embeddings and the final norm
            factors[parameter] = decay ** max(last_block - depth, 0)
        return factors

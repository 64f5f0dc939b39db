"""timm's models as networks of ``Encoder``."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import timm
from timm.models import VisionTransformer
from torch import Tensor, nn

from mmplda.errors import UserError
from mmplda.models.networks import Features, Network, TokenNetwork

_VARIABLE_SIZE_OPTIONS: tuple[dict, ...] = ({"dynamic_img_size": True}, {"strict_img_size": False})
_SEQUENTIAL_MODULES = ("timm.models.convnext", "timm.models.resnet")


def get_pretrained_config(name: str) -> Any:
    """Returns timm's record of a model's weights: their Hub id, normalisation and input size."""
    if ":" in name or not timm.is_model(name):
        similar = timm.list_models(f"{name[:6]}*", pretrained=True)[:5]
        raise UserError(f"timm has no model {name!r}. Similar names: {similar}")
    try:
        return timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise UserError(f"timm has no weights for {name!r}: {error}") from error


class TimmNetwork(Network):
    """Any timm model, built with ``settings``, and for any input size if it has such an option."""

    def __init__(self, name: str, settings: dict, is_pooled: bool) -> None:
        self.name, self.settings, self.is_pooled = name, settings, is_pooled
        pretrained = get_pretrained_config(name)
        self.fixed_size = pretrained.input_size[1:] if pretrained.fixed_input_size else None
        for option in _VARIABLE_SIZE_OPTIONS if self.fixed_size else ():
            with suppress(TypeError):
                self.model = timm.create_model(name, **settings, **option)
                self.settings, self.fixed_size = settings | option, None
                break
        else:
            self.model = timm.create_model(name, **settings)
        sizes = (getattr(module, "patch_size", None) for module in self.model.modules())
        self.patch_size = next((size[0] for size in sizes if isinstance(size, tuple)), 1)
        if settings.get("features_only"):
            self.channels = self.model.feature_info.channels()
        else:
            self.channels = [self.model.head_hidden_size]

    def run(self, inputs: Features, start: int, stop: int) -> Features:
        output = self.model(inputs[0])
        if self.is_pooled:
            return (output[..., None, None],)
        if [level.shape[1] for level in output] == self.channels:
            return tuple(output)
        return tuple(level.permute(0, 3, 1, 2) for level in output)

    def convert_weights(self, state: Mapping[str, Tensor], origin: str) -> Mapping[str, Tensor]:
        loading: dict = {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": dict(state)}}
        try:
            loaded = timm.create_model(self.name, **self.settings, **loading).state_dict()
        except (RuntimeError, LookupError, ValueError) as error:
            raise UserError(f"{origin} does not fit {self.name}: {str(error)[:500]}") from error
        stored_ids, loaded_ids = (
            [(tensor.shape, tensor.flatten()[0].item()) for tensor in tensors if tensor.numel()]
            for tensors in (state.values(), loaded.values())
        )
        # timm keeps the random values of the layers that a file lacks.
        if sum(map(set(stored_ids).__contains__, loaded_ids)) < 0.9 * len(loaded):
            raise UserError(f"{origin} does not fit {self.name}: too many layers are missing.")
        return loaded


class _SequentialNetwork(TimmNetwork):
    """A ConvNeXt or a ResNet, whose child modules run one after another."""

    def get_stages(self) -> list[nn.Module]:
        children = self.model.named_children()
        stages = takewhile(lambda child: child[0] not in ("head", "global_pool"), children)
        return [s for name, child in stages for s in (child if name == "stages" else [child])]

    def run(self, inputs: Features, start: int, stop: int) -> Features:
        *levels, maps = inputs
        stages = self.get_stages()
        outputs = [] if self.is_pooled else [self.model[name] for name in self.model.return_layers]
        for stage in stages[start:stop]:
            maps = stage(maps)
            levels += [maps] if stage in outputs else []
        if stop < len(stages):
            return (*levels, maps)
        if self.is_pooled:
            return (self.model.forward_head(maps)[..., None, None],)
        return tuple(levels)


class _ViTNetwork(TokenNetwork, TimmNetwork):
    def get_stages(self) -> Sequence[nn.Module]:
        return self.model.blocks

    def embed(self, images: Tensor) -> Tensor:
        return self.model.norm_pre(self.model._pos_embed(self.model.patch_embed(images)))

    def normalise(self, tokens: Tensor) -> Tensor:
        return self.model.norm(tokens)

    def pool(self, levels: Sequence[Tensor]) -> Tensor:
        return self.model.forward_head(levels[-1])[..., None, None]


def create_timm_network(name: str, settings: dict, output: str, level_count: int) -> Network:
    """Returns the network for an ``Encoder`` whose ``output`` is pooled, pyramid or grid."""
    get_pretrained_config(name)
    module = timm.models.model_entrypoint(name).__module__
    if module == VisionTransformer.__module__ and output != "pyramid":
        vit = _ViTNetwork(name, {"num_classes": 0, **settings}, output == "pooled")
        vit.level_count = 1 if vit.is_pooled else level_count
        vit.channels = vit.channels if vit.is_pooled else [vit.model.embed_dim] * level_count
        return vit
    mode: dict = {"num_classes": 0} if output == "pooled" else {"features_only": True}
    network_type = _SequentialNetwork if module in _SEQUENTIAL_MODULES else TimmNetwork
    return network_type(name, mode | settings, output == "pooled")

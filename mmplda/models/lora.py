"""Low-rank adapters (Hu et al., 2022), from peft."""

from collections.abc import Sequence

from torch import nn

from mmplda.errors import require_extra


def add_adapters(model: nn.Module, blocks: Sequence[nn.Module], rank: int) -> None:
    """Wraps the linear and dense convolution layers of ``blocks``. Only the adapters then train."""
    require_extra("peft", "transformers", "--tune lora")
    from peft import LoraConfig, inject_adapter_in_model

    layers = {
        layer
        for block in blocks
        for layer in block.modules()
        # A subclass of Conv2d may pad or standardise, which a merged weight would not reproduce.
        if isinstance(layer, nn.Linear) or (type(layer) is nn.Conv2d and layer.groups == 1)
    }
    names = [name for name, module in model.named_modules() if module in layers]
    # A list would also match any other module whose name ends in one of these.
    pattern = "|".join(name.replace(".", r"\.") for name in names)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), model)


def merge_adapters(model: nn.Module) -> None:
    """Adds each adapter's product to its layer's weight, and unwraps the layer, in place."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())

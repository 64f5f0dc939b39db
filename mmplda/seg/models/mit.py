"""A faster forward pass for mmseg's Mix Transformer (Xie et al., NeurIPS 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import MixVisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmplda.openmmlab.registries import MODELS
from mmplda.seg.models.convolutions import PointwiseConv, project


def _normalise(norm: nn.Module, maps: Tensor) -> Tensor:
    return norm(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _split_heads(maps: Tensor, heads: int) -> Tensor:
    return maps.flatten(2).unflatten(1, (heads, -1)).transpose(2, 3)


class _Block(nn.Module):
    """Reuses the layers of one of mmseg's blocks, and runs them on N×C×H×W maps."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.attn = block.norm1, block.attn
        self.norm2, self.ffn = block.norm2, block.ffn
        for index, layer in enumerate(self.ffn.layers):
            if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
                self.ffn.layers[index] = PointwiseConv(layer.in_channels, layer.out_channels)

    def _attend(self, maps: Tensor) -> Tensor:
        outer, inner = self.attn, self.attn.attn
        widths, heads = [inner.embed_dim, 2 * inner.embed_dim], inner.num_heads
        weights = inner.in_proj_weight.split(widths)
        biases = [None] * 2 if inner.in_proj_bias is None else inner.in_proj_bias.split(widths)
        if torch.is_autocast_enabled(maps.device.type):  # once, for the two layers that read it
            maps = maps.to(torch.get_autocast_dtype(maps.device.type))
        reduced = _normalise(outer.norm, outer.sr(maps)) if outer.sr_ratio > 1 else maps
        queries = _split_heads(project(maps, weights[0], biases[0]), heads)
        keys, values = _split_heads(project(reduced, weights[1], biases[1]), 2 * heads).chunk(2, 1)
        dropout = inner.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        pixels = attended.transpose(1, 2).reshape(len(maps), *maps.shape[2:], -1)
        joined = pixels.permute(0, 3, 1, 2)
        return outer.proj_drop(project(joined, inner.out_proj.weight, inner.out_proj.bias))

    def forward(self, maps: Tensor, scales: Tensor) -> Tensor:
        """``scales`` is stochastic depth's factor for each of the two branches and each sample."""
        maps = maps.addcmul(self._attend(_normalise(self.norm1, maps)), scales[0])
        return maps.addcmul(self.ffn.layers(_normalise(self.norm2, maps)), scales[1])


@MODELS.register_module()
class MiT(MixVisionTransformer):
    """mmseg's ``MixVisionTransformer``, with the same arguments, weights and outputs.

    The maps stay channels-last, where tokens and pixels have one layout, and attention is fused.
    """

    keep_rates: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        rates = []
        for _, blocks, _ in self.layers:
            for index, block in enumerate(blocks):
                rates.append(1 - block.ffn.dropout_layer.drop_prob)
                blocks[index] = _Block(block)
        self.register_buffer("keep_rates", torch.tensor(rates), persistent=False)

    def _sample_depth_scales(self, batch_size: int) -> Tensor:
        """Samples stochastic depth for all blocks, outside code that is compiled or recomputed."""
        rates = self.keep_rates.view(-1, 1, 1, 1, 1, 1).expand(-1, 2, batch_size, 1, 1, 1)
        return rates.bernoulli() / rates if self.training else rates.new_ones(rates.shape)

    def forward(self, maps: Tensor) -> list[Tensor]:
        scales, outputs = iter(self._sample_depth_scales(len(maps)).unbind()), []
        maps = maps.contiguous(memory_format=torch.channels_last)
        for stage, (embedding, blocks, norm) in enumerate(self.layers):
            maps = _normalise(embedding.norm, embedding.projection(maps))
            for block in blocks:
                if self.with_cp and maps.requires_grad:
                    maps = checkpoint(block, maps, next(scales), use_reentrant=False)
                else:
                    maps = block(maps, next(scales))
            maps = _normalise(norm, maps)
            if stage in self.out_indices:
                outputs.append(maps)
        return outputs

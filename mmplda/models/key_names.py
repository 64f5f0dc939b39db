"""Recognises the key names of published weights, and converts them to OpenMMLab's names."""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

# The parts of a stage, in the order in which mmseg numbers them, and the names inside each.
_MIT: dict[str, dict[str, str]] = {
    "patch_embed": {"proj.": "projection."},
    "block": {
        "attn.q.": "attn.attn.in_proj_",
        "attn.proj.": "attn.attn.out_proj.",
        "mlp.fc1.": "ffn.layers.0.",
        "mlp.dwconv.dwconv.": "ffn.layers.1.",
        "mlp.fc2.": "ffn.layers.4.",
    },
    "norm": {},
}

_DINOV2 = (
    (r"^embeddings\.patch_embeddings\.", "patch_embed."),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^layernorm\.", "ln1."),
    (r"^encoder\.layer\.", "layers."),
    (r"\.attention\.attention\.query\.", ".attn.qkv."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.layer_scale1\.lambda1", ".attn.gamma1.weight"),
    (r"\.layer_scale2\.lambda1", ".ffn.gamma2.weight"),
    (r"\.mlp\.fc1\.", ".ffn.layers.0.0."),
    (r"\.mlp\.fc2\.", ".ffn.layers.1."),
    (r"\.norm([12])\.", r".ln\1."),
)

# From transformers' names for MiT to NVIDIA's, after the stage's number.
_SEGFORMER = (
    (r"^(patch_embed\d)\.layer_norm", r"\1.norm"),
    (r"^layer_norm", "norm"),
    (r"\.layer_norm_([12])\.", r".norm\1."),
    (r"\.attention\.self\.query\.", ".attn.q."),
    (r"\.attention\.self\.key\.", ".attn.kv."),
    (r"\.attention\.self\.sr\.", ".attn.sr."),
    (r"\.attention\.self\.layer_norm\.", ".attn.norm."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.mlp\.dense([12])\.", r".mlp.fc\1."),
)


def reshape_to_conv_weight(weight: Tensor) -> Tensor:
    return weight[..., None, None] if weight.ndim == 2 else weight


def convert_mit(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns ``state`` with the keys of mmseg's ``MixVisionTransformer``. Keeps unknown keys."""
    converted = {}
    for key, value in state.items():
        if not (match := re.fullmatch(r"(patch_embed|block|norm)(\d)\.(.+)", key)):
            converted[key] = value
            continue
        kind, stage, rest = match[1], int(match[2]) - 1, match[3]
        if ".attn.kv." in rest and key.replace(".kv.", ".q.") in state:
            continue  # concatenated with the query tensor below
        if ".attn.q." in rest and (pair := key.replace(".q.", ".kv.")) in state:
            value = torch.cat([value, state[pair]])
        if ".mlp." in rest:
            value = reshape_to_conv_weight(value)
        for old, new in _MIT[kind].items():
            rest = rest.replace(old, new)
        converted[f"layers.{stage}.{list(_MIT).index(kind)}.{rest}"] = value
    return converted


def _convert_segformer(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts from transformers' key names, as in ``nvidia/mit-b5``."""
    renamed = {}
    for key, value in state.items():
        if ".attention.self.value." in key:
            continue
        if ".attention.self.key." in key:
            value = torch.cat([value, state[key.replace(".key.", ".value.")]])
        if match := re.fullmatch(r"(?:segformer\.)?encoder\.(\w+?)(?:dings)?\.(\d)(\..+)", key):
            key = f"{match[1]}{int(match[2]) + 1}{match[3]}"
        for old, new in _SEGFORMER:
            key = re.sub(old, new, key)
        renamed[key] = value
    return convert_mit(renamed)


def _convert_dinov2(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts from Hugging Face's key names, as in ``facebook/dinov2-small``."""
    renamed = {}
    for key, value in state.items():
        if re.search(r"\.attention\.(key|value)\.", key):
            continue
        if ".attention.query." in key:
            value = torch.cat([state[key.replace("query", n)] for n in ("query", "key", "value")])
        for old, new in _DINOV2:
            key = re.sub(old, new, key)
        renamed[key] = value
    return renamed


def rename_published(state: Mapping[str, Tensor], keys: Collection[str]) -> Mapping[str, Tensor]:
    """Returns ``state`` converted, if it has a layout's marker key and ``keys`` lack that key."""
    layouts = {"patch_embed1.proj.weight": convert_mit, "embeddings.cls_token": _convert_dinov2}
    for prefix in ("", "segformer."):
        layouts[f"{prefix}encoder.patch_embeddings.0.proj.weight"] = _convert_segformer
    for key, convert in layouts.items():
        if key in state and key not in keys:
            return convert(state)
    return state

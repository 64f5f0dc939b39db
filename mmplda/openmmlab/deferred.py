"""Imports a framework's models without the other frameworks, which would take seconds.

Each framework imports another for a few classes: for example, mmseg imports mmdet for two heads.
Here those classes are imported on first access.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# By framework, each deferred class and its module.
_DEFERRED = {
    "mmseg": {
        "Mask2FormerHead": "mmseg.models.decode_heads.mask2former_head",
        "MaskFormerHead": "mmseg.models.decode_heads.maskformer_head",
        "TIMMBackbone": "mmseg.models.backbones.timm_backbone",
    },
    "mmdet": {
        "BaseReID": "mmdet.models.reid.base_reid",
        "LinearReIDHead": "mmdet.models.reid.linear_reid_head",
        "ReIDDataPreprocessor": "mmdet.models.data_preprocessors.reid_data_preprocessor",
    },
    "mmpretrain": {"ResLayerExtraNorm": "mmpretrain.models.utils.res_layer_extra_norm"},
}


class _LazyModuleDict(dict):
    """A registry's table of classes, which imports a deferred one when it is looked up."""

    def __init__(self, framework: str, classes: dict) -> None:
        super().__init__(classes)
        self.framework = framework

    def __contains__(self, name: Any) -> bool:
        if name in _DEFERRED[self.framework] and not super().__contains__(name):
            import_module(_DEFERRED[self.framework][name])
        return super().__contains__(name)


def _import_class(framework: str, name: str) -> type:
    if name not in _DEFERRED[framework]:
        raise AttributeError(f"{framework}.models has no attribute {name!r}")
    return getattr(import_module(_DEFERRED[framework][name]), name)


def import_models(framework: str) -> None:
    """Imports ``<framework>.models``. All of its names stay available."""
    if f"{framework}.models" in sys.modules:
        return
    modules = _DEFERRED[framework]
    for name, module in modules.items():
        sys.modules[module] = ModuleType(module)
        setattr(sys.modules[module], name, None)
    try:
        models = import_module(f"{framework}.models")
    finally:
        for module in modules.values():
            del sys.modules[module]
    for name, module in modules.items():
        for package in (models, sys.modules[module.rpartition(".")[0]]):
            vars(package).pop(name, None)
            vars(package)["__getattr__"] = partial(_import_class, framework)
    registry = import_module(f"{framework}.registry").MODELS
    registry._module_dict = _LazyModuleDict(framework, registry.module_dict)


def import_registries(framework: str) -> None:
    """Adds a framework's registries to mmengine's tree. It imports none of their classes."""
    import_module(f"{framework}.registry")

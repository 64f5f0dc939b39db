"""Workarounds for the OpenMMLab releases. Importing this package installs them all."""

import importlib.util
import pkgutil

from mmplda.openmmlab import opencv


def _find_loader(module_name: str) -> object:
    """Replaces ``pkgutil.find_loader``, which Python 3.14 removed and mmengine and mmcv call."""
    spec = importlib.util.find_spec(module_name)
    return spec.loader if spec else None


vars(pkgutil).setdefault("find_loader", _find_loader)
opencv.check_import()  # first: the modules below import mmengine, which imports cv2

from mmplda.openmmlab import package_configs, patches

patches.filter_warnings()
patches.install_extension_stub()
patches.disable_multimodal_models()
package_configs.patch_config_resolution()
patches.enable_safe_loading()

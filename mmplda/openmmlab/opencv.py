"""OpenMMLab depends on opencv-python, which needs desktop libraries that servers lack."""

import importlib
import sys

from mmplda.errors import UserError


def check_import() -> None:
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        pip = f"{sys.executable} -m pip"
        raise UserError(
            f"OpenCV does not load ({error}). On a machine with no display libraries, run:\n"
            f"  {pip} uninstall -y opencv-python && "
            f"{pip} install --force-reinstall --no-deps opencv-python-headless"
        ) from error

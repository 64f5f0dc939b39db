"""The record in an exported ONNX file that lets mmplda open that file alone."""

import json
from pathlib import Path

from mmplda.errors import UserError, require_extra

ONNX_SUFFIX = ".onnx"
METADATA_KEY = "mmplda"


def read_onnx_meta(path: Path) -> dict:
    """Returns the export's ``meta``, as ``model.pth`` has it, with its ``default_scope``."""
    require_extra("onnx", "onnx", "An ONNX model")
    import onnx

    try:
        model = onnx.load(path, load_external_data=False)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        meta = json.loads(metadata.get(METADATA_KEY, "null"))
    except Exception as error:  # protobuf's and json's types have no common base
        raise UserError(f"{path}: a damaged file, or no ONNX model ({error}).") from error
    if not isinstance(meta, dict):
        raise UserError(
            f"{path} does not say how to prepare its images. Write it with `mmplda export --onnx`, "
            "or export its model again if an earlier mmplda wrote it."
        )
    return meta

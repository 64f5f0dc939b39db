"""Writes a segmenter's predictions as label maps, polygons and overlays."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmplda.data.pixels.rasters import read_georeference, write_raster
from mmplda.data.writing import write_image
from mmplda.drawing.images import OVERLAY_SIDE
from mmplda.inference.geojson import write_polygons
from mmplda.inference.spec import Prediction
from mmplda.seg.datasets.class_maps import colourise_labels

TABLE_FILE_NAME: str | None = None


def read(sample: Any) -> Prediction:
    return Prediction(sample.pred_sem_seg.data[0].cpu().numpy().astype(np.uint16))


def _get_void_value(class_count: int) -> int:
    """Returns the value that marks void in a label file."""
    return 255 if class_count <= 255 else 65535


def mask_nodata(prediction: Prediction, mask: np.ndarray, class_count: int) -> Prediction:
    return Prediction(np.where(mask, np.uint16(_get_void_value(class_count)), prediction.labels))


def _trace_polygons(labels: np.ndarray, classes: Sequence[str]) -> Iterator[tuple[Any, dict]]:
    """Yields each connected region of a class as a Shapely polygon, and its properties."""
    from rasterio.features import shapes
    from shapely.geometry import shape

    for geometry, value in shapes(labels, labels < len(classes)):
        yield shape(geometry), {"class": classes[int(value)], "class_index": int(value)}


def save(prediction: Prediction, entry: dict, classes: Sequence[str], out: Path) -> list[dict]:
    dtype = np.min_scalar_type(max(len(classes) - 1, prediction.labels.max()))
    labels, name = prediction.labels.astype(dtype), entry["name"]
    write_image(out / "labels" / f"{name}.png", labels)
    if georeference := read_georeference(Path(entry["img_path"])):
        nodata = _get_void_value(len(classes)) if entry.get("has_nodata") else None
        options = {"compress": "deflate", "nodata": nodata, **georeference}
        write_raster(out / "labels" / f"{name}.tif", labels, **options)
        polygons = _trace_polygons(labels, classes)
        write_polygons(out / "polygons" / f"{name}.geojson", polygons, georeference)
    return []


def draw(image: np.ndarray, prediction: Prediction, metainfo: dict) -> np.ndarray:
    stride = math.ceil(max(prediction.labels.shape) / OVERLAY_SIDE)
    labels = prediction.labels[::stride, ::stride]
    colours = Image.fromarray(colourise_labels(labels, metainfo["palette"]))
    return np.asarray(Image.blend(Image.fromarray(image).resize(colours.size), colours, 0.5))

"""Renders a comparison as a self-contained HTML page."""

import base64
import io
import logging
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined
from mmengine.logging import print_log
from PIL import Image

from mmplda.data.files import strip_extension
from mmplda.data.windows import load_rgb_image
from mmplda.drawing.images import resize_by_factor
from mmplda.evaluation.summary import describe_conclusion, describe_evidence
from mmplda.evaluation.tally import THUMBNAIL_SIDE, Example
from mmplda.inference.spec import InferenceSpec

_MAX_CLASSES, _MAX_FILES = 200, 500


def get_image_title(entry: dict) -> str:
    """Returns an image's file name, or the more specific name of a tile or video frame."""
    file_name, name = entry["file_name"], entry["name"]
    return file_name if strip_extension(file_name) == name else name


def _encode_data_url(pixels: np.ndarray) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _draw_figure(example: Example, spec: InferenceSpec, metainfo: dict) -> dict:
    """Returns the template data of one example: its rendered images and captions, by title."""
    comparer, image, predictions = spec.comparer, load_rgb_image(example.entry), example.predictions
    zoom = min(THUMBNAIL_SIDE / max(image.shape[:2]), 1)
    images = comparer.draw(resize_by_factor(image, zoom), zoom, predictions, metainfo)
    return {
        "title": get_image_title(example.entry),
        "change": example.change.words,
        "images": {title: _encode_data_url(pixels) for title, pixels in images.items()},
        "captions": {t: comparer.caption(p, metainfo["classes"]) for t, p in predictions.items()},
    }


def _draw_figures(examples: list[Example], spec: InferenceSpec, metainfo: dict) -> list[dict]:
    """Returns each example's figure. One that fails is omitted, so a run keeps its results."""
    figures = []
    for example in examples:
        try:
            figures.append(_draw_figure(example, spec, metainfo))
        except Exception as error:
            message = f"The comparison page omits {example.entry['name']}: {error!r}"
            print_log(message, "current", logging.WARNING)
    return figures


def _build_class_rows(result: dict, metainfo: dict) -> list[dict]:
    """Returns the class table's rows, sorted by descending change in the class's percentage."""
    palette, scores = metainfo.get("palette"), result["per_class"] or {}
    rows = [
        {
            "name": name,
            "colour": [int(channel) for channel in palette[index]] if palette else None,
            "percentages": percentages,
            "change": percentages["after"] - percentages["before"],
            "scores": scores.get(name),
        }
        for index, (name, percentages) in enumerate(result["shares"].items())
    ]
    return sorted(rows, key=lambda row: -abs(row["change"]))[:_MAX_CLASSES]


def render_page(
    result: dict, examples: list[Example], spec: InferenceSpec, metainfo: dict, class_metric: str
) -> str:
    """Returns the HTML for ``result``, the content of ``compare.json``. All text is escaped."""
    template = files("mmplda.evaluation").joinpath("page.html").read_text("utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    return page.render(
        result=result,
        verdict=describe_conclusion(result),
        sentences=describe_evidence(result),
        class_metric=class_metric,
        rows=_build_class_rows(result, metainfo),
        figures=_draw_figures(examples, spec, metainfo),
        legend=spec.comparer.LEGEND,
        max_files=_MAX_FILES,
    )

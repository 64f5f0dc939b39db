"""Writes a classifier's predictions as rows of CSV and captioned thumbnails."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmplda.data.writing import FORMULA_PREFIXES
from mmplda.drawing.images import find_caption_font, resize_by_factor
from mmplda.inference.spec import Prediction

TABLE_FILE_NAME: str | None = "predictions.csv"


def read(sample: Any) -> Prediction:
    scores = sample.pred_score.cpu().numpy()
    return Prediction(int(scores.argmax()), scores)


def mask_nodata(prediction: Prediction, mask: np.ndarray, class_count: int) -> Prediction:
    """Returns ``prediction`` unchanged, as it applies to the whole image."""
    return prediction


def save(prediction: Prediction, entry: dict, classes: Sequence[str], out: Path) -> list[dict]:
    file = entry["file_name"]
    file = f"./{file}" if file.startswith(FORMULA_PREFIXES) else file
    score = f"{prediction.scores.max():.6f}"
    return [{"file": file, "class": classes[prediction.labels], "score": score}]


def draw(image: np.ndarray, prediction: Prediction, metainfo: dict) -> np.ndarray:
    caption = metainfo["classes"][prediction.labels]
    if prediction.scores is not None:
        caption += f" {prediction.scores.max():.2f}"
    factor = min(320 / image.shape[1], 240 / image.shape[0])
    thumbnail = Image.fromarray(resize_by_factor(image, factor))
    canvas = Image.new("RGB", (320, 268), "white")
    canvas.paste(thumbnail, (160 - thumbnail.width // 2, 28))
    font = ImageFont.truetype(find_caption_font(), 18)
    ImageDraw.Draw(canvas).text((4, 3), caption, "black", font)
    return np.asarray(canvas)

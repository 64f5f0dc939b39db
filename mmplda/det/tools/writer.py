"""Writes a detector's predictions: as JSON rows, polygons, overlays and annotation formats."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mmplda.data.pixels.rasters import georeference_boxes, read_georeference
from mmplda.data.writing import write_file, write_json
from mmplda.det.visualisation import MIN_DISPLAY_SCORE, draw_boxes
from mmplda.inference.geojson import write_polygons
from mmplda.inference.spec import Prediction

TABLE_FILE_NAME: str | None = "predictions.json"
Results = Sequence[tuple[dict, Prediction]]


def read(sample: Any) -> Prediction:
    instances = sample.pred_instances.numpy()
    return Prediction(instances.labels, instances.scores, instances.bboxes)


def filter_by_score(prediction: Prediction) -> Prediction:
    """Returns the boxes that overlays show: all of them if there are no scores."""
    if prediction.scores is None:
        return prediction
    kept = prediction.scores >= MIN_DISPLAY_SCORE
    return Prediction(prediction.labels[kept], prediction.scores[kept], prediction.boxes[kept])


def mask_nodata(prediction: Prediction, mask: np.ndarray, class_count: int) -> Prediction:
    """Returns the boxes that cover any pixel with data."""
    boxes = prediction.boxes
    extents = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).clip(0).astype(int)
    kept = [not mask[top:bottom, left:right].all() for left, top, right, bottom in extents]
    return Prediction(prediction.labels[kept], prediction.scores[kept], boxes[kept])


def save(prediction: Prediction, entry: dict, classes: Sequence[str], out: Path) -> list[dict]:
    """Returns a row for each box. For a GeoTIFF, also writes the overlay's boxes as GeoJSON."""
    columns = prediction.boxes.tolist(), prediction.labels.tolist(), prediction.scores.tolist()
    rows = [
        {
            "file_name": entry["file_name"],
            "category": classes[label],
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        }
        for (left, top, right, bottom), label, score in zip(*columns, strict=True)
    ]
    if georeference := read_georeference(Path(entry["img_path"])):
        from shapely import box

        polygons = (
            (box(*corners), {"class": classes[label], "class_index": label, "score": score})
            for corners, label, score in zip(*columns, strict=True)
            if score >= MIN_DISPLAY_SCORE
        )
        write_polygons(out / "polygons" / f"{entry['name']}.geojson", polygons, georeference)
    if rows and georeference:
        map_corners = georeference_boxes(prediction.boxes, georeference)
        for row, corners in zip(rows, map_corners, strict=True):
            row.update(crs=str(georeference.get("crs") or ""), map_corners=corners)
    return rows


def draw(image: np.ndarray, prediction: Prediction, metainfo: dict) -> np.ndarray:
    shown = filter_by_score(prediction)
    return draw_boxes(image, shown.boxes, shown.labels, shown.scores, metainfo)


def _write_coco(results: Results, metainfo: dict, out: Path) -> None:
    classes = metainfo["classes"]
    category_ids = metainfo.get("category_ids") or range(1, len(classes) + 1)
    images, annotations = [], list[dict]()
    for number, (entry, prediction) in enumerate(results, 1):
        is_part = "frame" in entry or "slice_index" in entry
        file = f"{entry['name']}.jpg" if is_part else entry["file_name"]
        height, width = entry["shape"]
        images.append({"id": number, "file_name": file, "width": width, "height": height})
        starts, ends = prediction.boxes[:, :2], prediction.boxes[:, 2:]
        xywh = np.hstack([starts, ends - starts]).astype(float).round(2)
        columns = xywh, prediction.labels, prediction.scores
        for box, label, score in zip(*(column.tolist() for column in columns), strict=True):
            ids = {"id": len(annotations) + 1, "image_id": number}
            ids["category_id"] = category_ids[label]
            rest = {"area": round(box[2] * box[3], 2), "iscrowd": 0, "segmentation": []}
            annotations.append({**ids, "bbox": box, **rest, "score": round(score, 4)})
    content = {
        "info": {"description": "Model-labelled by mmplda predict"},
        "images": images,
        "categories": [{"id": category_ids[i], "name": name} for i, name in enumerate(classes)],
        "annotations": annotations,
    }
    write_json(out / "annotations.json", content, indent=None)


def _write_yolo(results: Results, metainfo: dict, out: Path) -> None:
    names = [" ".join(name.split()) for name in metainfo["classes"]]
    for entry, prediction in results:
        corners = prediction.boxes.reshape(-1, 2, 2) / entry["shape"][::-1]
        rows = np.hstack([corners.mean(1), np.ptp(corners, axis=1)])
        lines = (
            "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *row)
            for label, row in zip(prediction.labels, rows, strict=True)
        )
        write_file(out / "labels" / f"{entry['name']}.txt", "".join(lines))
    write_file(out / "classes.txt", "".join(f"{name}\n" for name in names))
    dataset_info = {"nc": len(names), "names": names}
    write_file(out / "data.yaml", yaml.safe_dump(dataset_info, allow_unicode=True))


_WRITERS = {"coco": _write_coco, "yolo": _write_yolo}


def write_labels(results: Results, formats: Collection[str], metainfo: dict, out: Path) -> None:
    """Writes ``results``, which holds each image's entry and its boxes, in each of ``formats``.

    ``metainfo`` has the ``classes``, and the source's ``category_ids`` if that was COCO.
    """
    for name in formats:
        _WRITERS[name](results, metainfo, out)

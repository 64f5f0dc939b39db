"""The small real pairs of docs/results.md, by their directories under one data root."""

from typing import Literal, NamedTuple


class Pair(NamedTuple):
    task: Literal["seg", "det", "cls"]
    data_options: str  # the source, the target and the scored images
    classes: str = ""
    ignore: int | None = None


def _list_splits(name: str) -> str:
    return f"{name}/source {name}/target_train {name}/target_val"


_CAMVID = "Sky Building Pole Road Pavement Tree SignSymbol Fence Car Pedestrian Bicyclist"
PAIRS = {
    "camvid": Pair("seg", "camvid/day camvid/dusk_train camvid/dusk_val", _CAMVID, 11),
    "white_cells": Pair("seg", _list_splits("white_cells"), "background cytoplasm nucleus"),
    "amazon_to_webcam": Pair("cls", "office31/amazon office31/webcam office31/webcam"),
    "webcam_to_amazon": Pair("cls", "office31/webcam office31/amazon office31/amazon"),
    "pacs": Pair("cls", "pacs/photo pacs/cartoon pacs/cartoon"),
    "dawn": Pair("det", _list_splits("carla_dawn")),
    "blood_cells": Pair("det", _list_splits("blood_cells")),
}

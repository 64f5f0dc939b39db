"""GTA, Synthia and Cityscapes, in the layouts in which they are downloaded."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import mmseg.datasets

from mmplda.core import VOID
from mmplda.data.files import (
    CITYSCAPES_DOWNLOAD,
    find_images,
    find_pairs,
    get_benchmark_directory,
    require_layout,
)
from mmplda.data.formats.label_maps import Encoding
from mmplda.data.formats.masks import MaskFile
from mmplda.data.synthetic_images import CITYSCAPES_FILE, TypicalFile
from mmplda.errors import UserError, format_items
from mmplda.openmmlab.registries import DATASETS
from mmplda.seg.datasets.dataset import SegDataset
from mmplda.seg.datasets.label_files import attach_label_files

# The raw ids of the 19 training classes, in the classes' order.
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_SYNTHIA_IDS = (3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11)
_MIN_FILE_COUNT = 20  # this many street scenes include sky or a wall, with raw ids over 18


class _Benchmark(SegDataset):
    """A data set labelled with Cityscapes' 19 classes.

    Args:
        root: The directory, relative to ``$MMPLDA_DATA`` (default ``data``) or absolute.
    """

    METAINFO = mmseg.datasets.CityscapesDataset.METAINFO
    raw_ids: Sequence[int] = _CITYSCAPES_IDS
    encoding: Encoding = "index"
    image_suffix = label_suffix = ""
    images: str
    labels: str
    example: tuple[str, str]
    download: str

    def __init__(self, root: str, **kwargs: Any) -> None:
        self.root = get_benchmark_directory(root)
        super().__init__(**kwargs)

    def describe(self) -> list[dict]:
        image_dir, label_dir = self.root / self.images, self.root / self.labels
        examples = [(image_dir, self.example[0]), (label_dir, self.example[1])]
        title = type(self).__name__
        require_layout(title, self.root, examples[: 2 if self.labelled else 1], self.download)
        if not self.labelled:
            return self.describe_images(image_dir, find_images(image_dir, self.image_suffix))
        pairs = find_pairs(image_dir, label_dir, self.image_suffix, self.label_suffix)
        advice = f"{title}'s labels must hold its raw ids, as they are downloaded."
        images = self.describe_images(image_dir, {name: pair[0] for name, pair in pairs.items()})
        masks = {name: [MaskFile(label_dir / pair[1])] for name, pair in pairs.items()}
        entries, facts = attach_label_files(images, masks, label_dir, self.encoding, advice)
        raw_values = {value for file_facts in facts.values() for value in file_facts["values"]}
        is_conclusive = VOID in raw_values or len(facts) >= _MIN_FILE_COUNT
        if is_conclusive and max(raw_values - {VOID}, default=VOID) < len(self.raw_ids):
            raise UserError(f"{label_dir} holds training ids (0 to 18). {advice}")
        table = {raw: index for index, raw in enumerate(self.raw_ids)}
        self.add_reading(entries, facts, self.encoding, table)
        return entries


@DATASETS.register_module()
class GTA(_Benchmark):
    typical_file = TypicalFile(1914, 1052)
    images, labels = "images", "labels"
    example = ("00001.png", "00001.png")
    download = "https://download.visinf.tu-darmstadt.de/data/from_games/"


@DATASETS.register_module()
class Synthia(_Benchmark):
    typical_file = TypicalFile(1280, 760)
    raw_ids = _SYNTHIA_IDS
    encoding = "first_channel"  # the second holds instances
    images, labels = "RGB", "GT/LABELS"
    example = ("0000000.png", "0000000.png")
    download = "https://synthia-dataset.net/downloads/ (SYNTHIA-RAND-CITYSCAPES)"


@DATASETS.register_module()
class Cityscapes(_Benchmark):
    """``image_list`` is a text file that selects images: each line starts with a path."""

    typical_file = CITYSCAPES_FILE
    image_suffix, label_suffix = "_leftImg8bit", "_gtFine_labelIds"
    example = ("<city>/<id>_leftImg8bit.png", "<city>/<id>_gtFine_labelIds.png")
    download = f"{CITYSCAPES_DOWNLOAD} (leftImg8bit and gtFine)"

    def __init__(self, split: str, image_list: str | None = None, **kwargs: Any) -> None:
        self.images, self.labels = f"leftImg8bit/{split}", f"gtFine/{split}"
        if image_list and kwargs.get("labelled", True):
            raise UserError("image_list is for the unlabelled target.")
        self.image_list = image_list
        super().__init__(**kwargs)

    def select(self, entries: list[dict]) -> list[dict]:
        if not self.image_list:
            return super().select(entries)
        try:
            lines = Path(self.image_list).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            message = f"{self.image_list}: cannot be read as UTF-8 text ({error})."
            raise UserError(message) from error
        listed = {PureWindowsPath(line.split()[0]).name for line in lines if line.strip()}
        by_name = {Path(entry["img_path"]).name: entry for entry in entries}
        if (missing := format_items(sorted(listed - by_name.keys()))) or not listed:
            raise UserError(f"{self.image_list} must list images of {self.images}.{missing}")
        return [entry for name, entry in by_name.items() if name in listed]

"""Too many COCO files or tables raise an error, and other files do not count towards the limit."""

import pytest

from format_helpers import write_text_or_json
from inventory_helpers import read_role, write_pairs
from mmplda.data.formats import documents
from mmplda.data.formats.layouts import has_labels
from mmplda.data.inventory.data_root import DataRoot
from mmplda.errors import UserError


def write_document(root, index, suffix):
    """Writes an image, and a COCO file or a table with its one box."""
    write_pairs(root, "images/{}.jpg", None, [index])
    name = ("car", "van")[index % 2]
    coco = {
        "images": [{"id": 0, "file_name": f"{index}.jpg"}],
        "categories": [{"id": 0, "name": name}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": [2, 4, 8, 8]}],
    }
    table = f"file,label,xmin,ymin,xmax,ymax\n{index}.jpg,{name},2,4,10,12\n"
    write_text_or_json(
        root / f"labels_{'abcd'[index]}{suffix}", coco if suffix == ".json" else table
    )


@pytest.mark.parametrize(("task", "suffix"), [("det", ".json"), ("det", ".csv"), ("cls", ".csv")])
def test_label_files_past_the_limit_raise(task, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_MAX_DOCUMENTS", 3)
    for index in range(3):
        write_document(tmp_path, index, suffix)
    for name in "abcd":  # these sort before the label files
        write_text_or_json(tmp_path / f"camera_{name}{suffix}", "{}")
    dataset = read_role(task, "source", tmp_path)[0]
    assert dataset.count_classes().tolist() == [2, 1]
    write_document(tmp_path, 3, suffix)
    with pytest.raises(UserError, match="exceeds the limit of 3 "):
        read_role(task, "source", tmp_path)
    assert has_labels(DataRoot(tmp_path), task)


def test_the_default_limit_is_2000_files(tmp_path):
    write_document(tmp_path, 0, ".json")
    content = (tmp_path / "labels_a.json").read_text()
    for index in range(2000):
        write_text_or_json(tmp_path / f"labels_copy{index}x.json", content)
    with pytest.raises(UserError, match="exceeds the limit of 2,000 COCO or GeoJSON files"):
        read_role("det", "source", tmp_path)

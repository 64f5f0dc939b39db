"""CSV and JSON Lines dialects parse to the same labels, or raise an error with the cause."""

import json
from pathlib import Path

import pytest

from format_helpers import write_text_or_json
from inventory_helpers import get_paths, read_pairs, read_role, write_pairs
from mmplda.errors import UserError

CSV = "file,label\nimages/0.jpg,cat\nimages/1.jpg,dog\nimages/2.jpg,cat\n"
EXPECTED = {"0": "cat", "1": "dog", "2": "cat"}


def read_classes(root, **flags):
    dataset = read_role("cls", "source", root, **flags)[0]
    classes = dataset.metainfo["classes"]
    return {Path(e["img_path"]).stem: classes[e["gt_label"]] for e in dataset.entries()}


@pytest.fixture
def root(tmp_path):
    write_pairs(tmp_path, "images/{}.jpg", None)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , ").replace("/", "\\"),
        "My pets, 2024\n\n" + CSV.replace("\n", ",,\n") + ",,,\n",
        CSV.partition("\n")[2],
        CSV + CSV,
        CSV.replace("cat", "\uff43\uff41\uff54.", 1),
        ",Label,Image\n1,cat,0.jpg\n2,dog,1.JPG\n0,Cat,2.jpg\n",
        "id,breed\n0,cat\n1,dog\n2,cat\n",
        'filename,label,class_name,note\n0.jpg,0,cat,"a, b"\n1.jpg,1,dog,"c\nd"\n2.jpg,0,cat,\n',
        "filename, cat, dog\n0.jpg, 1, 0\n1.jpg, 0, 1\n2.jpg, 1, 0\n",
        CSV.replace("images/", "/home/someone/pets/images/"),
    ],
)
def test_csv_dialects_parse_identically(text, root):
    (root / "labels.csv").write_bytes(text.encode())
    assert read_classes(root) == read_classes(root / "labels.csv") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "images/3.jpg,dog\n", "line 5: images/3.jpg"),
        (CSV.replace("0.jpg", "9.jpg"), "line 2: images/9.jpg"),
        ("id,breed\n9,cat\n1,dog\n2,cat\n", "line 2: 9"),
        (CSV.replace("dog", "dog, small"), "more cells than its header.*line 3"),
        (CSV.replace("dog", '"dog'), "not valid CSV"),
        (CSV + "images/0.jpg,cat|dog\n", r"'cat\|dog'. An image must have one class"),
        ("file,cat,dog\n0.jpg,1,1\n1.jpg,0,1\n", "several classes.*line 2"),
        ("file,kind,sex\n0.jpg,cat,f\n1.jpg,dog,m\n", r"which of \['kind', 'sex'\]"),
        ("file,label,label\n0.jpg,cat,dog\n", "two columns are called 'label'"),
        ("file,label\n0.jpg,0\n1.jpg,1?\n2.jpg,2\n", r"line 3 has '1\?' among class indices"),
        (CSV.encode("utf-16"), "must be UTF-8"),
    ],
)
def test_invalid_csv_error_names_the_path_and_cause(content, message, root):
    (root / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    for path in (root, root / "labels.csv"):
        with pytest.raises(UserError, match=f"(?s)labels.csv.*{message}"):
            read_classes(path)


def test_classes_chooses_the_column_and_names_indices(root):
    write_text_or_json(root / "a.csv", "file,kind,sex\n0.jpg,cat,f\n1.jpg,dog,m\n2.jpg,cat,m\n")
    assert read_classes(root, classes="cat,dog") == EXPECTED
    write_text_or_json(root / "a.csv", "file,label\n0.jpg,0\n1.jpg,1.0\n2.jpg,0E+00\n")
    assert read_classes(root, classes="cat,dog") == EXPECTED
    write_text_or_json(root / "a.csv", "file,label\n0.jpg,2\n1.jpg,10\n2.jpg,2\n")
    assert read_role("cls", "source", root)[0].metainfo["classes"] == ["2", "10"]
    with pytest.raises(UserError, match="index 10, but there are 2 classes"):
        read_classes(root, classes="cat,dog")
    assert read_classes(root, classes="cat=2,dog=10") == EXPECTED


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A"])
def test_a_row_with_no_class_is_counted(cell, root):
    write_text_or_json(root / "a.csv", CSV.replace("cat", cell, 1))
    assert read_classes(root) == {"1": "dog", "2": "cat"}
    assert "images that a.csv gives no class: 1" in read_role("cls", "source", root)[1]


def test_a_table_that_contradicts_the_directories_needs_a_choice(tmp_path):
    rows = [{"file_name": f"{'aab'[i]}/{i}.jpg", "label": EXPECTED[str(i)]} for i in range(3)]
    for row in rows:
        write_pairs(tmp_path, row["file_name"], None, [0])
    write_text_or_json(tmp_path / "labels.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match=r"--label-dir \."):
        read_classes(tmp_path)
    assert read_classes(tmp_path, label_dir=".") == {"0": "a", "1": "a", "2": "b"}
    (tmp_path / "labels.jsonl").rename(tmp_path / "metadata.jsonl")
    assert read_classes(tmp_path) == EXPECTED
    write_text_or_json(tmp_path / "metadata.jsonl", json.dumps(rows[0]) + "\n{")
    with pytest.raises(UserError, match="line 2 is not valid JSON"):
        read_classes(tmp_path)


def test_a_table_as_the_target_gives_only_its_images(root):
    write_text_or_json(root / "some.csv", "file\n0.jpg\n2.jpg\n")
    write_text_or_json(root / "all.csv", CSV)
    dataset = read_role("cls", "target", root / "all.csv", root / "some.csv")[0]
    assert get_paths(dataset) == [str(root / f"images/{index}.jpg") for index in (0, 2)]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        (
            "a.csv",
            "filename,width,height,class,xmin,ymin,xmax,ymax\n",
            "{0}.jpg,48,32,car,2,4,{2},12",
        ),
        ("a.csv", "", "images/{0}.jpg,2,4,{2},12,car"),
        ("a.csv", "image_id;x;y;width;height;label\n", "{0};2,5;4;{1};8;0"),
        ("a.csv", "image,bbox,category\n", '{0}.jpg,"[2, 4, {1}, 8]",car'),
        ("a.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\n", "{0},car,0,{3},0.1,0.4"),
        ("a.csv", "image,xmin,ymin,xmax,ymax\n", "{0}.jpg,2,4,{2},12"),
        (
            "metadata.jsonl",
            "",
            '{{"file_name": "{0}.jpg", "objects": {{"bbox": [[2, 4, {1}, 8]], "category": [0]}}}}',
        ),
    ],
)
def test_box_table_layouts_parse_identically(name, header, row, root):
    rows = (row.format(index, index + 4, index + 6, (index + 4) / 48) for index in range(3))
    write_text_or_json(root / name, header + "\n".join(rows))
    expected = {str(root / f"images/{index}.jpg"): index for index in range(3)}
    assert read_pairs("det", "source", root) == read_pairs("det", "source", root / name) == expected


def test_a_table_that_holds_no_labels_is_not_read(root):
    expected = write_pairs(root, "images/{}.jpg", "masks/{}.png")
    write_text_or_json(root / "patients.csv", "id,age\n0,51\n1,47\n7,33\n")
    (root / "sites.csv").write_bytes("Besançon".encode("latin-1"))
    assert read_pairs("seg", "source", root) == expected

import unicodedata
import zlib

import pytest

from mmplda.data.cache import examine_files
from mmplda.data.files import find_images, find_pairs
from mmplda.data.validation_report import ValidationReport, collect_errors
from mmplda.errors import UserError


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_find_images_skips_hidden_and_metadata_files(tmp_path):
    create_files(
        tmp_path / "in", "b/x.JPG", "a/x.png", "café 1.v2.webp", "y.jpg", "y.tif", "notes.txt"
    )
    create_files(
        tmp_path / "in",
        ".DS_Store",
        "a/._x.png",
        "Thumbs.db",
        "__MACOSX/z.png",
        ".ipynb_checkpoints/z.png",
    )
    create_files(tmp_path / "elsewhere", "z.bmp")
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    names = ["a/x", "b/x", "café 1.v2", "link/z", "y.jpg", "y.tif"]
    assert list(find_images(tmp_path / "in")) == names


def test_pairs_match_across_suffixes_and_unicode_normal_forms(tmp_path):
    decomposed = unicodedata.normalize("NFD", "labels/é.png")
    create_files(tmp_path, "images/é.jpeg", decomposed, "labels/spare.png")
    pairs = find_pairs(tmp_path / "images", tmp_path / "labels")
    assert pairs == {"é": ("é.jpeg", decomposed.removeprefix("labels/"))}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["images/a.png", "images/b.png", "labels/a.png"], r"no label(.|\n)*b\.png"),
        (["images/a.png", "images/a.jpg", "labels/a.png"], "differ in suffix only"),
        (["images/a.txt", "labels/a.png"], "holds no images"),
        (["images/a.png"], "no such directory"),
    ],
)
def test_directories_that_do_not_pair_are_rejected(names, message, tmp_path):
    create_files(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        find_pairs(tmp_path / "images", tmp_path / "labels")


def test_file_metadata_is_cached_until_the_file_changes(tmp_path):
    create_files(tmp_path, "a", "b")
    files, examined = ["a", "b"], []

    def examine_file(path):
        examined.append(path.name)
        return {"text": path.read_text()}

    examine_files(tmp_path, files, examine_file, "text")
    (tmp_path / "b").write_text("new")
    assert examine_files(tmp_path, files, examine_file, "text") == {
        files[0]: {"text": "", "checksum": 0},
        files[1]: {"text": "new", "checksum": zlib.crc32(b"new")},
    }
    assert sorted(examined) == ["a", "b", "b"]
    assert sorted(path.name for path in tmp_path.iterdir()) == files


def test_files_of_unknown_type_are_reported(tmp_path):
    create_files(tmp_path, "a.png", "b.cr2", "c.psd", "a.txt", "LICENSE", "Thumbs.db")
    with collect_errors(report := ValidationReport()):
        find_images(tmp_path)
    assert report.format_warnings().endswith("known type: 2\n  b.cr2\n  c.psd")

"""Class directories, list files and the benchmarks' layouts."""

import itertools
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from cls_helpers import COLOURS, write_class_directories, write_classes, write_cls_benchmarks
from helpers import build_recipe, load_config, run_mmplda_command, save_image
from mmplda.cls.datasets.benchmarks import DomainNet, Office31, OfficeHome
from mmplda.config.links import resolve_references
from mmplda.errors import UserError
from mmplda.recipes.data_options import DataOptions
from mmplda.registry import DATASETS


def get_classes_by_file(dataset):
    entries = map(dataset.get_data_info, range(len(dataset)))
    return {Path(e["img_path"]): dataset.metainfo["classes"][e["gt_label"]] for e in entries}


def build_val_dataset(source, val, classes=None):
    cfg = build_recipe("cls", "small", DataOptions(source, source, val, classes), "plda")
    return DATASETS.build(cfg.val_dataloader.dataset)


def test_a_class_keeps_its_index_when_a_root_lacks_another(tmp_path):
    roots = write_class_directories(tmp_path)
    shutil.rmtree(roots.val / "leaf")
    dataset = build_val_dataset(roots.source, roots.val)
    assert sorted(set(dataset.get_data_info(i)["gt_label"] for i in range(8))) == [0, 2]
    assert all(file.parent.name == name for file, name in get_classes_by_file(dataset).items())


def test_a_class_keeps_its_index_when_a_benchmarks_domain_lacks_another(tmp_path):
    write_cls_benchmarks(tmp_path)
    shutil.rmtree(tmp_path / "office_home/Art/apple")
    for dataset in (
        OfficeHome(str(tmp_path / "office_home"), "Art", scale=(8, 8)),
        DomainNet("test", root=str(tmp_path / "domainnet"), domain="painting", scale=(8, 8)),
    ):
        assert dataset.metainfo["classes"][:3] == list(COLOURS)
        assert len(set(get_classes_by_file(dataset).values())) == 2
        assert all(file.parent.name == name for file, name in get_classes_by_file(dataset).items())


LINES = ["sky/0.png 0", "café au lait/a b.png 2", "apple/1.png 1"]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n\n  \n".join(reversed(LINES)) + "  \n\n",
        "\n".join("\t".join(line.rsplit(" ", 1)) for line in LINES),
        "\n".join(f".\\{line}".replace("/", "\\") for line in LINES),
        "\n".join('"./{}" {}'.format(*line.rsplit(" ", 1)) for line in LINES),
        unicodedata.normalize("NFD", "\n".join(LINES + LINES)),
    ],
)
def test_list_formatting_does_not_change_the_labels(tmp_path, text):
    write_classes(tmp_path)
    (tmp_path / "leaf").rename(tmp_path / "café au lait")
    (tmp_path / "café au lait/0.png").rename(tmp_path / "café au lait/a b.png")
    (tmp_path / "list.txt").write_bytes(text.encode())
    dataset = build_val_dataset(tmp_path / "list.txt", tmp_path / "list.txt")
    assert dataset.metainfo["classes"] == ["sky", "apple", "café au lait"]
    files = [tmp_path / line.rsplit(" ", 1)[0] for line in LINES]
    assert get_classes_by_file(dataset) == {file: file.parent.name for file in files}


def test_a_list_and_class_directories_are_matched_by_name(tmp_path):
    roots = write_class_directories(tmp_path)
    listing = roots.val / "list.txt"
    listing.write_text("sky/0.png 0\napple/0.png 1\nleaf/0.png 2\n")
    for dataset in (
        build_val_dataset(roots.source, listing),
        build_val_dataset(listing, roots.source),
    ):
        assert all(file.parent.name == name for file, name in get_classes_by_file(dataset).items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sky/0.png 0\nsky/9.png 1", "line 2: no file"),
        (b"sky/0.png 0\nsky/1.png", "line 2: it must end in a class index"),
        (b"sky/0.png 0\nsky/1.png -1", "line 2: it must end in a class index"),
        (b"sky/0.png 0\nsky/1.png 99999999", "line 2: it must end in a class index"),
        (b"sky/0.png 0\nsky/0.png 1", "no image with one class"),
        ("sky/0.png 0".encode("utf-16"), "must be UTF-8"),
        (b"\n", "must list 'path index' lines"),
    ],
)
def test_an_invalid_list_is_rejected_with_its_line(tmp_path, content, message):
    (write_classes(tmp_path) / "list.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"(?s)list.txt.*{message}"):
        build_val_dataset(tmp_path / "list.txt", tmp_path)


def test_an_unknown_class_is_rejected_unless_classes_selects_a_subset(tmp_path):
    roots = write_class_directories(tmp_path)
    (roots.val / "sky").rename(roots.val / "sea")
    with pytest.raises(UserError, match=r"not among .*\n  sea"):
        build_val_dataset(roots.source, roots.val)
    kept = build_val_dataset(roots.source, roots.val, ["leaf", "apple"])
    assert kept.metainfo["classes"] == ["leaf", "apple"] and len(kept) == 8


def test_an_image_outside_any_class_directory_is_rejected(tmp_path):
    shutil.copy(write_classes(tmp_path) / "sky/0.png", tmp_path / "stray.png")
    with pytest.raises(UserError, match=r"(?s)a folder for each class.*stray\.png"):
        build_val_dataset(tmp_path, tmp_path)


def list_pairs(get_domains):
    return list(itertools.permutations(get_domains, 2))


PUBLISHED = {
    "officehome": list_pairs(OfficeHome.domains),
    "office31": list_pairs(Office31.domains),
    "visda": [("train", "validation")],
    "domainnet": list_pairs(sorted(set(DomainNet.domains) - {"quickdraw"})),
    "mix_officehome": [
        (source, list(pooled))
        for source in OfficeHome.domains
        for pooled in itertools.combinations(sorted(set(OfficeHome.domains) - {source}), 2)
    ],
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_pair_builds_from_two_config_values(name, benchmarks):
    def get_domains(dataset):
        root = next(p for p in Path(dataset.root).parents if p == benchmarks)
        files = (file.relative_to(root) for file in get_classes_by_file(dataset))
        return sorted({file.parts[1].replace(" ", "_") for file in files})

    base_cfg = load_config(f"plda/{name}_mic.py")
    for source, target in PUBLISHED[name]:
        base_cfg.merge_from_dict({"source_domain": source, "target_domain": target})
        cfg = resolve_references(base_cfg)
        pairs = DATASETS.build(cfg.train_dataloader.dataset)
        pooled = target if isinstance(target, list) else [target]
        assert get_domains(pairs.source) == [source]
        assert get_domains(DATASETS.build(cfg.val_dataloader.dataset)) == pooled
        assert len(pairs.metainfo["classes"]) == cfg.model.student.head.num_classes
        assert "gt_label" not in pairs[0, 0]["target"]["data_samples"]
        assert pairs[0, 0]["target"]["inputs"].shape == (3, 224, 224)


def test_unknown_domain_and_missing_benchmark_errors_name_the_expected_values(benchmarks, tmp_path):
    with pytest.raises(UserError, match="domains are amazon, dslr, webcam"):
        Office31("office31", "ebay", scale=(8, 8))
    with pytest.raises(UserError, match=r"(?s)<class>/<image>.*gatech"):
        Office31(str(tmp_path), "dslr", scale=(8, 8))


def write_list(path, names, prefix=""):
    """Writes a list, and a directory for each class. Its index is that in ``names``."""
    for name in names:
        save_image(path.parent / f"{path.stem}/{name}/0.png", np.eye(8, dtype=np.uint8))
    path.write_text("".join(f"{prefix}{path.stem}/{n}/0.png {i}\n" for i, n in enumerate(names)))
    return path


def test_a_list_never_falls_back_from_names_to_indices(tmp_path):
    source = write_list(tmp_path / "studio.txt", ["fox", "cat", "dog"])
    for names in (["owl", "cat", "dog"], ["a", "b", "c"]):
        with pytest.raises(UserError, match=f"not among .*\n  {names[0]}"):
            build_val_dataset(source, write_list(tmp_path / "phone.txt", names))
    with pytest.raises(UserError, match=r"--classes names \['foxx'\]"):
        build_val_dataset(source, source, ["cat", "dog", "foxx"])


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["dog", "cat"], {"cat": "cat", "dog": "dog"}),
        (list("xyz"), dict(fox="x", cat="y", dog="z")),
    ],
)
def test_classes_keeps_some_of_a_lists_names_or_renames_all(classes, expected, tmp_path):
    source = write_list(tmp_path / "studio.txt", ["fox", "cat", "dog"])
    class_by_file = get_classes_by_file(build_val_dataset(source, source, classes))
    assert {file.parent.name: name for file, name in class_by_file.items()} == expected


def test_a_list_keeps_its_class_names_with_one_misfiled_image(tmp_path):
    lines = [f"{name}/{n}.png {i}" for i, name in enumerate(["sky", "leaf"]) for n in range(9)]
    (write_classes(tmp_path, 9) / "list.txt").write_text("\n".join([*lines, "apple/0.png 0"]))
    assert build_val_dataset(tmp_path / "list.txt", tmp_path / "list.txt").metainfo["classes"] == [
        "sky",
        "leaf",
    ]


@pytest.mark.parametrize("prefix", ["/data/office/", "D:\\sets\\", "../../data/"])
def test_foreign_path_prefixes_in_a_list_are_removed(prefix, tmp_path):
    source = write_list(tmp_path / "studio.txt", ["fox", "cat"], prefix)
    expected = {tmp_path / f"studio/{name}/0.png": name for name in ("fox", "cat")}
    assert get_classes_by_file(build_val_dataset(source, source)) == expected


def test_an_image_with_two_indices_is_skipped_and_counted(tmp_path, capsys):
    source = write_list(tmp_path / "studio.txt", ["fox", "cat", "dog"])
    source.write_text(f"{source.read_text()}studio/dog/0.png 0")
    assert (
        run_mmplda_command("check", "cls", "--source", source, "--target", tmp_path / "studio") == 0
    )
    printed = capsys.readouterr().out
    assert "source: 2 images" in printed and "with two indices: 1" in printed


def test_several_sources_pool_their_images_and_classes(tmp_path):
    first = write_classes(tmp_path / "a", 2, names=["sky", "leaf"])
    second = write_classes(tmp_path / "b", 3, names=["sky", "apple"])
    class_by_file = get_classes_by_file(build_val_dataset([first, second], [first, second, first]))
    assert len(class_by_file) == 10 and all(
        file.parent.name == name for file, name in class_by_file.items()
    )

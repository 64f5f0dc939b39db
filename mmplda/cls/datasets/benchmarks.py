"""Office-31, Office-Home, VisDA-2017 and DomainNet, in the layouts in which they are downloaded."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from mmengine.logging import print_log

from mmplda.cls.datasets.dataset import ClsDataset
from mmplda.cls.datasets.listings import parse_list_lines, read_class_directories, read_list
from mmplda.data.files import (
    NotDownloadedError,
    find_images,
    get_benchmark_directory,
    get_image_directory,
    is_hidden,
    require_layout,
)
from mmplda.data.synthetic_images import TypicalFile
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATASETS


def _normalise(name: str) -> str:
    return name.lower().replace(" ", "").replace("_", "")


class _Benchmark(ClsDataset):
    """One domain, or several pooled. All domains share one table of classes.

    Args:
        root: The directory, relative to ``$MMPLDA_DATA`` (default ``data``) or absolute.
        domain: A domain's name, or a list of them.
    """

    typical_file = TypicalFile(640, 480, ".jpg")  # their sizes vary
    domains: Sequence[str]
    class_count: int
    download: str

    def __init__(self, root: str, domain: str | Sequence[str], **kwargs: Any) -> None:
        self.root, self.title = get_benchmark_directory(root), type(self).__name__
        known = {_normalise(name): name for name in self.domains}
        requested = list(domain) if isinstance(domain, list | tuple) else [domain]
        if not requested or not all(_normalise(str(name)) in known for name in requested):
            raise UserError(f"{self.title}'s domains are {', '.join(self.domains)}; not {domain}.")
        self.selected_domains = sorted({known[_normalise(str(name))] for name in requested})
        for name in self.selected_domains:
            examples = [(self._find_directory(name), "<class>/<image>")]
            require_layout(self.title, self.root, examples, self.download)
        names = self._read_class_names() if kwargs.get("labelled", True) else {}
        count = self.class_count
        if max(names, default=0) >= count:
            raise UserError(f"{self.root} has more than {count} classes: {list(names.values())}")
        if names and len(names) < count:
            print_log(f"{self.root} has only {len(names)} of {count} classes.", "current")
        classes = [names.get(index, f"class {index}") for index in range(count)]
        super().__init__(metainfo={"classes": classes}, **kwargs)

    def _find_directory(self, domain: str) -> Path:
        key = _normalise(domain)
        spellings = (path for path in self.root.glob("*") if _normalise(path.name) == key)
        return min(spellings, default=self.root / domain)

    def _read_class_names(self) -> dict[int, str]:
        roots = (get_image_directory(self._find_directory(domain)) for domain in self.domains)
        paths = (path for root in roots for path in root.glob("*") if not is_hidden(path.name))
        return dict(enumerate(sorted({path.name for path in paths if path.is_dir()})))

    def _read_domain(self, domain: str) -> tuple[Path, dict[str, str], dict[str, int]]:
        """Returns a directory, the domain's images in it by name and, if labelled, their labels."""
        directory = get_image_directory(self._find_directory(domain))
        if not self.labelled:
            return directory, find_images(directory), {}
        images, classes = read_class_directories(directory), self._metainfo["classes"]
        return directory, images, {name: classes.index(name.split("/")[0]) for name in images}

    def describe(self) -> list[dict]:
        entries = []
        for domain in self.selected_domains:
            directory, images, labels = self._read_domain(domain)
            for entry in self.describe_images(directory, images):
                label = {"gt_label": labels[entry["name"]]} if self.labelled else {}
                name = f"{self._find_directory(domain).name}/{entry['name']}"
                file = os.path.relpath(entry["img_path"], self.root).replace(os.sep, "/")
                entries.append({**entry, "name": name, "file_name": file, **label})
        return entries


@DATASETS.register_module()
class Office31(_Benchmark):
    domains, class_count = ("amazon", "dslr", "webcam"), 31
    download = "https://faculty.cc.gatech.edu/~judy/domainadapt/"


@DATASETS.register_module()
class OfficeHome(_Benchmark):
    domains, class_count = ("Art", "Clipart", "Product", "Real_World"), 65
    download = "https://www.hemanthdv.org/officeHomeDataset.html"


@DATASETS.register_module()
class VisDA(_Benchmark):
    domains, class_count = ("train", "validation"), 12
    download = "https://github.com/VisionLearningGroup/taskcv-2017-public"


@DATASETS.register_module()
class DomainNet(_Benchmark):
    """Its lists give the split (``train`` or ``test``), and the indices that all domains share."""

    domains, class_count = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"), 345
    download = "https://ai.bu.edu/M3SDA/ (the cleaned version, with its lists)"

    def __init__(self, split: Literal["train", "test"], **kwargs: Any) -> None:
        self.split = split
        super().__init__(**kwargs)

    def _get_list_path(self, domain: str) -> Path:
        path = self.root / f"{domain}_{self.split}.txt"
        if not path.is_file():
            raise NotDownloadedError(f"{path}: no such list. Download it from {self.download}.")
        return path

    def _read_class_names(self) -> dict[int, str]:
        lists = sorted(self.root.glob("[!.]*_test.txt"))
        lists += map(self._get_list_path, self.selected_domains)
        lines = (line for path in lists for line in parse_list_lines(path))
        return {i: PurePosixPath(file).parent.name for _, file, i in lines if i is not None}

    def _read_domain(self, domain: str) -> tuple[Path, dict[str, str], dict[str, Any]]:
        listed = read_list(self._get_list_path(domain), self.labelled)
        listed = {name.removeprefix(f"{domain}/"): line for name, line in listed.items()}
        images = {name: line.file for name, line in listed.items()}
        return self.root, images, {name: line.label for name, line in listed.items()}

"""Builds harder pairs from the real ones, by transforming the target and the scored images."""

import shutil
import zlib
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

Transform = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # of H×W×3 BGR bytes

_QUADRANTS = list(product((0, 1), repeat=2))


def convert_to_grey(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def invert_grey(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return 255 - convert_to_grey(image, generator)


def apply_false_colour(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return cv2.applyColorMap(convert_to_grey(image, generator), cv2.COLORMAP_JET)


def add_blur_and_noise(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    blurred = cv2.GaussianBlur(image, (0, 0), min(image.shape[:2]) / 200)
    return (blurred + generator.normal(0, 15, image.shape)).clip(0, 255).astype(np.uint8)


def add_fixed_artefacts(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Returns the image with the same 12 dark spots as every other, as from dust on a sensor."""
    (height, width), opacity = image.shape[:2], np.zeros(image.shape[:2], np.float32)
    for x, y, size in np.random.default_rng(0).random((12, 3)):
        radius = round(height * (0.01 + 0.02 * size))
        cv2.circle(opacity, (round(x * width), round(y * height)), radius, [0.6], cv2.FILLED)
    return (image * (1 - cv2.GaussianBlur(opacity, (0, 0), 2)[..., None])).astype(np.uint8)


def halve_magnification(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Returns 2×2 copies of the image, at the size of one."""
    return cv2.resize(np.tile(image, (2, 2, 1)), image.shape[1::-1], interpolation=cv2.INTER_AREA)


def _halve_label_magnification(file: Path) -> None:
    """Rewrites a label map or a YOLO file to match ``halve_magnification``."""
    if file.suffix == ".png":
        labels = np.array(Image.open(file))
        Image.fromarray(np.tile(labels, (2, 2))[1::2, 1::2]).save(file)
    else:
        rows = np.loadtxt(file, ndmin=2).reshape(-1, 5)
        copies = [(rows + np.array([0, x, y, 0, 0])) / [1, 2, 2, 2, 2] for x, y in _QUADRANTS]
        np.savetxt(file, np.concatenate(copies), "%d %.6f %.6f %.6f %.6f")


def transform_target(transform: Transform, inputs: dict, output_directory: Path) -> dict:
    """Writes transformed copies of the target and ``val``. Returns them as ``adapt`` keywords."""
    copies: dict[Path, Path] = {}
    for root in dict.fromkeys((inputs["target"], inputs["val"])):
        copies[root] = output_directory / root.name
        shutil.copytree(root, copies[root], copy_function=shutil.copyfile)
        for file in copies[root].rglob("*.jpg"):
            generator = np.random.default_rng(zlib.crc32(file.name.encode()))
            cv2.imwrite(str(file), transform(np.asarray(cv2.imread(str(file))), generator))
        for file in copies[root].glob("labels/*") if transform is halve_magnification else ():
            _halve_label_magnification(file)
    return {role: copies[inputs[role]] for role in ("target", "val")}


_TRANSFORMS: dict[str, Transform] = {
    "grey": convert_to_grey,
    "inverted": invert_grey,
    "false_colour": apply_false_colour,
    "blur_noise": add_blur_and_noise,
    "artefacts": add_fixed_artefacts,
    "half_size": halve_magnification,
}
SHIFTS = {name: partial(transform_target, transform) for name, transform in _TRANSFORMS.items()}

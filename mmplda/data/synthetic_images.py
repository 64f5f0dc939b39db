"""Generates synthetic images that take as long to decode as those of a real data set."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image


class TypicalFile(NamedTuple):
    width: int
    height: int
    suffix: str = ".png"


CITYSCAPES_FILE = TypicalFile(2048, 1024)


def _generate_image(random: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Returns smooth shapes plus noise. As a PNG it has about 1 byte per pixel, like Cityscapes."""
    shapes = cv2.resize(random.uniform(20, 235, (24, 32, 3)), size, interpolation=cv2.INTER_CUBIC)
    noise = random.normal(0, 0.6, (*size[::-1], 1))
    return Image.fromarray((shapes + noise).clip(0, 255).astype(np.uint8))


def write_images(directory: Path, file: TypicalFile, count: int) -> list[str]:
    """Writes ``count`` synthetic images, and returns their file names."""
    directory.mkdir(parents=True)
    random, names = np.random.default_rng(0), [f"{index}{file.suffix}" for index in range(count)]
    for name in names:
        _generate_image(random, (file.width, file.height)).save(directory / name, compress_level=3)
    return names

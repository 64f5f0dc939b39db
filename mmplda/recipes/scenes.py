"""Draws the demos' street scenes: clear days as the source, and grainy dusks as the target."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from mmplda.data.writing import write_image

CLASSES = ("sky", "building", "tree", "car", "road", "verge")
SUBJECTS = ("building", "car", "nothing", "tree")
_SKY, _BUILDING, _TREE, _CAR, _ROAD, _VERGE = range(len(CLASSES))
_WIDTH, _HEIGHT = 128, 96
_CAR_COLOURS = ((200, 40, 40), (40, 70, 200), (230, 200, 50), (235, 235, 235))
# The fractions of red, green and blue that remain at sunset, and in the blue light after it.
_EVENING_LIGHTS = ((1.0, 0.7, 0.5), (0.5, 0.55, 0.8))
_DAY_NOISE = 2  # the standard deviation of the sensor's noise, in grey levels


class Scene:
    """An image, its label map, and the class and corners of each of its cars and trees."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.image = Image.new("RGB", (_WIDTH, _HEIGHT))
        self.labels = Image.new("L", (_WIDTH, _HEIGHT))
        self.boxes: list[tuple[str, list[float]]] = []
        self.subject = "nothing"

    def paint(self, shape: str, points: list, colour: tuple, label: int, spread: int = 14) -> None:
        shade = np.add(colour, self.random.integers(-spread, spread + 1, 3)).clip(0, 255)
        getattr(ImageDraw.Draw(self.image), shape)(points, fill=tuple(shade.tolist()))
        getattr(ImageDraw.Draw(self.labels), shape)(points, fill=label)

    def draw_building(self, horizon: int) -> None:
        left, width, height = self.random.integers((-10, 18, 16), (_WIDTH - 10, 36, horizon - 6))
        top = horizon - height
        self.paint("rectangle", [left, top, left + width, horizon], (170, 130, 110), _BUILDING, 25)
        for x in range(left + 3, left + width - 3, 6):
            for y in range(top + 3, horizon - 4, 7):
                self.paint("rectangle", [x, y, x + 2, y + 3], (60, 65, 85), _BUILDING, 8)

    def draw_tree(self, horizon: int) -> None:
        x, radius, bottom = self.random.integers((0, 7, horizon + 2), (_WIDTH, 12, horizon + 10))
        self.paint("rectangle", [x - 1, bottom - 9, x + 1, bottom], (90, 60, 35), _TREE)
        crown = [x - radius, bottom - 7 - 2 * radius, x + radius, bottom - 7]
        self.paint("ellipse", crown, (35, 105, 45), _TREE)
        self.boxes.append(("tree", [*crown[:2], x + radius + 1, bottom + 1]))

    def draw_car(self, x: int, bottom: int, size: int) -> None:
        colour = _CAR_COLOURS[self.random.integers(len(_CAR_COLOURS))]
        roof, bonnet, wheel = bottom - 1.3 * size, bottom - 0.8 * size, 0.22 * size
        window = [x - 0.55 * size, roof, x + 0.55 * size, bonnet]
        self.paint("rectangle", window, (90, 130, 160), _CAR)
        self.paint("rectangle", [x - size, bonnet, x + size, bottom - wheel], colour, _CAR)
        self.boxes.append(("car", [x - size, roof, x + size + 1, bottom + 1]))
        for hub in (x - 0.6 * size, x + 0.6 * size):
            bounds = [hub - wheel, bottom - 2 * wheel, hub + wheel, bottom]
            self.paint("ellipse", bounds, (20,) * 3, _CAR, 4)


def _draw_empty_road(random: np.random.Generator) -> tuple[Scene, int, int]:
    """Returns the scene, the horizon's row, and the vanishing point's column."""
    scene = Scene(random)
    horizon, vanishing = random.integers((38, 45), (52, 83))
    scene.paint("rectangle", [0, 0, _WIDTH, horizon], (135, 190, 240), _SKY)
    scene.paint("rectangle", [0, horizon, _WIDTH, _HEIGHT], (110, 175, 80), _VERGE)
    road = [vanishing - 8, horizon, vanishing + 8, horizon, _WIDTH + 5, _HEIGHT, -5, _HEIGHT]
    scene.paint("polygon", road, (105, 105, 110), _ROAD, 8)
    return scene, horizon, vanishing


def draw_single_class_scene(random: np.random.Generator) -> Scene:
    """Returns a road scene with objects of one class."""
    scene, horizon, _ = _draw_empty_road(random)
    scene.subject = SUBJECTS[random.integers(len(SUBJECTS))]
    if scene.subject == "car":
        scene.draw_car(*random.integers((45, 65, 12), (85, 85, 18)).tolist())
    elif scene.subject != "nothing":
        for _ in range(4):
            getattr(scene, f"draw_{scene.subject}")(horizon)
    return scene


def draw_street_scene(random: np.random.Generator) -> Scene:
    scene, horizon, vanishing = _draw_empty_road(random)
    for _ in range(random.integers(2, 5)):
        scene.draw_building(horizon)
    for _ in range(random.integers(1, 4)):
        scene.draw_tree(horizon)
    for depth in np.sort(random.uniform(0.4, 1.0, random.integers(1, 3))):
        x = vanishing + depth * (_WIDTH / 2 - vanishing + random.uniform(-35, 35))
        scene.draw_car(int(x), int(horizon + depth * (_HEIGHT - horizon)), int(6 + 10 * depth))
    return scene


def _apply_dusk(
    image: np.ndarray, random: np.random.Generator, dimming: float, noise: float
) -> np.ndarray:
    """Returns an H×W×3 daylight image with dim evening light and sensor noise applied.

    Each image gets orange or blue light, and its own degree of darkness and noise. AdaBN applies
    one correction to all images, so it cannot undo this. Self-training can: the teacher labels the
    mild images correctly, and the student learns the harder ones from them.
    """
    light = np.array(_EVENING_LIGHTS[random.integers(len(_EVENING_LIGHTS))]) * (1 - dimming)
    degree = random.uniform(0.0, 1.0)
    lit = image * (1 - degree * (1 - light))
    return lit + random.normal(0, _DAY_NOISE + degree * noise, image.shape)


class Scenery(NamedTuple):
    """A task's scenes.

    Attributes:
        dimming: The fraction of the evening light that the darkest dusk scene loses.
        noise: The standard deviation of the noise that the darkest one gains, in grey levels.
    """

    classes: Sequence[str]
    painter: Callable[[np.random.Generator], Scene] = draw_street_scene
    val_count: int = 40
    dimming: float = 0.0
    noise: float = 60.0

    def draw(self, directory: Path, count: int, at_dusk: bool, seed: int) -> dict[str, Scene]:
        """Writes ``directory/images``, and returns the scenes by file name."""
        random, scenes = np.random.default_rng(seed), {}
        for name in (f"{index:03d}.png" for index in range(count)):
            scenes[name] = self.painter(random)
            pixels: np.ndarray = np.asarray(scenes[name].image, np.float32)
            if at_dusk:
                pixels = _apply_dusk(pixels, random, self.dimming, self.noise)
            else:
                pixels = pixels + random.normal(0, _DAY_NOISE, pixels.shape)
            write_image(directory / "images" / name, pixels.clip(0, 255).astype(np.uint8))
        return scenes
